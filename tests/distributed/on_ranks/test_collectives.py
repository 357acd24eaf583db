"""Collectives and messages on local tensors."""

import datetime
import functools
import itertools
import math

import numpy as np
import pytest

import rillflow as flow
from rillflow import distributed as dist
from rillflow._comm import job, world
from rillflow._comm.mpi import communicator as mpi
from rillflow._comm.process_group import world_communicator
from rillflow.distributed import ReduceOp
from tests.distributed.layouts import RANK, ROW, WORLD, B

RANKS, LAST = range(WORLD), WORLD - 1
NEXT, PREVIOUS = (RANK + 1) % WORLD, (RANK - 1) % WORLD
SHORT = datetime.timedelta(seconds=0.05)
on_mpi = pytest.mark.skipif(not job.has_mpi_job(), reason="it tests what only MPI has")
COMBINE = {
    "SUM": flow.add, "AVG": flow.add, "PRODUCT": flow.mul, "MIN": flow.minimum, "MAX": flow.maximum,
    "BAND": flow.bitwise_and, "BOR": flow.bitwise_or, "BXOR": flow.bitwise_xor,
}  # fmt: skip
LEGAL = {
    "float32": "SUM AVG PRODUCT MIN MAX", "float16": "SUM AVG MAX", "bfloat16": "SUM AVG MIN",
    "complex64": "SUM AVG PRODUCT", "int64": "SUM PRODUCT MIN MAX BAND BOR BXOR",
    "uint8": "SUM MAX BXOR", "bool": "SUM PRODUCT MIN MAX BAND BOR BXOR",
}  # fmt: skip


def of(rank, rows=2):
    """A rank's own values, with gaps in memory."""
    return (flow.arange(6.0 * rows).view(3, 2 * rows) + 100 * rank).t()[::2]


def same(actual, expected):
    lists = [[x.tolist() for x in one] for one in (actual, expected)]
    assert lists[0] == lists[1]


@pytest.fixture(params=["blocking", "async_op"])
def run(request):
    def call(collective, *args, **options):
        if request.param == "blocking":
            assert collective(*args, **options) is None
        else:
            work = collective(*args, **options, async_op=True)
            assert work.wait() and work.is_completed()

    return call


@pytest.mark.parametrize("dtype", LEGAL)
def test_reductions(dtype, run):
    terms = [((flow.arange(6) + rank) % 4).to(getattr(flow, dtype)) for rank in RANKS]
    for name in LEGAL[dtype].split():
        expected, op = functools.reduce(COMBINE[name], terms), ReduceOp[name]
        expected = expected / WORLD if name == "AVG" else expected
        everywhere, at_last, scattered = (terms[RANK].clone() for _ in range(3))
        run(dist.all_reduce, everywhere, op)
        run(dist.reduce, at_last, LAST, op)
        run(dist.reduce_scatter, scattered, [terms[RANK]] * WORLD, op)
        flow.testing.assert_close([everywhere, scattered], [expected] * 2)
        flow.testing.assert_close(at_last, expected if RANK == LAST else terms[RANK])


@pytest.mark.parametrize(
    "dtype", [flow.float16, flow.bfloat16, flow.float32, flow.float64], ids=str
)
def test_extremes_keep_a_nan_from_any_rank(dtype):
    special = [math.nan, -math.nan, math.inf, -math.inf, -2.5, -1.0, 3.0]
    rows = [
        [value if rank == holder else -2.0 for holder in RANKS for value in special]
        for rank in RANKS
    ]
    terms = flow.tensor(rows, dtype=dtype)
    distribute = terms[RANK, None].to_global(ROW, flow.sbp.split(0))
    for op, extreme in (ReduceOp.MAX, flow.amax), (ReduceOp.MIN, flow.amin):
        everywhere, at_last, scattered = (terms[RANK].clone() for _ in range(3))
        dist.all_reduce(everywhere, op)
        dist.reduce(at_last, LAST, op)
        dist.reduce_scatter(scattered, [terms[RANK]] * WORLD, op)
        whole, expected = extreme(distribute, 0).to_global(sbp=B).to_local(), extreme(terms, 0)
        assert expected.isnan().sum() == 2 * WORLD
        flow.testing.assert_close(
            [everywhere, scattered, whole, at_last],
            [expected] * 3 + [expected if RANK == LAST else terms[RANK]],
            rtol=0, atol=0, equal_nan=True,
        )  # fmt: skip
        dist.all_reduce(zero := flow.tensor(0.0 if RANK else -0.0, dtype=dtype), op)
        assert zero.signbit() == (op is ReduceOp.MIN)


