"""`DistributedDataParallel`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rillflow._comm import collectives, world
from rillflow._comm.buffers import check_local, row_major, store
from rillflow._comm.communicator import Communicator, as_bytes
from rillflow._comm.futures import Future
from rillflow._comm.join import Join, Joinable, JoinHook
from rillflow._comm.process_group import ProcessGroup, make_group, resolved
from rillflow._core import dialect
from rillflow._core.checks import as_number, check_positive, describe
from rillflow._core.device import CPU, Device, DeviceLike, usable_device
from rillflow._core.dispatch.errors import reporting
from rillflow._core.modes import is_grad_enabled, modes
from rillflow._core.pytree import tree_leaves, tree_map
from rillflow._core.spec import stride_order
from rillflow._core.tensor import Tensor, assemble
from rillflow._ops.shape.shaping import cat
from rillflow.nn.modules.module import Module
from rillflow.nn.parallel._reducer import GradBucket, Hook, Reducer
from rillflow.nn.parameter import is_lazy

__all__ = ["DistributedDataParallel"]

_NAME, _PREFIX = "DistributedDataParallel", "module."
_DEFAULT_BUCKET_MB = 4  # It is still in cache when it goes out.
_GPU_BUCKET_MB = 25  # Each costs the hosts two exchanges.
_SMALL_BYTES = 2**16


def _tensors_in(output: Any) -> list[Tensor]:
    if dataclasses.is_dataclass(output) and not isinstance(output, dict):
        output = vars(output)
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]


def _broadcast_on_gpus(tensors: Sequence[Tensor], group: Communicator, root: int) -> None:
    batches: dict[Any, list[Tensor]] = {}
    for x in tensors:
        key = (x.dtype, x.device) if x.nbytes < _SMALL_BYTES else len(batches)
        batches.setdefault(key, []).append(assemble(x._spec, x._storage, x._offset, [0]))
    for batch in batches.values():
        joined = batch[0] if len(batch) == 1 else cat([x.reshape(-1) for x in batch])
        collectives.broadcast(group, joined, root, _NAME)
        if len(batch) > 1 and group.position != root:
            for x, part in zip(batch, joined.split([x.numel() for x in batch]), strict=True):
                x.copy_(part.view(x.shape))


def broadcast_tensors(tensors: Sequence[Tensor], group: Communicator, root: int = 0) -> None:
    """Small tensors are coalesced. Versions do not change, since backward may have saved them."""
    _broadcast_on_gpus([x for x in tensors if x.is_cuda], group, root)
    tensors = [x for x in tensors if not x.is_cuda]
    small = [x for x in tensors if x.nbytes < _SMALL_BYTES]
    for batch in [small, *([x] for x in tensors if x.nbytes >= _SMALL_BYTES)] if tensors else ():
        data = np.concatenate([np.empty(0, np.uint8), *(as_bytes(row_major(x)) for x in batch)])
        group.broadcast(data, root, _NAME)
        ends = np.cumsum([x.nbytes for x in batch])
        for tensor, end in zip(batch, ends, strict=True) if group.position != root else ():
            store(tensor, data[end - tensor.nbytes : end])


def _describe(parameter: Tensor) -> str:
    """The properties of a parameter that must match on all ranks."""
    spec = parameter._spec.preserved()
    order = [dim for dim in stride_order(spec.strides) if spec.shape[dim] > 1]
    layout = "" if order == sorted(order) else f" with its dimensions in the order {order}"
    marks = " on a GPU" * parameter.is_cuda + " (frozen)" * (not parameter.requires_grad)
    return f"{spec.dtype} of shape {spec.shape}{layout}{marks}"


def _gpu_of_inputs(module: Module, device_ids: Any, output_device: Any) -> Device | None:
    """The GPU that `device_ids` names, on which the whole module must be."""
    if not device_ids and output_device is None:
        return None
    devices = {x.device for x in module.parameters()}
    if len(devices) != 1 or (own := devices.pop()).type != "cuda":
        raise ValueError("device_ids and output_device are for a module that is on one GPU")
    if device_ids and [usable_device(x) for x in device_ids] != [own]:
        raise ValueError(f"device_ids must name only the module's GPU, {own}, got {device_ids}")
    return own if device_ids else None


def check_alike(parameters: Sequence[Tensor], group: Communicator) -> None:
    first, *others = group.all_gather_object(_NAME, list(map(_describe, parameters)))
    for rank, other in zip(group.ranks[1:], others, strict=True):
        pairs = enumerate(zip([*first, "missing"], [*other, "missing"], strict=False))
        for number, (wanted, got) in (pair for pair in pairs if pair[1][0] != pair[1][1]):
            raise RuntimeError(
                f"the ranks' models must be alike, but parameter {number} is {wanted} on rank"
                f" {group.ranks[0]} and {got} on rank {rank}"
            )


class _Step(NamedTuple):
    """Inside `join`, what a rank's forward pass asks of those that have no more data."""

    takes_buffers: bool
    rebuilds: bool
    averages: bool


