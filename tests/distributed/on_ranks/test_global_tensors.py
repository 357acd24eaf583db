"""Factories, views and writes of global tensors behave as those of local ones."""

import copy
import warnings

import numpy as np
import pytest

import rillflow as flow
from rillflow.distributed import record_redistributions
from rillflow.nn import functional as F
from rillflow.utils import global_view
from tests.distributed.layouts import MESH, RANK, ROW, WORLD, B, P, S, check, distribute, layouts
from tests.ops.test_table import noting

LAST = flow.placement("cpu", [WORLD - 1])
EVERY_LAYOUT = [(where, sbp) for where in (MESH, LAST) for sbp in layouts(2, where)]

FACTORIES = {
    "zeros": lambda **at: flow.zeros(5, 3, **at),
    "ones": lambda **at: flow.ones(1, 3, dtype=flow.int64, **at),
    "full": lambda **at: flow.full((5, 3), 2.5, **at),
    "eye": lambda **at: flow.eye(5, 3, **at),
    "tensor": lambda **at: flow.tensor([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]], **at),
    "rand": lambda **at: flow.rand(5, 3, **at),
    "randn": lambda **at: flow.randn(5, 3, **at),
    "randint": lambda **at: flow.randint(100, (5, 3), **at),
    "normal": lambda **at: flow.normal(1.0, 2.0, (5, 3), **at),
    "arange": lambda **at: flow.arange(2, 20, 3, **at),
    "linspace": lambda **at: flow.linspace(0, 1, 7, **at),
    "randperm": lambda **at: flow.randperm(7, **at),
}


def twice(make, *args, **options):
    """The second result shows that the generator has moved on as far as it should."""
    flow.manual_seed(3)
    return make(*args, **options), make(*args, **options)


@pytest.mark.parametrize("name", FACTORIES)
def test_factories_do_not_depend_on_the_layout(name):
    expected = twice(FACTORIES[name])
    for placement in MESH, LAST:
        for sbp in layouts(expected[0].ndim, placement):
            made = twice(FACTORIES[name], placement=placement, sbp=sbp)
            for x, local in zip(made, expected, strict=True):
                assert (x.placement, x.sbp, x.dtype) == (placement, sbp, local.dtype)
                with noting(placement, sbp):
                    check(x, local)


DRAWS = {
    "uniform_": lambda x: x.clone().uniform_(),
    "normal_": lambda x: x.clone().normal_(),
    "rand_like": flow.rand_like,
    "bernoulli": flow.bernoulli,
    "dropout": F.dropout,
    "multinomial": lambda x: flow.multinomial(x, 2),
    "kaiming_uniform_": lambda x: flow.nn.init.kaiming_uniform_(x.clone()),
    "trunc_normal_": lambda x: flow.nn.init.trunc_normal_(x.clone()),
}


@pytest.mark.parametrize("name", DRAWS)
def test_random_operators_do_not_depend_on_the_layout(name, rng):
    array = rng.uniform(0.1, 0.9, (5, 3))
    expected = twice(DRAWS[name], flow.tensor(array))
    for placement, sbp in EVERY_LAYOUT:
        with noting(placement, sbp):
            made = twice(DRAWS[name], distribute(array, sbp, placement))
            check(made[0], expected[0])
            check(made[1], expected[1])


def test_replicas_agree_even_if_the_ranks_seeds_differ():
    flow.manual_seed(RANK)
    x = flow.randn(5, 3, placement=ROW, sbp=B)
    flow.manual_seed(0)
    check(x, flow.randn(5, 3))


VIEWS = {
    "row": lambda x: x[3],
    "columns": lambda x: x[:, 1:3],
    "steps": lambda x: x[::2, ::3],
    "element": lambda x: x[4][2],
    "transposed": lambda x: x.t(),
    "flat": lambda x: x.view(-1),
    "diagonal": lambda x: x.diagonal(),
    "chain": lambda x: x.view(2, 10).t()[3:].unsqueeze(0),
    "detached": lambda x: x[1:].detach(),
    "data": lambda x: x.data[1:],
}


@pytest.mark.parametrize("name", VIEWS)
def test_views_alias_their_base_both_ways(name):
    def story(x):
        view, other = VIEWS[name](x), x[2:]
        view.add_(100)
        yield from (x.clone(), other.clone())
        x.mul_(2)
        yield view.clone()
        other.neg_()
        yield from (view, x)

    array = np.arange(20.0).reshape(5, 4)
    expected = list(story(flow.tensor(array)))
    for placement, sbp in EVERY_LAYOUT:
        with noting(placement, sbp):
            for actual, local in zip(story(x := distribute(array, sbp, placement)), expected):  # noqa: B905
                check(actual, local)
            assert x.sbp == sbp


