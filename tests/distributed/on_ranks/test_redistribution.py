"""`to_global` and `to_local`: values, derivatives and bytes, between any two layouts."""

import itertools
import pickle

import numpy as np
import pytest

import rillflow as flow
from rillflow._comm.mpi.communicator import MpiCommunicator
from rillflow.distributed import record_redistributions
from tests.distributed.layouts import (
    RANK,
    ROW,
    WORLD,
    B,
    P,
    S,
    check,
    distribute,
    layouts,
    shard_of,
)
from tests.ops.test_table import noting

FIRST, REST = flow.placement("cpu", [0]), flow.placement("cpu", range(WORLD - 1, 0, -1))
MESHES = {
    2: [[1, 0], [[0], [1]]],
    3: [[2, 0], [[0, 1, 2]]],
    4: [[[0, 1], [2, 3]], [[3, 1], [0, 2]], [[[0], [1]], [[2], [3]]]],
}
PLACEMENTS = [ROW, FIRST, REST, *(flow.placement("cpu", ranks) for ranks in MESHES[WORLD])]


def counting(*shape):
    return np.arange(1.0, np.prod(shape) + 1).reshape(shape)


def pairs(ndim, source, target, most, rng):
    every = list(itertools.product(layouts(ndim, source), layouts(ndim, target)))
    return [every[i] for i in rng.permutation(len(every))[:most]]


def check_replicas(x):
    """Ranks along a broadcast axis hold the same term of a partial sum."""
    flow.distributed.all_gather_object(shards := [None] * WORLD, x.to_local().tolist())
    for axis in (axis for axis, sbp in enumerate(x.sbp) if sbp == B):
        for ranks in np.moveaxis(x.placement.ranks, axis, -1).reshape(
            -1, x.placement.ranks.shape[axis]
        ):
            assert all(shards[rank] == shards[ranks[0]] for rank in ranks)


@pytest.fixture
def sent(monkeypatch):
    """A function that gives the bytes that all ranks have handed to MPI since its last call."""
    counts, exchange, reduce = [], MpiCommunicator.all_to_all, MpiCommunicator.reduce

    def exchanging(group, name, outgoing, *args, **options):
        counts.extend(x.nbytes for x in outgoing if x is not None)
        return exchange(group, name, outgoing, *args, **options)

    def reducing(group, array, *args, **options):
        counts.append(2 * array.nbytes * bool(group.position))
        return reduce(group, array, *args, **options)

    def total():
        flow.distributed.all_gather_object(totals := [None] * WORLD, sum(counts))
        counts.clear()
        return sum(totals)

    monkeypatch.setattr(MpiCommunicator, "all_to_all", exchanging)
    monkeypatch.setattr(MpiCommunicator, "reduce", reducing)
    return total


@pytest.mark.parametrize("shape", [(5, 3), (1, 2), (0, 3), ()], ids=str)
def test_values_and_bytes_between_any_two_layouts(shape, full, rng, sent):
    array = counting(*shape)
    for source, target in itertools.product(PLACEMENTS, repeat=2):
        most = 48 if full or (source is target and shape == (5, 3)) else 4
        most = None if full and shape == (5, 3) else most
        for old, new in pairs(len(shape), source, target, most, rng):
            with noting(source, old, target, new):
                x, _ = distribute(array, old, source), sent()
                with record_redistributions() as moved:
                    y = x.to_global(target, new)
                assert moved.bytes == sent()
                assert (y.placement, y.sbp) == (target, new)
                check(y, array)
                check(x, array)
                check_replicas(y)


def test_second_derivatives_between_any_two_layouts(full, rng):
    array = counting(5, 2)
    for source, target in itertools.product(PLACEMENTS, repeat=2):
        for old, new in pairs(2, source, target, 32 if full else 2, rng):
            with noting(source, old, target, new):
                x = distribute(array, old, source).requires_grad_()
                (first,) = flow.autograd.grad(
                    (x.to_global(target, new) ** 3).sum(), x, create_graph=True
                )
                (first * first).sum().backward()
                check(first, 3 * array**2)
                check(x.grad, 36 * array**3)
                assert x.grad.placement == source
                assert x.grad.sbp == tuple(B if one == P else one for one in old)


