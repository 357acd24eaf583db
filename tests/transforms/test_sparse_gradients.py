"""Sparse gradients of embeddings: their accumulation, and what refuses them."""

import copy

import pytest
import torch

import rillflow as flow
from tests.table.running import assert_close

ENTRIES = [[1, 4, 0], [4, 2, 4]]


def table(framework):
    return (framework.arange(12.0).view(6, 2) / 7).requires_grad_()


def looked_up(framework, weight, entries=ENTRIES, **options):
    rows = framework.nn.functional.embedding(
        framework.tensor(entries), weight, sparse=True, **options
    )
    return (rows**3).sum()


def gradient(framework, **options):
    weight = table(framework)
    looked_up(framework, weight, **options).backward()
    return weight.grad


def contents(x):
    if not x.is_sparse:
        return False, x
    merged = x.coalesce()
    return True, x.to_dense(), merged.indices(), merged.values(), merged.is_coalesced()


@pytest.mark.parametrize("padding_idx", [None, 4])
def test_gradient_holds_a_row_for_each_entry(padding_idx):
    ours, theirs = (gradient(f, padding_idx=padding_idx) for f in (flow, torch))
    assert ours.layout is flow.sparse_coo
    assert not ours.is_coalesced()
    assert_close(*([x._indices(), x._values(), x._nnz(), contents(x)] for x in (ours, theirs)))


@pytest.mark.parametrize(
    "function",
    [
        lambda g, dense: g + g,
        lambda g, dense: g - g * 3,
        lambda g, dense: -g / 2,
        lambda g, dense: 2 * g.clone().detach(),
        lambda g, dense: g * dense.sum(),
        lambda g, dense: g.double(),
        lambda g, dense: dense + g,
        lambda g, dense: dense.add_(g, alpha=-0.5),
        lambda g, dense: dense.sub_(g),
        lambda g, dense: g.add_(g.clone(), alpha=2),
        lambda g, dense: g.mul_(0.5).div_(4),
        lambda g, dense: g.zero_(),
        lambda g, dense: g.clone().zero_().copy_(g),
    ],
)
def test_arithmetic(function):
    runs = [(gradient(f), table(f).detach()) for f in (flow, torch)]
    assert_close(*([contents(function(*run)), *map(contents, run)] for run in runs))


def test_writes_reach_aliases_but_not_clones():
    grad = gradient(flow)
    before = grad.clone()
    grad.data.mul_(2)
    grad._values().mul_(2)
    assert_close(grad.to_dense(), before.to_dense() * 4)
    grad.detach().zero_()
    assert grad._nnz() == 0
    assert before._nnz() == 6


@pytest.mark.parametrize("uses", ["ss", "sd", "ds"])
@pytest.mark.parametrize("together", [False, True])
def test_sparse_and_dense_gradients_accumulate(uses, together):
    def run(framework):
        weight = table(framework)
        losses = [
            looked_up(framework, weight) if use == "s" else weight.exp().sum() for use in uses
        ]
        for loss in [sum(losses)] if together else losses:
            loss.backward()
        return contents(weight.grad)

    assert_close(run(flow), run(torch))


def test_accumulation_does_not_grow_without_bound():
    weight = table(flow)
    for _ in range(20):
        looked_up(flow, weight).backward()
    assert weight.grad._nnz() <= 2 * len(weight)
    assert_close(weight.grad.to_dense(), gradient(flow).to_dense() * 20)


def test_gradient_shares_no_memory_with_the_batch():
    weight, entries, seed = table(flow), flow.tensor([1, 2]), flow.ones(2, 2)
    flow.nn.functional.embedding(entries, weight, sparse=True).backward(seed)
    entries.zero_(), seed.zero_()
    assert weight.grad.to_dense()[:, 0].tolist() == [0, 1, 1, 0, 0, 0]


def test_second_derivative():
    weight, dense = table(flow), table(torch)
    (ours,) = flow.autograd.grad(looked_up(flow, weight), weight, create_graph=True)
    (theirs,) = torch.autograd.grad(
        (dense[torch.tensor(ENTRIES)] ** 3).sum(), dense, create_graph=True
    )
    assert not ours.detach().to_dense().requires_grad
    (ours * 2).to_dense().square().sum().backward()
    (theirs * 2).square().sum().backward()
    assert_close(weight.grad.to_dense(), dense.grad)


def test_computed_weight_gets_a_dense_gradient():
    weights = [table(f) for f in (flow, torch)]
    for framework, weight in zip((flow, torch), weights, strict=True):
        looked_up(framework, weight * 2).backward()
    assert not weights[0].grad.is_sparse
    assert_close(weights[0].grad, weights[1].grad.to_dense())


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_bags(mode):
    def run(framework):
        bags = framework.nn.EmbeddingBag.from_pretrained(
            table(framework).detach(), freeze=False, mode=mode, sparse=True, padding_idx=0
        )
        bags(framework.tensor(ENTRIES)).square().sum().backward()
        return contents(bags.weight.grad)

    assert_close(run(flow), run(torch))


def test_modules_print_copy_convert_and_clear_them():
    layer = flow.nn.Embedding(6, 2, sparse=True)
    layer(flow.tensor(ENTRIES)).sum().backward()
    assert "nnz=6, layout=rillflow.sparse_coo" in repr(layer.weight.grad)
    assert_close(contents(copy.deepcopy(layer.weight.grad)), contents(layer.weight.grad))
    assert_close(copy.deepcopy(layer).weight, layer.weight)
    assert layer.double().weight.grad.to_dense().dtype is flow.float64
    layer.zero_grad(set_to_none=False)
    assert layer.weight.grad._nnz() == 0


@pytest.mark.parametrize(
    "function",
    [
        lambda g: g.exp(),
        lambda g: g.__setitem__(0, 1),
        lambda g: g.flip(0),
        lambda g: g.numpy(),
        lambda g: g.tolist(),
        lambda g: g.data_ptr(),
        lambda g: g + 1,
        lambda g: 1 / g,
        lambda g: g / flow.ones(6, 2),
        lambda g: g.fill_(1),
        lambda g: flow.ones(6, 2).copy_(g),
        lambda g: flow.ones(6, 2).div_(g),
    ],
)
def test_all_else_refuses(function):
    grad = gradient(flow)
    with pytest.raises(NotImplementedError, match=r"^\w+: .*to_dense\(\)"):
        function(grad)
    assert_close(contents(grad), contents(gradient(flow)))


def test_misuse_is_refused():
    grad = gradient(flow)
    for method in grad.indices, grad.values:
        with pytest.raises(RuntimeError, match=r"call coalesce\(\) first"):
            method()
    with pytest.raises(RuntimeError, match="coalesce: input must have the layout"):
        flow.ones(2, 2).coalesce()
    with pytest.raises(RuntimeError, match="do not broadcast"):
        flow.ones(5, 2).add_(grad)
    with pytest.raises(RuntimeError, match="leaf"):
        table(flow).add_(grad)
