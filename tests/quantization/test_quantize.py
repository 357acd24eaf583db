"""`flow.quantize`, against the float model."""

import copy
import io
import pickle

import numpy as np
import pytest

import rillflow as flow
from rillflow import nn
from rillflow.quantization import Int8Embedding, Int8Linear
from tests.export.tools import assert_exports
from tests.serialization.pickles import STORED
from tests.settings import configured

F = nn.functional


class Conv1D(nn.Module):
    """Like the class of transformers."""

    __module__ = "transformers.pytorch_utils"

    def __init__(self, nf, nx):
        super().__init__()
        self.nf = nf
        self.weight, self.bias = nn.Parameter(flow.randn(nx, nf)), nn.Parameter(flow.randn(nf))

    def forward(self, x):
        return x @ self.weight + self.bias


class Tied(nn.Module):
    def __init__(self, words=21, width=70):
        super().__init__()
        self.embed = nn.Embedding(words, width)
        self.body = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width))
        self.head = nn.Linear(width, words, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.body(self.embed(ids)))


IDS = flow.tensor([[0, 20, 7], [16, 15, 3]])


def error(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return float((actual - expected).detach().float().norm() / expected.detach().float().norm())


def kinds(model):
    return [type(x) for x in (model.embed, model.body[0], model.head)]


@pytest.mark.parametrize("group_size", [4, 64, None])
def test_a_copy_is_near_the_model_and_keeps_its_ties(group_size):
    model = Tied()
    small = flow.quantize(model, group_size=group_size)
    assert kinds(model) == [nn.Embedding, nn.Linear, nn.Linear]
    assert kinds(small) == [Int8Embedding, Int8Linear, Int8Linear]
    assert small.embed.weight_levels is small.head.weight_levels
    assert 0 < error(small(IDS), model(IDS)) < 0.02
    assert flow.equal(small.embed(IDS), small.head.weight[IDS])


@pytest.mark.parametrize(
    ("exclude", "expected"),
    [
        ("head", [nn.Embedding, Int8Linear, nn.Linear]),
        (nn.Embedding, [nn.Embedding, Int8Linear, Int8Linear]),
        (["body"], [Int8Embedding, nn.Linear, Int8Linear]),
        ({"*.0", "embed"}, [nn.Embedding, nn.Linear, Int8Linear]),
    ],
)
def test_layers_are_left_out(exclude, expected):
    model = Tied()
    before = model(IDS)
    assert flow.quantize(model, exclude=exclude, inplace=True) is model
    assert kinds(model) == expected and error(model(IDS), before) < 0.02


def test_shared_layers_hooks_and_transposed_weights_carry_over():
    shared = nn.Linear(9, 9)
    model, x = nn.Sequential(Conv1D(9, 5), shared, shared).eval(), flow.randn(2, 3, 5)
    shared.register_forward_hook(lambda layer, args, y: -y)
    shared.register_buffer("calls", flow.zeros(()))
    small = flow.quantize(model)
    assert "1.calls" in small.state_dict()
    assert small[1] is small[2] and type(small[0]) is Int8Linear
    assert small[0].nf == 9 and not small[0].training
    assert error(small(x), model(x)) < 0.02 and error(small[0].weight, model[0].weight) < 0.01


def test_a_nearly_constant_column_may_meet_a_huge_input():
    layer, x = nn.Linear(64, 100, bias=False), flow.randn(8, 64)
    layer.weight.data[:, 5], x[:, 5] = 0.1 + flow.randn(100) / 2000, 300
    actual, expected = (y - y.mean(1, keepdim=True) for y in (flow.quantize(layer)(x), layer(x)))
    assert error(actual, expected) < 0.02


def test_rows_of_any_magnitude_keep_their_precision():
    for outputs in 2, 40:
        layer = nn.Linear(64, outputs)
        layer.weight.data[0] *= 1e6
        assert error(flow.quantize(layer).weight[1:], layer.weight[1:]) < 0.01


def test_code_that_reads_a_weight_gets_its_values_and_cannot_write_them(monkeypatch):
    layer, x = nn.Linear(8, 3), flow.randn(2, 8)
    small = flow.quantize(layer)
    weight = small.weight
    assert error(F.linear(x, weight, small.bias), layer(x)) < 0.01
    for read in (
        lambda w: w.T.t(), lambda w: w.data + 0, lambda w: flow.cat([w]), copy.deepcopy,
        lambda w: flow.tensor(w.numpy()), lambda w: flow.empty(3, 8).copy_(w), flow.tensor,
        lambda w: flow.tensor(np.asarray(w)), lambda w: w.double().float(), flow.as_tensor,
        lambda w: pickle.loads(pickle.dumps(w)), lambda w: flow.Tensor(w) * 1, x.new_tensor,
    ):  # fmt: skip
        assert error(read(weight), layer.weight) < 0.01
    for write in "w.zero_()", "w.data.mul_(2)", "w[0] = 1", "w += 1", "w.data = w", "init.eye_(w)":
        with pytest.raises(RuntimeError, match="cannot be written"):
            exec(write, {"w": weight, "init": nn.init})
    monkeypatch.setattr(Int8Linear, "_matrix", None)
    weight = small.weight
    assert (weight.dtype, weight.device, weight.size(1)) == (flow.float32, x.device, 8)


@pytest.mark.parametrize(
    "dtype", [flow.bfloat16, pytest.param(flow.float16, marks=pytest.mark.repetition)]
)
def test_half_precision_leaves_the_scales_alone(dtype):
    model = Tied()
    small = flow.quantize(model)
    scales = small.head.weight_scales
    assert small.to(dtype).head.weight_scales is scales and small.head.weight.dtype is dtype
    assert error(small(IDS), model.to(dtype)(IDS)) < 0.03
    assert small.body[0].bias.dtype is dtype
    assert error(flow.quantize(model)(IDS), model(IDS)) < 0.03


def test_derivatives_are_those_of_the_rounded_weights():
    small, x, v = flow.quantize(nn.Linear(70, 5)), flow.randn(3, 70), flow.randn(3, 70)
    weight = small.weight.clone()
    (grad,) = flow.autograd.grad(small(x.requires_grad_()), x, v[:, :5])
    assert error(grad, v[:, :5] @ weight) < 1e-6
    assert error(flow.func.jvp(small, (x.detach(),), (v,))[1], v @ weight.T) < 1e-6
    assert flow.equal(flow.vmap(small)(v), small(v))
    small.weight_scales.requires_grad_()
    with pytest.raises(NotImplementedError, match="no derivative"):
        small(x).sum().backward()


@flow.no_grad()
def test_plans_graphs_and_compile_give_the_same():
    small, other = flow.quantize(Tied()).eval(), flow.quantize(Tied())
    runs = small, nn.Graph.trace(small), flow.compile(small), flow.fx.symbolic_trace(small)
    for _ in range(2):
        with configured(plans=False):
            expected = small(IDS)
        for run in runs:
            assert max(error(run(IDS), expected) for _ in range(7)) < 1e-5
        small.load_state_dict(other.state_dict())


@pytest.mark.slow
@pytest.mark.repetition
def test_it_exports():
    assert_exports(flow.quantize(Tied()).eval(), IDS)


def test_it_saves_and_loads():
    small = flow.quantize(Tied())
    flow.save(small.state_dict(), file := io.BytesIO())
    state = flow.load(io.BytesIO(file.getvalue()))
    loaded = flow.quantize(Tied())
    loaded.load_state_dict(state)
    with flow.device("meta"):
        assigned = flow.quantize(Tied())
    assigned.load_state_dict(state, assign=True)
    for other in loaded, assigned, copy.deepcopy(small), pickle.loads(pickle.dumps(small)):
        assert flow.equal(other(IDS), small(IDS))
        assert other.embed.weight_levels.data_ptr() == other.head.weight_levels.data_ptr()
    for other, fault in (
        (flow.quantize(Tied(), group_size=32), "size mismatch"),
        (flow.quantize(Tied(words=22)), r"\(21, 70\) in the state dict"),
    ):
        with pytest.raises(RuntimeError, match=fault):
            other.load_state_dict(state)
    with pytest.raises(RuntimeError, match=r"must be rillflow\.float32"):
        loaded.load_state_dict(state | {"head.weight_scales": state["head.weight_scales"].half()})


def test_a_state_that_does_not_fit_changes_nothing():
    small, x = flow.quantize(nn.Linear(8, 4)), flow.randn(2, 8)
    before, other = small(x), flow.quantize(nn.Linear(8, 4)).state_dict()
    for state, fault in (
        (nn.Linear(8, 4).state_dict(), "weight is a float layer's"),
        (flow.quantize(nn.Linear(8, 5)).state_dict(), r"\(5, 8\) in the state dict"),
        (other | {"weight_scales": other["weight_scales"].half()}, "must be"),
        ({k: x for k, x in other.items() if k != "weight_scales"}, "weight_scales is missing"),
    ):
        with pytest.raises(RuntimeError, match=fault):
            small.load_state_dict(state, strict=False)
        assert flow.equal(small(x), before)
    assert len(small.load_state_dict({}, strict=False).missing_keys) == 5


def test_no_write_to_a_weight_is_lost():
    small = flow.quantize(nn.Linear(8, 4))
    for write in (
        "m.weight[0].zero_()", "m.weight.data.T.mul_(2)", "m.weight.chunk(2)[1].fill_(1)",
        "F.relu(m.weight, inplace=True)", "m.weight = flow.zeros(4, 8)",
    ):  # fmt: skip
        with pytest.raises(RuntimeError, match="cannot be written"):
            exec(write, {"m": small, "F": F, "flow": flow})
    values = small.weight.requires_grad_(False).clone()
    for row in small.weight[2], flow.Tensor(small.weight[2]), nn.Parameter(small.weight[2].clone()):
        assert flow.equal(row, values[2])
    assert small.weight.shape == (4, 8) and small.weight.max(1).values.zero_().sum() == 0


def test_added_parameters_stay_and_a_pruned_bias_is_refused():
    model = nn.Sequential(nn.Linear(8, 4))
    model[0].weight_gain = nn.Parameter(flow.ones(1))
    assert [k for k, _ in flow.quantize(model).named_parameters()] == ["0.bias", "0.weight_gain"]
    nn.utils.prune.l1_unstructured(model[0], "bias", 2)
    with pytest.raises(NotImplementedError, match="plain parameter"):
        flow.quantize(model, inplace=True)
    with pytest.raises(ValueError, match="dtype"):
        Int8Linear(4, 4, dtype=flow.int32)


def test_the_stored_file_still_loads():
    stored = flow.load(STORED / "quantized-1.pt", weights_only=False)
    for model, x, expected in stored:
        np.testing.assert_allclose(model(x).detach(), expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (1, 1)])
