"""Selection among ties and NaN, where PyTorch leaves positions open and we follow `sort`."""

import numpy as np
import pytest
import torch

import rillflow as flow
from tests.table.running import assert_close


@pytest.fixture
def crowded():
    values = np.random.default_rng(0).choice([-np.inf, -1, 0, 2, np.inf, np.nan], (5, 40, 3))
    return values.astype(np.float32)


@pytest.mark.parametrize("k", [1, 7, 20, 40])
@pytest.mark.parametrize("largest", [False, True])
def test_topk_is_the_start_of_a_stable_sort(crowded, k, largest):
    expected = torch.tensor(crowded).sort(dim=1, descending=largest, stable=True)
    assert_close(flow.tensor(crowded).topk(k, 1, largest), [x[:, :k] for x in expected])


@pytest.mark.parametrize("k", [1, 7, 20, 40])
def test_kthvalue_is_an_entry_of_a_stable_sort(crowded, k):
    expected = torch.tensor(crowded).sort(dim=1, stable=True)
    assert_close(flow.tensor(crowded).kthvalue(k, 1), [x[:, k - 1] for x in expected])


@pytest.mark.parametrize("interpolation", ["lower", "higher", "nearest"])
def test_ranks_round_as_in_pytorch(interpolation):
    def run(framework):
        fractions = framework.tensor([i / 20 for i in range(21)])
        return framework.arange(11.0).quantile(fractions, interpolation=interpolation)

    assert_close(run(flow), run(torch))


@pytest.mark.parametrize("bins", [3, 7, 10, 30])
def test_values_on_the_edges_of_bins(bins):
    def run(framework):
        x = framework.arange(bins + 1.0)
        return x.histc(bins), (x / 10).histc(bins), x.histogram(bins)

    assert_close(run(flow), run(torch))
