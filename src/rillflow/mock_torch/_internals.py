"""Functions that libraries call and rillflow does not publish, in terms of public ones."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import rillflow as flow
from rillflow import _moved
from rillflow._core.tensor import Tensor
from rillflow._ops.shape.conversion import parse_destination


def check_with(
    error: type[Exception], cond: Any, message: Callable[[], object] | None = None
) -> None:
    """Raise unless `cond` holds; if it is a tensor, everywhere."""
    if not (cond.all() if isinstance(cond, Tensor) else cond):
        raise error(str(message()) if message else "a condition that was checked does not hold")


def broadcast_bytes(data: bytes | None, src: int) -> bytes | None:
    """What rank `src` passes, on every rank."""
    flow.distributed.broadcast_object_list(box := [data], src)
    return box[0]


def assert_nonzero(tensor: Tensor, assert_msg: str = "a tensor that was checked is zero") -> None:
    check_with(RuntimeError, tensor, lambda: assert_msg)


def softmax_backward(grad_output: Tensor, output: Tensor, dim: int, input_dtype: Any) -> Tensor:
    grad, shares = grad_output._upcast(), output._upcast()
    return (shares * (grad - (grad * shares).sum(dim, keepdim=True))).to(input_dtype)


def additive_mask(
    mask: Tensor | None,
    mask_name: str,
    other_type: flow.dtype | None,
    other_name: str,
    target_type: flow.dtype,
    check_other: bool = True,
) -> Tensor | None:
    """An attention mask as numbers to add. The other mask's type may differ, so it is not read."""
    if mask is None or mask.is_floating_point():
        return mask
    if mask.dtype is not flow.bool:
        raise AssertionError(f"{mask_name} must be boolean or floating-point, got {mask.dtype}")
    return flow.zeros_like(mask, dtype=target_type).masked_fill(mask, -flow.inf)


def flatten_all(tensors: Sequence[Tensor]) -> Tensor:
    """The elements of all in one vector, which may be a view of a lone tensor."""
    vectors = [x.contiguous().view(-1) for x in tensors]
    return vectors[0] if len(vectors) == 1 else flow.cat(vectors)


def unflatten_like(flat: Tensor, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    sizes = [x.numel() for x in tensors]
    parts = flat[: sum(sizes)].split(sizes)
    return tuple(part.view(x.shape) for part, x in zip(parts, tensors, strict=True))


def parse_to(
    *args: Any, device: Any = None, dtype: Any = None, non_blocking: bool = False, **rest: Any
) -> tuple[Any, Any, bool, Any]:
    """The device, dtype, `non_blocking` and memory format that a call of `to` asks for."""
    args += (rest.pop("tensor"),) if "tensor" in rest else ()
    if unknown := rest.keys() - {"memory_format"}:
        raise TypeError(f"to: there is no argument {min(unknown)!r}")
    device, dtype, flags = parse_destination(args, device, dtype, flow.device)
    return device, dtype, flags[0] if flags else non_blocking, rest.get("memory_format")


def compressed_indices(input: Tensor, size: int, *, out_int32: bool = False) -> Tensor:
    """Where each of `size` rows starts among sorted row indices, and where the last one ends."""
    rows = flow.arange(size + 1, dtype=input.dtype, device=input.device)
    return flow.searchsorted(input, rows, out_int32=out_int32)


def coordinates(
    crow_indices: Tensor, col_indices: Tensor, *, out_int32: bool = False, transpose: bool = False
) -> Tensor:
    """The rows and the columns of a compressed pattern's elements."""
    pair = [flow.repeat_interleave(crow_indices.diff()), col_indices]
    return flow.stack(pair[::-1] if transpose else pair).to(flow.int32 if out_int32 else flow.int64)


def accelerator(check_available: bool = False) -> flow.device:
    return flow.device("cuda" if flow.cuda.is_available() else "cpu")


def device_module(device: Any = None) -> Any:
    return getattr(flow, (accelerator() if device is None else flow.device(device)).type)


def hub_home() -> str:
    return os.path.dirname(flow.hub.get_dir())


def with_grad_if_differentiable(step: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates an optimizer's `step`."""

    @functools.wraps(step)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> Any:
        with flow.set_grad_enabled(self.defaults["differentiable"]):
            return step(self, *args, **kwargs)

    return wrapped


def scalar_dtype(is_fused: bool | None = None) -> flow.dtype:
    """The dtype of an optimizer's step count."""
    is_wide = not is_fused and flow.get_default_dtype() is flow.float64
    return flow.float64 if is_wide else flow.float32


@contextlib.contextmanager
def within_step(schedule: Any) -> Iterator[None]:
    schedule._get_lr_called_within_step = True
    try:
        yield
    finally:
        schedule._get_lr_called_within_step = False


def warn_outside_step(lr_scheduler: Any) -> None:
    if not lr_scheduler._get_lr_called_within_step:
        warnings.warn("get_lr: only a step should call it; use get_last_lr()", stacklevel=2)


__getattr__ = _moved.names_of(__name__)