def test_tiny_and_empty_layers(shape):
    layer = nn.Linear(*shape)
    for x in flow.ones(2, shape[0]), flow.ones(0, shape[0]):
        np.testing.assert_allclose(flow.quantize(layer)(x), layer(x).detach(), atol=1e-6)


def test_refusals_leave_the_model_as_it_was():
    model = Tied()
    for kind, message, options in (
        (ValueError, "multiple of 4", {"group_size": 6}),
        (ValueError, "multiple of 4", {"group_size": 0}),
        (ValueError, "'haed', which names no module", {"exclude": "haed"}),
        (TypeError, "names and classes", {"exclude": [3]}),
    ):
        with pytest.raises(kind, match=message):
            flow.quantize(model, inplace=True, **options)
    model.head.weight.data[0, 0] = flow.nan
    with pytest.raises(ValueError, match="layer 'head': its weight must be finite"):
        flow.quantize(model, inplace=True)
    with pytest.raises(NotImplementedError, match="plain parameter"):
        flow.quantize(nn.Sequential(nn.utils.weight_norm(nn.Linear(2, 2))), inplace=True)
    with pytest.raises(ValueError, match="single layer"):
        flow.quantize(nn.Linear(2, 2), inplace=True)
    assert kinds(model) == [nn.Embedding, nn.Linear, nn.Linear]


@pytest.mark.parametrize("index", [-1, 21, 32])
def test_an_index_out_of_range_is_refused(index):
    with pytest.raises((IndexError, RuntimeError), match=f"from 0 to 20, got {index}"):
        flow.quantize(Tied()).embed(flow.tensor([index]))
