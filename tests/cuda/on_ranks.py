"""Checks that each rank of a job runs on its GPU. `test_ranks.py` starts the jobs.

    python -m tests.cuda.on_ranks real|fake|shared BACKEND CHECK...

With `shared`, all ranks take the fake's first GPU. Values are compared with the CPU's.
"""

import copy
import datetime
import io
import itertools
import os
import sys
import time

import pytest

import rillflow as flow
from rillflow import distributed as dist
from rillflow import nn
from rillflow._comm.nccl import agreement
from rillflow._core import dialect

S, B, P = flow.sbp.split, flow.sbp.broadcast, flow.sbp.partial_sum
RANK, WORLD = flow.env.get_rank(), flow.env.get_world_size()
RANKS = range(WORLD)


def close(actual, expected, tolerance=1e-4):
    assert actual.is_cuda
    plain = actual.full_tensor() if isinstance(actual, dist.tensor.DTensor) else actual
    plain = plain._spec.to_plain(plain.detach()).cpu()
    flow.testing.assert_close(plain, expected.detach(), rtol=tolerance, atol=tolerance)


def data(rank, *shape, dtype=flow.float32):
    """Small integers, so that every order of summing is exact."""
    source = flow.Generator().manual_seed(rank)
    return flow.randint(-3, 4, shape, generator=source).to(dtype)


def turned(x):
    """On the GPU, with its dimensions in the opposite order in memory."""
    return x.T.contiguous().cuda().T


def reductions():
    op = dist.ReduceOp
    cases = [
        (op.SUM, flow.float32, lambda x: x.sum(0)), (op.AVG, flow.bfloat16, lambda x: x.mean(0)),
        (op.PRODUCT, flow.int64, lambda x: x.prod(0)), (op.MIN, flow.int32, lambda x: x.amin(0)),
        (op.SUM, flow.bool, lambda x: x.any(0)), (op.SUM, flow.complex64, lambda x: x.sum(0)),
        (op.SUM, flow.int16, lambda x: x.sum(0).short()),
        (op.BXOR, flow.bool, lambda x: x.sum(0) % 2 > 0),
    ]  # fmt: skip
    for kind, dtype, reduce in cases:
        terms = flow.stack([data(rank, 3, 5, dtype=dtype) for rank in RANKS])
        dist.all_reduce(x := terms[RANK].cuda(), kind)
        close(x, reduce(terms), 1e-2 * (dtype is flow.bfloat16))
        dist.reduce(x := turned(terms[RANK]), WORLD - 1, kind)
        close(x, reduce(terms) if RANK == WORLD - 1 else terms[RANK], 1e-2)
    x = flow.tensor([RANK, float("nan") if RANK == 0 else 1.0]).cuda()
    dist.all_reduce(x, op.MAX)
    assert x[0] == WORLD - 1 and x[1].isnan()
    dist.all_reduce(flow.empty(0, 3, device="cuda"))


def collectives():
    parts = [data(rank, 2 * WORLD, 3) for rank in RANKS]
    own, whole = parts[RANK], flow.cat(parts)
    dist.broadcast(x := turned(own), WORLD - 1)
    close(x, parts[-1])
    found = [flow.empty(rank, 3, device="cuda") for rank in RANKS]
    dist.all_gather(found, turned(own)[:RANK])
    close(flow.cat(found), flow.cat([parts[rank][:rank] for rank in RANKS]))
    x = flow.zeros_like(whole).cuda()
    dist.all_gather_into_tensor(x, x.chunk(WORLD)[RANK].copy_(own))
    close(x, whole)
    found = list(x.zero_().chunk(WORLD))
    dist.gather(own.cuda(), found if RANK == 0 else None)
    close(x, whole * (RANK == 0))
    dist.scatter(x := turned(own * 0), [part.cuda() for part in parts] if RANK == 0 else None)
    close(x, own)
    dist.reduce_scatter_tensor(x := flow.empty(2, 3, device="cuda"), own.cuda())
    close(x, sum(parts).chunk(WORLD)[RANK])
    dist.all_to_all_single(x := own.cuda(), x)
    close(x, flow.cat([part.chunk(WORLD)[RANK] for part in parts]))
    dist.all_gather_object(objects := [None] * WORLD, own.cuda())
    close(objects[0], parts[0])
    with pytest.raises(ValueError, match="each of tensor_list must be on cuda"):
        dist.all_gather(parts, own.cuda())
    dist.barrier()


