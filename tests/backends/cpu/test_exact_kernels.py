"""In a plan, exact kernels give NumPy's bits and its errors, and stay inside their arrays."""

import functools
import itertools
import math

import numpy as np
import pytest

import rillflow as flow
from rillflow._backends.cpu.exact import programs
from rillflow._backends.cpu.runtime import allocator
from rillflow._core.dispatch.primitive import PRIMITIVES
from rillflow.nn import functional as F
from tests.backends.guarded import between_guards, guarded_memory
from tests.core.dispatch.plans import facts, planning_at_once
from tests.settings import configured

SPECIAL = {
    "f": [0.0, -0.0, 1.0, -1.0, 0.1, 2.5, -3.5, 1e-42, 3e38, math.inf, -math.inf, math.nan],
    "i": [0, 1, -1, 2, -7, 100, 2**31 - 1, -(2**31), 2**53 + 2**29 + 1, 2**63 - 1, -(2**63)],
    "u": [0, 1, 2, 127, 128, 255],
    "b": [False, True],
}
NUMBERS = [
    0, 3, -1, True, 300, 0.1, -0.0, 2.5, 1e39, math.inf, 2**40, 2**53 + 2**29 + 1, 2**63, 2**64,
    10**400,
]  # fmt: skip
DTYPES = "float32", "float64", "int64", "int32", "uint8", "bool"


def special(dtype, *shape, seed=0):
    values = np.array(SPECIAL[np.dtype(dtype).kind]).astype(dtype)
    return np.random.default_rng(seed).choice(values, shape)


def outcome(function, arrays, at_end):
    """The result or the error, and then the operands, which lie beside a guard page."""
    tensors = []
    for array in arrays:
        (guarded := between_guards(array.shape, array.dtype, at_end=at_end))[...] = array
        tensors.append(flow.from_numpy(guarded))
        tensors[-1]._storage.exported = False  # Or a write to one would get no plan.
    try:
        result = facts(function(*tensors))
    except (RuntimeError, IndexError, OverflowError, TypeError, ValueError) as error:
        result = type(error), str(error)
    return result, facts(tensors)


def assert_exact(cases):
    """For (function, *arrays) cases. Gives the primitives that ran on exact kernels."""
    names, specialize = set(), programs.specialize

    def noting(call, *arguments):
        if kernel := specialize(call, *arguments):
            names.add(call.primitive.name)
        return kernel

    with configured(plans=False, jit=True):
        expected = [outcome(function, arrays, False) for function, *arrays in cases]
    for at_end in False, True:
        with pytest.MonkeyPatch.context() as patch, guarded_memory(at_end), planning_at_once():
            patch.setattr(programs, "specialize", noting)
            for i, (function, *arrays) in enumerate(cases):
                for _ in range(2):
                    assert outcome(function, arrays, at_end) == expected[i], (i, arrays)
    return names


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "int32", "bool"])
def test_formulas_on_every_pair_of_special_values(dtype, full):
    values = np.array(SPECIAL[np.dtype(dtype).kind]).astype(dtype)
    a, b = np.array(list(itertools.product(values, repeat=2))).T.copy()
    names = ["add", "mul", "div", "abs", "neg", "lt", "eq", "maximum", "bitwise_and", "round"]
    chosen = [
        primitive
        for primitive in PRIMITIVES.values()
        if primitive.formula and not primitive.formula.__code__.co_kwonlyargcount
        if primitive.name in names or (full and len(primitive.operand_names) <= 3)
        if "float" in dtype or not primitive.name.endswith("_backward")
    ]

    def operands(primitive):
        pairs = zip(primitive.operand_names, (a, b, a[::-1]), strict=False)
        return [x > 0 if name == "mask" else x for name, x in pairs]

    assert {"add", "eq"} <= assert_exact([(x, *operands(x)) for x in chosen])


@pytest.mark.parametrize("dtype", DTYPES)
def test_numbers_that_fit_and_that_do_not(dtype):
    """A primitive's plan serves every number of one type."""
    x = special(dtype, 19)
    steps = [
        lambda x, n: PRIMITIVES["add"](x, n),
        lambda x, n: PRIMITIVES["ge"](x, n),
        lambda x, n: [PRIMITIVES[name](x, n) for name in ("floor_divide", "trunc_divide")],
        lambda x, n: PRIMITIVES["remainder"](x, n, out=x),
        lambda x, n: PRIMITIVES["mul"](x, n, out=x),
        lambda x, n: PRIMITIVES["assign"](x, n, out=x),
    ]
    cases = [(lambda x, f=f, n=n: f(x, n), x) for f in steps for n in NUMBERS]
    assert "assign" in assert_exact(cases)


@pytest.mark.parametrize("dtype", DTYPES)
def test_movement(dtype):
    x = special(dtype, 2, 3, 19)
    functions = [
        lambda x: flow.cat([x, x[..., :2], x.flip(0, 2)], -1),
        lambda x: flow.stack([x[0].T, x[1].T], 1),
        lambda x: PRIMITIVES["pad"](x, widths=((0, 0), (1, 2), (2, 1)), mode="reflect"),
        lambda x: (x.new_full((5,), 1), x.new_zeros(()), flow.arange(19)),
        lambda x: x[:, 1].copy_(x.new_ones(19)),
        lambda x: [x.to(getattr(flow, other)) for other in DTYPES],
    ]
    names = assert_exact([(function, x) for function in functions])
    assert {"cat", "flip", "pad", "full", "iota", "assign", "copy"} <= names


