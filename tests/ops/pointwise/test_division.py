"""Division in every form, and the sum that undoes broadcasting, up to third derivatives."""

import itertools
import operator
from math import inf, nan

import numpy as np
import pytest
import torch

import rillflow as flow
from tests.settings import configured
from tests.table.running import assert_close

INTEGERS = ("uint8", "int8", "int16", "int32", "int64")
FLOATS = ("float16", "bfloat16", "float32", "float64")
MODES = (None, "floor", "trunc")
SHAPES = [((2, 3), (2, 3)), ((2, 3), (3,)), ((2, 1), (1, 3)), ((), (3,)), ((2, 1, 2), ())]


def under_both(program):
    return program(flow), program(torch)


def tensor(framework, values, dtype):
    return framework.tensor(values, dtype=getattr(framework, dtype))


def variable(framework, shape, seed, dtype="float64"):
    """Values of either sign that keep away from zero."""
    rng = np.random.default_rng(seed)
    values = rng.uniform(0.5, 2, shape) * rng.choice([-1, 1], shape)
    if dtype == "complex128":
        values = values + 1j * rng.uniform(-1, 1, shape)
    return tensor(framework, np.asarray(values), dtype).requires_grad_()


def derivative_tree(framework, output, inputs, order):
    """Every mixed derivative up to an order. Each incoming gradient becomes a variable too."""
    if order == 0 or not output.requires_grad:
        return []
    incoming = variable(framework, tuple(output.shape), order, str(output.dtype).split(".")[1])
    grads = framework.autograd.grad(output, inputs, incoming, create_graph=True, allow_unused=True)
    found = []
    for x, grad in zip(inputs, grads, strict=True):
        # Whether a zero derivative is None, a constant or a node must not change the tree's shape.
        connected = 0 * x if grad is None else grad + 0 * x
        found += [connected, *derivative_tree(framework, connected, [*inputs, incoming], order - 1)]
    return found


def assert_same_derivatives(function, shapes, dtype="float64", order=3):
    def program(framework):
        inputs = [variable(framework, shape, 10 + i, dtype) for i, shape in enumerate(shapes)]
        output = function(framework, *inputs)
        return [output, *derivative_tree(framework, output, inputs, order)]

    assert_close(*under_both(program))


def through_a_view(framework, a, b):
    base = (a + 0 * b).clone()
    base.view(-1)[1:].div_(b.expand(base.shape).reshape(-1)[1:])
    return base


OF_TWO = {
    "operator": lambda f, a, b: a / b,
    "function": lambda f, a, b: f.div(a, b),
    "true_divide": lambda f, a, b: a.true_divide(b),
    "in place": lambda f, a, b: (a + 0 * b).div_(b),
    "augmented": lambda f, a, b: operator.itruediv(a + 0 * b, b),
    "then written": lambda f, a, b: (a / b).add_(1),
    "through a view": through_a_view,
    "addcdiv": lambda f, a, b: f.addcdiv(a, a, b, value=0.5),
    "floor": lambda f, a, b: a * f.div(a, b, rounding_mode="floor"),
    "trunc": lambda f, a, b: b * f.div(a, b, rounding_mode="trunc"),
    "remainder": lambda f, a, b: (a % b) ** 3,
    "fmod": lambda f, a, b: a.fmod(b) ** 3,
}
OF_ONE = {
    "by a number": lambda f, x: x / 2.5,
    "by an integer": lambda f, x: (x * x).div_(3),
    "reversed": lambda f, x: 2.5 / x,
    "reversed function": lambda f, x: f.div(3, x),
    "reciprocal": lambda f, x: x.reciprocal(),
    "reciprocal in place": lambda f, x: (x * 1).reciprocal_(),
    "by itself": lambda f, x: x.exp() / x,
    "by integers": lambda f, x: x * x / f.tensor([1, -2, 3]),
    "of integers": lambda f, x: f.tensor([1, -2, 3]) / x,
}


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_three_orders_under_broadcasting(shapes):
    assert_same_derivatives(OF_TWO["operator"], shapes)


@pytest.mark.parametrize("form", OF_TWO)
def test_three_orders_of_each_form(form):
    assert_same_derivatives(OF_TWO[form], [(2, 1), (3,)])


@pytest.mark.parametrize("form", OF_ONE)
def test_three_orders_with_one_tensor(form):
    assert_same_derivatives(OF_ONE[form], [(2, 3)])


def test_three_orders_of_complex_division():
    assert_same_derivatives(OF_TWO["operator"], [(2, 1), (3,)], "complex128")


@pytest.mark.parametrize("size", [(2, 3, 4), (3, 4), (2, 1, 4), (3, 1), (1, 1, 1), ()], ids=str)
def test_three_orders_of_undoing_a_broadcast(size):
    assert_same_derivatives(lambda f, x: (x**3).sum_to_size(size) ** 2, [(2, 3, 4)])
    assert_same_derivatives(lambda f, x: (x**3).expand(2, 3, 4) ** 2, [size])


