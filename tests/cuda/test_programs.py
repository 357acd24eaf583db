"""Whole training programs, eager and as graphs: a GPU must follow the CPU's trajectory."""

import copy
import io

import pytest

import rillflow as flow
from rillflow import nn, optim
from rillflow.nn import functional as F
from tests.compiler.test_graph import Predict, Train
from tests.table.running import assert_close

pytestmark = pytest.mark.usefixtures("gpu")


def convnet():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2),
        nn.Flatten(), nn.Dropout(0.2), nn.Linear(16, 5),
    )  # fmt: skip
    return model, lambda: flow.randn(8, 3, 6, 6)


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
    layer.self_attn.in_proj_bias = None  # The keys' has a gradient of pure rounding error.
    model = nn.Sequential(nn.Embedding(9, 8), layer, nn.Flatten(), nn.Linear(32, 5))
    return model, lambda: flow.randint(9, (8, 4))


def eager(model, optimizer):
    def step(x, y):
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(x), y)).backward()
        optimizer.step()
        return loss

    return step


def trained(network, make_optimizer, device, stepper=eager):
    flow.manual_seed(0)
    model, inputs = network()
    optimizer = make_optimizer(model.to(device).parameters())
    step = stepper(model, optimizer)
    losses = [step(inputs().to(device), flow.randint(5, (8,)).to(device)) for _ in range(3)]
    return losses, model.state_dict()


OPTIMIZERS = {
    "sgd": lambda x: optim.SGD(x, 0.05, momentum=0.9, weight_decay=0.01),
    "adamw": lambda x: optim.AdamW(x, 0.01, amsgrad=True),
}


@pytest.mark.parametrize("stepper", [eager, Train])
@pytest.mark.parametrize(("network", "optimizer"), [(convnet, "sgd"), (transformer, "adamw")])
def test_training(network, optimizer, stepper):
    losses, state = trained(network, OPTIMIZERS[optimizer], "cuda", stepper)
    assert all(x.is_cuda for x in (*losses, *state.values()))
    assert_close((losses, state), trained(network, OPTIMIZERS[optimizer], "cpu"), tolerance=1e-3)


@pytest.mark.parametrize(
    "name", ["ASGD", "Adadelta", "Adagrad", "Adam", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop"]
)
def test_optimizers(name):
    results = [trained(convnet, getattr(optim, name), device) for device in ("cuda", "cpu")]
    assert_close(*results, tolerance=1e-3)


def test_a_checkpoint_of_the_cpu_resumes_on_the_gpu():
    model, x, y = nn.Linear(3, 2), flow.randn(4, 3), flow.tensor([0, 1, 1, 0])
    step = eager(model, optimizer := optim.Adam(model.parameters()))
    step(x, y)
    flow.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    other = nn.Linear(3, 2, device="cuda")
    resumed = optim.Adam(other.parameters())
    for part, state in zip((other, resumed), flow.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(state)
    assert_close(eager(other, resumed)(x.cuda(), y.cuda()), step(x, y))
    assert_close(other.state_dict(), model.state_dict())


def test_a_module_moves_with_its_gradients_and_keeps_its_parameters():
    model = nn.BatchNorm1d(3)
    weight = model.weight
    model(flow.randn(4, 3)).square().sum().backward()
    assert model.cuda().weight is weight
    assert weight.is_cuda and weight.grad.is_cuda and model.running_mean.is_cuda
    assert nn.utils.clip_grad_norm_(model.parameters(), 1).is_cuda
    assert model.cpu().weight.grad.is_cpu


def test_an_inference_graph_sees_new_weights():
    model, inputs = convnet()
    graph, x = Predict(there := copy.deepcopy(model.eval()).cuda()), inputs()
    for _ in range(2):
        assert_close(graph(x.cuda()), model(x))
        for each in model, there:
            each[1].running_mean.add_(1)
    assert graph.traces == 1


def test_a_graph_crosses_devices_and_writes_its_arguments():
    def function(here, there):
        old = there.clone()
        there[1:].mul_((here * 2).tanh().cuda())
        return old, there, (there.exp() + 1).cpu()

    graph = nn.Graph.trace(function)
    here, there = flow.randn(2), flow.randn(3, device="cuda")
    twin = there.clone()
    for _ in range(2):
        actual, expected = graph(here, there), function(here, twin)
        assert [x.device for x in actual] == [x.device for x in expected]
        assert_close((actual, there), (expected, twin))
