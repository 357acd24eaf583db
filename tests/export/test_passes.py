"""Each pass alone, on functions written in the TOSA IR; and what they leave of whole exports."""

import collections

import numpy as np
import pytest

import rillflow as flow
from rillflow import nn
from rillflow.export._tosa.arithmetic import Term, reduce, select
from rillflow.export._tosa.ir import Sizes, Value, constant, filled, in_order
from rillflow.export._tosa.movement import concat, narrow, pad, reshape, transpose
from rillflow.export._tosa.passes.biases import absorb_biases
from rillflow.export._tosa.passes.broadcasting import make_broadcastable
from rillflow.export._tosa.passes.checks import extract_checks
from rillflow.export._tosa.passes.narrowing import narrow_int64
from rillflow.export._tosa.passes.transposes import cancel_transposes
from tests.export.tools import counted

FIRST, LAST = (0, 3, 1, 2), (0, 2, 3, 1)


def argument(*shape, dtype=flow.float32):
    return Value("argument", shape, dtype)


def add(a, b):
    return (Term(a) + Term(b)).value


def ops(results):
    return collections.Counter(x.op for x in in_order(results) if x.operands)


class TestMakeBroadcastable:
    def test_equal_ranks_get_no_reshape(self):
        assert ops(make_broadcastable([add(argument(4, 1), argument(1, 3))])) == {"add": 1}

    @pytest.mark.parametrize("order", [1, -1])
    def test_only_the_lower_rank_is_reshaped(self, order):
        low, high = argument(3), argument(2, 4, 3)
        (result,) = make_broadcastable([add(*[low, high][::order])])
        raised, same = result.operands[::order]
        assert (raised.op, raised.shape, raised.operands) == ("reshape", (1, 1, 3), (low,))
        assert same is high

    def test_a_constant_is_reshaped_at_once(self):
        (result,) = make_broadcastable([add(argument(2, 3), constant(np.float32([1, 2, 3])))])
        assert ops([result]) == {"add": 1}
        assert result.operands[1].array.tolist() == [[1, 2, 3]]

    def test_it_merges_with_an_earlier_reshape(self):
        for source, reshapes in [(argument(2, 3), 1), (argument(1, 6), 0)]:
            results = make_broadcastable([add(argument(5, 6), reshape(source, (6,)))])
            assert ops(results)["reshape"] == reshapes

    def test_three_operands(self):
        terms = map(Term, [argument(3, dtype=flow.bool), argument(), argument(2, 3)])
        (result,) = make_broadcastable([select(*terms).value])
        assert [x.shape for x in result.operands] == [(1, 3), (1, 1), (2, 3)]


class TestCancelTransposes:
    def test_neighbours_cancel_or_merge(self):
        x = argument(2, 3, 4, 5)
        assert cancel_transposes([transpose(transpose(x, FIRST), LAST)]) == [x]
        (merged,) = cancel_transposes([transpose(transpose(x, FIRST), (1, 0, 2, 3))])
        assert (merged.operands, merged.attrs["perms"]) == ((x,), (3, 0, 1, 2))

    def test_they_cancel_across_operators_that_take_any_order(self):
        y = transpose(argument(2, 3, 4, 5), FIRST)
        y = add(add(y, filled((1, 5, 1, 1), 1, flow.float32)), argument(2, 5, 1, 1))
        y = pad(concat([y, narrow(y, 1, 1, 2)], 1), [(0, 0), (0, 0), (1, 2), (0, 0)])
        (result,) = cancel_transposes([transpose(reduce("sum", y, [3]), LAST)])
        assert "transpose" not in ops([result])
        assert (result.shape, result.attrs) == ((2, 6, 1, 7), {"axis": 2})
        assert result.operands[0].settings[0] == Sizes((0, 0, 1, 2, 0, 0, 0, 0))

    def test_none_is_added(self):
        y = transpose(argument(2, 3, 4, 5), FIRST)
        assert ops(cancel_transposes([add(y, argument(2, 5, 3, 4))]))["transpose"] == 1
        assert ops(cancel_transposes([add(y, y), reduce("sum", y, [1]), y]))["transpose"] == 1


def test_a_bias_is_absorbed_unless_the_convolution_has_other_users():
    operands = (
        argument(1, 2, 2, 1),
        filled((2, 1, 1, 1), 1, flow.float32),
        constant(np.ones(2, "f")),
    )
    conv = Value("conv2d", (1, 2, 2, 2), flow.float32, operands)
    biased = add(conv, constant(np.float32([[[[1, 2]]]])))
    (result,) = absorb_biases([biased])
    assert (result.op, result.operands[2].array.tolist()) == ("conv2d", [2, 3])
    assert ops(absorb_biases([biased, conv])) == {"conv2d": 1, "add": 1}


def test_narrowing_drops_casts():
    result = add(argument(2, dtype=flow.int32), constant([1, -(2**31)]))
    narrowed, _ = extract_checks(narrow_int64([result]))
    assert (ops([result]), ops(narrowed)) == ({"add": 1, "cast": 1}, {"add": 1})
    assert narrowed[0].operands[1].array.tolist() == [1, -(2**31)]


@pytest.mark.parametrize(
    ("function", "op", "count"),
    [
        (lambda x: x / 8, "mul", 1),
        (nn.SiLU(), "mul", 2),
        (nn.Softmax(1), "mul", 1),
        (lambda x: x * x * 3, "select", 0),
        (lambda x: nn.functional.max_pool1d(x.relu(), 2), "max_pool2d", 1),
    ],
)
def test_exactness_costs_nothing_where_it_changes_nothing(function, op, count):
    assert counted(flow.export.tosa(function, flow.rand(2, 4)))[op] == count


@pytest.mark.parametrize(
    ("function", "shapes", "reshapes"),
    [
        (lambda a, b: a + b, [(2, 3), (2, 1)], 0),
        (lambda a, b: a * b, [(2, 4, 3), (3,)], 1),
        (lambda a, b: (b - a) * b, [(2, 3), ()], 1),
        (lambda a: a[:, 1:].t() + 1, [(2, 3)], 0),
        (lambda a: a * 2 + flow.arange(3.0), [(2, 3)], 0),
        (lambda a, b: a + b.view(2, 3).flatten(), [(4, 6), (3, 2)], 1),
        (lambda a: a.view(6).view(3, 2).clone().view(2, 3) + 1, [(2, 3)], 0),
        (lambda a, b, c: flow.where(a > 0, b, c), [(3,), (2, 3), (4, 2, 3)], 2),
    ],
)
def test_reshapes_in_an_export(function, shapes, reshapes):
    assert counted(flow.export.tosa(function, *map(flow.rand, shapes)))["reshape"] == reshapes


def test_residual_blocks_convert_at_their_ends_only():
    convs = [nn.Conv2d(3, 3, 3, padding=1, padding_mode=x) for x in ("zeros", "reflect", "zeros")]

    def blocks(x):
        for conv in convs:
            x = (x + conv(x)).relu()
        return x

    assert counted(flow.export.tosa(blocks, flow.rand(2, 3, 5, 5)))["transpose"] == 2
