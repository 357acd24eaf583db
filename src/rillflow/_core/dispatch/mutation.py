"""What an in-place write may do, and what it does to history."""

from collections.abc import Collection, Sequence
from typing import Any

from rillflow._core.autograd.graph import Edge, attach
from rillflow._core.autograd.views import ViewWrite
from rillflow._core.dtype import can_cast
from rillflow._core.spec import Spec
from rillflow._core.tensor import Tensor


def _check_holds(spec: Spec, result: Spec) -> None:
    if result.shape != spec.shape:
        raise RuntimeError(
            f"a result of shape {result.shape} cannot be written in place of one of {spec.shape}"
        )
    if result.dtype is not spec.dtype and not can_cast(result.dtype, spec.dtype):
        raise RuntimeError(
            f"a {result.dtype} result cannot be written into a tensor of {spec.dtype}"
        )
    if result.device is not spec.device and (
        result.device._backend.has_device_memory or spec.device._backend.has_device_memory
    ):
        raise RuntimeError(
            f"a result on {result.device} cannot be written into a tensor on {spec.device}"
        )


def check_writable(target: Tensor, result: Spec, recording: bool) -> None:
    spec = target._spec
    if result is not spec:
        _check_holds(spec, result)
    if not spec.is_contiguous and spec.is_expanded:
        raise RuntimeError("the target is expanded, so its elements share memory; clone it first")
    target._check_write(recording)


def shares_memory(a: Tensor, b: Tensor) -> bool:
    """Whether two plain tensors may have elements in common. Never wrongly false."""
    if a._spec.kind or b._spec.kind:  # What they wrap is compared when their handler writes.
        return False
    if a._storage is b._storage:
        return a._offset < b._offset + b._spec.span and b._offset < a._offset + a._spec.span
    if not (a._storage.exported and b._storage.exported) or a.device is not b.device:
        return False
    return a.device._backend.may_overlap(a._array(), b._array())


def is_same_window(a: Tensor, b: Tensor) -> bool:
    x, y = a._spec, b._spec
    same = x is y or (x.shape, x.byte_strides) == (y.shape, y.byte_strides)
    return same and a._storage is b._storage and a._offset == b._offset


def isolated(
    operands: Sequence[Any], targets: Sequence[Tensor], also: Collection[int]
) -> list[Any]:
    """The operands, with a copy of each that the write would spoil.

    Those are the ones that overlap a target other than exactly, and the exact ones whose
    positions are in `also`.
    """
    safe = list(operands)
    for position, operand in enumerate(operands):
        if not isinstance(operand, Tensor):
            continue
        for target in targets:
            if operand._storage is not target._storage and not target._storage.exported:
                continue
            if operand is target or is_same_window(operand, target):
                spoiled = position in also
            elif spoiled := shares_memory(operand, target):
                _refuse_partial_overlap(operand, target)
            if spoiled:
                safe[position] = operand.clone()
    return safe


def _refuse_partial_overlap(operand: Tensor, target: Tensor) -> None:
    dense = operand._spec.is_dense and target._spec.is_dense
    if dense and operand._storage is target._storage:
        same_elements = (
            operand._offset == target._offset and operand._spec.numel == target._spec.numel
        )
        if not (same_elements and operand._spec.is_contiguous and target._spec.is_contiguous):
            raise RuntimeError("an operand partly overlaps the target; clone it first")


def mark_written(target: Tensor) -> None:
    target._versions[0] += 1
    target._storage.writes += 1


def rebase(target: Tensor, values: Edge | None) -> None:
    """Make `values` the history of a tensor that was just written."""
    target._refresh()
    link = target._view
    if link is None:
        attach(target, values)
    else:
        attach(link.base, (ViewWrite(link, values), 0))
        link.refresh(target)
