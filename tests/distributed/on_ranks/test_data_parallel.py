"""`DistributedDataParallel` and `SyncBatchNorm`, against one process that has all the data."""

import copy
import dataclasses
import io
import itertools
import types

import numpy as np
import pytest

import rillflow as flow
from rillflow import distributed as dist
from rillflow import nn
from rillflow._core import dialect
from rillflow.nn.parallel import DistributedDataParallel, _reducer
from rillflow.testing import assert_close
from rillflow.utils.checkpoint import checkpoint
from tests.distributed.layouts import RANK, ROW, WORLD, B

RANKS = range(WORLD)
FORMATS = flow.contiguous_format, flow.channels_last


@pytest.fixture(params=["inline", "background"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(_reducer, "_has_a_spare_core", lambda: request.param == "background")


@pytest.fixture(autouse=True)
def some_gradients_are_large(monkeypatch):
    monkeypatch.setattr(_reducer, "_LARGE_BYTES", 100)


def network(seed=0):
    flow.manual_seed(seed)
    layers = nn.Conv2d(2, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 5), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(5, 1))


def loss_of(model, rank, step=0):
    images = flow.randn(3, 2, 4, 4, generator=flow.Generator().manual_seed(10 * step + rank))
    return model(images.to(next(model.parameters()).dtype)).square().mean()


def mean_loss(model, step=0, ranks=RANKS):
    return sum(loss_of(model, rank, step) for rank in ranks) / len(ranks)


def grads(model):
    return [x.grad for x in model.parameters()]


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bucket_size": 2, "gradient_as_bucket_view": True},
        {"use_bucket": False},
        {"bucket_cap_mb": 1e-4},
    ],
    ids=str,
)
def test_training_equals_that_of_one_process(options, set_to_none):
    model, alone = DistributedDataParallel(network(RANK), **options), network()
    optimizer = flow.optim.SGD([*model.parameters(), *alone.parameters()], 0.1, momentum=0.9)
    for step in range(3):
        optimizer.zero_grad(set_to_none)
        loss_of(model, RANK, step).backward()
        mean_loss(alone, step).backward()
        optimizer.step()
    assert_close(model.state_dict(), alone.state_dict())
    dist.all_gather_object(states := [None] * WORLD, model.state_dict())
    assert_close(states[0], states[-1], rtol=0, atol=0)


@pytest.mark.usefixtures("either_way")
def test_buckets_leave_during_backward_and_hold_the_gradients():
    model = DistributedDataParallel(network(), bucket_size=2, gradient_as_bucket_view=True)
    sent = []
    model.module[0].weight.register_hook(lambda grad: sent.append(len(model._reducer._sent)))
    loss_of(model, RANK).backward()
    memory = [grad.untyped_storage().data_ptr() for grad in grads(model)]
    assert sent == [2] and memory[::2] == memory[1::2] and len(set(memory)) == 3


@pytest.mark.usefixtures("either_way")
def test_no_later_pass_overwrites_a_gradient_that_was_kept():
    model, alone, kept, expected = DistributedDataParallel(network()), network(), [], []
    for step in range(3):
        model.zero_grad(), alone.zero_grad()
        loss_of(model, RANK, step).backward()
        mean_loss(alone, step).backward()
        kept.append(grads(model)), expected.append(grads(alone))
    assert_close(kept, expected)
    assert all(grad.untyped_storage().nbytes() == grad.nbytes for grad in kept[0])


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("step", [1, 2])
def test_gradients_that_the_user_supplied_get_the_averages(step):
    model, alone = DistributedDataParallel(network()), network()
    sizes = [x.numel() for x in model.parameters()]
    flat = flow.zeros(sum(sizes) * step)[::step]
    for parameter, part in zip(model.parameters(), flat.split(sizes), strict=True):
        parameter.grad = part.view(parameter.shape)
    loss_of(model, RANK).backward()
    mean_loss(alone).backward()
    assert_close(flat, flow.cat([grad.flatten() for grad in grads(alone)]))


def test_the_users_hooks_change_a_gradient_before_it_is_averaged():
    def clip(parameter):
        parameter.grad.clamp_(max=1)

    model = DistributedDataParallel(nn.Linear(1, 1, bias=False))
    model.weight.register_post_accumulate_grad_hook(clip)
    model(flow.tensor([4.0 * RANK])).backward()
    assert model.weight.grad.item() == pytest.approx((WORLD - 1) / WORLD)


