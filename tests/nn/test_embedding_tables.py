"""The state of embedding tables, and gradients that are not true derivatives."""

import pytest
import torch

import rillflow as flow
from tests.table.running import assert_close

TABLES = [flow.nn.Embedding, flow.nn.EmbeddingBag]


@pytest.mark.parametrize("cls", TABLES)
def test_padding_row_starts_at_zero(cls):
    table = cls(50, 40, padding_idx=-1)
    assert table.padding_idx == 49
    assert not table.weight[49].any()
    assert table.weight[:49].std().item() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("cls", TABLES)
@pytest.mark.parametrize("freeze", [False, True])
def test_from_pretrained_shares_and_keeps_the_rows(cls, freeze):
    rows = flow.ones(3, 2)
    table = cls.from_pretrained(rows, freeze, padding_idx=0)
    rows.mul_(2)
    assert table.weight.tolist() == [[2, 2]] * 3
    assert table.weight.requires_grad is not freeze
    with pytest.raises(RuntimeError, match=f"{cls.__name__}: embeddings must have 2 dimensions"):
        cls.from_pretrained(rows[0])


def test_scaling_by_frequency():
    entries, weight = [[0, 1, 0], [2, 0, 1]], torch.ones(4, 2, requires_grad=True)
    rows = torch.nn.functional.embedding(torch.tensor(entries), weight, scale_grad_by_freq=True)
    (rows.sum(1) * torch.tensor([[1.0], [5.0]])).sum().backward()
    plain = flow.nn.Embedding(4, 2, scale_grad_by_freq=True)
    bags = flow.nn.EmbeddingBag(4, 2, mode="sum", scale_grad_by_freq=True)
    sparse = flow.nn.Embedding(4, 2, scale_grad_by_freq=True, sparse=True)
    index = flow.tensor(entries)
    sums = (plain(index) + sparse(index)).sum(1) + bags(index)
    (sums * flow.tensor([[1.0], [5.0]])).sum().backward()
    assert_close([plain.weight.grad, bags.weight.grad, sparse.weight.grad], [weight.grad] * 3)


def test_first_maximum_takes_the_gradient():
    weight = flow.tensor([[1.0], [1.0], [0.0]], requires_grad=True)
    flow.nn.functional.embedding_bag(flow.tensor([[2, 1, 0]]), weight, mode="max").sum().backward()
    assert weight.grad.flatten().tolist() == [0, 1, 0]


def test_offsets_must_not_decrease():
    with pytest.raises(RuntimeError, match="offsets must not decrease"):
        flow.nn.EmbeddingBag(3, 2)(flow.tensor([0, 1, 2]), flow.tensor([0, 2, 1]))
