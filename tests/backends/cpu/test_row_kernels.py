"""The kernels that read and add rows, between guard pages."""

import numpy as np
import pytest

import rillflow as flow
from tests.backends.guarded import awkward, check_kernels, normal, seeds
from tests.settings import configured

F = flow.nn.functional


@seeds(8)
def test_embedding(rng):
    height, width, count = awkward(rng, 3)
    check_kernels(F.embedding, rng.integers(height, size=(count, 3)), normal(rng, height, width))


@seeds(4)
def test_rows_counted_from_the_end(rng):
    height, *shape = awkward(rng, 3, most=17)
    rows = rng.integers(-height, height, size=awkward(rng))
    check_kernels(lambda x, index: x[index], normal(rng, height, *shape), rows)


@seeds(4)
@pytest.mark.parametrize("order", [None, (1, 0)])
def test_adding_in_place_in_any_layout(rng, order):
    height, width, count = awkward(rng, 3)
    arrays = normal(rng, height, width), rng.integers(height, size=count), normal(rng, count, width)
    check_kernels(lambda x, i, terms: x.clone().index_add_(0, i, terms), *arrays, order=order)


@seeds(1)
def test_enough_rows_for_several_threads(rng):
    check_kernels(F.embedding, rng.integers(37, size=1100), normal(rng, 37, 65))


def test_terms_may_be_the_table_itself():
    x = flow.arange(6.0).view(3, 2)
    with configured(jit=True, tune_small=True):
        x.index_add_(0, flow.tensor([1, 2, 0]), x)
    assert x.tolist() == [[4, 6], [2, 4], [6, 8]]


@pytest.mark.parametrize("stray", [-1, 3, 2**62])
def test_positions_are_checked_first(stray):
    x, rows = flow.zeros(3, 8), flow.tensor([0, stray])
    with configured(jit=True, tune_small=True):
        with pytest.raises(IndexError, match=f"index {stray} is out of range"):
            x.index_add_(0, rows, flow.ones(2, 8))
        with pytest.raises(IndexError, match=f"index {stray} is out of range"):
            F.embedding(rows, x)
    np.testing.assert_array_equal(x.numpy(), 0)