def test_a_backward_pass_outside_the_wrapper_stays_on_its_rank():
    model, alone = DistributedDataParallel(network(), bucket_size=1), network()
    for step in range(2):
        loss_of(model, RANK, step).backward()
        mean_loss(alone, step).backward()
        assert_close(grads(model), grads(alone))
        for module in (model.module, alone) if RANK == 0 else ():
            loss_of(module, 7).backward()
            module[0].weight.square().sum().backward()
        assert_close(grads(model), grads(alone))
        model.zero_grad(), alone.zero_grad()


def test_every_backward_pass_through_the_wrapper_is_averaged():
    model, alone = DistributedDataParallel(network()), network()
    first, second = loss_of(model, RANK), loss_of(model, RANK, 1)
    first.backward(retain_graph=True), second.backward(), first.backward()
    (2 * mean_loss(alone) + mean_loss(alone, 1)).backward()
    assert_close(grads(model), grads(alone))


@pytest.mark.parametrize("dtype", [flow.float64, flow.bfloat16], ids=str)
def test_other_dtypes_and_memory_formats(dtype):
    module, alone = (network().to(dtype, memory_format=flow.channels_last) for _ in range(2))
    loss_of(model := DistributedDataParallel(module), RANK).backward()
    mean_loss(alone).backward()
    assert_close(grads(model), grads(alone), rtol=0, atol=4 * flow.finfo(dtype).eps)
    assert module[0].weight.grad.stride() == module[0].weight.stride()


@dataclasses.dataclass
class Result:
    values: list


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(2, 1) for _ in range(3))
        self.frozen = nn.Parameter(flow.ones(2), requires_grad=False)

    def forward(self, x, order):
        return Result([x.sum() + sum(self.branches[i](x * self.frozen) ** 2 for i in order)])


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("orders", [[[0], [1]], [[0, 1], [1, 0]], [[2], []]], ids=str)
def test_ranks_may_use_different_parameters_or_none(orders, monkeypatch):
    monkeypatch.setattr(_reducer, "_LARGE_BYTES", 8)
    alone = Branches()
    model = DistributedDataParallel(copy.deepcopy(alone), bucket_size=1)
    for step in range(2):
        alone.zero_grad(), model.zero_grad()
        x = flow.arange(2.0, requires_grad=True)
        model(x + RANK, orders[(RANK + step) % 2]).values[0].backward()
        for rank in RANKS:
            (alone(x + rank, orders[(rank + step) % 2]).values[0] / WORLD).backward()
        assert_close(grads(model), grads(alone))


@pytest.mark.usefixtures("either_way")
def test_gradients_add_up_locally_under_no_sync():
    model, alone = DistributedDataParallel(network()), network()
    with model.no_sync():
        loss_of(model, RANK).backward()
    loss_of(alone, RANK).backward()
    assert_close(grads(model), grads(alone))
    for step in 1, 2:
        loss_of(model, RANK, step).backward()
    alone.zero_grad()
    sum(mean_loss(alone, step) for step in range(3)).backward()
    assert_close(grads(model), grads(alone))