def test_extremes_of_unsigned_integers():
    dist.all_reduce(x := flow.tensor([200 if RANK else 1], dtype=flow.uint8), ReduceOp.MAX)
    assert x.item() == 200


@pytest.mark.parametrize("shape", [(), (0, 2), (300_001,)], ids=str)
def test_sizes_from_nothing_to_several_shards(shape, run):
    run(dist.all_reduce, x := flow.ones(shape))
    run(dist.broadcast, y := x * RANK, LAST)
    run(dist.all_gather, zs := [flow.zeros(shape) for _ in RANKS], y)
    assert (x == WORLD).all() and all((z == WORLD * LAST).all() for z in zs)


def test_strided_tensors_and_private_layouts_are_written_in_place(run):
    run(dist.all_reduce, x := of(RANK))
    run(dist.broadcast, y := of(RANK), src=LAST)
    same([x, y], [sum(map(of, RANKS)), of(LAST)])
    image = flow.nn.functional.conv2d(flow.randn(2, 3, 8, 8), flow.randn(16, 3, 3, 3))
    expected, mixed = image * WORLD, image if RANK else flow.tensor(image.tolist())
    run(dist.all_reduce, mixed)
    flow.testing.assert_close(mixed, expected)


def test_gathers_and_scatters_of_different_sizes(run):
    def blanks():
        return [of(-1, rows) for rows in RANKS]

    own, everything = of(RANK, RANK), [of(rank, rank) for rank in RANKS]
    run(dist.all_gather, found := blanks(), own)
    same(found, everything)
    found = blanks()
    run(dist.gather, own, found if RANK == LAST else None, dst=LAST)
    same(found, everything if RANK == LAST else blanks())
    run(dist.scatter, found := of(-1, RANK), everything if RANK == 0 else None)
    same([found], [own])
    run(dist.all_to_all, found := blanks(), [of(10 * RANK + rank, RANK) for rank in RANKS])
    same(found, [of(10 * rank + RANK, rank) for rank in RANKS])


@pytest.mark.parametrize("join", [flow.cat, flow.stack])
def test_collectives_on_one_joined_tensor(join, run):
    whole = join([of(rank) for rank in RANKS])
    run(dist.all_gather_into_tensor, gathered := flow.zeros_like(whole), of(RANK))
    run(dist.reduce_scatter_tensor, part := of(-1), whole)
    same([gathered, part], [whole, of(RANK) * WORLD])


def test_all_to_all_single(run):
    run(dist.all_to_all_single, found := flow.zeros(WORLD), flow.arange(0.0, WORLD) + 10 * RANK)
    assert found.tolist() == [10 * rank + RANK for rank in RANKS]
    sent, found = flow.full((sum(RANKS),), RANK), flow.full((RANK * WORLD,), -1)
    run(dist.all_to_all_single, found, sent, [RANK] * WORLD, list(RANKS))
    assert found.tolist() == np.repeat(RANKS, RANK).tolist()


def test_work_in_the_background_keeps_its_order():
    x = flow.ones(100_000)
    works = [dist.all_reduce(x, async_op=True) for _ in range(3)]
    dist.all_reduce(x)
    assert all(work.is_completed() for work in works) and (x == WORLD**4).all()


def test_objects():
    dist.all_gather_object(found := [None] * WORLD, {"rank": flow.tensor(RANK)})
    assert [entry["rank"].item() for entry in found] == list(RANKS)
    dist.gather_object(RANK, found if RANK == LAST else None, dst=LAST)
    assert RANK != LAST or found == list(RANKS)
    dist.broadcast_object_list(found := [RANK, "text" * RANK], src=1)
    assert found == [1, "text"]
    dist.scatter_object_list(found := [None], [-rank for rank in RANKS] if RANK == 0 else None)
    assert found == [-RANK]


