import threading

import pytest
import torch
import torch.utils.checkpoint
import torch.utils.flop_counter

import rillflow as flow
from rillflow.mock_torch import enable
from rillflow.utils.flop_counter import FlopCounterMode

MODELS = {
    "nn.Sequential(nn.Linear(4, 8), nn.Sequential(nn.ReLU(), nn.Linear(8, 2, False)))": (3, 5, 4),
    "nn.Sequential(nn.Conv2d(2, 4, 3, 2, 1), nn.ConvTranspose2d(4, 3, 2, 2))": (2, 2, 8, 8),
    "nn.Conv1d(2, 4, 3, dilation=2).bfloat16()": (2, 2, 9),
    "nn.Linear(4, 3, device='meta')": (5, 4),
}


def counts(fw, model, shape, backward=True, call=lambda model, x: model(x)):
    model = eval(model, {"nn": fw.nn})
    x = next(model.parameters()).new_ones(shape).requires_grad_()
    with fw.utils.flop_counter.FlopCounterMode(display=False) as counter:
        for _ in range(6):  # Later calls would have plans.
            y = call(model, x * 1)
            if backward:
                y.sum().backward()
    found = counter.get_flop_counts()
    return {path: {str(op): n for op, n in ops.items()} for path, ops in found.items()}


def totals(found):
    return {path: sum(ops.values()) for path, ops in found.items()}


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(("model", "shape"), MODELS.items())
def test_counts_match_pytorch(model, shape, backward):
    assert counts(flow, model, shape, backward) == counts(torch, model, shape, backward)


def test_attention_counts_as_its_products():
    case = "nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)", (5, 3, 8)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = totals(counts(torch, *case))
    # PyTorch charges a dropout that returns its input with much of the backward pass.
    assert totals(counts(flow, *case)) == {x: n for x, n in expected.items() if "dropout" not in x}


@pytest.mark.parametrize("layer", ["nn.GRU(4, 6)", "nn.LSTM(4, 6).double()"])
def test_recurrent_layers_count_every_step(layer):
    case = layer, (5, 3, 4), False, lambda model, x: model(x)[0]
    assert totals(counts(flow, *case)) == totals(counts(torch, *case))


def test_a_grouped_convolutions_gradients_each_cost_as_much_as_it_does():
    found = counts(flow, "nn.Conv2d(4, 6, 3, groups=2)", (1, 4, 5, 5))["Global"]
    forward = 6 * 2 * (6 * 3 * 3) * (2 * 3 * 3)
    assert found == {"aten.convolution": forward, "aten.convolution_backward": 2 * forward}


def test_compiled_mapped_and_recomputed_modules_are_counted():
    case = "nn.Sequential(nn.Linear(4, 8), nn.Tanh())", (3, 5, 4), True
    plain = totals(counts(flow, *case))
    assert totals(counts(flow, *case, flow.compile(lambda model, x: model(x)))) == plain
    assert (
        totals(counts(flow, *case, lambda model, x: flow.vmap(model)(x)))["Global"]
        == plain["Global"]
    )
    again = counts(flow, *case, lambda *x: flow.utils.checkpoint.checkpoint(*x, use_reentrant=True))
    assert totals(again) == {path: count * 4 // 3 for path, count in plain.items()}


def test_counters_nest_and_see_only_their_thread(capsys):
    x = flow.ones(10, 10)
    with FlopCounterMode() as outer, flow.profiler.profile() as profile:
        with FlopCounterMode(display=False) as inner:
            x @ x
        (other := threading.Thread(target=lambda: x @ x)).start(), other.join()
        x @ x
    x @ x
    assert (inner.get_total_flops(), outer.get_total_flops()) == (2000, 4000)
    assert sum(event.name == "matmul" for event in profile.events()) == 3
    assert capsys.readouterr().out.splitlines()[1].split() == ["Global", "4000.000", "100.00%"]
    with enable():
        assert inner.get_flop_counts()["Global"][flow.ops.aten.mm] == 2000


def test_what_cannot_be_counted_is_refused():
    class Squaring(flow.nn.Graph):
        def build(self, x):
            return x @ x

    with pytest.raises(NotImplementedError, match="graph"), FlopCounterMode(display=False):
        Squaring()(flow.ones(2, 2))
    with pytest.raises(NotImplementedError, match="custom_mapping"):
        FlopCounterMode(custom_mapping={"aten.mm": len})
