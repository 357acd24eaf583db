"""torchdiffeq, torchsde, DeepXDE, opt_einsum and TensorLy."""

import os

import torch

from ._inputs import filled, normal, with_gradients


class Dynamics(torch.nn.Module):
    noise_type, sde_type = "diagonal", "stratonovich"

    def __init__(self):
        super().__init__()
        self.drift, self.spread = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)

    def forward(self, t, y):
        return self.drift(y).tanh() * t.cos()

    f = forward

    def g(self, t, y):
        return (y * self.spread.bias).sigmoid()


def ordinary_equations():
    import torchdiffeq

    results = {}
    for method in "dopri5", "rk4", "implicit_adams":
        for solve in torchdiffeq.odeint, torchdiffeq.odeint_adjoint:
            model = filled(Dynamics())
            path = solve(model, normal(2, 3), torch.linspace(0, 1, 5), rtol=1e-6, method=method)
            found = with_gradients(model, path)
            results |= {f"{method} {solve.__name__} {key}": x for key, x in found.items()}
    return results


def stochastic_equations():
    import torchsde

    results = {}
    for solve in torchsde.sdeint, torchsde.sdeint_adjoint:
        model, noise = filled(Dynamics()), torchsde.BrownianInterval(0, 1, (2, 3), entropy=1)
        path = solve(model, normal(2, 3), torch.linspace(0, 1, 3), noise, dt=0.125)
        results |= {f"{solve.__name__} {key}": x for key, x in with_gradients(model, path).items()}
    return results


def deepxde_poisson():
    os.environ["DDE_BACKEND"] = "pytorch"
    import deepxde as dde

    def residual(x, y):
        return -dde.grad.hessian(y, x) - torch.pi**2 * torch.sin(torch.pi * x)

    dde.config.set_random_seed(0)
    line = dde.geometry.Interval(-1, 0.7)
    ends = dde.icbc.DirichletBC(line, lambda x: 0, lambda x, on_boundary: on_boundary)
    problem = dde.data.PDE(line, residual, ends, 16, 2, train_distribution="uniform")
    model = dde.Model(problem, dde.nn.FNN([1, 8, 8, 1], "tanh", "Glorot uniform"))
    model.compile("adam", lr=0.01)
    history, _ = model.train(iterations=10, display_every=5)
    return {"losses": history.loss_train, "solution": model.predict(line.uniform_points(7))}


def contractions():
    import opt_einsum

    a, b, c = normal(4, 5, 3).requires_grad_(), normal(5, 6, seed=1), normal(6, 3, 2, seed=2)
    product = opt_einsum.contract("ijk,jl,lkm->im", a, b, c)
    product.square().sum().backward()
    expression = opt_einsum.contract_expression("ijk,jl->lik", a.shape, b.shape)
    return {"product": product, "slopes": a.grad, "again": expression(a, b)}


def decompositions():
    import tensorly as tl
    from tensorly import decomposition

    tl.set_backend("pytorch")
    x = normal(5, 6, 4).double()
    return {
        "cp": tl.cp_to_tensor(decomposition.parafac(x, 3, n_iter_max=5)),
        "tucker": tl.tucker_to_tensor(decomposition.tucker(x, [2, 3, 2], n_iter_max=5)),
        "train": tl.tt_to_tensor(decomposition.tensor_train(x, [1, 3, 2, 1])),
    }


SLOW = {
    "torchdiffeq": ordinary_equations,
    "torchsde": stochastic_equations,
    "deepxde": deepxde_poisson,
    "opt_einsum": contractions,
    "tensorly": decompositions,
}