def messages():
    following, before = (RANK + 1) % WORLD, (RANK - 1) % WORLD
    x = turned(flow.zeros(4, 3))
    sent = dist.P2POp(dist.isend, turned(data(RANK, 4, 3)), following)
    for work in dist.batch_isend_irecv([dist.P2POp(dist.irecv, x, before), sent]):
        work.wait()
    close(x, data(before, 4, 3))
    flow.comm.send(data(RANK, 2).cuda(), following)
    close(flow.comm.recv(before), data(before, 2))


def overlap():
    """On a real GPU, a missing wait or memory that is reused too soon changes the values."""
    size, turns = (2**24, 40) if sys.argv[1] == "real" else (64, 2)
    for stream in flow.cuda.current_stream(), flow.cuda.Stream():
        with stream:
            x, gathered = flow.zeros(size, device="cuda"), flow.empty(WORLD, size, device="cuda")
            for _ in range(turns):
                x.add_(1)
            first = dist.all_gather_into_tensor(gathered, x * 2, async_op=True)
            spoilers = [flow.full_like(x, -1) for _ in range(3)]
            second = dist.all_reduce(x, async_op=True)
            assert first.wait() and first.result()[0] is gathered
            later = second.get_future().then(lambda done: x + spoilers[0])  # noqa: B023
            assert (gathered == 2 * turns).all() and (later.wait() == WORLD * turns - 1).all()
            assert second.wait(datetime.timedelta(seconds=60)) and second.is_completed()


def mismatches():
    with pytest.raises(RuntimeError, match=r"the ranks disagree.*shape \(1,\).*shape \(2,\)"):
        dist.all_reduce(flow.ones(RANK + 1, device="cuda"))
    with pytest.raises(RuntimeError, match=r"the ranks disagree.*on a GPU"):
        dist.broadcast(flow.ones(2, device="cuda" if RANK else "cpu"), 0)
    with pytest.raises(RuntimeError, match="rank 1 sends 8 bytes to rank 0, which expects 4"):
        found = [flow.empty(1, device="cuda") for _ in RANKS]
        dist.all_gather(found, flow.ones(1 + (RANK == 1), device="cuda"), async_op=True).wait()
    dist.all_reduce(x := flow.ones(1, device="cuda"))
    assert x.item() == WORLD


def resharding():
    everywhere, last = flow.placement.all("cuda"), flow.placement("cuda", [WORLD - 1])
    value, main = data(0, 5, 3), flow.placement.all("cpu")
    whole = value.to_global(everywhere, B)
    assert whole.is_cuda and whole.to_local().device == flow.ones(0).cuda().device
    assert repr(everywhere) == f'rillflow.placement(type="cuda", ranks={list(RANKS)})'
    for source, target in itertools.product([S(0), S(1), B, P], repeat=2):
        x = whole.to_global(sbp=source)
        for placement in everywhere, last:
            close(moved := x.to_global(placement, target), value)
        close(moved.to_global(main, source).to_global(everywhere, target), value)
        assert (x.cpu().placement, x.cpu().sbp, x.cpu().cuda().sbp) == (main, (source,), (source,))
    close(data(RANK, 3).half().cuda().to_global(everywhere, P).to_global(sbp=S(0)).float(),
          sum(data(rank, 3) for rank in RANKS))  # fmt: skip
    x = flow.tensor(value.tolist(), placement=everywhere, sbp=S(0))
    x[1] += flow.tensor(1.0, device="cuda")
    assert x.to("cuda") is x and x.tolist() == x.numpy().tolist() and x[1, 0] == value[1, 0] + 1
    assert 'type="cuda"' in (text := repr(x)) and "device=" not in text
    flow.manual_seed(1)
    drawn = flow.rand(5, 3, placement=everywhere, sbp=S(0))
    flow.manual_seed(1)
    close(drawn, flow.rand(5, 3), 0)
    shard, scale = data(RANK, 2).requires_grad_(), flow.tensor(2.0, requires_grad=True)
    (shard.to_global(everywhere, S(0)).cpu().cuda() * scale).sum().backward()
    assert shard.grad.is_cpu and scale.grad.is_cpu and shard.grad.tolist() == [2, 2]


