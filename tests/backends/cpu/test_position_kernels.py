"""The kernels that take positions or find them, against the array kernels, between guard pages."""

import numpy as np
import pytest

import rillflow as flow
from rillflow._backends.cpu.registry import LARGE
from tests.backends.cpu.test_dtype_kernels import (
    EDGES,
    check_exactly,
    shape_and_order,
    some,
    values,
)
from tests.backends.guarded import awkward, check_kernels, normal, seeds
from tests.settings import configured


@seeds(4)
@some([flow.float32, flow.int64, flow.bfloat16])
def test_gather_and_scatter(rng, dtype):
    (shape, order), dim = shape_and_order(rng, int(rng.choice([1, 331]))), int(rng.integers(3))
    picked = [n + 2 if d == dim else max(n - 1, 1) for d, n in enumerate(shape)]
    index = rng.integers(shape[dim], size=picked).astype(rng.choice(["i4", "i8"]))

    def moves(x, index, source):
        return (
            x.gather(dim, index),
            x.scatter(dim, index, source),
            x.scatter_add(dim, index, source),
        )

    check_exactly(
        moves, values(rng, dtype, *shape), index, values(rng, dtype, *picked), order=order
    )


@seeds(4)
@some([flow.float32, flow.int64, flow.bool])
def test_subscripts(rng, dtype):
    shape, order = shape_and_order(rng, int(rng.choice([1, 331])))
    i, j = (rng.integers(-n, n, size) for n, size in zip(shape, [(5, 1), (7,)], strict=False))

    def moves(x, i, j):
        read = x[i], x[i, j], x[:, j], x[..., j % shape[2]], x[i[0, 0], j]
        filled = x.clone()
        filled[:, j] = x[0, 0]
        return *read, filled, x.index_put((i, j), x[i, j].flip(0), accumulate=True)

    check_exactly(moves, values(rng, dtype, *shape), i, j, order=order)


def test_a_scatter_may_read_what_it_writes():
    x = flow.tensor([1, 2, 0])
    with configured(jit=True, tune_small=True):
        assert x.scatter_add_(0, x, x).tolist() == [1, 3, 2]


@pytest.mark.parametrize("count", [5, LARGE])
@pytest.mark.parametrize("stray", [-1, 3, 2**62, -(2**63)])
def test_positions_are_checked_before_anything_is_written(count, stray):
    x, index = flow.zeros(3), flow.zeros(count, dtype=flow.int64)
    index[-2] = stray
    with configured(jit=True, tune_small=True):
        for call in lambda: x.gather(0, index), lambda: x.scatter_(0, index, flow.ones(count)):
            with pytest.raises(IndexError, match=f"index {stray} is out of range"):
                call()
    assert not x.any()


@seeds(4)
@pytest.mark.parametrize("share", [0.001, 0.5, 1])
def test_nonzero(rng, share):
    shape, order = shape_and_order(rng, 1031)
    mask = rng.random(shape) < share
    check_exactly(lambda mask: (mask.nonzero(), mask.flatten().nonzero()), mask, order=order)


@seeds(2)
@some([flow.float32, flow.float64, flow.float16, flow.uint8, flow.int32, flow.int64])
def test_sorting_and_selecting(rng, dtype):
    (shape, order), dim = shape_and_order(rng, 1), int(rng.integers(3))
    shape[dim] = 48 + 33 * shape[dim]
    x = values(rng, dtype, *shape)
    if dtype.is_floating_point:
        with np.errstate(over="ignore"):
            x = np.where(rng.random(shape) < 0.05, rng.choice(EDGES, shape).astype(x.dtype), x)

    def orders(x):
        best = x.topk(3, dim).indices, x.topk(1, dim, largest=False).indices
        return *best, x.argsort(dim), x.argsort(dim, descending=True), x.unique()

    check_exactly(orders, x, order=order)


@seeds(2)
def test_keys_that_differ_only_in_their_last_bits(rng):
    x = rng.choice([-(2**63), 0, 2**63 - 100], (3, 301)) + rng.integers(100, size=(3, 301))
    check_exactly(lambda x: (x.argsort(1), x.argsort(0, descending=True)), x)


@seeds(1)
def test_selecting_from_a_rising_row(rng):
    check_kernels(lambda x: x.topk(37), np.sort(normal(rng, 2, 20011)))


@seeds(4)
@pytest.mark.parametrize("right", [False, True])
def test_searching(rng, right):
    sequence, x = np.sort(normal(rng, awkward(rng)).round(1)), normal(rng, 3, 701).round(1)
    x[0, : len(EDGES)] = EDGES
    check_exactly(lambda s, x: flow.searchsorted(s, x, right=right), sequence, x)
