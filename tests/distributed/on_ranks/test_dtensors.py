"""DTensors and tensor parallelism, against the same work on plain tensors."""

import copy
import io

import pytest

import rillflow as flow
import rillflow.nn.functional as F
from rillflow import distributed as dist
from rillflow import nn
from rillflow.distributed import tensor as dt
from rillflow.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from rillflow.distributed.tensor import parallel as tp
from rillflow.distributed.tensor.experimental import implicit_replication
from rillflow.testing import assert_close
from rillflow.utils.checkpoint import checkpoint

RANK, SIZE = dist.get_rank(), dist.get_world_size()
needs_pairs = pytest.mark.skipif(SIZE % 2, reason="the mesh has two columns")


@pytest.fixture
def mesh():
    yield dist.init_device_mesh("cpu", (SIZE,))
    dist.destroy_process_group()


def noise(*shape, seed=0):
    return flow.randn(shape, generator=flow.Generator().manual_seed(seed))


@pytest.mark.parametrize("length", [1, 5, 10])
def test_shards_are_chunks(mesh, length):
    whole = noise(length, 2)
    own = [*whole.chunk(SIZE), *[whole[:0]] * SIZE][RANK]
    x = distribute_tensor(whole + RANK, mesh, [Shard(0)])
    assert_close(x.to_local(), own)
    assert_close(DTensor.from_local(own, mesh, [Shard(0)]).full_tensor(), whole)
    assert_close(x.t().redistribute(placements=[Shard(0)]).full_tensor(), whole.t())
    assert x.device == flow.device("cpu") and f"local_tensor={own!r}" in repr(x)


FUNCTIONS = {
    "pointwise": lambda x: (x * 2 + x.sin()) / flow.tensor(3.0),
    "product": lambda x: x @ x.T,
    "reductions": lambda x: x.mean(0) + x.var(0) + x.amax(0) + x.norm(),
    "softmax": lambda x: x.softmax(0),
    "reshape": lambda x: x.reshape(3, 10)[1:, [0, 4]],
    "join": lambda x: flow.cat(x.sort(0).values.split(2)[::-1]),
    "norm": lambda x: F.layer_norm(x, (6,), x[0], x[4]),
    "writes": lambda x: (y := x.clone(), y[1].mul_(2), y.__setitem__((..., 2), 0))[0].tril(),
    "companions": lambda x: x + x.new_ones(6) + flow.ones_like(x, device="cpu").type_as(x),
    "attention": lambda x: F.scaled_dot_product_attention(*[x.view(5, 2, 3)] * 3, is_causal=True),
    "checkpoint": lambda x: checkpoint(lambda y: y.exp().cumsum(0), x, use_reentrant=False),
}


@pytest.mark.repetition
@pytest.mark.parametrize("name", FUNCTIONS)
def test_operators_and_their_gradients(mesh, name):
    whole = noise(5, 6).requires_grad_()
    (wanted := FUNCTIONS[name](whole)).square().sum().backward()
    for placement in Shard(0), Shard(1):
        x = distribute_tensor(whole, mesh, [placement])
        (got := FUNCTIONS[name](x)).square().sum().backward()
        assert_close(got.full_tensor(), wanted)
        assert_close(x.grad.full_tensor(), whole.grad, rtol=1e-4, atol=1e-4)
        assert x.grad.placements == (placement,)


@pytest.mark.repetition
def test_hooks_and_higher_derivatives_get_dtensors(mesh):
    x = distribute_tensor(noise(5).requires_grad_(), mesh, [Shard(0)])
    x.register_hook(lambda g: DTensor.from_local(g.to_local() * 2, mesh, g.placements))
    (slope,) = flow.autograd.grad((x**3).full_tensor().sum(), x, create_graph=True)
    assert_close(slope.full_tensor(), 6 * noise(5) ** 2)
    slope.sum().backward()
    assert_close(x.grad.full_tensor(), 24 * noise(5))


