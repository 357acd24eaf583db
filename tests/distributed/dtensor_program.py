"""A PyTorch program that shards tensors and models, and writes down what each rank sees.

    dtensor_program.py FOLDER

It runs under PyTorch and under rillflow, on 2 or 4 ranks.
"""

import os
import pickle
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed import tensor as dt
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor import parallel as tp

FOLDER, RANK, SIZE = Path(sys.argv[1]), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
seen = {}


def plain(x):
    if isinstance(x, DTensor):
        return {"placements": repr(x.placements), "shape": tuple(x.shape), "": plain(x.to_local())}
    if isinstance(x, torch.Tensor):
        return {"dtype": str(x.dtype), "": x.detach().double().numpy().copy()}
    if isinstance(x, dict):
        return {key: plain(value) for key, value in x.items()}
    return [plain(item) for item in x] if isinstance(x, list | tuple) else x


def note(name, *values):
    assert name not in seen
    seen[name] = plain(values)


def noise(*shape, seed=0):
    return torch.tensor(np.random.default_rng(seed).normal(size=shape), dtype=torch.float32)


def indices(count, *shape, seed=0):
    return torch.tensor(np.random.default_rng(seed).integers(count, size=shape))


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(6), nn.Linear(6, hidden), nn.Linear(hidden, 6)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Model(nn.Module):
    def __init__(self, words=9, hidden=5):
        super().__init__()
        self.embed, self.head = nn.Embedding(words, 6), nn.Linear(6, words, bias=False)
        self.blocks = nn.Sequential(Block(hidden), Block(hidden))
        with torch.no_grad():
            for i, parameter in enumerate(self.parameters()):
                parameter.copy_(noise(*parameter.shape, seed=i) / 2)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


def loss_of(model, seed):
    logits = model(indices(8, 3, 4, seed=seed))
    return F.cross_entropy(logits.flatten(0, 1), indices(8, 12, seed=seed + 100))


