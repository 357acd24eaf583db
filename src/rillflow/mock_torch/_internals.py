"""Functions that libraries call and rillflow does not publish, in terms of public ones."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import rillflow as flow
from rillflow._core.tensor import Tensor


def check_with(
    error: type[Exception], cond: Any, message: Callable[[], object] | None = None
) -> None:
    """Raise unless `cond` holds; if it is a tensor, everywhere."""
    if not (cond.all() if isinstance(cond, Tensor) else cond):
        raise error(str(message()) if message else "a condition that was checked does not hold")


def assert_that(condition: Any, message: str) -> None:
    check_with(AssertionError, condition, lambda: message)


def assert_nonzero(tensor: Tensor, assert_msg: str = "a tensor that was checked is zero") -> None:
    check_with(RuntimeError, tensor, lambda: assert_msg)


def softmax_backward(grad_output: Tensor, output: Tensor, dim: int, input_dtype: Any) -> Tensor:
    return (output * (grad_output - (grad_output * output).sum(dim, keepdim=True))).to(input_dtype)


def masked_mean(
    input: Tensor, dim: Any = None, *, keepdim: bool = False, mask: Tensor | None = None
) -> Tensor:
    chosen = flow.ones_like(input, dtype=flow.bool) if mask is None else mask.expand_as(input)
    return flow.where(chosen, input, 0).sum(dim, keepdim) / chosen.sum(dim, keepdim)


def masked_var(
    input: Tensor,
    dim: Any = None,
    unbiased: bool = True,
    *,
    keepdim: bool = False,
    mask: Tensor | None = None,
) -> Tensor:
    chosen = flow.ones_like(input, dtype=flow.bool) if mask is None else mask.expand_as(input)
    deviations = flow.where(chosen, input - masked_mean(input, dim, keepdim=True, mask=mask), 0)
    freedom = (chosen.sum(dim, keepdim) - int(unbiased)).clamp_min(0)
    return deviations.square().sum(dim, keepdim) / freedom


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
