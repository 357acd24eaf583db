"""Work for forward mode, `vmap` and sparse tensors, as plain PyTorch. Each gives its step."""

import numpy as np
import torch
from torch import func, nn
from torch.nn import functional as F


def normal(rng, *shape, scale=1.0):
    return torch.tensor(rng.standard_normal(shape, np.float32) * np.float32(scale))


def filled(model, rng):
    for parameter in model.parameters():
        parameter.data.copy_(normal(rng, *parameter.shape, scale=parameter[0].numel() ** -0.5))
    return model


def per_sample_gradients(rng, batch):
    """Of a small convolutional network, on pictures of 28 × 28."""
    features = nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)
    head = nn.Flatten(), nn.Linear(9216, 128), nn.ReLU(), nn.Linear(128, 10)
    model = filled(nn.Sequential(*features, *head), rng)
    parameters = {name: x.detach() for name, x in model.named_parameters()}
    images, labels = normal(rng, batch, 1, 28, 28), torch.tensor(rng.integers(10, size=batch))

    def loss(parameters, image, label):
        return F.cross_entropy(func.functional_call(model, parameters, image[None]), label[None])

    each = func.vmap(func.grad(loss), (None, 0, 0))
    return lambda: [x[-1].flatten()[:10] for x in each(parameters, images, labels).values()]


def ensemble(rng, batch):
    """Ten perceptrons, each with its own batch: forward and backward."""

    def perceptron():
        layers = nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
        return filled(nn.Sequential(*layers), rng)

    models = [perceptron() for _ in range(10)]
    parameters, _ = func.stack_module_state(models)
    x, labels = normal(rng, 10, batch, 784), torch.tensor(rng.integers(10, size=(10, batch)))

    def loss(parameters, x, labels):
        return F.cross_entropy(func.functional_call(models[0], parameters, x), labels)

    def step():
        losses = func.vmap(loss)(parameters, x, labels)
        gradients = torch.autograd.grad(losses.sum(), list(parameters.values()))
        return [losses, *(x[-1].flatten()[:10] for x in gradients)]

    return step


def hessian(rng, variables):
    """Of Rosenbrock's function, plus a logistic loss that couples all variables."""
    x, features = normal(rng, variables, scale=0.1), normal(rng, 256, variables)

    def energy(x):
        valley = (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()
        return valley + F.softplus(features @ x).sum()

    return lambda: [func.hessian(energy)(x)[-1]]


def gcn(rng, edges, layout="coo"):
    """A step of Adam for two graph convolutions, with ten edges to a node."""
    nodes = edges // 10
    ends = torch.tensor(rng.integers(nodes, size=(2, edges)))
    adjacency = torch.sparse_coo_tensor(ends, torch.full((edges,), 0.1), (nodes, nodes)).coalesce()
    adjacency = adjacency.to_sparse_csr() if layout == "csr" else adjacency
    first, second = layers = filled(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 16)), rng)
    x, labels = normal(rng, nodes, 64), torch.tensor(rng.integers(16, size=nodes))
    optimizer = torch.optim.Adam(layers.parameters(), 1e-2)

    def step():
        hidden = torch.sparse.mm(adjacency, first(x)).relu()
        loss = F.cross_entropy(torch.sparse.mm(adjacency, second(hidden)), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return [loss[None], first.weight.grad[0]]

    return step


def gcn_csr(rng, edges):
    return gcn(rng, edges, "csr")


STEPS = {x.__name__: x for x in (per_sample_gradients, ensemble, hessian, gcn, gcn_csr)}
