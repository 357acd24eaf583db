"""What the sample table's float32 rows leave out: other dtypes, special values, odd geometry."""

import functools
import math

import numpy as np
import pytest
import torch

import rillflow as flow
from rillflow import nn
from tests.export.tools import assert_exports, by_iree, by_reference, counted
from tests.table.running import assert_close

F = nn.functional
pytestmark = pytest.mark.slow
INTEGERS = ["uint8", "int8", "int16", "int32", "int64"]


def extremes(dtype):
    limits = np.iinfo(dtype)
    return np.array([0, 1, 5, 77, -1, -6, limits.max]).astype(dtype).tolist() + [limits.min]  # noqa: RUF005


def column_and_row(framework, dtype, column, row):
    make = functools.partial(framework.tensor, dtype=getattr(framework, dtype))
    return make(column)[:, None], make(row)


def on_each(function):
    """One export serves several sets of arguments."""
    return lambda *sets: [function(*arguments) for arguments in sets]


def test_bitwise_operators_and_shifts_by_any_count_match_pytorch():
    def operators(a, b):
        return a << b, a >> b, a & b, a | b, a ^ b, ~a, a << 3, a >> 70, 1 << b

    def operands(framework, dtype):
        bits = np.iinfo(dtype).bits
        counts = np.array([0, 1, bits - 1, bits, bits + 1, 32, 64, 127, -1, -bits]).astype(dtype)
        return column_and_row(framework, dtype, extremes(dtype), counts.tolist())

    for run, dtypes in {by_iree: INTEGERS, by_reference: INTEGERS[:-1]}.items():
        ours, theirs = ([operands(x, dtype) for dtype in dtypes] for x in (flow, torch))
        assert_close(run(on_each(operators), *ours), on_each(operators)(*theirs))


def test_booleans():
    def operators(a, b):
        reduced = (a & b).sum(0), b.all(), a.amax(), F.fold(a | b, (1, 3), (1, 2))
        return a & b, a | b, a ^ b, ~a, a + b, a * b, a < b, a[[1, 0]], reduced

    assert_exports(operators, *column_and_row(flow, "bool", [False, True], [False, True]))


def test_integer_division_rounds_as_pytorch_does():
    def operators(a, b):
        return a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a.abs().clamp(0, 3) ** 3

    sets = [column_and_row(flow, x, extremes(x)[:-1], [1, 3, 100, 7]) for x in ("uint8", "int64")]
    sets.append(column_and_row(flow, "int32", [-7, 0, 6, 7], [-3, -1, 1, 2]))
    assert_exports(on_each(operators), *sets, runners=[by_iree])
    assert_exports(operators, *sets[-1], runners=[by_reference])


def test_casts():
    dtypes = [getattr(flow, x) for x in ["bool", *INTEGERS, "float16", "bfloat16", "float32"]]
    sources = [flow.tensor([0, 0.5, 1.5, 2.75, 127]).to(dtype) for dtype in dtypes]
    large = flow.tensor([-1, -(2**40) - 2**20, 2**31, 2**62]), flow.tensor([-2.75, -3e12, 2.0**31])

    def casts(sources, integers, floats, byte):
        pairs = [flow.stack([x.to(dtype) for x in sources]) for dtype in dtypes]
        return pairs, integers.float(), integers.char(), floats.long(), byte.float()

    byte = flow.tensor([200], dtype=flow.uint8)
    assert_exports(casts, sources, *large, byte, runners=[by_iree])


def test_half_precision():
    def build(dtype):
        return nn.Sequential(nn.Conv1d(2, 4, 3), nn.GELU(), nn.Linear(3, 2), nn.Softmax(1)).to(
            dtype
        )

    x = flow.randn(2, 2, 5)
    assert_exports(build(flow.float16), x.half())
    assert_exports(build(flow.bfloat16), x.bfloat16(), runners=[by_iree])


def test_norms_and_attention_in_half_precision():
    """Their squares and scores overflow unless the expansions compute in float32."""

    def layers(x):
        norms = F.layer_norm(x, [4]), F.group_norm(x, 2), F.batch_norm(x, None, None, training=True)
        attended = F.scaled_dot_product_attention(x, x, x / 300)
        return *norms, attended, F.max_pool2d(x, 2), (x.abs() * 50).mean()

    assert_exports(layers, (flow.linspace(-1, 1, 64).sin().view(2, 2, 4, 4) * 1000).half())


def test_special_values():
    names = """abs sign exp expm1 log log1p tanh sigmoid relu round trunc atan asinh
        isnan isinf signbit nan_to_num neg""".split()  # noqa: SIM905
    x = flow.tensor([0.0, -0.0, 1e-6, 0.5, 1.5, 2.5, -2.5, -1, math.inf, -math.inf, math.nan])

    def functions(x):
        tame = x.clamp(-3, 3)
        pairs = [f(tame[:, None], tame) for f in (flow.atan2, flow.maximum)]
        alone = x[-3:-1, None].expand(2, 2)
        pairs += [alone.amax(1), alone.amin(1), alone.argmax(1), alone.logsumexp(1)]
        return [getattr(x, name)().clamp(-1e3, 1e3).float() for name in names], pairs, x.argmax()

    assert_exports(functions, x)


def test_paddings():
    def padded(*inputs):
        return [
            F.pad(x, (2, 1, -1, 2, 1, 0)[: 2 * (x.ndim - 2)], mode, value)
            for x in inputs
            for mode in ("constant", "reflect", "replicate", "circular")
            for value in [1.5 if mode == "constant" else None]
        ]

    assert_exports(
        padded, *(flow.randn(2, 2, *[4] * rank) for rank in (1, 2, 3)), runners=[by_reference]
    )
    assert_exports(padded, flow.randn(2, 2, 4, 4), runners=[by_iree])
    assert counted(flow.export.tosa(nn.ConstantPad1d((1, 2), 3.0), flow.ones(2, 3)))["pad"] == 1


def test_windows_that_do_not_fit_the_image():
    layers = [
        nn.Conv2d(4, 2, 1, stride=3),
        nn.Conv2d(4, 6, (2, 3), (2, 1), (3, 0), (3, 1), groups=2),
        nn.Conv2d(4, 8, 2, padding="same", groups=4),
        nn.Conv2d(4, 1, 1, stride=20, padding=2),
        nn.ConvTranspose2d(4, 2, 3, 2, 3, 1, groups=2, dilation=2),
        nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        nn.MaxPool2d(2, 1, 1, dilation=2, return_indices=True),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
    ]
    assert_exports(lambda x: [layer(x) for layer in layers], flow.randn(2, 4, 6, 8))


def test_views_and_writes_through_them():
    def function(x):
        y = x.t().contiguous()
        y[1::2, 1:] = x[1:, ::2].t() * 2
        y.diagonal().add_(1)
        y.view(-1)[3:17:5] = 0
        y.t()[2].neg_()
        return y, y.unfold(0, 3, 2), y.t().as_strided((2, 3), (3, 2), 1), x.t().unfold(0, 2, 1)

    assert_exports(function, flow.randn(4, 6))


def test_indexing_a_column():
    def function(x, i):
        return x[1:, i, 1], x[:, 0, 0][i], x[0, :, ::2][i], x.view(-1)[::2][i], x.flip(0)[i, 1, 1]

    assert_exports(function, flow.randn(3, 4, 2), flow.tensor([2, -3]))
