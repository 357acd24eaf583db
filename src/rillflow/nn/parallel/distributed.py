"""`DistributedDataParallel`."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from rillflow._comm import world
from rillflow._comm.buffers import check_local, row_major, store
from rillflow._comm.communicator import Communicator, as_bytes
from rillflow._comm.process_group import ProcessGroup, make_group, resolved
from rillflow._core import dialect
from rillflow._core.checks import as_number, check_positive, describe
from rillflow._core.dispatch.errors import reporting
from rillflow._core.modes import is_grad_enabled, modes
from rillflow._core.pytree import tree_leaves
from rillflow._core.spec import stride_order
from rillflow._core.tensor import Tensor
from rillflow.nn.modules.module import Module
from rillflow.nn.parallel._reducer import Reducer
from rillflow.nn.parameter import is_lazy

__all__ = ["DistributedDataParallel"]

_NAME, _PREFIX = "DistributedDataParallel", "module."
_DEFAULT_BUCKET_MB = 4  # It is still in cache when it goes out.


def _tensors_in(output: Any) -> list[Tensor]:
    if dataclasses.is_dataclass(output) and not isinstance(output, dict):
        output = vars(output)
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]


def _broadcast_from_first(tensors: Sequence[Tensor], group: Communicator) -> None:
    """Small tensors are coalesced. Versions do not change, since backward may have saved them."""
    small = [x for x in tensors if x.nbytes < 2**16]
    for batch in [small, *([x] for x in tensors if x.nbytes >= 2**16)] if tensors else ():
        data = np.concatenate([np.empty(0, np.uint8), *(as_bytes(row_major(x)) for x in batch)])
        group.broadcast(data, 0, _NAME)
        ends = np.cumsum([x.nbytes for x in batch])
        for tensor, end in zip(batch, ends, strict=True) if group.position else ():
            store(tensor, data[end - tensor.nbytes : end])


def _describe(parameter: Tensor) -> str:
    """The properties of a parameter that must match on all ranks."""
    spec = parameter._spec.preserved()
    order = [dim for dim in stride_order(spec.strides) if spec.shape[dim] > 1]
    layout = "" if order == sorted(order) else f" with its dimensions in the order {order}"
    return f"{spec.dtype} of shape {spec.shape}{layout}" + " (frozen)" * (
        not parameter.requires_grad
    )


class DistributedDataParallel(Module):
    """A module whose gradients are averaged over the ranks, each of which has its own data.

    Every rank starts from the first one's parameters and, with `broadcast_buffers`, takes its
    buffers before each training pass. Gradients go out in buckets of `bucket_cap_mb`, or of
    `bucket_size` parameters. With `gradient_as_bucket_view` they are views of those, which the next
    pass overwrites. With `static_graph` the buckets wait for the end of backward, so reentrant
    checkpoints may share parameters. Unused parameters are always allowed, so
    `find_unused_parameters` is only a hint.

    The module's attributes show through. State dicts are the module's own, but in a program that
    imports `torch` their keys start with "module.". Loading accepts either form.

    >>> model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1))
    >>> model(flow.ones(2)).sum().backward()
    >>> model.module.bias.grad, list(model.state_dict())
    (tensor([1.]), ['weight', 'bias'])
    """

    module: Module
    gradient_as_bucket_view = static_graph = False  # For pickles that have neither.
    _timeout: float | None = None
    _group: ProcessGroup | None = None  # A copy gets these when it first needs the other ranks.
    _reducer: Reducer | None = None
    _detach: Callable[[], object]

    @reporting(name=_NAME)
    def __init__(
        self,
        module: Module,
        device_ids: None = None,
        output_device: None = None,
        dim: int = 0,
        broadcast_buffers: bool = True,
        init_sync: bool = True,
        process_group: ProcessGroup | None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        *,
        broadcast_parameters: bool = True,
        bucket_size: int | None = None,
        use_bucket: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(module, Module):
            raise TypeError(f"module must be a Module, not {describe(module)}")
        if device_ids or output_device is not None or dim:
            raise ValueError("device_ids, output_device and dim are for GPUs only")
        for name, limit in ("bucket_cap_mb", bucket_cap_mb), ("bucket_size", bucket_size):
            check_positive(name, 1 if limit is None else as_number(name, limit), ValueError)
        megabytes, count = bucket_cap_mb or _DEFAULT_BUCKET_MB, bucket_size or math.inf
        self.module, self.broadcast_buffers = module, broadcast_buffers
        self.require_backward_grad_sync = True
        self._limits = megabytes * 2**20, count if use_bucket else 1
        self.gradient_as_bucket_view, self.static_graph = gradient_as_bucket_view, static_graph
        members = resolved(process_group)._communicator
        self._ranks, self._timeout, self._buffers_are_due = members.ranks, members.timeout, True
        self._start(init_sync and broadcast_parameters)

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
        group._run(lambda members: self._check_alike(parameters, members))
        if from_first_rank:
            _broadcast_from_first(
                parameters + buffers * self.broadcast_buffers, group._communicator
            )
        if self._reducer is not None:
            self._detach()
        options = {"as_views": self.gradient_as_bucket_view, "overlaps": not self.static_graph}
        self._reducer = Reducer(parameters, group, *self._limits, **options)
        self._detach = weakref.finalize(self, self._reducer.detach)
        return self._reducer

    def _check_alike(self, parameters: Sequence[Tensor], group: Communicator) -> None:
        first, *others = group.all_gather_object(_NAME, list(map(_describe, parameters)))
        for rank, other in zip(self._ranks[1:], others, strict=True):
            pairs = enumerate(zip([*first, "missing"], [*other, "missing"], strict=False))
            for number, (wanted, got) in (pair for pair in pairs if pair[1][0] != pair[1][1]):
                raise RuntimeError(
                    f"the ranks' models must be alike, but parameter {number} is {wanted} on rank"
                    f" {self._ranks[0]} and {got} on rank {rank}"
                )

    @property
    def process_group(self) -> ProcessGroup:
        """The ranks that average."""
        if self._group is None:
            self._group = make_group(self._ranks, self._timeout, _NAME)
        return self._group

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("__"):
                raise
        return getattr(self.module, name)

    def __getstate__(self) -> dict[str, Any]:
        transient = "_group", "_reducer", "_detach"
        return {key: value for key, value in vars(self).items() if key not in transient}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._buffers_are_due = True
        if max(self._ranks) >= world.size():  # It was saved by a larger job.
            self._ranks = tuple(range(world.size()))

    def _current_reducer(self) -> Reducer | None:
        """A copy gets its reducer at its first training pass, since one rank alone may make one."""
        if self._reducer is None:
            is_due = any(x.requires_grad for x in self.module.parameters())
        else:
            is_due = self._reducer.is_outdated()
        return self._start(from_first_rank=False) if is_due else self._reducer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if modes.tracer is not None:
            modes.tracer.refuse(f"{_NAME} cannot be traced; give it a compiled module")
        reducer = self._current_reducer() if is_grad_enabled() else None
        is_due = self.broadcast_buffers and self._buffers_are_due and len(self._ranks) > 1
        if is_due and (buffers := self._replicated(self.module.named_buffers())):
            self.process_group._run(lambda group: _broadcast_from_first(buffers, group))
        output = self.module(*args, **kwargs)
        self._buffers_are_due = is_grad_enabled() and self.require_backward_grad_sync
        if reducer is not None:
            reducer.arm(_tensors_in(output), self.require_backward_grad_sync)
        return output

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