def saving():
    everywhere, folder = flow.placement.all("cuda"), os.environ["SHARED_FOLDER"]
    x = data(0, 5, 3).to_global(everywhere, B).to_global(sbp=S(0))
    flow.save({"x": x}, file := io.BytesIO(), global_dst_rank=0)
    file.seek(0)
    close(flow.load(file, map_location=everywhere)["x"], data(0, 5, 3))
    dist.checkpoint.save({"x": x}, checkpoint_id=f"{folder}/sharded")
    loaded = dist.checkpoint.load(checkpoint_id=f"{folder}/sharded")["x"]
    assert (loaded.placement, loaded.sbp) == (everywhere, (S(0),))
    close(loaded, data(0, 5, 3))
    dist.checkpoint.load({"x": x.zero_()}, checkpoint_id=f"{folder}/sharded")
    close(x, data(0, 5, 3))


def network(norm=nn.Identity, width=6):
    flow.manual_seed(0)
    layers = nn.Linear(4, width, bias=False), norm(width), nn.Tanh(), nn.Linear(width, 2)
    return nn.Sequential(*layers)


def batch(step):
    return data(step, 3 * WORLD, 4) / 3


def train(model, feed=lambda x: x, steps=3):
    optimizer = flow.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    for step in range(steps):
        optimizer.zero_grad()
        model(feed(batch(step))).square().mean().backward()
        optimizer.step()
    return model


def own_rows(x):
    return x.chunk(WORLD)[RANK]


def same_state(model, reference):
    states = (x.state_dict().values() for x in (model, reference))
    for actual, expected in zip(*states, strict=True):
        close(actual, expected, 1e-5)


def data_parallel():
    """The first weight is large enough to be averaged where it lies."""
    reference = train(network(nn.BatchNorm1d, 8192))
    for options in {"bucket_cap_mb": 0.05}, {"gradient_as_bucket_view": True}, {"static_graph": 1}:
        model = nn.SyncBatchNorm.convert_sync_batchnorm(network(nn.BatchNorm1d, 8192)).cuda()
        for x in model.state_dict().values():
            x.add_(RANK)
        model = nn.parallel.DistributedDataParallel(model, [flow.cuda.current_device()], **options)
        if "static_graph" in options:
            model.register_comm_hook(
                None, dist.algorithms.ddp_comm_hooks.default_hooks.allreduce_hook
            )
        same_state(train(model, own_rows), reference)
    layers = nn.ModuleList([nn.Linear(1, 1) for _ in range(3)]).cuda()
    layers.forward = lambda x: layers[RANK == 0](x)
    model = nn.parallel.DistributedDataParallel(layers)
    with model.join(divide_by_initial_world_size=False):
        for _ in range(1 + (RANK == 0)):
            model.zero_grad()
            model(flow.ones(1, device="cuda")).sum().backward()
    assert layers[1].bias.grad.item() == pytest.approx(1 if RANK == 0 else 1 / WORLD)
    assert layers[2].bias.grad is None


def global_training():
    everywhere, reference = flow.placement.all("cuda"), train(network())

    def feed(x):
        return own_rows(x).to_global(everywhere, S(0))

    same_state(train(network().to_global(everywhere, B), feed), reference)

    class Step(nn.Graph):
        def __init__(self, model):
            super().__init__()
            self.model = model
            self.add_optimizer(flow.optim.SGD(model.parameters(), 1e-3, momentum=0.9))

        def build(self, x):
            (loss := self.model(x).square().mean()).backward()
            return loss

    model = network().to_global(flow.placement.all("cpu"), B).cuda()
    model[3].weight = nn.Parameter(model[3].weight.detach().to_global(sbp=S(1)))
    graph = Step(model)
    for step in range(5):
        assert graph(feed(batch(step))).is_cuda
    same_state(model, train(network(), steps=5))


