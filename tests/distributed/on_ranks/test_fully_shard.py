"""`fully_shard`, against one process that trains on all the ranks' batches."""

import copy
import dataclasses
import weakref

import pytest

import rillflow as flow
from rillflow import distributed as dist
from rillflow import nn
from rillflow.distributed import checkpoint as dcp
from rillflow.distributed.checkpoint import format_utils
from rillflow.distributed.checkpoint import state_dict as states
from rillflow.distributed.fsdp import (
    MixedPrecisionPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from rillflow.distributed.tensor import DTensor, Replicate, Shard
from rillflow.distributed.tensor import parallel as tp
from rillflow.testing import assert_close
from rillflow.utils.checkpoint import checkpoint

RANK, SIZE = dist.get_rank(), dist.get_world_size()


@pytest.fixture(autouse=True)
def job():
    dist.init_process_group()
    yield
    dist.destroy_process_group()


def batch(seed):
    return flow.randn(3, 2, 5, generator=flow.Generator().manual_seed(seed))


class Block(nn.Module):
    inside = None

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(5, 7), nn.Linear(7, 5)
        self.scale = nn.Parameter(flow.rand(1))

    def body(self, x):
        return self.down(self.up(x).tanh()) * self.scale

    def forward(self, x):
        if self.inside is None:
            return self.body(x).view_as(x)
        return checkpoint(self.body, x, use_reentrant=self.inside)


class Model(nn.Module):
    def __init__(self, way=lambda blocks, x: blocks(x), seed=0):
        super().__init__()
        flow.manual_seed(seed)
        self.first, self.way = nn.Linear(5, 5), way
        self.blocks = nn.Sequential(Block(), Block(), Block())

    def forward(self, x):
        return self.way(self.blocks, self.first(x))


def sharded(model, **options):
    for block in model.blocks:
        fully_shard(block, **options)
    return fully_shard(model, **options)


def whole(model):
    return states.get_model_state_dict(model, options=states.StateDictOptions(full_state_dict=True))


def step(model, optimizer, seeds):
    optimizer.zero_grad()
    for seed in seeds:
        (model(batch(seed)).square().mean() / len(seeds)).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.05)
    optimizer.step()
    return norm.item()


def check_training(model, twin, make=lambda x: flow.optim.SGD(x, 1.0, momentum=0.5), group=None):
    optimizers = make(model.parameters()), make(twin.parameters())
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    for first in 0, 10:
        wanted = step(model, optimizers[0], range(first, first + size))
        assert step(twin, optimizers[1], [first + rank]) == pytest.approx(wanted, rel=1e-4)
    assert_close(whole(twin), dict(model.state_dict()))
    return optimizers[1]


WAYS = {
    "plain": lambda blocks, x: blocks(x),
    "twice": lambda blocks, x: blocks[0](blocks[1](blocks[1](blocks[0](x)))),
    "side by side": lambda blocks, x: blocks[2](x) * blocks[0](x) + blocks[1](x.detach()),
    "written": lambda blocks, x: blocks[1](blocks[0](x).add_(1)).mul_(2),
    "checkpoint": lambda blocks, x: checkpoint(blocks, x, use_reentrant=False),
    "reentrant": lambda blocks, x: blocks[2](checkpoint(blocks[:2], x, use_reentrant=True)),
}


@pytest.mark.repetition
@pytest.mark.parametrize("way", WAYS)
def test_it_trains_as_one_process_does(way):
    for reshards in None, True, False:
        twin = sharded(Model(WAYS[way]), reshard_after_forward=reshards)
        check_training(Model(WAYS[way]), twin)


@pytest.mark.repetition
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_inside_a_sharded_module(reentrant, monkeypatch):
    monkeypatch.setattr(Block, "inside", reentrant)
    check_training(Model(), sharded(Model()))


@pytest.mark.repetition
@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "RMSprop", "NAdam", "Adagrad"])
def test_optimizers_keep_their_state_in_shards(name):
    twin = sharded(Model(), shard_placement_fn=lambda x: Shard(-1))
    optimizer = check_training(Model(), twin, lambda x: getattr(flow.optim, name)(x, 1e-3))
    for parameter, state in optimizer.state.items():
        alike = [x for x in state.values() if x.shape == parameter.shape]
        assert all(x.placements == (Shard(parameter.ndim - 1),) for x in alike)


@pytest.mark.repetition
def test_ties_and_frozen_parameters():
    def made():
        model = Model()
        model.blocks[2].up.weight = model.blocks[0].up.weight
        model.blocks[1].requires_grad_(False)
        return model

    twin = made()
    fully_shard(list(twin.blocks))
    check_training(made(), fully_shard(twin))
    assert twin.blocks[2].up.weight is twin.blocks[0].up.weight


@pytest.mark.repetition
def test_ranks_may_use_different_parameters():
    twin = fully_shard(Model(lambda blocks, x: blocks[0](x) if RANK else x))
    twin(batch(0)).sum().backward()
    (model := Model()).blocks[0](model.first(batch(0))).sum().backward()
    wanted = model.blocks[0].up.weight.grad * (SIZE - 1) / SIZE
    assert_close(twin.blocks[0].up.weight.grad.full_tensor(), wanted)
    assert twin.blocks[1].up.weight.grad is None