WRITES = {
    "row": lambda x, y: x.__setitem__(1, y[0]),
    "number": lambda x, y: x.__setitem__((slice(1, 4), 2), 7.0),
    "mask": lambda x, y: x.__setitem__(y > 1, 0.5),
    "indices": lambda x, y: x.__setitem__([0, 3], y[:2]),
    "columns": lambda x, y: x[:, :2].mul_(y[:, 2:]),
    "overlap": lambda x, y: x[1:].copy_(x[:-1].clone() * y[1:]),
    "addcmul_": lambda x, y: x.addcmul_(y, y).relu_(),
}


@pytest.mark.parametrize("name", WRITES)
def test_writes_are_differentiable_and_keep_the_layout(name, rng):
    def story(a, b):
        WRITES[name](x := a.requires_grad_().clone(), b.requires_grad_())
        return x, *flow.autograd.grad((x * x * b).sum(), (a, b))

    arrays = rng.uniform(0, 2, (2, 5, 4))
    expected, options = story(*map(flow.tensor, arrays)), layouts(2)
    for sbp in options:
        with noting(sbp, other := options[rng.integers(len(options))]):
            results = story(a := distribute(arrays[0], sbp), distribute(arrays[1], other))
            assert results[0].sbp == a.clone().sbp
            for actual, local in zip(results, expected, strict=True):
                check(actual, local)


def test_a_resharded_view_moves_again_only_after_a_write():
    x = distribute(np.ones((6, 1)), [S(0)], ROW)
    row = x[1]
    with record_redistributions() as moved:
        row + 1
        assert moved.bytes == 0
        x.add_(1)
        row + 1
        assert moved.bytes > 0


def test_a_write_to_a_saved_tensor_is_noticed_through_a_resharded_view():
    x = distribute(np.ones((6, 2)), [S(0)], ROW).requires_grad_().clone()
    y = x * x
    x[1].zero_()
    with pytest.raises(RuntimeError, match=r"modified|overwritten|in place"):
        y.sum().backward()


def test_reading_gives_every_rank_the_global_value():
    x = distribute(np.arange(6.0).reshape(3, 2), [S(0)], LAST)
    assert x.tolist() == [[0, 1], [2, 3], [4, 5]] and x.sum().item() == 15 and bool(x.any())
    assert "placement=" in repr(x) and "sbp=" in repr(x) and "5." in repr(x)
    assert x.to_local().shape == ((3, 2) if RANK == WORLD - 1 else (0,))


def test_a_local_tensor_that_moves_to_a_placement_is_broadcast():
    local = flow.arange(4.0) + RANK
    check(moved := local.to(ROW), np.arange(4.0))
    check(flow.tensor(local, placement=ROW, sbp=S(0)), np.arange(4.0))
    assert moved.sbp == (B,) and moved.to(ROW) is moved and moved.cpu() is moved


def test_deep_copies_keep_the_layout():
    x = flow.nn.Parameter(distribute(np.arange(5.0), [S(0)], ROW))
    twin = copy.deepcopy(x)
    x.data.zero_()
    assert twin.sbp == (S(0),) and isinstance(twin, flow.nn.Parameter)
    check(twin, np.arange(5.0))


def test_global_view_converts_pytrees():
    tree = {"a": [flow.full((2, 2), float(RANK))], "b": (flow.ones(3), "text")}
    with pytest.warns(UserWarning, match="a str stays"):
        result = global_view.to_global(tree, ROW, lambda tree, x: S(0) if x.ndim == 2 else P)
    check(result["a"][0], np.arange(WORLD).repeat(4).reshape(-1, 2))
    check(result["b"][0], [WORLD] * 3)
    with warnings.catch_warnings(action="error"):
        result = global_view.to_global(result, sbp=B, warn_on_non_tensor_leaf=False)
    local = global_view.to_local(result)
    assert local["b"][0].tolist() == [WORLD] * 3 and local["b"][1] == "text"


def test_ranks_outside_the_placement_may_pass_none():
    tree = {"w": flow.arange(3), "more": [flow.ones(2, 2)]} if RANK == WORLD - 1 else None
    result = global_view.to_global(tree, LAST, B)
    check(result["w"], [0, 1, 2])
    check(result["more"][0].to_global(ROW, S(1)), np.ones((2, 2)))


def test_global_mode_nests():
    with global_view.global_mode(True, ROW, S(0)):
        assert global_view.current_global_mode() == (True, ROW, (S(0),))
        assert flow.randn(5, 2).sbp == (S(0),) and flow.ones(2, device="cpu").is_local
        check(flow.tensor([1.0, 2.0]) * flow.arange(2), [0, 2])
        with global_view.global_mode(False):
            assert flow.ones(2).is_local and not global_view.current_global_mode().is_enabled
    assert flow.ones(2).is_local
    with pytest.raises(ValueError, match="both placement and sbp"):
        global_view.global_mode(True, ROW).__enter__()


def test_ranks_with_no_places_to_add_at_keep_their_terms():
    for sbp in layouts(1):
        x, split = distribute(np.ones(3), sbp), [S(0)] * len(sbp)
        check(x.index_add(0, distribute([2], split), distribute(np.ones(1), split)), [1, 1, 2])