@pytest.mark.repetition
def test_a_gradient_travels_in_its_own_dtype(mesh):
    x = distribute_tensor(flow.ones(5, requires_grad=True), mesh, [Shard(0)])
    y = x.redistribute(mesh, [Replicate()], forward_dtype=flow.float64, backward_dtype=flow.half)
    (y.to_local() * 0.1).sum().backward()
    assert y.dtype is flow.float64
    assert_close(x.grad.full_tensor(), flow.full((5,), 0.1).half().float(), rtol=0, atol=0)


@pytest.mark.repetition
def test_random_values_do_not_depend_on_the_placements(mesh):
    drawn = []
    for placement in Shard(0), Shard(1), Replicate():
        flow.manual_seed(RANK)
        x = dt.randn(5, 3, device_mesh=mesh, placements=[placement])
        drawn.append(F.dropout(nn.init.uniform_(x.clone()) + x).full_tensor())
    dist.broadcast(first := drawn[0].clone(), 0)
    assert all(flow.equal(x, first) for x in drawn) and len(first.unique()) > 3


def test_plain_tensors_do_not_mix(mesh):
    x, plain = dt.ones(4, device_mesh=mesh, placements=[Shard(0)]), flow.ones(4)
    calls = [x.add, x.copy_, lambda y: flow.cat([y, x]), lambda y: y.copy_(x)]
    for call in *calls, lambda y: setattr(x, "data", y), lambda y: setattr(x, "grad", y):
        with pytest.raises(RuntimeError, match="DTensor"):
            call(plain)
    with pytest.raises(RuntimeError, match="plain tensor"):
        plain += x
    for y in plain.to(x), plain.type_as(x), plain.view_as(x), plain.to(x.device), x.full_tensor():
        assert type(y) is flow.Tensor and y.is_local
    with implicit_replication():
        assert (x + plain).full_tensor().tolist() == [2] * 4


@pytest.mark.repetition
def test_bad_layouts_are_refused(mesh):
    for placements in [Shard(1)], [Shard(0), Shard(0)], Shard(0):
        with pytest.raises(ValueError, match="dimension"):
            distribute_tensor(flow.ones(2), mesh, placements)
    with pytest.raises(RuntimeError, match="must have shape"):
        DTensor.from_local(flow.ones(RANK + 1), mesh, [Shard(0)])
    with pytest.raises(NotImplementedError, match="only from_local"):
        dt.ones(2, device_mesh=mesh).redistribute(mesh, [Partial("max")])
    with pytest.raises(RuntimeError, match="mesh_shape"):
        dist.init_device_mesh("cpu", (SIZE, 2))
    with pytest.raises(RuntimeError, match="must be given"):
        dt.ones(2)


@pytest.mark.repetition
def test_copies_and_files_keep_the_layout(mesh):
    x = nn.Parameter(distribute_tensor(noise(5, 2), mesh, [Shard(0)]))
    flow.save({"x": x}, file := io.BytesIO())
    for twin in copy.deepcopy(x), flow.load(io.BytesIO(file.getvalue()))["x"]:
        assert isinstance(twin, nn.Parameter) and twin.requires_grad and twin.device_mesh == mesh
        assert_close(twin.to_local(), x.to_local())
        twin.data.zero_()
    assert_close(x.full_tensor(), noise(5, 2))
    dist.all_gather_object(files := [None] * SIZE, file.getvalue())
    with pytest.raises(RuntimeError, match="holds only rank"):
        flow.load(io.BytesIO(files[RANK - 1]))