@pytest.mark.parametrize(
    ("old", "new", "copies"),
    [
        (B, S(0), 0), (B, P, 0), (S(0), P, 0), (S(0), B, WORLD - 1), (P, S(1), WORLD - 1),
        (S(0), S(1), (WORLD - 1) / WORLD), (P, B, 2 * (WORLD - 1)),
    ],
)  # fmt: skip
def test_each_change_costs_what_its_collective_does(old, new, copies):
    x = distribute(counting(12, 12), [old], ROW)
    with record_redistributions() as moved:
        x.to_global(sbp=new)
    assert moved.bytes == round(copies * x.nbytes)


@pytest.mark.parametrize("dtype", ["bool", "int8", "int64", "float16", "bfloat16", "complex64"])
def test_every_kind_of_dtype_travels(dtype):
    local = (flow.arange(15).view(5, 3) % 4).to(getattr(flow, dtype))
    for old, new in itertools.product(layouts(2, ROW), repeat=2):
        y = distribute(local, old, ROW).to_global(sbp=new)
        assert y.dtype == local.dtype and y.tolist() == local.tolist()


def test_an_expanded_tensor_travels_as_one_slice(sent):
    x = distribute(row := counting(1, 12), [S(1)], ROW).expand(100, 12)
    with record_redistributions() as moved:
        results = x.to_global(sbp=S(0)), x.to_global(REST, P)
    assert moved.bytes == sent() <= WORLD * row.nbytes
    for y in results:
        check(y, row.repeat(100, 0))


def test_strided_tensors_travel():
    array = counting(5, 4)
    for old, new in itertools.product(layouts(2, ROW), repeat=2):
        check(distribute(array, old, ROW).t().to_global(sbp=new), array.T)
        check(distribute(array[:, :1], old, ROW).expand(5, 4).to_global(sbp=new), array[:, [0] * 4])


@pytest.mark.parametrize("placement", PLACEMENTS, ids=str)
def test_local_shards_become_global_and_gradients_come_back(placement):
    whole = flow.tensor(counting(5, 3))
    for sbp in layouts(2, placement)[:: 1 + 4 * (placement.ranks.ndim > 2)]:
        with noting(sbp):
            shard = shard_of(whole, placement, sbp).requires_grad_()
            x = shard.to_global(placement, sbp)
            check(x, whole)
            (x * x).sum().backward()
            summed = [B if one == P else one for one in sbp]
            assert flow.equal(shard.grad, shard_of(2 * whole, placement, summed))


def test_to_local_is_differentiable():
    x = distribute(array := counting(5, 3), [S(0)], ROW).requires_grad_()
    (first,) = flow.autograd.grad((x.to_local() ** 3).sum(), x, create_graph=True)
    first.sum().backward()
    check(first, 3 * array**2)
    check(x.grad, 6 * array)


def test_a_broadcast_takes_the_first_ranks_data_and_leaves_the_input():
    own = flow.full((2,), float(RANK + 1))
    check(own.to_global(ROW, B), [1, 1])
    check(own.local_to_global(REST, B), [WORLD, WORLD])
    assert own.tolist() == [RANK + 1] * 2


def test_what_is_shared_and_what_is_copied():
    own = flow.zeros(2)
    x, copy = own.to_global(ROW, S(0), check_meta=False), own.to_global(ROW, S(0), copy=True)
    assert x.to_global(ROW, S(0)) is x and x.global_to_global() is x
    x.to_global(copy=True).add_(5)
    x.to_local(copy=True).add_(7)
    x.to_local().add_(1)
    assert own.tolist() == [1, 1] and x.is_global and not x.is_local
    check(copy, np.zeros(2 * WORLD))


def test_grad_sbp_fixes_the_gradients_layout():
    x, seen = distribute(counting(4, 4), [B], ROW).requires_grad_(), []
    (y := x * 1).register_hook(lambda grad: seen.append(grad.sbp))
    y.to_global(grad_sbp=S(1)).sum().backward()
    assert seen == [(S(1),)]