@pytest.mark.usefixtures("either_way")
def test_several_forward_passes_and_a_gradient_penalty():
    def loss(model, rank):
        x = flow.full((1, 2, 4, 4), float(rank), requires_grad=True)
        (slope,) = flow.autograd.grad(model(x).sum(), x, create_graph=True)
        return loss_of(model, rank) + slope.square().sum()

    model, alone = DistributedDataParallel(network(), bucket_size=1), network()
    loss(model, RANK).backward()
    (sum(loss(alone, rank) for rank in RANKS) / WORLD).backward()
    assert_close(grads(model), grads(alone))


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_activation_checkpoints(use_reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(nn.Sequential(*list(self)[2:]), self[0](x).relu(), **options)

    options, alone = {"use_reentrant": use_reentrant}, network()
    model = DistributedDataParallel(Checkpointed(*network()), bucket_size=1)
    loss_of(model, RANK).backward()
    mean_loss(alone).backward()
    assert_close(grads(model), grads(alone))


def test_a_reentrant_checkpoint_behind_an_output_that_hides_its_tensors():
    class Hiding(nn.Sequential):
        def forward(self, x):
            y = checkpoint(self[1], self[0](x), use_reentrant=True)
            return types.SimpleNamespace(loss=y.square().sum())

    alone, x = Hiding(nn.Linear(2, 2), nn.Linear(2, 1)), flow.randn(WORLD, 2)
    (model := DistributedDataParallel(copy.deepcopy(alone)))(x[RANK]).loss.backward()
    (alone(x).loss / WORLD).backward()
    assert_close(grads(model), grads(alone))


def test_a_checkpoint_around_the_wrapper():
    model, alone = DistributedDataParallel(network(), bucket_size=1), network()
    checkpoint(loss_of, model, RANK, use_reentrant=False).backward()
    mean_loss(alone).backward()
    assert_close(grads(model), grads(alone))


def test_reentrant_checkpoints_share_parameters_only_in_a_static_graph():
    class Looped(nn.Linear):
        def forward(self, x):
            for _ in range(2):
                x = checkpoint(super().forward, x, use_reentrant=True)
            return x

    alone, x = Looped(8, 8), flow.randn(WORLD, 8, requires_grad=True)
    model = DistributedDataParallel(copy.deepcopy(alone))
    with pytest.raises(RuntimeError, match="pass static_graph=True"):
        model(x[RANK]).sum().backward()
    model = DistributedDataParallel(copy.deepcopy(alone), static_graph=True)
    model(x[RANK]).sum().backward()
    (alone(x).sum() / WORLD).backward()
    assert_close(grads(model), grads(alone))


def test_a_parameter_may_be_unfrozen_or_converted_later():
    module, alone = network(), network()
    module[3].requires_grad_(False)
    model = DistributedDataParallel(module)
    for change in nn.Module.requires_grad_, nn.Module.double:
        change(model).zero_grad(), change(alone).zero_grad()
        loss_of(model, RANK).backward()
        mean_loss(alone).backward()
        assert_close(grads(model), grads(alone))


def test_sparse_gradients_become_dense():
    model = DistributedDataParallel(nn.Embedding(WORLD, 1, sparse=True))
    model(flow.tensor([RANK])).sum().backward()
    assert_close(model.weight.grad, flow.full((WORLD, 1), 1 / WORLD))


def test_a_parameter_may_be_frozen_later():
    model, alone = DistributedDataParallel(network()), network()
    for module in model.module, alone:
        module[3].requires_grad_(False)
    loss_of(model, RANK).backward()
    mean_loss(alone).backward()
    assert_close(grads(model), grads(alone))


@pytest.mark.parametrize("broadcast_buffers", [True, False])
def test_buffers_come_from_the_first_rank(broadcast_buffers):
    model = DistributedDataParallel(nn.BatchNorm1d(1), broadcast_buffers=broadcast_buffers)
    model.register_buffer("unshared", flow.tensor(RANK))
    model(flow.full((2, 1), RANK + 1.0)).sum().backward()
    with flow.no_grad():
        model.eval()(flow.ones(2, 1))
        for _ in range(RANK):  # From here on, ranks may validate different numbers of batches.
            model(flow.ones(2, 1))
    assert model.running_mean.item() == pytest.approx(0.1 * (1 if broadcast_buffers else RANK + 1))


@pytest.mark.parametrize("syncs", [True, False])
def test_forward_sync_buffers_leaves_the_start_alone(syncs):
    (module := nn.Linear(1, 1)).register_buffer("count", flow.tensor(RANK))
    model = DistributedDataParallel(module, forward_sync_buffers=syncs)
    assert module.count == 0
    module.count += RANK
    model(flow.ones(1))
    assert module.count == (0 if syncs else RANK)


def test_a_group_averages_among_its_members():
    group, alone = dist.new_group(members := [0, WORLD - 1]), network()
    if RANK not in members:
        with pytest.raises(ValueError, match="must include this rank"):
            DistributedDataParallel(network(), process_group=group)
        return
    loss_of(model := DistributedDataParallel(network(RANK), process_group=group), RANK).backward()
    mean_loss(alone, ranks=members).backward()
    assert_close(grads(model), grads(alone))


@pytest.mark.parametrize(("package", "own"), [("rillflow", ""), ("torch", "module.")])
def test_state_dicts_load_with_or_without_the_prefix(package, own):
    model, state = DistributedDataParallel(network()), network(1).state_dict()
    outer = nn.ModuleDict({"inner": model})
    with dialect.selected(package):
        for owner, path in (model, ""), (outer, "inner."):
            assert list(owner.state_dict()) == [path + own + key for key in state]
            assert list(dict(owner.named_parameters())) == [f"{path}module.{key}" for key in state]
            for prefix, extra in itertools.product(("", "module."), ({}, {path + "epoch": 3})):
                model.module.load_state_dict(network().state_dict())
                saved = {path + prefix + key: value for key, value in state.items()}
                report = owner.load_state_dict(saved | extra, strict=not extra)
                assert len(report.unexpected_keys) == len(extra)
                assert_close(model.module.state_dict(), state)


@pytest.mark.parametrize("package", ["rillflow", "torch"])
def test_a_module_with_a_child_called_module_loads_in_either_form(package):
    model, state = (
        DistributedDataParallel(nn.ModuleDict({"module": network()})),
        network(1).state_dict(),
    )
    for prefix in "module.", "module.module.":
        model.module.module.load_state_dict(network().state_dict())
        with dialect.selected(package):
            model.load_state_dict({prefix + key: value for key, value in state.items()})
        assert_close(model.module.module.state_dict(), state)


@pytest.mark.parametrize("name", ["scale", "weight"])
def test_the_wrappers_own_state_is_saved_too(name):
    def build(value):
        model = DistributedDataParallel(nn.Linear(1, 1))
        model._buffers[name], model.head = flow.zeros(1), nn.Linear(1, 1)
        for i, tensor in enumerate((*model.parameters(), *model.buffers())):
            tensor.detach().fill_(value + i)
        return model

    (model := build(0)).load_state_dict(state := build(10).state_dict())
    assert [x.item() for x in (*model.parameters(), *model.buffers())] == [*range(10, 15)]
    assert ("bias" in state) == (name == "scale")


def test_what_the_module_says_to_ignore_stays_each_ranks_own():
    module = nn.Linear(1 + RANK, 1)
    module.register_buffer("seen", flow.tensor(RANK))
    module._ddp_params_and_buffers_to_ignore = ["weight", "seen"]
    (DistributedDataParallel(module)(flow.ones(1 + RANK)) * RANK).backward()
    assert module.weight.grad.tolist() == [[RANK] * (1 + RANK)] and module.seen == RANK
    assert module.bias.grad.item() == pytest.approx((WORLD - 1) / 2)


def test_one_rank_alone_may_copy_the_wrapper():
    model = DistributedDataParallel(network())
    if RANK == 0:
        with flow.no_grad():
            assert_close(loss_of(copy.deepcopy(model), 0), loss_of(network(), 0))
    dist.barrier(DistributedDataParallel(network()).process_group)


def test_copies_keep_averaging():
    flow.save(DistributedDataParallel(network()), file := io.BytesIO())
    loaded = flow.load(io.BytesIO(file.getvalue()), weights_only=False)
    mean_loss(alone := network()).backward()
    for model in loaded, copy.deepcopy(loaded):
        loss_of(model, RANK).backward()
        assert_close(grads(model), grads(alone))


@pytest.mark.parametrize(
    ("module", "options", "error", "message"),
    [
        (lambda: nn.Linear(2, 1 + RANK), {}, RuntimeError, "must be alike, but parameter 0"),
        (lambda: nn.Linear(2, 1, bias=RANK > 0), {}, RuntimeError, "parameter 1 is missing"),
        (lambda: nn.Linear(2, 1).to_global(ROW, B), {}, RuntimeError, "local, dense"),
        (lambda: network().to(memory_format=FORMATS[RANK > 0]), {}, RuntimeError, "in the order"),
        (lambda: nn.LazyLinear(2), {}, RuntimeError, "lazy"),
        (nn.ReLU, {}, RuntimeError, "no parameter that requires"),
        (list, {}, TypeError, "must be a Module"),
        (network, {"device_ids": [0]}, ValueError, "for GPUs only"),
        (network, {"bucket_size": 0}, ValueError, "bucket_size"),
        (network, {"bucket_cap_mb": "1"}, TypeError, "bucket_cap_mb"),
        (network, {"process_group": 1}, TypeError, "must come from"),
    ],
)
def test_bad_arguments(module, options, error, message):
    with pytest.raises(error, match=f"DistributedDataParallel: .*{message}"):
        DistributedDataParallel(module(), **options)


@pytest.mark.parametrize("sizes", [(3, 1, 2, 4), (0, 5, 1, 0)], ids=str)
@pytest.mark.parametrize("options", [{}, {"affine": False, "momentum": None}], ids=str)
@pytest.mark.parametrize("shape", [(3,), (3, 2, 4)], ids=str)
def test_sync_batch_norm_has_the_whole_batchs_statistics(shape, options, sizes):
    def derivatives(layer, x):
        y = layer(x.requires_grad_())
        (first,) = flow.autograd.grad((y**3 + y.sin()).sum(), x, create_graph=True)
        first.square().sum().backward()
        return y, first, x.grad

    kind, sizes = nn.BatchNorm1d if len(shape) == 1 else nn.BatchNorm2d, sizes[:WORLD]
    alone, whole = kind(3, **options).double(), flow.randn(sum(sizes), *shape).double() + 1000
    layer = nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(copy.deepcopy(alone)))[0]
    actual = derivatives(layer, whole.split(sizes)[RANK].clone())
    assert_close(actual, tuple(x.split(sizes)[RANK] for x in derivatives(alone, whole)))
    for grad in grads(layer):
        dist.all_reduce(grad)
    assert_close([grads(layer), layer.state_dict()], [grads(alone), alone.state_dict()])
    assert_close(layer.eval()(whole), alone.eval()(whole))


