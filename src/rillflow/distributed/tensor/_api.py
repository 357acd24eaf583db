"""`DTensor`: a global tensor on a mesh, with PyTorch's members.

Its spec is a global one, so operators, gradients and resharding are those of global tensors. The
class only checks a call's operands, and gives its results the class too.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rillflow._comm import world
from rillflow._core.annotations import Device, Tensor
from rillflow._core.checks import describe
from rillflow._core.device import META, usable_device
from rillflow._core.dispatch import overrides
from rillflow._core.dispatch.errors import reporting
from rillflow._core.dispatch.overrides import DisableTorchFunctionSubclass
from rillflow._core.hooks import RemovableHandle
from rillflow._core.modes import no_grad
from rillflow._core.pytree import tree_map
from rillflow._distributed.placement import BROADCAST, Sharding, sharding_of
from rillflow._ops.creation.factories import empty
from rillflow._ops.shape.conversion import parse_destination
from rillflow._tensor.pickling import set_state
from rillflow.distributed.device_mesh import DeviceMesh, _chosen, _rebuild_mesh
from rillflow.distributed.tensor import _shards
from rillflow.distributed.tensor._layout import (
    MetaSpec,
    layout_of,
    mesh_of,
    placements_of,
    sharding_for,
)
from rillflow.distributed.tensor.placement_types import (
    Partial,
    Placement,
    Replicate,
    Shard,
    _StridedShard,
)
from rillflow.serialization._unpickler import allow_own

_READ_ONLY_METADATA = frozenset(
    ("expand_as", "is_same_size", "is_set_to", "reshape_as", "result_type", "view_as")
)
_SEEDED = frozenset(("backward", "grad"))

RULES: dict[Callable[..., Any], Callable[..., Any]] = {}
"""Ways to run a function on DTensors that move less. One may decline with NotImplemented."""


class _Settings(threading.local):
    replicates_plain = False


_settings = _Settings()


@contextlib.contextmanager
def implicit_replication() -> Iterator[None]:
    """In the block, a plain tensor beside a `DTensor` counts as replicated."""
    before, _settings.replicates_plain = _settings.replicates_plain, True
    try:
        yield
    finally:
        _settings.replicates_plain = before


def is_on_mesh(value: object) -> bool:
    """True of a `DTensor`, and of what autograd keeps of one, which lacks the class."""
    return isinstance(value, Tensor) and layout_of(value._spec) is not None


def as_dtensor(value: Any) -> Any:
    """Give the class to a tensor on a mesh, in place. Anything else stays as it is."""
    if type(value) is Tensor and layout_of(value._spec) is not None:
        value.__class__ = DTensor
    return value


def _as_global(value: Any) -> Any:
    """Gradient rules must see the placement as a tensor's device."""
    if not isinstance(value, DTensor):
        return value
    with DisableTorchFunctionSubclass():
        return value.as_subclass(Tensor)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if not isinstance(value, list | tuple):
        return value
    items = [_mapped(function, item) for item in value]
    if all(new is old for new, old in zip(items, value, strict=True)):
        return value
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def _operand(name: str, x: Tensor, first: Sharding) -> Tensor:
    """A call's tensor, on the placement of its first `DTensor`."""
    if (own := layout_of(x._spec)) is None:
        if x.is_global or (x.ndim == 0 and x.is_cpu and not x.requires_grad) or x.is_meta:
            return x
        if x.numel() != 1 and not _settings.replicates_plain:
            raise RuntimeError(
                f"{name}: a DTensor cannot be mixed with a plain tensor, of shape {x._spec.shape};"
                " convert that with distribute_tensor or DTensor.from_local"
            )
        return _shards.joined(x, first.placement._replicated)
    if own.placement is first.placement:
        return x
    if mesh_of(own)._key[:2] != mesh_of(first)._key[:2]:
        raise RuntimeError(
            f"{name}: the DTensors must be on one mesh, got {mesh_of(first)} and {mesh_of(own)}"
        )
    return _shards.resharded(x, sharding_of(first.placement, own.sbp))


def _on_meta(result: Tensor, model: Tensor, sharding: Sharding) -> Tensor:
    """A meta result keeps the layout if it keeps the shape. Otherwise it counts as replicated."""
    if result._spec.device is META and not isinstance(result._spec, MetaSpec):
        is_alike = result._spec.shape == model._spec.shape
        layout = sharding if is_alike else sharding.with_sbp(range(len(sharding.sbp)), BROADCAST)
        result._spec = MetaSpec(result._spec, layout)
    return result


