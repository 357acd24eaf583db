"""`compile` changes nothing that a program can see."""

import copy
import random

import numpy as np
import pytest

import rillflow as flow
from rillflow import nn, optim
from tests.table.running import assert_close

pytestmark = pytest.mark.filterwarnings("error")


def pythons_state(wrap):
    class Cache(nn.Module):
        temperature, is_on = 1.0, True

        def __init__(self):
            super().__init__()
            self.position, self.memory = 0, [flow.ones(1)]
            self.register_buffer("keys", flow.zeros(4))

        def forward(self, x):
            self.keys[self.position] = x * random.random() * np.random.rand() * settings["scale"]
            self.position += 1
            return (self.keys.sum() + flow.cat(self.memory).sum() + self.is_on) / self.temperature

    random.seed(0)
    np.random.seed(0)
    function, settings, found = wrap(model := Cache()), {}, []
    for step in range(4):
        settings["scale"], model.temperature, model.is_on = step, 0.5**step, step % 2 == 0
        model.memory.append(flow.ones(1))
        found.append(function(flow.ones(())))
    return found, model.position


def hooks(wrap):
    function, seen = wrap(model := nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))), []
    function(flow.ones(2))
    model[0].register_forward_hook(lambda module, args, y: seen.append(y.detach()))
    model[1].register_full_backward_hook(lambda module, grads, _: seen.append(grads[0]))
    for x in flow.randn(3, 2):
        function(x).backward()
    return seen


def optimizer_and_schedule(wrap):
    weight = nn.Parameter(flow.ones(2))
    optimizer = optim.SGD([weight], 0.1, momentum=0.9)
    step, schedule = wrap(optimizer.step), optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(3):
        optimizer.zero_grad()
        weight.square().sum().backward()
        step()
        schedule.step()
    return weight


def views_and_second_derivatives(wrap):
    x, y = flow.zeros(4), flow.ones(1, requires_grad=True)
    wrap(lambda x: x[:2])(x).fill_(1)
    (slope,) = flow.autograd.grad(wrap(lambda y: y**3)(y), y, create_graph=True)
    return x, flow.autograd.grad(slope, y)


@pytest.mark.parametrize(
    "program", [pythons_state, hooks, optimizer_and_schedule, views_and_second_derivatives]
)
def test_a_program_runs_as_in_eager_mode(program):
    expected = program(lambda function: function)
    flow.manual_seed(0)
    assert_close(program(flow.compile), expected)


def test_modules_look_as_in_pytorch():
    layer = nn.Linear(2, 2)
    compiled = flow.compile(layer, mode="reduce-overhead")
    assert compiled._orig_mod is layer and compiled.in_features == 2
    assert list(compiled.state_dict()) == ["_orig_mod.weight", "_orig_mod.bias"]
    assert compiled and len(flow.compile(nn.Sequential(layer, layer))) == 2
    layer.compile()
    for module in compiled, layer:
        module(flow.ones(2))
        twin = copy.deepcopy(module)
        nn.init.zeros_(twin.weight)
        assert_close(twin(flow.ones(2)), layer.bias)


def test_a_compiled_module_has_its_originals_mode():
    compiled = flow.compile(model := nn.Dropout())
    model.eval()
    assert not compiled.training
    compiled.training = True
    assert model.training and not compiled.eval().training and not model.training
