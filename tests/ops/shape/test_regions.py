"""Copies with a region replaced, where the sample table cannot say."""

import pytest
import torch

import rillflow as flow
from tests.table.running import assert_close


@pytest.mark.parametrize("stride", [(1, 3), (1, 1)], ids=["apart", "overlapping"])
def test_derivatives_of_as_strided_scatter(stride):
    def function(x, src):
        return x.as_strided_scatter(src, (2, 2), stride, 1).square()

    pair = [flow.randn(n, 2, dtype=flow.float64, requires_grad=True) for n in (3, 2)]
    assert flow.autograd.gradcheck(function, pair) and flow.autograd.gradgradcheck(function, pair)


@pytest.mark.parametrize("offset", [None, 1, 5])
def test_as_strided_scatter_counts_in_the_storage(offset):
    def results(fw):
        whole, src = fw.arange(8.0), fw.tensor([-1.0, -2.0])
        views = whole[2:6], whole[1::2], whole[3:4].expand(8)
        return [x.as_strided_scatter(src, (2,), (1,), offset) for x in views]

    assert_close(results(flow), results(torch))