@pytest.mark.usefixtures("either_way")
def test_sync_batch_norm_inside_data_parallel():
    alone = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 1))
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(alone))
    model, x = DistributedDataParallel(synced, bucket_size=1), flow.randn(WORLD, 2, 2)
    model(x[RANK]).square().mean().backward()
    alone(x.view(-1, 2)).square().mean().backward()
    assert_close([grads(model), model.state_dict()], [grads(alone), alone.state_dict()])


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("inside", [True, False])
def test_compile_on_either_side(inside):
    model, alone = network(RANK), network()
    if inside:
        wrapped = DistributedDataParallel(flow.compile(model), bucket_size=2)
    else:
        wrapped = flow.compile(DistributedDataParallel(model, bucket_size=2), fullgraph=True)
    with flow.compiler.watch() as report:
        for step in range(2):
            loss_of(wrapped, RANK, step).backward()
            mean_loss(alone, step).backward()
    assert_close(grads(model), grads(alone))
    assert report.graph_count > 4 and "uncompiled" not in str(report)


def test_a_collective_is_a_graph_break():
    def total(x):
        dist.all_reduce(y := x * 2)
        return y + 1

    report = flow.compiler.explain(total)(flow.ones(2))
    assert report.result.tolist() == [2 * WORLD + 1] * 2 and report.graph_count == 2
    with pytest.raises(RuntimeError, match=f"a collective runs at {__file__}"):
        flow.compile(total, fullgraph=True)(flow.ones(2))


def test_compile_on_global_tensors():
    x = flow.arange(24.0).view(12, 2).to_global(ROW, B).to_global(sbp=flow.sbp.split(0))
    report = flow.compiler.explain(function := lambda x: ((x * 2).sin().t() @ x).relu())(x)
    assert_close(report.result.numpy(), function(x).numpy())
    assert report.graph_count


@pytest.mark.filterwarnings("ignore:a tensor of read-only memory")
def test_parameters_and_gradients_may_start_in_read_only_memory():
    (array := np.full((1, 2**17), RANK, np.float32)).flags.writeable = False
    layer = nn.Linear(array.size, 1, bias=False)
    layer.weight.data = flow.from_numpy(array)
    model = DistributedDataParallel(layer)
    layer.weight.register_hook(lambda grad: flow.from_numpy(array))
    model(flow.ones(array.shape)).sum().backward()
    assert not layer.weight.any() and (array == RANK).all()
    assert (layer.weight.grad == (WORLD - 1) / 2).all()
