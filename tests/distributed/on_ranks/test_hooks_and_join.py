"""Communication hooks and `join`, against one process that has all the data."""

import copy
import datetime

import pytest

import rillflow as flow
from rillflow import distributed as dist
from rillflow import nn
from rillflow.distributed.algorithms import Join, Joinable, JoinHook
from rillflow.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks
from rillflow.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power
from rillflow.nn.parallel import DistributedDataParallel
from rillflow.testing import assert_close
from tests.distributed.layouts import RANK, WORLD
from tests.distributed.on_ranks.test_data_parallel import (  # noqa: F401
    RANKS,
    grads,
    loss_of,
    mean_loss,
    network,
    some_gradients_are_large,
)


def test_futures_of_collectives_and_a_callback_that_waits_for_another():
    def again(done):
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

    future = dist.all_reduce(x := flow.ones(2), async_op=True).get_future()
    assert future.then(again).wait() is x and x.tolist() == [WORLD**2] * 2
    work = dist.all_gather_into_tensor(whole := flow.zeros(2 * WORLD), x, async_op=True)
    assert work.wait(datetime.timedelta(minutes=1)) and work.result()[0] is whole
    assert dist.all_reduce_coalesced([x, whole], async_op=True).wait()[1].sum() == 2 * WORLD**4


def test_subgroups_and_lists_of_objects():
    own, groups = dist.new_subgroups(1)
    assert own is groups[RANK] and dist.get_process_group_ranks(own) == [RANK]
    backwards = dist.new_group(RANKS[::-1], sort_ranks=False)
    dist.all_gather_object(found := [None] * WORLD, RANK, backwards)
    assert found == list(RANKS[::-1])
    if RANK == 0:
        dist.send_object_list([{"a": 1}, "b"], 1)
    elif RANK == 1:
        assert dist.recv_object_list(found := [None, None]) == 0 and found == [{"a": 1}, "b"]
    dist.monitored_barrier(timeout=datetime.timedelta(minutes=1))


@pytest.mark.parametrize("as_views", [False, True])
@pytest.mark.parametrize(
    ("hook", "dtype"),
    [
        (default_hooks.allreduce_hook, flow.float32),
        (default_hooks.fp16_compress_hook, flow.float16),
        (default_hooks.bf16_compress_wrapper(default_hooks.allreduce_hook), flow.bfloat16),
    ],
)
def test_default_hooks(hook, dtype, as_views):
    model = DistributedDataParallel(network(), bucket_size=4, gradient_as_bucket_view=as_views)
    model.register_comm_hook(None, hook)
    for step in range(2):
        model.zero_grad(set_to_none=False)
        loss_of(model, RANK, step).backward()
        terms = [
            flow.autograd.grad(loss_of(x := network(), r, step), x.parameters()) for r in RANKS
        ]
        sums = [
            sum((x.to(dtype) / WORLD).float() for x in each) for each in zip(*terms, strict=True)
        ]
        assert_close([x.to(dtype) for x in grads(model)], [x.to(dtype) for x in sums])
        assert all(flow.equal(x, x.to(dtype).float()) for x in grads(model))


def test_a_hook_sees_each_ranks_own_gradients_and_may_finish_later():
    def hook(state, bucket):
        state.append((bucket, flow.futures.Future()))
        for earlier, future in state if bucket.is_last() else ():
            for parameter, gradient in zip(earlier.parameters(), earlier.gradients(), strict=True):
                assert_close(gradient, own[parameter])
            assert len(earlier.buffer()) == sum(x.numel() for x in earlier.parameters())
            future.set_result(earlier.buffer() * 3)
        return state[-1][1]

    module = network().to(memory_format=flow.channels_last)
    own = flow.autograd.grad(loss_of(module, RANK), parameters := list(module.parameters()))
    own = dict(zip(parameters, own, strict=True))
    model = DistributedDataParallel(module, bucket_size=2)
    model.register_comm_hook(seen := [], hook)
    with pytest.raises(RuntimeError, match="takes one hook"):
        model.register_comm_hook(None, hook)
    loss_of(model, RANK).backward()
    assert [bucket.index() for bucket, _ in seen] == [0, 1, 2]
    assert_close(grads(model), [3 * x for x in own.values()])


def test_a_hook_leaves_unused_parameters_without_gradients():
    (module := nn.Linear(2, 1)).unused = nn.Parameter(flow.ones(2))
    (model := DistributedDataParallel(module)).register_comm_hook(None, debugging_hooks.noop_hook)
    model(flow.full((2,), float(RANK))).backward()
    assert module.unused.grad is None and module.weight.grad.tolist() == [[RANK] * 2]