def test_groups(run):
    members = [0, LAST] if WORLD < 4 else [1, LAST]
    group, x, y = dist.new_group(members[::-1]), of(RANK), of(RANK)
    assert dist.get_process_group_ranks(group) == members
    assert (dist.get_group_rank(group, LAST), dist.get_global_rank(group, 1)) == (1, LAST)
    if RANK not in members:
        assert dist.get_rank(group) == dist.get_world_size(group) == -1
        assert dist.all_reduce(x, group=group, async_op=True) is None
        return same([x], [of(RANK)])
    assert (dist.get_rank(group), dist.get_world_size(group)) == (members.index(RANK), 2)
    run(dist.all_reduce, x, group=group)
    run(dist.broadcast, y, group=group, group_src=1)
    run(dist.barrier, group)
    same([x, y], [sum(map(of, members)), of(LAST)])


@on_mpi
def test_a_size_that_is_not_the_launchers():
    with pytest.raises(ValueError, match=f"started as rank {RANK} of {WORLD}"):
        dist.init_process_group("gloo", world_size=WORLD + 1)


def test_init_process_group():
    dist.init_process_group("gloo", "env://", datetime.timedelta(minutes=1), WORLD, RANK)
    assert dist.is_initialized() and dist.get_backend() == dist.Backend.GLOO
    assert (dist.get_rank(dist.group.WORLD), dist.get_world_size()) == (RANK, WORLD)
    with pytest.raises(ValueError, match="called before"):
        dist.init_process_group()
    dist.destroy_process_group()
    assert not dist.is_initialized()


@pytest.mark.parametrize("was_used", [False, True])
def test_a_timeout_spoils_its_own_group_and_no_other(was_used):
    group = dist.new_group()
    if was_used:
        dist.barrier(group)
    if RANK == 0:
        group._communicator.timeout = 0.05
        with pytest.raises(RuntimeError, match=r"barrier: waited 0\.05 s"):
            dist.barrier(group)
    dist.barrier(dist.new_group())
    with pytest.raises(RuntimeError, match="rank 0 gave up waiting in this group"):
        dist.barrier(group)
    dist.barrier()


@on_mpi
def test_what_a_timeout_left_behind_reaches_no_later_group():
    dist.barrier(spoiled := dist.new_group())
    if RANK == 0:
        spoiled._communicator.timeout = 0.05
        with pytest.raises(RuntimeError, match="waited"):
            dist.barrier(spoiled)
    dist.barrier()
    dist.destroy_process_group(spoiled)
    others = mpi.MpiCommunicator(tuple(range(WORLD - 1, 0, -1)), "after a timeout")
    for turn in range(3 if RANK else 0):
        assert others.all_gather_object("test", turn) == [turn] * (WORLD - 1)
    dist.barrier()


def test_each_group_has_its_own_timeout():
    hasty, usual = dist.new_group(timeout=SHORT), world.timeout()
    assert usual > 1
    if RANK == 0:
        with pytest.raises(RuntimeError, match=r"barrier: waited 0\.05 s"):
            dist.barrier(hasty)
    dist.barrier()
    dist.init_process_group(timeout=SHORT)
    assert dist.new_group()._communicator.timeout == usual
    with pytest.raises(RuntimeError, match=r"recv: waited 0\.05 s"):
        dist.recv(of(-1), PREVIOUS, tag=9)
    dist.destroy_process_group()
    dist.barrier()
    work = dist.isend(of(RANK), NEXT, tag=9)  # The receipt that timed out must not take it.
    dist.recv(found := of(-1), PREVIOUS, tag=9)
    same([found], [of(PREVIOUS)])
    assert work.wait()


def test_groups_may_be_first_used_in_any_order():
    pairs = [(dist.new_group(), flow.tensor(float(number))) for number in range(3)]
    works = [dist.all_reduce(x, group=g, async_op=True) for g, x in pairs[:: -1 if RANK else 1]]
    assert all(work.wait() for work in works)
    assert [x.item() for _, x in pairs] == [0, WORLD, 2 * WORLD]


@on_mpi
def test_communicators_are_given_back():
    dist.barrier(destroyed := dist.new_group())
    dist.barrier(dropped := dist.new_group())
    dist.barrier(last := dist.new_group())
    communicators = [x._communicator._handle for x in (destroyed, dropped, last)]
    dist.destroy_process_group(destroyed)
    del dropped
    assert list(map(bool, communicators)) == [False, False, True]
    dist.destroy_process_group()
    assert not any(communicators)
    for call in dist.barrier, functools.partial(dist.send, of(0), NEXT):
        with pytest.raises(ValueError, match="has ended it"):
            call(destroyed)