class _Joining(JoinHook):
    def __init__(self, model: DistributedDataParallel) -> None:
        self._model = model

    def main_hook(self) -> None:
        model = self._model
        step, source = model._agree_on_step(None)
        reducer = model._prepare(step, source)
        if step.averages and reducer is not None:
            reducer.match_pass()

    def post_hook(self, is_last_joiner: bool) -> None:
        """All take the model of the rank that trained longest."""
        model = self._model
        tensors = model._replicated(model.module.named_parameters())
        tensors += model._replicated(model.module.named_buffers()) * model.broadcast_buffers

        def job(group: Communicator) -> None:
            finishers = group.all_gather_object(_NAME, is_last_joiner)
            broadcast_tensors(tensors, group, max(i for i, x in enumerate(finishers) if x))

        model.process_group._run(job)
        model._buffers_are_due = True


class DistributedDataParallel(Module, Joinable):
    """A module whose gradients are averaged over the ranks, each of which has its own data.

    Every rank starts from the first one's parameters and, with `broadcast_buffers`, takes its
    buffers before each training pass. `forward_sync_buffers` overrides that, but the buffers then
    start alike either way. Gradients go out in buckets of `bucket_cap_mb`, or of
    `bucket_size` parameters. With `gradient_as_bucket_view` they are views of those, which the next
    pass overwrites. With `static_graph` the buckets wait for the end of backward, so reentrant
    checkpoints may share parameters. Unused parameters are always allowed, so
    `find_unused_parameters` is only a hint, as are `check_reduction`,
    `skip_all_reduce_unused_params` and `batched_grad_copy`.

    With its GPU in `device_ids`, the inputs are moved there. The outputs stay, so `output_device`
    and `dim` have no effect, as in PyTorch.

    The module's attributes show through. State dicts are the module's own, but in a program that
    imports `torch` their keys start with "module.". Loading accepts either form.

    >>> model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1))
    >>> model(flow.ones(2)).sum().backward()
    >>> model.module.bias.grad, list(model.state_dict())
    (tensor([1.]), ['weight', 'bias'])
    """

    module: Module
    gradient_as_bucket_view = static_graph = False  # For pickles that have neither.
    find_unused_parameters, require_forward_param_sync = False, True
    device_ids: list[int | None] | None = None
    output_device: int | None = None
    _allows_nccl: bool | None = None
    _divides_by_all = True
    _hook: Hook | None = None
    _timeout: float | None = None
    _group: ProcessGroup | None = None  # A copy gets these when it first needs the other ranks.
    _reducer: Reducer | None = None
    _detach: Callable[[], object]

    @reporting(name=_NAME)
    def __init__(
        self,
        module: Module,
        device_ids: Sequence[DeviceLike] | None = None,
        output_device: DeviceLike | None = None,
        dim: int = 0,
        broadcast_buffers: bool = True,
        init_sync: bool = True,
        process_group: ProcessGroup | None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        *,
        check_reduction: bool = False,
        skip_all_reduce_unused_params: bool = False,
        batched_grad_copy: bool = False,
        forward_sync_buffers: bool | None = None,
        broadcast_parameters: bool = True,
        bucket_size: int | None = None,
        use_bucket: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(module, Module):
            raise TypeError(f"module must be a Module, not {describe(module)}")
        on_gpu = any(x.is_cuda for x in module.parameters())
        if not on_gpu and (device_ids or output_device is not None or dim):
            raise ValueError("device_ids, output_device and dim are for GPUs only")
        if gpu := _gpu_of_inputs(module, device_ids, output_device):
            self.device_ids = [gpu.index]
            self.output_device = usable_device(
                gpu if output_device is None else output_device
            ).index
        for name, limit in ("bucket_cap_mb", bucket_cap_mb), ("bucket_size", bucket_size):
            check_positive(name, 1 if limit is None else as_number(name, limit), ValueError)
        megabytes = bucket_cap_mb or (_GPU_BUCKET_MB if on_gpu else _DEFAULT_BUCKET_MB)
        count = bucket_size or math.inf
        self.module = module
        self.broadcast_buffers = forward_sync_buffers is not None or broadcast_buffers in (
            None,
            True,
        )
        self.require_backward_grad_sync = True
        self._limits = megabytes * 2**20, count if use_bucket else 1
        self.gradient_as_bucket_view, self.static_graph = gradient_as_bucket_view, static_graph
        self.find_unused_parameters = find_unused_parameters
        members = resolved(process_group)._communicator
        self._ranks, self._timeout, self._buffers_are_due = members.ranks, members.timeout, True
        self._allows_nccl = members.allows_nccl
        self._start(init_sync and broadcast_parameters)
        if forward_sync_buffers is not None:
            self.broadcast_buffers = bool(forward_sync_buffers)

    def _replicated(self, members: Iterable[tuple[str, Tensor]]) -> list[Tensor]:
        """Leave out the tensors that the module keeps per rank, such as those of its experts."""
        own = set(getattr(self.module, "_ddp_params_and_buffers_to_ignore", ()))
        return [tensor for name, tensor in members if name not in own]

    def _start(self, from_first_rank: bool) -> Reducer:
        parameters = self._replicated(self.module.named_parameters())
        buffers = self._replicated(self.module.named_buffers())
        for tensor in (*parameters, *buffers):
            check_local("each parameter and buffer", tensor)
            if is_lazy(tensor):
                raise RuntimeError("the module is still lazy; call it once before wrapping it")
        if self._group is None and not any(x.requires_grad for x in parameters):
            raise RuntimeError("the module has no parameter that requires gradients")
        if (group := self.process_group).rank() < 0:
            raise ValueError("process_group must include this rank")
        group._run(lambda members: check_alike(parameters, members))
        if from_first_rank:
            broadcast_tensors(parameters + buffers * self.broadcast_buffers, group._communicator)
        return self._new_reducer()

    def _new_reducer(self) -> Reducer:
        parameters, group = self._replicated(self.module.named_parameters()), self.process_group
        if self._reducer is not None:
            self._detach()
        options = {"as_views": self.gradient_as_bucket_view, "overlaps": not self.static_graph}
        self._reducer = Reducer(parameters, group, *self._limits, **options, hook=self._hook)
        self._detach = weakref.finalize(self, self._reducer.detach)
        return self._reducer

    @property
    def process_group(self) -> ProcessGroup:
        """The ranks that average."""
        if self._group is None:
            self._group = make_group(self._ranks, self._timeout, _NAME)
            self._group._communicator.allows_nccl = self._allows_nccl
        return self._group

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("__"):
                raise
        return getattr(self.module, name)

    def __getstate__(self) -> dict[str, Any]:
        transient = "_group", "_reducer", "_detach", "_hook", "_join"
        return {key: value for key, value in vars(self).items() if key not in transient}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._buffers_are_due = True
        if max(self._ranks) >= world.size():  # It was saved by a larger job.
            self._ranks = tuple(range(world.size()))

    @property
    def reducer(self) -> Reducer:
        """What averages the gradients."""
        return self._reducer or self._start(from_first_rank=False)

    def _next_step(self) -> _Step:
        """A copy gets its reducer at its first training pass, since one rank alone may make one."""
        if not is_grad_enabled():
            rebuilds = False
        elif self._reducer is None:
            rebuilds = any(x.requires_grad for x in self.module.parameters())
        else:
            rebuilds = self._reducer.is_outdated()
        takes_buffers = self.broadcast_buffers and self._buffers_are_due and len(self._ranks) > 1
        return _Step(takes_buffers, rebuilds, is_grad_enabled() and self.require_backward_grad_sync)

    def _agree_on_step(self, own: _Step | None) -> tuple[_Step, int]:
        """The step of the ranks that still have data, and the position of the last of them."""
        steps: list[_Step | None] = []
        self.process_group._run(lambda group: steps.extend(group.all_gather_object(_NAME, own)))
        active = {position: step for position, step in enumerate(steps) if step is not None}
        self._active = len(active)
        return own or active[max(active)], max(active)

    def _prepare(self, step: _Step, source: int) -> Reducer | None:
        """The collectives before a forward pass. Buffers come from the position `source`."""
        reducer = self._start(from_first_rank=False) if step.rebuilds else self._reducer
        if step.takes_buffers and (buffers := self._replicated(self.module.named_buffers())):
            self.process_group._run(lambda group: broadcast_tensors(buffers, group, source))
        if reducer is not None:
            reducer.divisor = None if self._join is None or self._divides_by_all else self._active
        return reducer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if modes.tracer is not None:
            modes.tracer.refuse(f"{_NAME} cannot be traced; give it a compiled module")
        step, source = self._next_step(), 0
        if self._join is not None:
            Join.notify_join_context(self)
            step, source = self._agree_on_step(step)
        reducer = self._prepare(step, source)
        if self.device_ids:
            gpu = Device("cuda", self.device_ids[0])
            args, kwargs = tree_map(
                lambda x: x.to(gpu) if isinstance(x, Tensor) else x, (args, kwargs)
            )
        output = self.module(*args, **kwargs)
        self._buffers_are_due = is_grad_enabled() and self.require_backward_grad_sync
        if reducer is not None and is_grad_enabled():
            reducer.arm(_tensors_in(output), self.require_backward_grad_sync)
        return output

    @reporting
    def register_comm_hook(
        self, state: object, hook: Callable[[Any, GradBucket], Future[Any]]
    ) -> None:
        """Have `hook(state, bucket)` combine each bucket's gradients, in place of their average.

        It returns a future of the new values of `bucket.buffer()`. Its collectives end before
        their calls return, so they do not overlap with the backward pass. A copy has no hook.
        """
        if not callable(hook):
            raise TypeError(f"hook must be a function, not {describe(hook)}")
        if self._hook is not None:
            raise RuntimeError("a model takes one hook, and this one has it")
        self._hook = functools.partial(hook, state)
        if self._reducer is not None:
            self._new_reducer()

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        """The settings that libraries ask for. No timings are kept."""
        return {
            "module_name": type(self.module).__name__,
            "world_size": len(self._ranks),
            "bucket_cap_bytes": int(self._limits[0]),
            "broadcast_buffers": self.broadcast_buffers,
            "gradient_as_bucket_view": self.gradient_as_bucket_view,
            "static_graph": self.static_graph,
        }

    def _set_static_graph(self) -> None:
        self.static_graph = True
        if self._reducer is not None:
            self._new_reducer()

    @staticmethod
    def _set_params_and_buffers_to_ignore_for_model(module: Module, names: Iterable[str]) -> None:
        module._ddp_params_and_buffers_to_ignore = list(names)

    def join(
        self,
        divide_by_initial_world_size: bool = True,
        enable: bool = True,
        throw_on_early_termination: bool = False,
    ) -> Join:
        """A block in which ranks may take different numbers of steps.

        A rank that has left it sends zeros until all have. Then all take the model of the rank that
        trained longest. Sums of gradients are divided by the number of all ranks or, without
        `divide_by_initial_world_size`, of those that still have data. A communication hook
        does its own dividing.
        """
        return Join(
            [self],
            enable,
            throw_on_early_termination,
            divide_by_initial_world_size=divide_by_initial_world_size,
        )

    def join_hook(self, **kwargs: Any) -> JoinHook:
        self._divides_by_all = kwargs.get("divide_by_initial_world_size", True)
        return _Joining(self)

    @property
    def join_device(self) -> Device:
        return CPU

    @property
    def join_process_group(self) -> ProcessGroup:
        return self.process_group

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients of forward passes in this block add up locally, until the next one outside."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def state_dict(
        self, destination: Any = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """The module's own. In a program that imports `torch`, its keys start with "module."."""
        inner = {*self.module._own_state(), *self.module._modules}
        if dialect.current().prefixes_ddp_keys or inner & self._own_names():
            return super().state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        state = self.module.state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        self._save_to_state_dict(state, prefix, keep_vars)
        for name, child in self._modules.items():
            if name != "module" and child is not None:
                child.state_dict(destination=state, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
        return state

    def _own_names(self) -> set[str]:
        """The parameters, buffers and children with state that were put beside the module."""
        children = (
            name for name, x in self.named_children() if name != "module" and x.state_dict()
        )
        return {*self._own_state(), *children}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """The keys are taken in the form in which more of them match."""
        keys = {key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)}
        wanted = self.module.state_dict().keys()
        bare, prefixed = len(keys & wanted), sum(_PREFIX + key in keys for key in wanted)
        by_default = not dialect.current().prefixes_ddp_keys and not prefixed
        if bare > prefixed or (by_default and not any(key.startswith(_PREFIX) for key in keys)):
            own = self._own_names()
            moved = [key for key in sorted(keys) if key in wanted or key.split(".")[0] not in own]
            state_dict |= {prefix + _PREFIX + key: state_dict.pop(prefix + key) for key in moved}
        super()._load_from_state_dict(state_dict, prefix, *rest)