def test_derivatives_against_the_closed_form():
    a, b = (flow.tensor(value, dtype=flow.float64, requires_grad=True) for value in (3.0, 2.0))
    derivative, found = a / b, []
    for _ in range(4):
        (derivative,) = flow.autograd.grad(derivative, b, create_graph=True)
        found.append(derivative.item())
    assert found == [-3 / 4, 6 / 8, -18 / 16, 72 / 32]


@pytest.mark.parametrize(
    "values", [(1e30, 1e25), (1e-30, 1e-25), (1.0, 0.0), (0.0, 0.0), (1.0, inf)]
)
def test_gradients_do_not_square_the_divisor(values):
    def program(framework):
        a, b = (framework.tensor(value, requires_grad=True) for value in values)
        return [grad.item() for grad in framework.autograd.grad(a / b, (a, b))]

    np.testing.assert_allclose(*under_both(program), rtol=1e-6)


def test_gradients_have_their_operands_dtypes_and_shapes():
    def program(framework):
        a, b = variable(framework, (2, 3), 0, "float16"), variable(framework, (3,), 1)
        return framework.autograd.grad((a / b).sum(), (a, b))

    assert_close(*under_both(program))


@pytest.mark.parametrize("mode", MODES)
def test_values_and_dtypes_of_every_pair(mode):
    dtypes = (*INTEGERS, *FLOATS)
    for first, second in itertools.product(dtypes, ("bool", *dtypes)):

        def program(framework, first=first, second=second):
            a = framework.tensor([[7], [-7], [0], [8]]).to(getattr(framework, first))
            b = framework.tensor([2, -2, 4, 1]).to(getattr(framework, second))
            pairs = (a, b), (a, b[0]), (a, 2), (a, 0.5), (9, b)
            return [framework.div(*pair, rounding_mode=mode) for pair in pairs]

        assert_close(*under_both(program))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("tuned", [False, True])
def test_special_values_and_signed_zeros(mode, tuned):
    values = [-inf, -3.0, -1.0, -0.0, 0.0, 0.1, 1.0, 3.0, inf, nan]

    def program(framework):
        x = framework.tensor(values)
        return framework.div(x[:, None], x, rounding_mode=mode).numpy()

    with configured(tune_small=tuned):
        ours, theirs = under_both(program)
    np.testing.assert_array_equal(ours, theirs)
    np.testing.assert_array_equal(np.signbit(ours[ours == 0]), np.signbit(theirs[ours == 0]))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_rounded_division_is_exact_at_the_limits(dtype):
    limits = np.iinfo(dtype)
    dividends = [limits.min, limits.min + 1, 0, limits.max - 1, limits.max]
    divisors = [1, 3, limits.max, *([-3, limits.min] if limits.min else [])]

    def program(framework):
        a, b = tensor(framework, dividends, dtype)[:, None], tensor(framework, divisors, dtype)
        return a // b, a % b, a.div(b, rounding_mode="trunc"), a.fmod(b)

    assert_close(*under_both(program))


@pytest.mark.parametrize("function", [operator.truediv, operator.floordiv, operator.mod])
def test_operators_in_both_orders(function):
    def program(framework):
        operands = framework.tensor([7.5, -7.5]), framework.tensor([7, -3]), 2, -2.5, np.float64(4)
        pairs = itertools.product(operands, repeat=2)
        return [function(*pair) for pair in pairs if any(map(framework.is_tensor, pair))]

    assert_close(*under_both(program))


@pytest.mark.parametrize("divisor", [1e5, flow.tensor(1e5)], ids=["number", "0-d"])
def test_half_precision_takes_a_divisor_that_it_cannot_hold(divisor):
    assert (flow.tensor([25000.0]).half() / divisor).item() == pytest.approx(0.25, rel=1e-3)


@pytest.mark.parametrize("divisor", [0, flow.tensor([1, 0])], ids=["number", "tensor"])
@pytest.mark.parametrize(
    "write",
    [
        operator.ifloordiv,
        operator.imod,
        flow.Tensor.fmod_,
        lambda x, y: x.div_(y, rounding_mode="trunc"),
    ],
)
def test_integer_division_by_zero_is_refused_before_writing(write, divisor):
    x = flow.tensor([4, 6])
    with pytest.raises(RuntimeError, match="divided by zero"):
        write(x, divisor)
    assert x.tolist() == [4, 6]


def test_nothing_can_be_divided_by_zero():
    assert (flow.zeros(0, dtype=flow.int64) // 0).shape == (0,)


@pytest.mark.parametrize(
    ("target", "divisor", "message"),
    [
        (flow.tensor([4, 6]), 2, "cannot be written into a tensor of rillflow.int64"),
        (flow.ones(2), flow.ones(3, 2), r"shape \(3, 2\) cannot be written"),
        (flow.ones(2, requires_grad=True), 2, "leaf"),
        (flow.ones(1).expand(2), 2, "expanded"),
    ],
)
def test_in_place_refusals(target, divisor, message):
    with pytest.raises(RuntimeError, match=message):
        target /= divisor


def test_an_overwritten_divisor_is_noticed():
    a, b = flow.ones(2, requires_grad=True), flow.ones(2)
    quotient = a / b
    b += 1
    with pytest.raises(RuntimeError, match=r"in.?place"):
        quotient.sum().backward()