def meshes():
    tensors, fsdp = dist.tensor, dist.fsdp
    mesh, value = dist.init_device_mesh("cuda", (WORLD,)), data(0, 5, 3)
    x = tensors.distribute_tensor(data(RANK, 5, 3), mesh, [tensors.Shard(0)])
    assert mesh.device_type == "cuda" and x.device == x.to_local().device
    close(x.T @ x * flow.tensor(2.0).cuda(), value.T @ value * 2)
    assert x.cpu().device.type == "cpu" and x.cpu().placements == x.placements
    close(copy.deepcopy(x.cpu().cuda()).redistribute(placements=[tensors.Shard(1)]), value)
    close(tensors.ones(3, device_mesh=mesh) + flow.zeros_like(x, device="cuda")[0], flow.ones(3))
    reference = train(network())
    for policy in fsdp.OffloadPolicy(), fsdp.CPUOffloadPolicy():
        model = network()
        for part in model[0], model:
            fsdp.fully_shard(part, mesh=mesh, offload_policy=policy)
        assert model[0].weight.is_cpu == isinstance(policy, fsdp.CPUOffloadPolicy)
        same_state(train(model, own_rows).cuda(), reference)


def sharded_state():
    """A model that is never whole, in two kinds of parallelism, with clipping and a checkpoint."""
    parallel, states = dist.tensor.parallel, dist.checkpoint.state_dict
    mesh = dist.init_device_mesh("cuda", (1, WORLD), mesh_dim_names=("dp", "tp"))
    model, reference, folder = network().to("meta"), network(), os.environ["SHARED_FOLDER"]
    styles = {"0": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
    dist.fsdp.fully_shard(parallel.parallelize_module(model, mesh["tp"], styles), mesh=mesh["dp"])
    whole = states.StateDictOptions(full_state_dict=True)
    states.set_model_state_dict(
        model.to_empty(device="cuda"), reference.state_dict(), options=whole
    )
    for x in model, reference:
        x(batch(0)).square().mean().backward()
        nn.utils.clip_grad_norm_(x.parameters(), 0.1)
        flow.optim.AdamW(x.parameters(), eps=1e-3).step()
    dist.checkpoint.save(model.state_dict(), checkpoint_id=f"{folder}/model")
    for x in model.state_dict().values():
        x.zero_()
    dist.checkpoint.load(model.state_dict(), checkpoint_id=f"{folder}/model")
    same_state(model, reference)


def oneflow_takes_the_ranks_gpu():
    vars(flow.cuda._devices.gpus.current).clear()
    with dialect.selected("oneflow"):
        assert flow.ones(1).to("cuda").device.index == RANK % flow.cuda.device_count()
    flow.cuda.set_device(RANK % flow.cuda.device_count())


def a_rank_ends():
    """It must be the last check."""
    if RANK == 1:
        os._exit(0)
    with pytest.raises(dist.DistBackendError, match="all_reduce: rank 1 ended without taking part"):
        dist.all_reduce(flow.ones(1, device="cuda"))


def a_rank_stalls_in_nccl():
    """It must be the last check."""
    group, x = dist.new_group(timeout=datetime.timedelta(seconds=1)), flow.ones(1, device="cuda")
    dist.barrier()
    if RANK == 1:
        with agreement.agreed(
            group._communicator, x.device, "all_reduce", "SUM of float32 of shape (1,)"
        ):
            time.sleep(0.1)
    else:
        with pytest.raises(dist.DistBackendError, match="waited 1 s for the other ranks' GPUs"):
            dist.all_reduce(x, group=group)
    dist.barrier()


def main(kind, backend, *checks):
    if kind != "real":
        from tests.cuda.conftest import install_fakes

        install_fakes(pytest.MonkeyPatch(), {})
        if kind == "shared":
            sys.modules["cupy"].cuda.runtime.getDeviceCount = lambda: 1
    flow.backends.cuda.matmul.allow_tf32 = False
    flow.cuda.set_device(gpu := RANK % flow.cuda.device_count())
    store = f"file://{os.environ['SHARED_FOLDER']}/store"
    dist.init_process_group(backend, store, device_id=flow.device("cuda", gpu))
    for check in checks:
        globals()[check]()
    print("NCCL" if agreement._communicators else "host", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