@on_mpi
def test_groups_and_placements_work_when_one_rank_has_no_room_for_communicators(monkeypatch):
    dist.barrier()
    monkeypatch.setattr(mpi, "_MOST_HANDLES", 256 * RANK)
    monkeypatch.setattr(mpi, "_connected", connected := set())
    group = dist.new_group()
    for ranks in itertools.islice(itertools.permutations(reversed(RANKS)), 3):
        assert dist.all_reduce(x := flow.ones(1), group=group, async_op=True).wait()
        assert x.to_global(flow.placement("cpu", ranks), flow.sbp.partial_sum).item() == WORLD**2
    assert not connected and group._communicator._handle is None


@on_mpi
def test_an_error_of_mpis_keeps_its_text():
    with pytest.raises(RuntimeError, match=r"^broadcast: MPI failed: Invalid root[^\n]*$") as error:
        world_communicator().broadcast(np.ones(1), -1)
    assert error.type is RuntimeError


def test_messages_stay_in_their_groups():
    channels = [None, dist.new_group(), dist.new_group()]
    works = [dist.isend(of(number), NEXT, group) for number, group in enumerate(channels)]
    for number, src in (2, PREVIOUS), (1, None), (0, PREVIOUS):
        dist.recv(found := of(-1), src, channels[number])
        same([found], [of(number)])
    assert all(work.wait() for work in works)
    pair = dist.new_group([0, 1])
    if RANK > 1:
        with pytest.raises(ValueError, match="must include this rank"):
            dist.send(of(0), 0, pair)


def test_a_receipt_is_complete_only_once_its_tensor_is_filled():
    receipt = dist.irecv(found := of(-1), PREVIOUS)
    misfit = dist.irecv(of(-1, 1), PREVIOUS)
    assert not receipt.is_completed()
    dist.barrier()
    works = [dist.isend(of(RANK), NEXT) for _ in range(2)]
    while not receipt.is_completed():
        pass
    same([found], [of(PREVIOUS)])
    with pytest.raises(RuntimeError, match="more than fits"):
        while not misfit.is_completed():
            pass
    assert all(work.wait() for work in works)


@pytest.mark.parametrize("rows", [0, 2, 50_000])
def test_messages_round_a_ring(rows):
    operations = [
        dist.P2POp(dist.isend, of(RANK, rows), NEXT),
        dist.P2POp(dist.irecv, found := of(-1, rows), PREVIOUS),
    ]
    assert all(work.wait() and work.is_completed() for work in dist.batch_isend_irecv(operations))
    assert flow.equal(found, of(PREVIOUS, rows))


def test_tags_choose_among_messages():
    works = [dist.isend(of(tag), NEXT, tag=tag) for tag in (1, 2)]
    for tag in 2, 1:
        sender = dist.recv(found := of(-1), PREVIOUS, tag=tag)
        assert sender == PREVIOUS
        same([found], [of(tag)])
    assert all(work.wait() for work in works)


def test_messages_from_anyone():
    if RANK:
        dist.send(of(RANK), 0, tag=3)
    for _ in range(0 if RANK else LAST):
        sender = dist.recv(found := of(-1), tag=3)
        same([found], [of(sender)])


def test_receipts_match_messages_in_the_order_in_which_they_began():
    found = [of(-1) for _ in range(3)]
    works = [
        dist.irecv(x, src, tag=4) for x, src in zip(found, (None, PREVIOUS, None), strict=True)
    ]
    works += [dist.isend(of(number), NEXT, tag=4) for number in range(3)]
    assert all(work.wait() for work in reversed(works))
    same(found, map(of, range(3)))


@pytest.mark.parametrize("rows", [1, 3, 50_000])
@pytest.mark.parametrize("src", [None, PREVIOUS], ids=["anyone", "named"])
def test_a_message_of_another_shape_is_an_error_and_spoils_no_later_one(src, rows):
    works = [dist.isend(x, NEXT, tag=5) for x in (of(RANK, rows), of(RANK))]
    with pytest.raises(RuntimeError, match=rf"recv: rank {PREVIOUS} sent .* of shape \(2, 3\)"):
        dist.recv(found := of(-1), src, tag=5)
    same([found], [of(-1)])
    dist.recv(found, src, tag=5)
    same([found], [of(PREVIOUS)])
    assert all(work.wait() for work in works)