def test_whole_parameters_live_only_while_their_module_computes():
    twin, copies, alive = sharded(Model()), [], []

    def note(layer, *_):
        copies.append(weakref.ref(layer.weight._storage))
        alive.append(sum(x() is not None for x in copies))
        assert type(layer.weight) is nn.Parameter

    for block in twin.blocks:
        block.down.register_forward_pre_hook(note)
        block.down.register_full_backward_pre_hook(note)
    loss = twin(batch(RANK)).sum()
    assert not any(x() for x in copies)
    loss.backward()
    assert alive == [1] * 6 and not any(x() for x in copies)
    for x in twin.parameters():
        for shard in x.to_local(), x.grad.to_local():
            assert shard._storage.nbytes == shard.nbytes <= -(-len(x) // SIZE) * x[0].nbytes


@pytest.mark.repetition
def test_gradients_add_up_without_messages():
    model, twin = Model(), sharded(Model())
    twin.set_requires_gradient_sync(False)
    twin.set_reshard_after_forward(False)
    twin.set_reshard_after_backward(False)
    twin(batch(RANK)).sum().backward()
    with dist.record_redistributions() as moved:
        twin(batch(RANK)).sum().backward()
    assert moved.bytes == 0
    twin.set_requires_gradient_sync(True)
    twin.set_reshard_after_backward(True)
    twin(batch(RANK)).sum().backward()
    sum(model(batch(rank)).sum() * 3 / SIZE for rank in range(SIZE)).backward()
    assert_close(
        [x.grad for x in model.parameters()], [x.grad.full_tensor() for x in twin.parameters()]
    )


@pytest.mark.repetition
def test_the_last_pass_reduces_the_modules_that_it_misses():
    model, twin = Model(), sharded(Model(), reshard_after_forward=False)
    twin.set_requires_gradient_sync(False)
    twin(batch(0)).sum().backward()
    twin.set_requires_gradient_sync(True)
    twin.way = lambda blocks, x: (blocks[0](x), x)[1]
    twin(batch(0)).sum().backward()
    model(batch(0)).sum().backward()
    grads = [x.grad.full_tensor() for x in twin.blocks.parameters()]
    assert_close(grads, [x.grad for x in model.blocks.parameters()])


@pytest.mark.repetition
def test_parameters_that_stay_gathered_follow_their_shards():
    twin = sharded(Model(), reshard_after_forward=False)
    shards = list(twin.parameters())
    with flow.no_grad():
        assert twin(batch(0)).any()
        for x in shards:
            x.zero_()
        assert not twin(batch(0)).any()


@pytest.mark.repetition
def test_a_step_between_forward_and_backward_is_refused():
    twin = sharded(Model())
    loss = twin(batch(0)).sum()
    (weight := twin.blocks[0].up.weight.detach()).neg_()
    with pytest.raises(RuntimeError, match="modified in place"):
        loss.backward()
    weight.neg_()
    twin.reshard()
    twin.blocks[0].reshard()
    check_training(Model(), twin)


@pytest.mark.repetition
def test_mixed_precision():
    @dataclasses.dataclass
    class Output:
        value: flow.Tensor

    class Wrapped(Block):
        def forward(self, x):
            assert x.dtype is self.up.weight.dtype is flow.bfloat16
            return Output(self.body(x))

    flow.manual_seed(0)
    twin = copy.deepcopy(model := Wrapped())
    fully_shard(twin, mp_policy=MixedPrecisionPolicy(flow.bfloat16, flow.float32, flow.float64))
    (result := twin(batch(RANK)).value).sum().backward()
    model.bfloat16()
    sums = (model(batch(rank).bfloat16()).value.sum() for rank in range(SIZE))
    wanted = sum(flow.autograd.grad(x, model.up.weight)[0].float() for x in sums) / SIZE
    assert result.dtype is flow.float64 and twin.up.weight.dtype is flow.float32
    assert_close(twin.up.weight.grad.full_tensor(), wanted)


@pytest.mark.skipif(SIZE % 2, reason="the mesh has two columns")
def test_meshes_of_two_dimensions(shared_path):
    mesh = dist.init_device_mesh("cpu", (SIZE // 2, 2), mesh_dim_names=("data", "model"))
    check_training(Model(), sharded(Model(), mesh=mesh))

    def made(seed):
        model = Model(seed=seed)
        tp.parallelize_module(
            model.first, mesh["model"], tp.ColwiseParallel(output_layouts=Replicate())
        )
        for block in model.blocks:
            block.scale = nn.Parameter(DTensor.from_local(block.scale.detach(), mesh["model"]))
            plan = {"up": tp.ColwiseParallel(), "down": tp.RowwiseParallel(use_local_output=False)}
            tp.parallelize_module(block, mesh["model"], plan)
            block.register_forward_hook(lambda _, args, output: output.full_tensor())
        return sharded(model, mesh=mesh["data"])

    check_training(model := Model(), twin := made(0), group=mesh.get_group("data"))
    dcp.save({"model": twin}, checkpoint_id=shared_path)
    dcp.load({"model": (again := made(1))}, checkpoint_id=shared_path)
    dcp.load({"model": (plain := Model(seed=1))}, checkpoint_id=shared_path)
    assert_close([whole(again), whole(plain)], [whole(model)] * 2)


@pytest.mark.repetition
def test_a_model_from_the_meta_device():
    with flow.device("meta"):
        twin = sharded(Model())
    assert all(x.is_meta and x.placements == (Shard(0),) for x in twin.state_dict().values())
    with pytest.raises(RuntimeError, match="to_empty"):
        twin(batch(0))
    twin.to_empty(device="cpu")
    twin.first.reset_parameters()
    assert 0 < twin.first.weight.full_tensor().abs().max() < 5**-0.5
    states.set_model_state_dict(twin, Model().state_dict())
    check_training(Model(), twin)


@pytest.mark.repetition
@pytest.mark.parametrize("way", ["objects", "shards", "flat", "broadcast", "file"])
def test_training_resumes(way, shared_path):
    optimizer = flow.optim.Adam((twin := sharded(Model())).parameters(), 0.01)
    step(twin, optimizer, [RANK])
    with flow.device("meta" if way in ("broadcast", "file") else "cpu"):
        again = sharded(Model(seed=1))
    resumed, is_whole = flow.optim.Adam(again.parameters()), way in ("broadcast", "file")
    options = states.StateDictOptions(
        full_state_dict=is_whole,
        cpu_offload=way == "broadcast",
        broadcast_from_rank0=way == "broadcast",
        flatten_optimizer_state_dict=way == "flat",
    )
    if way == "objects":
        dcp.save([twin, optimizer], checkpoint_id=shared_path)
        dcp.load([again, resumed], checkpoint_id=shared_path)
    else:
        state = states.get_state_dict(twin, optimizer, options=options)
        assert (way == "broadcast" and RANK > 0) == (state == ({}, {}))
        if way == "file":
            dcp.save(states.get_state_dict(twin, optimizer), checkpoint_id=shared_path)
            format_utils.dcp_to_torch_save(shared_path, file := shared_path / f"whole {RANK}")
            state = flow.load(file)
        elif not is_whole:
            dcp.async_save(state, storage_writer=dcp.FileSystemWriter(shared_path)).result()
            state = states.get_state_dict(again, resumed, options=options)
            dcp.load(state, storage_reader=dcp.FileSystemReader(shared_path))
        given = {"model_state_dict": state[0], "optim_state_dict": state[1]}
        states.set_state_dict(again, resumed, **given, options=options)
    assert step(twin, optimizer, [RANK + 10]) == step(again, resumed, [RANK + 10])
    assert_close(whole(again), whole(twin), rtol=0, atol=0)
    assert resumed.state[again.first.weight]["exp_avg"].placements == (Shard(0),)


@pytest.mark.repetition
def test_state_dicts_drop_the_wrappers_prefixes(shared_path):
    wrapped = flow.compile(nn.parallel.DistributedDataParallel(Model(seed=1)))
    optimizer = flow.optim.SGD(wrapped.parameters(), 0.1, momentum=0.9)
    of_model, of_optimizer = states.get_state_dict(wrapped, optimizer)
    assert list(of_model) == list(of_optimizer["state"]) == list(Model().state_dict())
    states.set_model_state_dict(wrapped, Model().state_dict())
    assert_close(whole(wrapped), whole(Model()))
    dcp.save({"a": flow.ones(1)}, checkpoint_id=shared_path)
    state, planner = (
        {"a": flow.zeros(1), "b": flow.zeros(1)},
        dcp.DefaultLoadPlanner(True, True, True),
    )
    dcp.load(state, checkpoint_id=shared_path, planner=planner)
    assert [x.item() for x in state.values()] == [1, 0]
    with pytest.raises(RuntimeError, match="overwrite"):
        dcp.save(state, storage_writer=dcp.FileSystemWriter(shared_path, overwrite=False))


@pytest.mark.repetition
def test_other_methods_and_misuse():
    twin = sharded(Model())
    with pytest.raises(RuntimeError, match="DTensor"):
        twin.blocks[0].body(batch(0))
    register_fsdp_forward_method(twin.blocks[0], "body")
    assert_close(twin.blocks[0].body(batch(0)), Model().blocks[0](batch(0)))
    with pytest.raises(RuntimeError, match="sharded already"):
        fully_shard(twin)
    with pytest.raises(ValueError, match="never called"):
        fully_shard(nn.ModuleList([Block()]))
    with pytest.raises(TypeError, match="state dict"):
        copy.deepcopy(twin)
    with pytest.raises(RuntimeError, match="DTensor"):
        twin.load_state_dict(Model().state_dict())
    twin.load_state_dict(Model().state_dict(), assign=True)
    with pytest.raises(RuntimeError, match="replaced by a plain tensor"):
        twin(batch(0))