def test_half_precision_is_moved_with_its_bits():
    def moves(bits, index):
        x = bits.view(flow.bfloat16)
        return flow.cat([x, x.flip(0)]), x[index], x.index_put((index,), x[:2])

    bits = np.array([0x7F81, 0xFFC1, 0x8000, 1], np.uint16).view(np.int16)
    assert {"cat", "flip", "index", "index_put"} <= assert_exact([(moves, bits, np.array([3, 1]))])


def test_a_float32_kernel_and_its_conversions_are_one_program(rng):
    def products(*arrays):
        x, y = (z.bfloat16() for z in arrays)
        return x @ y.T, F.linear(x[:1].expand(3, -1), y, y[:, 0]), F.max_pool1d(x, 2)

    assert_exact([(products, *rng.standard_normal((2, 5, 19), np.float32))])


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_positions_that_repeat_or_stray(dtype, rng):
    x, source = (100 * rng.standard_normal((2, 5, 19))).astype(dtype)
    functions = [
        lambda x, source, i: (x[i[0]], x[i[0], i[1]], x.T[:, i]),
        lambda x, source, i: x.gather(1, i),
        lambda x, source, i: F.embedding(i.T, x),
        lambda x, source, i: x.scatter_add(0, i, source),
        lambda x, source, i: x.scatter_(1, i, source),
        lambda x, source, i: x.index_add_(0, i[:, 0], source),
        lambda x, source, i: x.index_put_((i[:, 0],), x),
        lambda x, source, i: x.index_put((i, i), source[:, :7], accumulate=True),
        lambda x, source, i: x.index_put((i.T, i.T), source[:, :7].T),
        lambda x, source, i: x.nonzero(),
    ]
    indices = [rng.integers(0, 5, (5, 7)) for _ in range(5)]
    for index, stray in zip(indices[1:], (-1, 19, -20, 2**62), strict=True):
        index[-1], index[0, -1] = stray, stray
    names = assert_exact([(f, x, source, index) for f in functions for index in indices])
    assert {"index", "gather", "embedding", "scatter", "index_put", "nonzero"} <= names


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "bool"])
def test_orders_and_reductions_with_ties(dtype):
    functions = [
        lambda x: [x.sort(dim, descending) for dim in (0, 2) for descending in (False, True)],
        lambda x: [x.topk(k, 2, largest) for k in (1, 5, 19) for largest in (False, True)],
        lambda x: [f(x, dim) for f in (flow.argmax, flow.argmin) for dim in (None, 0, 2)],
        lambda x: [(x > 0).sum(dim) for dim in (0, 2, (0, 2), None)],
        lambda x: [(x > 0).any(dim) for dim in (0, 2)],
        lambda x: [f(x.long().mT, 1) for f in (flow.amax, flow.amin, flow.sum)],
        lambda x: [x.nan_to_num(0, 9, -9).cumsum(dim) for dim in (0, 2)],
        lambda x: [x.nan_to_num(0, 9, -9).cumprod(dim) for dim in (0, 2)],
        lambda x: [x.kthvalue(k, dim) for k, dim in ((1, 0), (3, 0), (10, 2), (19, 2))],
        lambda x: [f(x, dim) for f in (flow.cummax, flow.cummin) for dim in (0, 2)],
        lambda x: [flow.searchsorted(row, x) for row in (x[0, 0], x[0, 0].sort().values)],
        lambda x: flow.searchsorted(x[0, 0].nan_to_num().sort().values, x, right=True),
        lambda x: [flow.searchsorted(x, x[..., :4], right=right) for right in (False, True)],
    ]
    arrays = [special(dtype, 3, 2, 19, seed=seed) for seed in range(3)]
    names = assert_exact([(function, x) for function in functions for x in arrays])
    assert {"argsort", "sum", "any", "extreme", "cumsum", "cumprod"} <= names


@pytest.mark.parametrize("summed_in", [flow.float32, flow.float64])
def test_cumulative_shares(summed_in, rng):
    weights = rng.random((6, 3, 19), np.float32)
    weights[:, 1, 0] = -0.0, -1.0, math.nan, math.inf, 3e38, 1.0
    weights[4, 1, 1], weights[5, 2] = 3e38, 0.0
    shares = functools.partial(PRIMITIVES["cumulative_shares"], summed_in=summed_in)
    cases = [(shares, x.astype(dtype)) for x in weights for dtype in ("float32", "float64")]
    assert "cumulative_shares" in assert_exact(cases)


def test_the_negative_log_likelihood(rng):
    def loss(x, labels, reduction):
        result = F.nll_loss(x.requires_grad_(), labels, ignore_index=2, reduction=reduction)
        return result, flow.autograd.grad(result, x, x[0, 0].detach())

    x = (rng.standard_normal((40, 7)) * 10.0 ** rng.integers(-9, 9, (40, 7))).astype("float32")
    labels = [rng.integers(0, 7, 40), np.full(40, 2), np.full(40, 7), np.full(40, -1)]
    cases = [(lambda *xs, r=r: loss(*xs, r), x, y) for r in ("mean", "sum") for y in labels]
    cases += [(lambda x, y: F.nll_loss(x, y, reduction="none"), x, y) for y in labels]
    assert {"nll", "nll_backward", "class_indices"} <= assert_exact(cases)


def test_an_error_in_allocating_is_not_taken_for_a_kernel_that_declines(monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    x = flow.arange(9000)
    with planning_at_once():
        monkeypatch.setattr(allocator, "maker", lambda *layout: interrupt)
        x.flip(0)
        with pytest.raises(KeyboardInterrupt):
            x.flip(0)