def test_oneflows_forms():
    flow.comm.gather(of(RANK), found := [of(-1) for _ in RANKS], dst=LAST)
    same(found, map(of, RANKS))
    flow.comm.gather(of(RANK), found if RANK == 0 else None)
    if RANK == 0:
        for x in of(7).bfloat16(), of(8), of(9):
            flow.comm.send(x, 1)
    elif RANK == 1:
        assert flow.equal(flow.comm.recv(0), of(7).bfloat16())
        assert flow.comm.recv(0, (2, 3), flow.float32, "cpu", out=found[0]) is found[0]
        same(found[:1], [of(8)])
        with pytest.raises(RuntimeError, match=r"\(3,\) was expected"):
            flow.comm.recv(0, [3])


@pytest.mark.parametrize(
    "call",
    [
        lambda: dist.all_reduce(flow.ones(2 + RANK)),
        lambda: dist.all_reduce(flow.ones(2).to(flow.int32 if RANK else flow.float32)),
        lambda: dist.all_reduce(flow.ones(2), ReduceOp.MAX if RANK else ReduceOp.SUM),
        lambda: dist.all_reduce(flow.ones(2 + RANK), async_op=True).wait(),
        lambda: dist.broadcast(flow.ones(2), RANK),
        lambda: dist.barrier() if RANK else dist.all_reduce(flow.ones(2)),
        lambda: dist.all_gather([flow.ones(2) for _ in RANKS], flow.ones(2 + RANK)),
    ],
)
def test_ranks_that_disagree_all_get_an_error(call):
    with pytest.raises(RuntimeError, match=r"ranks disagree: rank 0 calls|rank 1 sends 12 bytes"):
        call()
    dist.barrier()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: dist.all_reduce([1]), TypeError, "all_reduce: tensor must be a tensor"),
        (lambda x: dist.all_reduce(x, "sum"), TypeError, "op must be a ReduceOp"),
        (lambda x: dist.all_reduce(x, ReduceOp.BOR), RuntimeError, "BOR"),
        (lambda x: dist.all_reduce(x.long(), ReduceOp.AVG), RuntimeError, "AVG"),
        (lambda x: dist.all_reduce(x, group=[0]), TypeError, "group must come from"),
        (lambda x: dist.all_reduce(x.expand(2, 2)), RuntimeError, "expanded"),
        (lambda x: dist.all_reduce(x.to("meta")), RuntimeError, "local, dense"),
        (lambda x: dist.all_reduce(x.to_global(ROW, B)), RuntimeError, "local, dense"),
        (lambda x: dist.broadcast(x), ValueError, "exactly one of src and group_src"),
        (lambda x: dist.reduce(x, WORLD), ValueError, "dst must be one of"),
        (lambda x: dist.all_gather([x], x), ValueError, "a tensor for each"),
        (lambda x: dist.all_gather([x.int()] * WORLD, x), ValueError, "must be rillflow.float32"),
        (lambda x: dist.all_gather_into_tensor(x, x), RuntimeError, "must join or stack"),
        (lambda x: dist.all_to_all(None, None), ValueError, "a tensor for each"),
        (lambda x: dist.all_to_all_single(x[:1], x), RuntimeError, "divide evenly"),
        (lambda x: dist.all_to_all_single(x, x, [2], [2]), ValueError, "a tensor for each"),
        (lambda x: dist.all_gather_object([], 1), ValueError, "an entry for each"),
        (lambda x: dist.broadcast_object_list("text"), TypeError, "must be a list"),
        (lambda x: dist.scatter_object_list(None), TypeError, "must be a list"),
        (lambda x: dist.send(x, RANK), ValueError, "another rank"),
        (lambda x: dist.send(x, NEXT, tag=-1), ValueError, "tag must be"),
        (lambda x: dist.recv(x, group=1), TypeError, "group must come from"),
        (lambda x: dist.batch_isend_irecv([x]), ValueError, "must hold P2POps"),
        (lambda x: dist.new_group([0, 0]), ValueError, "ranks must be different"),
        (lambda x: dist.init_process_group("smoke"), ValueError, "backend"),
        (lambda x: dist.init_process_group(0), TypeError, "backend"),
        (lambda x: dist.init_process_group(timeout=3), TypeError, "timedelta"),
        (lambda x: dist.new_group(timeout=datetime.timedelta(0)), ValueError, "positive"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(flow.ones(2))
