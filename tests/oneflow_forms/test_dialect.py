"""What OneFlow's dialect takes or reads otherwise, and PyTorch's does not."""

import copy

import numpy as np
import pytest

import rillflow as flow
from rillflow import nn
from rillflow._core import dialect


def evaluated(package, expression):
    x = flow.tensor([[1.0, -2.0, 4.0], [0.5, 3.0, -1.0]], requires_grad=True)
    names = globals() | {
        "F": nn.functional,
        "lr_scheduler": flow.optim.lr_scheduler,
        "x": x,
        "y": x.detach().flip(0),
        "labels": flow.tensor([2, 0]),
        "mask": flow.tensor([True, False, True]),
        "z": flow.complex(x, 2 * x),
    }
    with dialect.selected(package):
        for _ in range(8):  # Far enough for a plan.
            result = eval(expression, names)
    return result.tolist() if isinstance(result, flow.Tensor) else result


def loaded(array, **options):
    layer = nn.Linear(3, 2, bias=False)
    layer.load_state_dict({"weight": array}, **options)
    return layer.weight


def rates(schedule, count=4):
    return [(schedule.get_last_lr()[0], schedule.step())[0] for _ in range(count)]


def fresh():
    return flow.optim.SGD([flow.ones(1, requires_grad=True)], lr=1.0)


@pytest.mark.parametrize(
    ("oneflow", "same"),
    [
        ("F.cross_entropy(x, labels.int())", "F.cross_entropy(x, labels)"),
        ("nn.NLLLoss()(x, labels.short())", "F.nll_loss(x, labels)"),
        ("F.one_hot(labels.int(), 3)", "F.one_hot(labels, 3)"),
        ("flow.where(mask.int() * 2, x, y)", "flow.where(mask, x, y)"),
        ("flow.where(mask, x=x, y=y)", "flow.where(mask, x, y)"),
        ("x.masked_fill(mask.float() / 2, 7)", "x.masked_fill(mask, 7)"),
        ("x.masked_select(mask.char())", "x.masked_select(mask)"),
        ("1 - mask", "1 - mask.long()"),
        ("x - mask", "x - mask.float()"),
        ("mask.logical_xor(2.5)", "~mask"),
        ("x.copy_(y.numpy().astype('float64'))", "y"),
        ("loaded(y.numpy())", "y"),
        ("loaded(y.numpy(), assign=True)", "y"),
        ("copy.deepcopy(x * 2).add_(1)", "x * 2 + 1"),
        ("flow.autograd.grad((z * 1j).sum(), z)[0]", "flow.full_like(z, -1j)"),
        ("z.real() + z.imag() + z.imag", "5 * x"),
        ("mask.nonzero(True)[0]", "[0, 2]"),
        ("F.leaky_relu(x, alpha=0.5)", "F.leaky_relu(x, 0.5)"),
        ("F.avg_pool1d(x, 3, divisor_override=0)", "F.avg_pool1d(x, 3)"),
        ("flow.optim.SGD([]).param_groups[0]['params']", "[]"),
        ("flow.optim.SGD([x], nesterov=True).defaults['nesterov']", "True"),
        ("flow.optim.SGD([x], 1, 0, 0, 0, False, True).defaults['maximize']", "True"),
        ("flow.optim.Adam([x]).param_groups[0].parameters[0]", "x"),
        ("flow.Generator('auto').device", "flow.device('cpu')"),
        ("flow.pad(x, (1, 0))", "F.pad(x, (1, 0))"),
        ("flow._C.relu(x)", "x.relu()"),
    ],
)
def test_oneflow_takes_what_pytorch_refuses(oneflow, same):
    assert evaluated("oneflow", oneflow) == evaluated("torch", same)
    with pytest.raises((RuntimeError, TypeError, ValueError, AttributeError)):
        evaluated("torch", oneflow)


@pytest.mark.parametrize(
    ("call", "oneflow"),
    [
        ("nn.L1Loss('sum')(x, y)", "(x - y).abs().sum()"),
        ("nn.SmoothL1Loss('sum', 2)(x, y)", "F.smooth_l1_loss(x, y, reduction='sum', beta=2)"),
        ("nn.KLDivLoss('sum', True)(x, y)", "F.kl_div(x, y, reduction='sum', log_target=True)"),
        ("nn.CrossEntropyLoss(None, 2)(x, labels)", "F.cross_entropy(x, labels, ignore_index=2)"),
        ("nn.NLLLoss(None, 2)(x, labels)", "-0.5"),
        ("nn.BCELoss(None, 'none').reduction", "'none'"),
        ("nn.BCEWithLogitsLoss(None, 'sum').reduction", "'sum'"),
        ("nn.MarginRankingLoss(1, 'sum').reduction", "'sum'"),
        ("F.mse_loss(x, y, 'none')", "(x - y) ** 2"),
        ("F.cross_entropy(x, labels, None, 2)", "F.cross_entropy(x, labels, ignore_index=2)"),
        ("F.kl_div(x, y, True, 'sum')", "F.kl_div(x, y, reduction='sum', log_target=True)"),
        ("F.max_pool1d(x, 2, 2, 0, 1, False, True)", "[[1, 4], [3, -1]]"),
        ("F.gumbel_softmax(x * 1e4, 1, 0, True)", "[[1, 0, 1], [0, 1, 0]]"),
        ("flow.allclose(x + 0.75, x, 1.0, 0.0)", "True"),
        ("flow.optim.AdamW([x]).defaults['weight_decay']", "0"),
        ("flow.optim.RMSprop([x]).defaults['lr']", "1e-3"),
        ("flow.optim.Adagrad([x]).defaults['lr']", "1e-3"),
        ("flow.optim.LBFGS([x]).defaults['lr']", "1e-3"),
        ("rates(lr_scheduler.PolynomialLR(fresh(), 2, 0.5))", "[1, 0.75, 0.5, 0.5]"),
        (
            "rates(lr_scheduler.SequentialLR(o := fresh(),"
            " [lr_scheduler.ConstantLR(o, 1), lr_scheduler.ExponentialLR(o, 0.5)], [2]))",
            "[1, 1, 0.25, 0.125]",
        ),
    ],
)
def test_one_call_has_another_meaning_in_each(call, oneflow):
    expected = evaluated("torch", oneflow)
    assert evaluated("oneflow", call) == expected
    assert repr(evaluated("torch", call)) == repr(evaluated("rillflow", call)) or "gumbel" in call
    assert evaluated("torch", call) != expected


