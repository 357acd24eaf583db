"""Forward mode: a dual tensor carries a tangent, and every operator pushes it forward.

>>> from rillflow.autograd import forward_ad
>>> with forward_ad.dual_level():
...     x = forward_ad.make_dual(flow.tensor(3.0), flow.tensor(0.5))
...     forward_ad.unpack_dual(x * x)
UnpackedDualTensor(primal=tensor(9.), tangent=tensor(3.))
"""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from rillflow._core import duals
from rillflow._core.checks import INEXACT, check_kind, check_shape, describe
from rillflow._core.dispatch.errors import reporting
from rillflow._core.modes import modes
from rillflow._core.tensor import Tensor
from rillflow._ops.sparse.storage import dual_parts

__all__ = [
    "UnpackedDualTensor", "dual_level", "enter_dual_level", "exit_dual_level", "make_dual",
    "unpack_dual",
]  # fmt: skip


class UnpackedDualTensor(NamedTuple):
    """A value, and its tangent if it has one."""

    primal: Tensor
    tangent: Tensor | None


def enter_dual_level() -> int:
    """Start a derivative in this thread, and give its level. Levels may nest."""
    return duals.Level().__enter__().depth


@reporting
def exit_dual_level(*, level: int | None = None) -> None:
    """End the innermost derivative. Its dual tensors lose their tangents."""
    if (ending := _level(level)) is not modes.levels[-1]:
        raise RuntimeError(f"level must be the innermost, {len(modes.levels) - 1}, got {level}")
    ending.__exit__()


class dual_level(contextlib.ContextDecorator):
    """A block between `enter_dual_level` and `exit_dual_level`."""

    def __enter__(self) -> int:
        return enter_dual_level()

    def __exit__(self, *exception: object) -> None:
        exit_dual_level()


def __getattr__(name: str) -> int:
    if name == "_current_level":  # Libraries read this to tell whether forward mode is on.
        return len(modes.levels) - 1
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _level(level: int | None) -> duals.Level:
    if not modes.levels:
        raise RuntimeError("forward mode is off; turn it on with dual_level()")
    if level is not None and level not in range(len(modes.levels)):
        raise RuntimeError(f"level must be from 0 to {len(modes.levels) - 1}, got {level!r}")
    return modes.levels[-1 if level is None else level]


def _check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {describe(value)}")


@reporting
def make_dual(tensor: Tensor, tangent: Tensor, *, level: int | None = None) -> Tensor:
    """A tensor with the memory and the history of `tensor`, and this tangent."""
    chosen = _level(level)
    for name, x in ("tensor", tensor), ("tangent", tangent):
        _check_tensor(name, x)
        if x.dtype._kind not in INEXACT:
            raise ValueError(f"{name} must be floating-point or complex, got {x.dtype}")
        if x._spec.kind == "sparse":
            raise NotImplementedError(
                f"{name} must be dense; give a sparse one dual values instead"
            )
        x._refresh()
        if duals.depth_of(x) >= chosen.depth:
            raise RuntimeError(f"{name} has a tangent already, at level {duals.depth_of(x)}")
    check_shape("tangent", tangent, tensor.shape)
    if tangent.is_complex():
        check_kind("tensor", tensor.dtype, {tangent.dtype._kind})
    if tangent.device is not tensor.device:
        raise RuntimeError(f"tangent must be on {tensor.device}, got {tangent.device}")
    tangent = tangent.to(tensor.dtype)
    if tangent._storage.memory is tensor._storage.memory:
        tangent = tangent.clone()
    dual = duals.with_tangent(tensor, tangent, chosen)
    duals.storage_of(dual).is_borrowed = tensor.requires_grad
    return dual


@reporting
def unpack_dual(tensor: Tensor, *, level: int | None = None) -> UnpackedDualTensor:
    """A tensor's primal and tangent. Both keep their histories."""
    _check_tensor("tensor", tensor)
    if not modes.levels:
        return UnpackedDualTensor(tensor, None)
    return UnpackedDualTensor(*dual_parts(tensor, _level(level)))
