"""Lazy layers become the layers that PyTorch's become."""

import copy
import pickle

import pytest
import torch

import rillflow as flow
from rillflow import nn
from rillflow.nn.modules.lazy import LazyModuleMixin
from tests.table.running import assert_clear, assert_close

LAYERS = {
    "LazyLinear": ((3,), (2, 5, 4)),
    "LazyConv1d": ((6, 2, 1, 0, 1, 2), (2, 4, 5)),
    "LazyConv2d": ((3, (2, 1), 2), (4, 3, 5)),
    "LazyConv3d": ((3, 1, 1, 0, 1, 1, False), (1, 2, 3, 2, 2)),
    "LazyConvTranspose1d": ((6, 2, 2, 0, 1, 2), (2, 4, 5)),
    "LazyConvTranspose2d": ((3, 2), (4, 3, 5)),
    "LazyConvTranspose3d": ((3, 1), (1, 2, 3, 2, 2)),
    "LazyBatchNorm1d": ((), (5, 3)),
    "LazyBatchNorm2d": ((0.1, 0.3, False), (2, 3, 2, 2)),
    "LazyBatchNorm3d": ((0.1, 0.3, True, False), (2, 3, 2, 1, 2)),
    "LazyInstanceNorm1d": ((), (2, 3, 4)),
    "LazyInstanceNorm2d": ((), (2, 3, 4, 2)),
    "LazyInstanceNorm3d": ((0.1, 0.3, False, False), (2, 3, 2, 1, 2)),
}

each_layer = pytest.mark.parametrize("name", LAYERS)


def build(name, framework=flow):
    return getattr(framework.nn, name)(*LAYERS[name][0])


@each_layer
@pytest.mark.filterwarnings("ignore:input's size at dim")
def test_the_first_call_makes_an_ordinary_layer(name):
    ours, theirs = build(name).double(), build(name, torch).double()
    parameters, x = list(ours.parameters()), flow.randn(LAYERS[name][1], dtype=flow.float64)
    ours(x), theirs(torch.tensor(x.numpy()))
    assert type(ours) is getattr(nn, type(theirs).__name__)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_close(ours.state_dict(), theirs.state_dict(), values="Norm" in name)
    for before, after in zip(parameters, ours.parameters(), strict=True):
        assert before is after and type(after) is nn.Parameter and after.requires_grad
        assert after.abs().max() <= 1


@each_layer
def test_a_state_dict_gives_the_shapes_and_keeps_its_values(name):
    trained, fresh, x = build(name), build(name), flow.randn(LAYERS[name][1])
    trained(x)
    fresh.load_state_dict(trained.state_dict())
    assert not fresh.has_uninitialized_params()
    assert_close(fresh.eval()(x), trained.eval()(x))
    assert repr(fresh) == repr(trained)


@pytest.mark.parametrize("name", ["LazyLinear", "LazyBatchNorm1d"])
def test_copies_stay_lazy(name):
    layer, loaded = build(name), build(name)
    loaded.load_state_dict(layer.state_dict())
    for other in loaded, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert other.has_uninitialized_params()
        assert other(flow.randn(2, 3)).shape == (2, 3)
    assert isinstance(layer.weight, nn.UninitializedParameter)


def test_an_optimizer_may_come_first():
    layer = nn.LazyLinear(1, bias=False)
    optimizer = flow.optim.SGD(layer.parameters(), lr=1)
    layer(input=flow.ones(2)).backward()
    before = layer.weight.detach().clone()
    optimizer.step()
    assert_close(layer.weight, before - 1)


def test_unbatched_instance_norm_has_its_channels_first():
    layer = nn.LazyInstanceNorm1d()
    layer(flow.randn(3, 5))
    assert layer.weight.shape == (3,)


def test_a_layer_of_ones_own():
    class Scale(LazyModuleMixin, nn.Module):
        def __init__(self):
            super().__init__()
            self.factors = nn.UninitializedParameter()

        def initialize_parameters(self, x):
            self.factors.materialize(x.shape)
            nn.init.constant_(self.factors, 2)

        def forward(self, x):
            return self.factors * x

    layer = Scale()
    assert [layer(flow.ones(2)).tolist() for _ in range(2)] == [[2, 2]] * 2


@pytest.mark.parametrize(
    ("name", "input", "pattern"),
    [
        ("LazyLinear", flow.ones(()), "1 or more dimensions"),
        ("LazyLinear", [1.0], "must be a tensor"),
        ("LazyConv1d", flow.ones(3), "2 or 3 dimensions"),
        ("LazyConv1d", flow.ones(3, 5), "multiple of groups"),
        ("LazyBatchNorm1d", flow.ones(3), "2 or 3 dimensions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refused_input_leaves_the_layer_lazy(name, input, pattern):
    layer = build(name)
    with pytest.raises((RuntimeError, ValueError, TypeError), match=pattern) as error:
        layer(input)
    assert_clear(error.value)
    assert layer.has_uninitialized_params()


def test_the_first_call_takes_the_further_arguments_of_forward():
    for fw in flow, torch:
        layer = fw.nn.LazyConvTranspose2d(3, 3, stride=2)
        assert layer(fw.ones(1, 2, 4, 4), output_size=(10, 9)).shape == (1, 3, 10, 9)


@pytest.mark.parametrize(
    "use",
    [
        lambda fw, weight: weight.numel(),
        lambda fw, weight: weight.clone(),
        lambda fw, weight: fw.nn.init.normal_(weight),
        lambda fw, weight: fw.nn.init.uniform_(weight),
        lambda fw, weight: fw.nn.init.zeros_(weight),
        lambda fw, weight: fw.nn.init.constant_(weight, 1),
        lambda fw, weight: fw.nn.init.trunc_normal_(weight),
        lambda fw, weight: fw.nn.init.kaiming_normal_(weight),
    ],
)
def test_an_uninitialised_parameter_is_neither_counted_nor_initialised(use):
    for fw in flow, torch:
        with pytest.raises((ValueError, RuntimeError)):
            use(fw, fw.nn.LazyLinear(2).weight)