def test_given_arguments_beat_oneflows_defaults_and_errors_keep_their_cause():
    assert evaluated("oneflow", "flow.optim.RMSprop([x], 0.5).defaults['lr']") == 0.5
    assert (
        evaluated("oneflow", "flow.optim.AdamW([x], weight_decay=2).defaults['weight_decay']") == 2
    )
    assert evaluated("oneflow", "nn.L1Loss(None, None, 'sum').reduction") == "sum"
    with pytest.raises(TypeError, match="mse_loss: reduction was given twice"):
        evaluated("oneflow", "F.mse_loss(x, y, 'sum', reduction='none')")
    with pytest.raises(RuntimeError, match="softshrink: lambd must not be negative"):
        evaluated("oneflow", "F.softshrink(x, alpha=-1)")
    with pytest.raises(RuntimeError, match="booleans cannot be subtracted"):
        evaluated("oneflow", "mask - mask")


def test_groups_stay_oneflows_through_a_state_dict_which_stays_plain():
    with dialect.selected("oneflow"):
        optimizer = fresh()
        assert type(optimizer.state_dict()["param_groups"][0]) is dict
        optimizer.load_state_dict(optimizer.state_dict())
        assert copy.deepcopy(optimizer).param_groups[0].parameters[0].tolist() == [1]


def test_a_part_that_can_be_called_is_saved_and_shown_as_a_plain_tensor(tmp_path):
    with dialect.selected("oneflow"):
        part = flow.tensor([1 + 2j]).imag
        assert repr(part) == "tensor([2.])"
        flow.save(part, tmp_path / "part")
    assert repr(flow.load(tmp_path / "part")) == "tensor([2.])"


def test_arrays_fill_global_tensors():
    layer = nn.Linear(2, 1).to_global(flow.placement("cpu", [0]), flow.sbp.split(0))
    with dialect.selected("oneflow"):
        layer.load_state_dict({"weight": np.ones((1, 2)), "bias": np.zeros(1)})
        layer.bias.copy_(np.full(1, 3))
    assert [x.tolist() for x in layer.parameters()] == [[[1, 1]], [3]]


def network():
    return nn.Sequential(
        nn.Conv2d(3, 4, (3, 2), padding=1, padding_mode="reflect"),
        nn.BatchNorm2d(4),
        nn.MaxPool2d(2),
        nn.LazyConv2d(6, 1, groups=2),
        nn.FusedBatchNorm2d(6),
        nn.AvgPool2d(2, 1),
        nn.AdaptiveMaxPool2d(2),
        nn.AdaptiveAvgPool2d((1, 2)),
    ).double()


def test_layers_that_are_built_under_the_variable_take_channels_last(monkeypatch):
    x, usual = flow.randn(2, 3, 8, 7, dtype=flow.float64), network()
    with monkeypatch.context() as patch:
        patch.setenv("ONEFLOW_ENABLE_NHWC", "1")
        last = network()
        with dialect.selected("torch"):
            assert network()[0].weight.shape == usual[0].weight.shape
    usual(x), last(x.movedim(1, -1))

    def moved(tensor):
        return tensor.movedim(1, -1) if tensor.ndim == 4 else tensor

    last.load_state_dict({name: moved(value) for name, value in usual.state_dict().items()})
    expected, actual = usual(x), last(moved(x))
    assert actual.is_contiguous()
    expected.square().sum().backward(), actual.square().sum().backward()
    pairs = [(actual, expected), *zip(last.buffers(), usual.buffers(), strict=True)]
    pairs += [(a.grad, b.grad) for a, b in zip(last.parameters(), usual.parameters(), strict=True)]
    for ours, theirs in pairs:
        flow.testing.assert_close(ours, moved(theirs))


def test_initialisers_find_the_fans_of_a_weight_with_its_channels_last(monkeypatch):
    def std(**options):
        return nn.init.kaiming_normal_(flow.empty(50, 2, 2, 100), mode="fan_out", **options).std()

    assert std(data_format="NHWC").item() == pytest.approx(0.1, rel=0.05)
    assert std().item() == pytest.approx(0.02**0.5 / 10, rel=0.05)
    monkeypatch.setenv("ONEFLOW_ENABLE_NHWC", "1")
    assert std().item() == pytest.approx(0.1, rel=0.05)