def meshes():
    mesh = init_device_mesh("cpu", (SIZE // 2, 1, 2), mesh_dim_names=("a", "b", "c"))
    mesh["a", "b"]._flatten("ab")
    for name in "a", "c", "ab", ("a", "c"), ("ab", "c"):
        part = mesh[name]
        groups = [dist.get_process_group_ranks(x) for x in part.get_all_groups()]
        place = list(part.get_coordinate()), part.get_local_rank(0), part.size(), part.ndim
        note(f"mesh {name}", part.mesh, part.shape, part.mesh_dim_names, groups, place)
    dist.all_reduce(total := torch.tensor([float(RANK)]), group=mesh.get_group("c"))
    note("group", total)


def tensors(mesh):
    kinds = Shard(0), Shard(-1), Replicate()
    for i, first in enumerate(kinds):
        x = distribute_tensor(noise(5, 9, seed=RANK), mesh, [first])
        note(f"distributed {i}", x, x.full_tensor(), str(x.device), x * 2, x.t(), x.bfloat16())
        note(f"moved {i}", [x.redistribute(mesh, [second]) for second in kinds])
        note(f"like {i}", torch.ones_like(x, device="cpu"), x.detach().clone().add_(1))
    for op in "sum", "avg", "max", "min":
        note(op, DTensor.from_local(noise(3, seed=RANK), mesh, [Partial(op)]).full_tensor())
    note("ones", dt.ones(10, 2, device_mesh=mesh, placements=[Shard(0)]))
    note("full", dt.full((2, 3), 7, device_mesh=mesh, placements=[Shard(1)], dtype=torch.int32))
    own = noise(2, 3, seed=RANK).requires_grad_()
    weight = nn.Parameter(distribute_tensor(noise(3, 4), mesh))
    product = DTensor.from_local(own, mesh, [Shard(0)]) @ weight
    product.full_tensor().square().sum().backward()
    note("product", product, product.sum(0).placements[0].is_partial())
    note("gradients", own.grad, weight.grad.full_tensor(), isinstance(weight, nn.Parameter))
    weight.grad = None
    (weight.to_local(grad_placements=[Partial()]) * (RANK + 1)).sum().backward()
    note("grad_placements", weight.grad.full_tensor())


def parallelize(model, mesh, **head):
    plan = {
        "embed": tp.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "blocks.*.norm": tp.SequenceParallel(),
        "blocks.*.up": tp.ColwiseParallel(input_layouts=Shard(1)),
        "blocks.*.down": tp.RowwiseParallel(output_layouts=Shard(1)),
        "head": tp.ColwiseParallel(input_layouts=Shard(1), **head),
    }
    return tp.parallelize_module(model, mesh, plan)


def train(name, model, seed, clips=True):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
    for step in range(2):
        optimizer.zero_grad()
        for part in range(2):
            if hasattr(model, "set_requires_gradient_sync"):
                model.set_requires_gradient_sync(part == 1 or step == 0)
            (loss := loss_of(model, 10 * seed + 2 * step + part)).backward()
        if clips:
            note(
                f"{name} norm {step}",
                nn.utils.clip_grad_norm_(model.parameters(), 0.5).full_tensor(),
            )
        note(f"{name} step {step}", loss, [x.grad.full_tensor() for x in model.parameters()])
        optimizer.step()
    note(name, model.state_dict())
    return optimizer


def tensor_parallel(mesh):
    train(
        "tp",
        parallelize(Model(words=10, hidden=8), mesh, output_layouts=Replicate()),
        0,
        clips=False,
    )
    model = parallelize(Model(words=10, hidden=8), mesh, use_local_output=False)
    target = indices(9, 12).index_fill(0, torch.tensor([2]), -100)
    with tp.loss_parallel():
        logits = model(indices(9, 3, 4)).flatten(0, 1)
        (loss := F.cross_entropy(logits, target)).backward()
    note("loss_parallel", logits, loss, [x.grad.full_tensor() for x in model.parameters()])
    logits = distribute_tensor(noise(12, 9).requires_grad_(), mesh, [Shard(1)])
    with tp.loss_parallel():
        loss = nn.NLLLoss()(logits.log_softmax(1), target)
        loss.backward()
    note("nll_loss", loss, logits.grad.full_tensor())


def sharded(model, **options):
    for block in model.blocks:
        fully_shard(block, **options)
    return fully_shard(model, **options)


def data_parallel(mesh):
    model = Model()
    model.head.weight = model.embed.weight
    optimizer = train("fsdp", sharded(model, mesh=mesh), RANK)
    own = states.get_state_dict(model, optimizer)
    note("fsdp states", type(model).__name__, own[0], own[1]["state"])
    note("fsdp groups", own[1]["param_groups"][0]["params"])
    options = states.StateDictOptions(full_state_dict=True, cpu_offload=True)
    note("fsdp whole", states.get_model_state_dict(model, options=options))
    dcp.save({"model": own[0], "optimizer": own[1]}, checkpoint_id=FOLDER / "checkpoint")

    model = Model()
    model.head.weight = model.embed.weight
    optimizer = torch.optim.AdamW(sharded(model, mesh=mesh).parameters())
    state = dict(zip(("model", "optimizer"), states.get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=FOLDER / "checkpoint")
    states.set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    loss_of(model, RANK).backward()
    optimizer.step()
    note("resumed", model.state_dict())

    policy = MixedPrecisionPolicy(torch.float64, torch.float32, torch.float64)
    train("mixed", sharded(Model(), mesh=mesh, mp_policy=policy), RANK)


def two_dimensions():
    mesh = init_device_mesh("cpu", (SIZE // 2, 2), mesh_dim_names=("outer", "inner"))
    train("hsdp", sharded(Model(), mesh=mesh), RANK)
    model = parallelize(Model(words=10, hidden=6), mesh["inner"], output_layouts=Replicate())
    train("fsdp and tp", sharded(model, mesh=mesh["outer"]), mesh.get_local_rank("outer"))
    note("twice", distribute_tensor(noise(7, 2), mesh, [Shard(0), Shard(0)]))


dist.init_process_group("gloo", f"file://{FOLDER / 'store'}", rank=RANK, world_size=SIZE)
line = init_device_mesh("cpu", (SIZE,))
meshes()
tensors(line)
tensor_parallel(line)
data_parallel(line)
two_dimensions()
(FOLDER / f"{RANK}.pickle").write_bytes(pickle.dumps(seen))
dist.barrier()
dist.destroy_process_group()