def test_the_report_names_operator_layouts_and_line():
    x = distribute(counting(WORLD, 2), [S(0)], ROW).requires_grad_()
    with record_redistributions() as moved:
        x.flip(0)
    ranks = list(range(WORLD))
    assert moved[0][:2] == ("flip", f"S(0) on {ranks}") and moved[0].line.startswith(__file__)
    assert str(moved).split()[:6] == ["operator", "source", "target", "shape", "bytes", "line"]


@pytest.mark.parametrize(
    ("shard", "sbp", "message"),
    [
        (lambda: flow.ones(2, 2 + RANK), S(0), r"rank 1's shard must have shape \(2, 2\)"),
        (lambda: flow.ones(2 + RANK), S(0), "rank 0's shard must have shape"),
        (lambda: flow.ones(2 + RANK), B, r"must have shape \(2,\), got \(3,\)"),
        (lambda: flow.ones([2] * (1 + RANK)), P, "rank 1's shard must have shape"),
        (lambda: flow.ones(2).to(flow.int32 if RANK else flow.int64), S(0), "must have one dtype"),
        (lambda: flow.ones(2, 2), S(int(RANK == 1)), "the ranks disagree: rank 0 calls"),
    ],
)
def test_ranks_that_disagree_all_get_an_error(shard, sbp, message):
    with pytest.raises(RuntimeError, match=f"to_global: .*{message}"):
        shard().to_global(ROW, sbp)
    check(flow.ones(1).to_global(ROW, P), [WORLD])


def test_unchecked_disagreement_is_found_at_the_first_message():
    x = flow.ones(2 + RANK).to_global(ROW, P, check_meta=False)
    for options in {}, {"check_meta": True}:
        with pytest.raises(RuntimeError, match="the ranks disagree"):
            x.to_global(sbp=B, **options)
    with pytest.raises(RuntimeError, match="the ranks disagree"):
        flow.tensor([RANK], placement=ROW, sbp=B)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: flow.placement("tpu", [0]), ValueError, "type must be"),
        (lambda x: flow.placement("cpu", [0, 0]), ValueError, "at most once"),
        (lambda x: flow.placement("cpu", [WORLD]), ValueError, "must be from 0"),
        (lambda x: flow.placement("cpu", [[0], [1, 0]]), ValueError, "equally long"),
        (lambda x: flow.placement("cpu", []), ValueError, "list of integers"),
        (lambda x: S(-1), ValueError, "must not be negative"),
        (lambda x: S("0"), TypeError, "split: dim"),
        (lambda x: x.to_global(sbp=S(2)), ValueError, "no dimension 2"),
        (lambda x: x.to_global(sbp=[B, B]), ValueError, "one entry for each"),
        (lambda x: x.to_global(sbp="B"), TypeError, "must come from rillflow.sbp"),
        (lambda x: x.to_global("cpu"), TypeError, "must be a placement"),
        (lambda x: x.local_to_global(ROW, B), RuntimeError, "must be local"),
        (lambda x: flow.ones(2).to_global(ROW), ValueError, "both placement and sbp"),
        (lambda x: flow.ones(2).to_local(), RuntimeError, "must be global"),
        (lambda x: flow.ones(2).sbp, RuntimeError, "must be global"),
        (lambda x: flow.ones(2, device="meta").to_global(ROW, B), RuntimeError, "meta or sparse"),
        (lambda x: x + flow.ones(2), RuntimeError, "on one device"),
        (lambda x: x + x.to_global(FIRST, B), RuntimeError, "on one device"),
        (lambda x: flow.ones(2, placement=ROW, sbp=S(1)), ValueError, "no dimension 1"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(distribute(counting(2, 2), [S(0)], ROW))


def test_placements_and_sbp_are_values():
    for value in *PLACEMENTS, S(1), B, P:
        assert pickle.loads(pickle.dumps(value)) == value
        assert eval(repr(value), {"rillflow": flow}) == value
    assert flow.env.all_device_placement("cpu") == flow.placement("cpu", np.arange(WORLD)) != REST
    assert (flow.env.get_local_rank(), flow.env.get_node_size()) == (RANK, 1)
