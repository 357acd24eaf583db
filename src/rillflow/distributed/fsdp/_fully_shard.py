"""`fully_shard`, and the methods that it gives a module."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

from rillflow import cuda
from rillflow._comm import world
from rillflow._core.annotations import Tensor
from rillflow._core.checks import check_positive, describe
from rillflow._core.device import CPU
from rillflow._core.dispatch.errors import reporting
from rillflow._core.dispatch.overrides import DisableTorchFunctionSubclass
from rillflow.distributed._groups import get_backend
from rillflow.distributed.device_mesh import DeviceMesh, _chosen, _ensure_job, init_device_mesh
from rillflow.distributed.fsdp._group import Group
from rillflow.distributed.fsdp._parameter import sharded
from rillflow.distributed.fsdp._policies import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
)
from rillflow.distributed.tensor import Shard
from rillflow.distributed.tensor._api import is_on_mesh
from rillflow.nn import Module, ModuleDict, ModuleList, Parameter

M = TypeVar("M", bound=Module | Sequence[Module])

_shards_by_id: dict[int, weakref.ref[Tensor]] = {}
"""What became of parameters that are still alive, so that a tie across two calls holds."""


class UnshardHandle:
    """What `unshard(async_op=True)` returns. The parameters are gathered already."""

    def wait(self) -> None:
        """Return at once."""


class FSDPModule:
    """The base class that `fully_shard` adds to a module's."""

    _fsdp_group: Group
    _unsharded_class: type[Module]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """A new module of the class, such as a slice of a `Sequential`, is an ordinary one."""
        return cls._unsharded_class(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("a sharded module cannot be copied or pickled; use its state dict")

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.reshard()
        return super()._apply(*args, **kwargs)  # type: ignore[misc]

    def _fsdp_groups(self, recurse: bool) -> list[Group]:
        modules = self.modules() if recurse else [self]  # type: ignore[attr-defined]
        return [module._fsdp_group for module in modules if isinstance(module, FSDPModule)]

    def unshard(self, async_op: bool = False) -> UnshardHandle | None:
        """Gather this module's parameters, but not those of the sharded modules inside it."""
        self._fsdp_group.unshard()
        return UnshardHandle() if async_op else None

    def reshard(self) -> None:
        """Free what `unshard` or a forward pass gathered, and show the shards again."""
        self._fsdp_group.reshard()

    def set_requires_gradient_sync(
        self, requires_gradient_sync: bool, *, recurse: bool = True
    ) -> None:
        """While this is false, each rank adds up whole gradients of its own, and sends nothing."""
        for group in self._fsdp_groups(recurse):
            group.syncs = requires_gradient_sync

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        """Change the argument that `fully_shard` was given."""
        for group in self._fsdp_groups(recurse):
            group.reshards_after_forward = bool(reshard_after_forward)

    def set_reshard_after_backward(
        self, reshard_after_backward: bool, *, recurse: bool = True
    ) -> None:
        """While this is false, parameters stay gathered after backward, for the next pass."""
        for group in self._fsdp_groups(recurse):
            group.reshards_after_backward = reshard_after_backward

    def set_gradient_divide_factor(self, factor: float) -> None:
        """Divide the sum of the ranks' gradients by this, in place of their number."""
        check_positive("set_gradient_divide_factor: factor", factor, ValueError)
        self._fsdp_group.divisor = factor

    set_reduce_scatter_divide_factor = set_gradient_divide_factor

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        """Only a hint: replicas are always reduced together with the shards."""

    def set_is_last_backward(self, is_last_backward: bool) -> None:
        """Only a hint: every backward pass finishes its own reductions."""

    def set_modules_to_forward_prefetch(self, modules: Sequence[FSDPModule]) -> None:
        """Only a hint: parameters are gathered when they are needed."""

    def set_modules_to_backward_prefetch(self, modules: Sequence[FSDPModule]) -> None:
        """Only a hint: parameters are gathered when they are needed."""

    def set_unshard_in_backward(self, unshard_in_backward: bool) -> None:
        """Only a hint: backward always gathers the parameters."""

    def set_force_sum_reduction_for_comms(self, enable: bool) -> None:
        """Only a hint: the ranks always send sums."""


@functools.cache
def _sharded_class(cls: type) -> type:
    members = {"_unsharded_class": cls, "__module__": cls.__module__}
    return type(f"FSDP{cls.__name__}", (FSDPModule, cls), members)


def _parts(module: Module, seen: set[Module]) -> Iterator[Module]:
    """The modules at and below one, but for those inside a sharded one."""
    if module not in seen:
        seen.add(module)
        yield module
        for child in () if isinstance(module, FSDPModule) else module.children():
            yield from _parts(child, seen)


def _shards_for(parameter: Tensor, make: Callable[[Tensor], Tensor]) -> Tensor:
    known = _shards_by_id.get(id(parameter))
    if known is not None and (shards := known()) is not None:
        return shards
    shards = Parameter(make(parameter), parameter.requires_grad)
    for key in parameter, shards:
        _shards_by_id[id(key)] = weakref.ref(shards)
        weakref.finalize(key, _shards_by_id.pop, id(key), None)
    return shards


def _check_module(module: object) -> None:
    if not isinstance(module, Module):
        raise TypeError(f"module must be a Module or a list of them, not {describe(module)}")
    if isinstance(module, FSDPModule):
        raise RuntimeError(f"this {type(module).__name__} is sharded already")
    if isinstance(module, ModuleList | ModuleDict) and type(module).forward is Module.forward:
        raise ValueError(f"a {type(module).__name__} is never called; shard its members instead")


@reporting
def fully_shard(
    module: M,
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: Callable[[Any], Shard | None] | None = None,
    mp_policy: MixedPrecisionPolicy = MixedPrecisionPolicy(),  # noqa: B008
    offload_policy: OffloadPolicy = OffloadPolicy(),  # noqa: B008
    ignored_params: Collection[Tensor] | None = None,
) -> M:
    """Shard a module's parameters over the ranks, in place, and average their gradients.

    Each rank feeds its own batch. The parameters become DTensors, and are whole only while the
    module computes. Shard the layers first and the model last, so that few are whole at a time,
    and make the optimizer afterwards. Each rank cuts its shard from its own values.

    `mesh` is by default the whole job: on GPUs if the module is there, or the back end is "nccl".
    Parameters, buffers and inputs move to its device. One of two dimensions replicates along the
    first and shards along the second. With `reshard_after_forward` false, parameters stay whole
    until backward, which is the default for the outermost module; a number counts as true.
    `shard_placement_fn(parameter)` may choose another dimension than 0. `ignored_params` stay
    plain, and their gradients each rank's own.
    """
    modules: list[Any] = list(module) if isinstance(module, list | tuple) else [module]
    for one in modules:
        _check_module(one)
    if not isinstance(mp_policy, MixedPrecisionPolicy):
        raise TypeError(f"mp_policy must be a MixedPrecisionPolicy, not {describe(mp_policy)}")
    if not isinstance(offload_policy, OffloadPolicy):
        raise TypeError(f"offload_policy must be an OffloadPolicy, not {describe(offload_policy)}")
    _ensure_job(kind := _default_device_type(modules))
    chosen = init_device_mesh(kind, (world.size(),)) if mesh is None else _chosen(mesh)
    device = CPU if isinstance(offload_policy, CPUOffloadPolicy) else chosen._device
    if chosen.ndim > 2:
        raise ValueError(f"mesh must have one or two dimensions, got {chosen}")
    chosen._own_coordinate()
    ignored = set(ignored_params or ())
    reshards = None if reshard_after_forward is None else bool(reshard_after_forward)

    def make(parameter: Tensor) -> Tensor:
        placement = shard_placement_fn(parameter) if shard_placement_fn else None
        with DisableTorchFunctionSubclass():
            return sharded(parameter, chosen, placement, device)

    for one in modules:
        parts = list(_parts(one, set()))
        made = {
            (part, name): _shards_for(parameter, make)
            for part in parts
            if not isinstance(part, FSDPModule)
            for name, parameter in part._parameters.items()
            if parameter is not None and parameter not in ignored
        }
        for (part, name), shards in made.items():
            part._parameters[name] = shards
        for part in parts:
            for name, x in part._buffers.items():
                if x is not None and x.is_cpu and not is_on_mesh(x):
                    part._buffers[name] = x.to(chosen._device)
        group = Group(list(made), chosen, mp_policy, reshards)
        group.inner = [part._fsdp_group for part in parts if isinstance(part, FSDPModule)]
        for inner in group.inner:
            inner.is_root = False
        _install(one, group)
    return module


def _default_device_type(modules: Sequence[Module]) -> str:
    is_asked_for = "nccl" in get_backend() and cuda.is_available()
    is_there = any(x.is_cuda for module in modules for x in module.parameters())
    return "cuda" if is_asked_for or is_there else "cpu"


def _install(module: Module, group: Group) -> None:
    vars(module)["_fsdp_group"] = group
    unsharded: type = type(module)
    module.__class__ = _sharded_class(unsharded)
    module.register_forward_pre_hook(group.before_forward, prepend=True, with_kwargs=True)
    module.register_forward_hook(group.after_forward, always_call=True)
    for part in dict.fromkeys(part for part, _ in group.slots):
        part.register_state_dict_pre_hook(lambda *_: group.reshard())
        part.register_load_state_dict_pre_hook(lambda *_: group.reshard())


def register_fsdp_forward_method(module: Module, method_name: str) -> None:
    """Have another method, such as `generate`, gather the parameters as `forward` does.

    It does nothing to a module that is not sharded.
    """
    if isinstance(module, FSDPModule):
        if not callable(method := getattr(module, method_name, None)):
            raise ValueError(f"{type(module).__name__} has no method {method_name!r}")
        setattr(module, method_name, module._fsdp_group.around(module, method))