def wrong_size(state, bucket):
    return debugging_hooks.noop_hook(state, bucket).then(lambda done: done.value()[:1])


@pytest.mark.parametrize(
    ("hook", "message"), [(lambda *_: None, "must return a Future"), (wrong_size, "of 3 elements")]
)
def test_bad_hooks(hook, message):
    (model := DistributedDataParallel(nn.Linear(2, 1))).register_comm_hook(None, hook)
    with pytest.raises((TypeError, RuntimeError), match=message):
        model(flow.ones(2)).backward()


@pytest.mark.parametrize("hook", [power.powerSGD_hook, power.batched_powerSGD_hook])
def test_powersgd_is_exact_at_a_low_rank_and_loses_nothing_in_the_end(hook):
    def gradient(rank, step):
        generator = flow.Generator().manual_seed(10 * step + rank)
        rows = flow.ones(16, 1) if step < 2 else flow.randn(16, 16, generator=generator)
        return rows @ flow.randn(rows.shape[1], 16, generator=generator)

    model = DistributedDataParallel(nn.Linear(16, 16, bias=False))
    model.register_comm_hook(state := power.PowerSGDState(None, 2, start_powerSGD_iter=1), hook)
    sent = wanted = 0
    for step in range(4):
        model.zero_grad()
        model(flow.eye(16)).backward(gradient(RANK, step).t())
        sent = sent + model.weight.grad
        wanted = wanted + sum(gradient(rank, step) for rank in RANKS) / WORLD
        assert flow.allclose(sent, wanted, atol=1e-4) == (step < 2)
    dist.all_reduce(lost := state.error_dict[0].view(16, 16), dist.ReduceOp.AVG)
    assert_close(sent + lost, wanted, atol=1e-4, rtol=0)
    assert flow.linalg.matrix_rank(model.weight.grad, rtol=1e-4) == 2
    assert copy.deepcopy(state).compression_stats() == (4, 768, 192)


@pytest.mark.parametrize("longest", [0, WORLD - 1])
@pytest.mark.parametrize("way", ["by all", "by active", "hook", "views"])
def test_join(way, longest):
    steps = [3 if rank == longest else rank % 2 for rank in RANKS]
    model = DistributedDataParallel(
        network(), bucket_size=4, gradient_as_bucket_view=way == "views"
    )
    if way == "hook":
        model.register_comm_hook(None, default_hooks.allreduce_hook)
    optimizer = flow.optim.SGD(model.parameters(), 0.1)
    with model.join(divide_by_initial_world_size=way != "by active"):
        for step in range(steps[RANK]):
            optimizer.zero_grad()
            with model.no_sync():
                loss_of(model, RANK, step + 5).backward()
            loss_of(model, RANK, step).backward()
            optimizer.step()
    optimizer = flow.optim.SGD((alone := network()).parameters(), 0.1)
    for step in range(3):
        optimizer.zero_grad()
        active = [rank for rank in RANKS if step < steps[rank]]
        loss = mean_loss(alone, step, active) + mean_loss(alone, step + 5, active)
        (loss * (1 if way == "by active" else len(active) / WORLD)).backward()
        optimizer.step()
    assert_close(list(model.parameters()), list(alone.parameters()))
    model.zero_grad(), alone.zero_grad()
    loss_of(model, RANK).backward(), mean_loss(alone).backward()
    assert_close(grads(model), grads(alone))


class Counter(Joinable, JoinHook):
    join_device, join_process_group, total = "cpu", None, 0

    def __call__(self, amount=1):
        if amount:
            Join.notify_join_context(self)
        dist.all_reduce(count := flow.tensor(amount))
        self.total += count.item()

    def join_hook(self, **kwargs):
        return self

    def main_hook(self):
        self(0)

    def post_hook(self, is_last_joiner):
        self.was_last = is_last_joiner


def test_join_with_buffers_and_a_second_joinable():
    model, counter = DistributedDataParallel(nn.BatchNorm1d(1)), Counter()
    with Join([model, counter]):
        for _ in range(RANK + 1):
            model(flow.randn(4, 1)).sum().backward()
            counter()
    assert model.num_batches_tracked == WORLD and counter.total == sum(RANKS) + WORLD
    assert counter.was_last == (RANK == WORLD - 1)


def test_join_may_stop_every_rank_when_one_runs_out():
    model, steps = DistributedDataParallel(nn.Linear(1, 1)), 0
    with pytest.raises(RuntimeError, match="run out"), model.join(throw_on_early_termination=True):
        for _ in range(RANK + 2):
            model(flow.ones(1)).backward()
            steps += 1
    assert steps == 2
    dist.barrier()
