"""Python's operators and conversions on tensors."""

import itertools
import math
import operator

import numpy as np
import pytest
import torch

import rillflow as flow
from tests.table.running import assert_close

ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def operands(framework):
    tensors = [framework.tensor(values) for values in ([1.5, 2.0], [3, 2], 2.0, [[4], [1]])]
    return [*tensors, 2, 0.5, np.float32(2), np.int64(3)]


@pytest.mark.parametrize("name", ARITHMETIC + COMPARISONS)
def test_binary_operators(name):
    def program(framework):
        pairs = itertools.product(operands(framework), repeat=2)
        return [getattr(operator, name)(*x) for x in pairs if any(map(framework.is_tensor, x))]

    assert_close(program(flow), program(torch))


@pytest.mark.parametrize("name", ARITHMETIC)
def test_augmented_assignment_writes_in_place(name):
    def program(framework):
        targets = [framework.tensor([[1.5, 2.0], [3.0, 7.0]]) for _ in operands(framework)]
        for target, other in zip(targets, operands(framework), strict=True):
            assert getattr(operator, f"i{name}")(target, other) is target
        return targets

    assert_close(program(flow), program(torch))


def test_unary_operators_and_matmul():
    def program(framework):
        x = framework.tensor([[1.5, -2.0], [0.0, 3.0]])
        return -x, +x, abs(x), x @ x, sum(x), reversed(x), x + np.ones(2)

    assert_close(program(flow), program(torch))


@pytest.mark.parametrize("name", [*ARITHMETIC, "lt", "matmul"])
@pytest.mark.parametrize("other", [None, "1", {}])
def test_foreign_operands_are_refused(name, other):
    with pytest.raises(TypeError):
        getattr(operator, name)(flow.ones(2), other)


def test_foreign_operands_may_answer_for_themselves():
    class Unit:
        def __rmul__(self, other):
            return "measured"

    assert flow.ones(2) * Unit() == "measured"
    assert operator.eq(flow.ones(2), None) is False
    assert operator.ne(flow.ones(2), "1") is True


def test_conversions_to_numbers():
    assert (int(flow.tensor([[-2.7]])), float(flow.tensor(3))) == (-2, 3.0)
    assert (complex(flow.tensor(1j)), float(flow.tensor(2 + 0j))) == (1j, 2.0)
    assert (bool(flow.tensor([0.0])), bool(flow.tensor(math.nan))) == (False, True)
    assert ("abc"[flow.tensor(2)], list(range(flow.tensor([2])))) == ("c", [0, 1])


@pytest.mark.parametrize(
    ("convert", "values", "error"),
    [
        (bool, [1, 2], RuntimeError),
        (bool, [], RuntimeError),
        (int, [1, 2], ValueError),
        (int, math.nan, ValueError),
        (int, math.inf, OverflowError),
        (float, 1j, RuntimeError),
        (operator.index, 1.0, TypeError),
        (operator.index, [1, 2], TypeError),
        (iter, 1, TypeError),
        (lambda x: "1" in x, [1], RuntimeError),
    ],
)
def test_conversions_refuse_as_pytorchs_do(convert, values, error):
    for framework in flow, torch:
        with pytest.raises(error):
            convert(framework.tensor(values))


def test_iteration_gives_views_that_carry_gradients():
    x = flow.ones(3, 2, requires_grad=True)
    sum(i * row.sum() for i, row in enumerate(x)).backward()
    assert x.grad.tolist() == [[0, 0], [1, 1], [2, 2]]
    for row in (y := flow.zeros(2, 2)):
        row += 1
    assert y.sum() == 4


def test_membership():
    x = flow.tensor([[1, 2], [3, 4]])
    assert [item in x for item in (3, 2.0, 5, flow.tensor(4))] == [True, True, False, True]