def _converted(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`to` and `type_as`. A `DTensor` as the model gives only its dtype and its kind of device."""

    def model(x: Tensor) -> Tensor:
        return empty(0, dtype=x.dtype, device=x._spec.device._local) if is_on_mesh(x) else x

    source, rest = args[0], _mapped(model, tuple(args[1:]))
    kwargs = {key: _mapped(model, x) for key, x in kwargs.items()}
    if (sharding := layout_of(source._spec)) is None:
        return func(source, *rest, **kwargs)
    if func.__name__ == "to":
        device, dtype, _ = parse_destination(rest, kwargs.get("device"), kwargs.get("dtype"))
        if device is not None and usable_device(device) is META:
            source = _shards.meta_like(source, sharding)
            return _on_meta(source.to(dtype or source.dtype), source, sharding)
    return _on_meta(func(source, *rest, **kwargs), source, sharding)


def _made_like(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A factory such as `empty_like` with a `device`, which says where the shards are."""
    model, sharding = args[0], layout_of(args[0]._spec)
    assert sharding is not None
    if (device := usable_device(kwargs["device"])) is META:
        return _on_meta(func(*args, **kwargs), model, sharding)
    if model.is_meta or device.type != sharding.type:
        model = empty(model.shape, dtype=model.dtype, device=sharding.summed.on(device))
    return func(model, *args[1:], **kwargs | {"device": None})


def _call(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", "")
    if name in _READ_ONLY_METADATA:
        return func(*args, **kwargs)
    if name in ("to", "type_as"):
        return _converted(func, args, kwargs)
    is_factory = name.endswith("_like") or name.startswith("new_")
    if is_factory and kwargs.get("device") is not None and args and is_on_mesh(args[0]):
        return _made_like(func, args, kwargs)
    if (rule := RULES.get(func)) and (result := rule(*args, **kwargs)) is not NotImplemented:
        return result
    found: list[Tensor] = []
    _mapped(lambda x: found.append(x) or x, (kwargs.get("out"), *args, *kwargs.values()))  # type: ignore[func-returns-value]
    model = next(filter(is_on_mesh, found), None)
    if model is None or (first := layout_of(model._spec)) is None:
        return func(*args, **kwargs)
    is_write = name == "__setitem__" or name[:3] == "__i" or name[-2:] != "__" and name[-1:] == "_"  # noqa: RUF021
    if (is_write or kwargs.get("out") is not None) and found[0] is not model:
        raise RuntimeError(
            f"{name}: a DTensor cannot be written into a plain tensor; take its full_tensor() or"
            " to_local()"
        )
    if len(found) > 1:
        args = _mapped(lambda x: _operand(name, x, first), tuple(args))
        kwargs = {k: _mapped(lambda x: _operand(name, x, first), x) for k, x in kwargs.items()}
    result = func(*args, **kwargs)
    return _mapped(lambda x: _on_meta(x, model, first), result) if model.is_meta else result


class DTensor(Tensor):
    """One tensor whose elements lie over the ranks of a `DeviceMesh`.

    `distribute_tensor`, `from_local` and the factories make one. Every operator takes it, and
    redistributes its operands where need be, so all ranks of the mesh must make the same calls.
    """

    __slots__ = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("a DTensor comes from DTensor.from_local, distribute_tensor or a factory")

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Iterable[type],
        args: Iterable[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """Make a call on global tensors, and give those among its results this class."""
        args, kwargs = tuple(args), kwargs or {}
        if getattr(func, "__name__", "") in _SEEDED and hasattr(func, "__wrapped__"):
            # Hooks and checkpoints run the program's code, which needs the overrides.
            return tree_map(as_dtensor, func.__wrapped__(*args, **kwargs))
        with DisableTorchFunctionSubclass():
            return _mapped(as_dtensor, _call(func, args, kwargs))

    @property
    def _layout(self) -> Sharding:
        if (sharding := layout_of(self._spec)) is None:
            raise RuntimeError("this DTensor was given data that lies on no mesh")
        return sharding

    @property
    def device(self) -> Device:
        """Where this rank's shard lives."""
        device = self._spec.device  # Within an operator it is the placement, as composites expect.
        return device._local if overrides.enabled.subclasses else device

    @property
    def data(self) -> Tensor:
        """The same elements, outside autograd. Only a `DTensor` can be assigned."""
        return as_dtensor(Tensor.data.__get__(self))

    @data.setter
    def data(self, source: Tensor) -> None:
        if not is_on_mesh(source):
            raise RuntimeError(f"data: a DTensor needs a DTensor's, not that of {describe(source)}")
        vars(Tensor)["data"].__set__(self, source)

    @property
    def grad(self) -> Any:
        """The gradient that `backward` has accumulated here, with the same placements."""
        return as_dtensor(Tensor.grad.__get__(self))

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if grad is not None and not is_on_mesh(grad):
            raise RuntimeError(f"grad: a DTensor's must be a DTensor, not {describe(grad)}")
        with DisableTorchFunctionSubclass():
            vars(Tensor)["grad"].__set__(
                self, grad if grad is None else _operand("grad", grad, self._layout)
            )

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def register_hook(self, hook: Callable[[Any], Any]) -> RemovableHandle:
        """Call `hook(grad)` with a `DTensor`. What it returns replaces that."""
        return Tensor.register_hook(self, lambda g: _as_global(hook(as_dtensor(g.view_as(g)))))

    @property
    def device_mesh(self) -> DeviceMesh:
        """The ranks that hold it."""
        return mesh_of(self._layout)

    @property
    def placements(self) -> tuple[Placement, ...]:
        """How it lies along each dimension of its mesh."""
        return placements_of(self._layout)

    @property
    def _local_tensor(self) -> Tensor:
        with no_grad():
            return self.to_local().detach()

    @staticmethod
    @reporting
    def from_local(
        local_tensor: Tensor,
        device_mesh: DeviceMesh | None = None,
        placements: Sequence[Placement] | None = None,
        *,
        run_check: bool = False,
        shape: Sequence[int] | None = None,
        stride: Sequence[int] | None = None,
    ) -> DTensor:
        """The tensor of which each rank gives its shard. It is differentiable.

        Without `shape`, the ranks tell each other their shards' sizes, which may be uneven. With
        `run_check`, replicas take the first rank's values. The result is contiguous, so `stride`
        is only a hint.
        """
        if not isinstance(local_tensor, Tensor):
            raise TypeError(f"local_tensor must be a tensor, not {describe(local_tensor)}")
        with DisableTorchFunctionSubclass():
            mesh = _chosen(device_mesh)
            return as_dtensor(_shards.from_local(local_tensor, mesh, placements, shape, run_check))

    def _grad_layout(self, placements: Sequence[Placement] | None) -> Sharding | None:
        return None if placements is None else sharding_for(self.device_mesh, placements, self.ndim)

    @reporting
    def to_local(  # type: ignore[override]
        self, *, grad_placements: Sequence[Placement] | None = None
    ) -> Tensor:
        """This rank's shard, in the same memory. It is differentiable.

        `grad_placements` says how the ranks' gradients make up one, if not as their shards do.
        """
        with DisableTorchFunctionSubclass():
            return _shards.to_local(self, self._grad_layout(grad_placements))

    @reporting
    def full_tensor(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        """The whole value as a plain tensor, on every rank. It is differentiable."""
        with DisableTorchFunctionSubclass():
            return _shards.whole(self, self._grad_layout(grad_placements))

    @reporting
    def redistribute(
        self,
        device_mesh: DeviceMesh | None = None,
        placements: Sequence[Placement] | None = None,
        *,
        async_op: bool = False,
        forward_dtype: Any = None,
        backward_dtype: Any = None,
    ) -> DTensor:
        """The same value under other placements. It is differentiable.

        The value travels and arrives in `forward_dtype`, and its gradient travels in
        `backward_dtype`. `async_op` is only a hint.
        """
        mesh = self.device_mesh if device_mesh is None else _chosen(device_mesh)
        if placements is None:
            raise RuntimeError("placements must be given")
        if mesh._key[:2] != self.device_mesh._key[:2]:
            raise NotImplementedError(f"a DTensor on {self.device_mesh} cannot move to {mesh}")
        target = sharding_for(mesh, placements, self.ndim).on(self._layout._local)
        with DisableTorchFunctionSubclass():
            moved = _shards.resharded(self.to(forward_dtype or self.dtype), target)
            if backward_dtype and moved.requires_grad and not moved.is_meta:
                moved, back = moved.view_as(moved), self._layout.summed
                dtype = moved.dtype
                Tensor.register_hook(
                    moved, lambda g: _shards.resharded(g.to(backward_dtype), back).to(dtype)
                )
            return as_dtensor(moved)

    def __repr__(self) -> str:
        """It shows only this rank's shard, so one rank can print it alone."""
        return (
            f"DTensor(local_tensor={self._local_tensor!r}, device_mesh={self.device_mesh},"
            f" placements={self.placements})"
        )

    def __format__(self, format_spec: str) -> str:
        return super().__format__(format_spec) if format_spec else repr(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        layout = self.device_mesh, self.placements, tuple(self.shape), world.rank()
        shard = self._local_tensor.clone()
        return _rebuild_dtensor, (shard, *layout, self.requires_grad, vars(self))


def _rebuild_dtensor(
    local: Tensor,
    mesh: DeviceMesh,
    placements: Sequence[Placement],
    shape: Sequence[int],
    rank: int,
    requires_grad: bool,
    attributes: dict[str, Any],
) -> Tensor:
    """Stored pickles name this function, so its signature is fixed."""
    sharding = sharding_for(mesh, placements, len(shape))
    is_same = sharding.box(tuple(shape), rank) == sharding.box(tuple(shape), world.rank())
    if rank != world.rank() and not (is_same and sharding is sharding.summed):
        raise RuntimeError(
            f"this DTensor holds only rank {rank}'s shard, so rank {world.rank()} cannot load it;"
            " save its full_tensor(), or use distributed.checkpoint"
        )
    tensor = DTensor.from_local(local, mesh, placements, shape=shape)
    return set_state(tensor.requires_grad_(requires_grad), attributes)


def _read_metadata_directly() -> None:
    """A subclass's `shape` and the like go through its override, of which these have no need."""
    for name in vars(Tensor).keys() & vars(DTensor).keys():
        is_own = name in ("data", "device", "grad") or name.startswith("__")
        if not is_own:
            delattr(DTensor, name)


_read_metadata_directly()
allow_own([_rebuild_dtensor, _rebuild_mesh, Shard, _StridedShard, Replicate, Partial])