@needs_pairs
def test_sub_meshes_work_side_by_side(mesh):
    grid = dist.init_device_mesh("cpu", (SIZE // 2, 2), mesh_dim_names=("row", "column"))
    row = grid.get_local_rank("row")
    for _ in range(row + 1):  # Each row does other work.
        with grid["column"]:
            x = distribute_tensor(noise(3 + row, seed=RANK), placements=[Shard(0)])
        assert x.sum().item() == pytest.approx(noise(3 + row, seed=2 * row).sum().item(), abs=1e-5)
    with pytest.raises(KeyError, match="row"):
        grid["depth"]
    assert dist.DeviceMesh.from_group(grid.get_group(1), "cpu").mesh.tolist() == [
        2 * row,
        2 * row + 1,
    ]


@pytest.mark.repetition
def test_a_rank_outside_the_mesh_holds_nothing(mesh):
    first = dist.DeviceMesh("cpu", [0])
    x = distribute_tensor(flow.ones(3), first, [Shard(0)]) * 2
    assert x.shape == (3,) and x.to_local().tolist() == ([] if RANK else [2] * 3)
    assert first.get_coordinate() == (None if RANK else (0,))


@pytest.mark.repetition
def test_distribute_module_replicates_the_rest(mesh):
    flow.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5))
    twin = dt.distribute_module(
        copy.deepcopy(model),
        mesh,
        input_fn=lambda _, inputs, mesh: distribute_tensor(inputs[0], mesh, [Shard(0)]),
        output_fn=lambda _, output, mesh: output.full_tensor(),
    )
    assert_close(twin(noise(7, 3)), model(noise(7, 3)))
    assert_close({k: x.to_local() for k, x in twin.state_dict().items()}, dict(model.state_dict()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_parallel_layers_move_only_activations(mesh, reentrant):
    flow.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(41, 8, padding_idx=-1), nn.LayerNorm(8), nn.Linear(8, 37), nn.GELU(),
        nn.Linear(37, 8),
    )  # fmt: skip
    plan = {
        "0": tp.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "1": tp.SequenceParallel(),
        "2": tp.ColwiseParallel(),
        "4": tp.RowwiseParallel(),
    }
    twin, tokens = tp.parallelize_module(copy.deepcopy(model), mesh, plan), [[40, 0, 25, 7, 7]]
    (wanted := model(flow.tensor(tokens))).square().sum().backward()
    with dist.record_redistributions() as moved:
        got = checkpoint(twin[2:], twin[:2](flow.tensor(tokens)), use_reentrant=reentrant)
        got.square().sum().backward()
    assert_close(got, wanted)
    for ours, theirs in zip(twin.parameters(), model.parameters(), strict=True):
        assert_close(ours.grad.full_tensor(), theirs.grad)
    assert not any(str(shape) in str(moved) for shape in [(41, 8), (37, 8), (8, 37)]), moved
    with pytest.raises(IndexError, match="from 0 to 40"):
        twin(flow.tensor([[41]]))


@pytest.mark.repetition
def test_inputs_and_outputs_are_prepared(mesh):
    class Pair(nn.Module):
        def forward(self, x, factor, *, y):
            return (x + y).to_local() * factor, "kept"

    style = tp.PrepareModuleInputOutput(
        input_layouts=(Shard(0), None),
        desired_input_layouts=(Replicate(), None),
        input_kwarg_layouts={"y": Partial()},
        desired_input_kwarg_layouts={"y": Replicate()},
        output_layouts=(Replicate(), None),
        desired_output_layouts=(Shard(0), None),
    )
    module = tp.parallelize_module(Pair(), mesh, style)
    result, text = module(flow.tensor([float(RANK)]), 2, y=flow.ones(SIZE))
    assert (result.tolist(), text) == ([2 * (RANK + SIZE)], "kept")
    with pytest.raises(ValueError, match="each of the 1 arguments"):
        module(flow.ones(1), y=None)
    with pytest.warns(UserWarning, match="no submodule matches"):
        tp.parallelize_module(module, mesh, {"missing": style})


@pytest.mark.parametrize(
    "options",
    [{}, {"reduction": "none"}, {"reduction": "sum", "ignore_index": 0}, {"label_smoothing": 0.1}],
)
@pytest.mark.repetition
def test_loss_parallel(mesh, options):
    whole, weight = (50 * noise(3, 11, 2)).requires_grad_(), noise(11).abs()
    target = flow.tensor([[10, 0], [options.get("ignore_index", -100), 5], [3, 3]])
    logits = distribute_tensor(whole, mesh, [Shard(1)])
    (wanted := F.cross_entropy(whole, target, weight, **options)).sum().backward()
    with tp.loss_parallel(), dist.record_redistributions() as moved:
        (loss := F.cross_entropy(logits, target, weight, **options)).sum().backward()
    assert_close(loss.to_local(), wanted)
    assert_close(logits.grad.full_tensor(), whole.grad)
    assert "label_smoothing" in options or "(3, 11, 2)" not in str(moved)
