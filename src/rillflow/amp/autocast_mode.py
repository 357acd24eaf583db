"""Turning autocast on and off. `_core/dispatch/autocast.py` says what it does to each operator."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any, Self, TypeVar, cast

from rillflow._backends.cuda import runtime
from rillflow._core.checks import check_choice, describe
from rillflow._core.device import Device
from rillflow._core.dispatch.autocast import (
    Precisions,
    converted,
    precision,
    weights,
    with_precision,
)
from rillflow._core.dtype import DType, as_dtype, bfloat16, float16
from rillflow._core.modes import modes

__all__ = [
    "autocast", "clear_autocast_cache", "custom_bwd", "custom_fwd", "get_autocast_cpu_dtype",
    "get_autocast_dtype", "get_autocast_gpu_dtype", "is_autocast_cache_enabled",
    "is_autocast_cpu_enabled", "is_autocast_enabled", "set_autocast_cache_enabled",
    "set_autocast_cpu_dtype", "set_autocast_cpu_enabled", "set_autocast_dtype",
    "set_autocast_enabled", "set_autocast_gpu_dtype",
]  # fmt: skip

F = TypeVar("F", bound=Callable[..., Any])

_DEFAULT_DTYPES = {"cpu": bfloat16, "cuda": float16, "mps": float16, "xpu": float16}


class _Choices(threading.local):
    """This thread's autocast settings. They persist through a block that turns autocast off."""

    def __init__(self) -> None:
        self.dtypes, self.cache_enabled = dict(_DEFAULT_DTYPES), True
        self.outer: list[tuple[Precisions | None, dict[str, DType], bool, Any]] = []


_choices = _Choices()


def _device_type(caller: str, device_type: str) -> str:
    if not isinstance(device_type, str):
        raise ValueError(f"{caller}: device_type must be a string, not {describe(device_type)}")
    name = Device(device_type).type
    check_choice(f"{caller}: device_type", name, _DEFAULT_DTYPES, RuntimeError)
    return name


def obstacle_on(device_type: str) -> str | None:
    """Why mixed precision cannot run on a type of device."""
    if device_type not in Precisions._fields:
        return f"there is no autocast on {device_type}"
    return "there is no GPU" if device_type == "cuda" and not runtime.probe().gpus else None


def is_autocast_available(device_type: str) -> bool:
    """Whether `autocast` takes this type of device."""
    return Device(device_type).type in _DEFAULT_DTYPES


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    """Whether this thread runs under autocast for a type of device."""
    return precision(_device_type("is_autocast_enabled", device_type)) is not None


def get_autocast_dtype(device_type: str) -> DType:
    """The low precision that autocast uses, or would use, on a type of device."""
    return _choices.dtypes[_device_type("get_autocast_dtype", device_type)]


def is_autocast_cpu_enabled() -> bool:
    """`is_autocast_enabled("cpu")`."""
    return is_autocast_enabled("cpu")


def get_autocast_cpu_dtype() -> DType:
    """`get_autocast_dtype("cpu")`."""
    return get_autocast_dtype("cpu")


def get_autocast_gpu_dtype() -> DType:
    """`get_autocast_dtype("cuda")`."""
    return get_autocast_dtype("cuda")


def is_autocast_cache_enabled() -> bool:
    """The `cache_enabled` that is in force."""
    return _choices.cache_enabled


def set_autocast_enabled(device_type: str | bool, enabled: bool | None = None) -> None:
    """Turn autocast on or off in this thread. With one argument, the device is a GPU."""
    device, on = ("cuda", device_type) if enabled is None else (device_type, enabled)
    if not isinstance(on, bool):
        raise TypeError(f"set_autocast_enabled: enabled must be a bool, not {describe(on)}")
    block = autocast(cast(str, device), enabled=on)
    modes.autocast = with_precision(block.device, block.fast_dtype if block._enabled else None)


def set_autocast_dtype(device_type: str, dtype: DType) -> None:
    """Choose the low precision that autocast uses in this thread, on a type of device."""
    device = _device_type("set_autocast_dtype", device_type)
    check_choice("set_autocast_dtype: dtype", dtype, (bfloat16, float16))
    _choices.dtypes = _choices.dtypes | {device: dtype}
    if is_autocast_enabled(device):
        modes.autocast = with_precision(device, dtype)


def set_autocast_cpu_enabled(enabled: bool) -> None:
    """`set_autocast_enabled("cpu", enabled)`."""
    set_autocast_enabled("cpu", enabled)


def set_autocast_cpu_dtype(dtype: DType) -> None:
    """`set_autocast_dtype("cpu", dtype)`."""
    set_autocast_dtype("cpu", dtype)


def set_autocast_gpu_dtype(dtype: DType) -> None:
    """`set_autocast_dtype("cuda", dtype)`."""
    set_autocast_dtype("cuda", dtype)


def set_autocast_cache_enabled(enabled: bool) -> None:
    """Choose whether a block of autocast keeps the weights that it converts on a GPU."""
    _choices.cache_enabled = bool(enabled)
    if not (enabled and _choices.outer and precision("cuda")):
        weights.kept = None
    elif weights.kept is None:
        weights.kept = {}


def clear_autocast_cache() -> None:
    """Free the converted weights that this thread's blocks keep."""
    for kept in filter(None, [weights.kept, *(outer[-1] for outer in _choices.outer)]):
        kept.clear()


class autocast:
    """Run products and convolutions in a low precision, and losses and solvers in float32.

    It is a context manager or a decorator, and holds in this thread only. float64 tensors, in-place
    forms, calls with `out=` and backward passes are left alone. With `cache_enabled`, a GPU's
    weights are converted once in a block, and again only if they change.

    >>> with flow.amp.autocast("cpu"):
    ...     (flow.ones(2, 2) @ flow.ones(2, 2)).dtype
    rillflow.bfloat16
    """

    def __init__(
        self,
        device_type: str,
        dtype: DType | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        self.device = _device_type("autocast", device_type)
        self.fast_dtype = get_autocast_dtype(self.device) if dtype is None else as_dtype(dtype)
        obstacle = enabled and obstacle_on(self.device)
        if not obstacle and self.fast_dtype not in (bfloat16, float16):
            obstacle = f"dtype must be {bfloat16} or {float16}, got {self.fast_dtype}"
        if enabled and obstacle:
            warnings.warn(f"autocast: {obstacle}, so autocast stays off", stacklevel=2)
        self._enabled, self._cache_enabled = enabled and not obstacle, cache_enabled

    def __enter__(self) -> Self:
        _choices.outer.append(
            (modes.autocast, _choices.dtypes, _choices.cache_enabled, weights.kept)
        )
        _choices.dtypes = _choices.dtypes | {self.device: self.fast_dtype}
        modes.autocast = with_precision(self.device, self.fast_dtype if self._enabled else None)
        cache = self._cache_enabled
        set_autocast_cache_enabled(_choices.cache_enabled if cache is None else cache)
        return self

    def __exit__(self, *exception: object) -> None:
        modes.autocast, _choices.dtypes, _choices.cache_enabled, weights.kept = _choices.outer.pop()

    def __call__(self, function: F) -> F:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return cast(F, call)


def as_now(device_type: str) -> autocast:
    """A context that brings back the autocast that is in force now."""
    return autocast(device_type, get_autocast_dtype(device_type), is_autocast_enabled(device_type))


def custom_fwd(
    fwd: Callable[..., Any] | None = None, *, device_type: str, cast_inputs: DType | None = None
) -> Any:
    """Decorate a Function's `forward`, so that `custom_bwd` can run under the same autocast.

    With `cast_inputs`, a call under autocast converts its tensors to that, and turns autocast off.
    """
    device_type = _device_type("custom_fwd", device_type)
    if fwd is None:
        return functools.partial(custom_fwd, device_type=device_type, cast_inputs=cast_inputs)

    @functools.wraps(fwd)
    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        ctx._autocast = as_now(device_type)
        if cast_inputs is not None and is_autocast_enabled(device_type):
            ctx._autocast = autocast(device_type, enabled=False)
            args, kwargs = converted([args, kwargs], cast_inputs, device_type)
        with ctx._autocast:
            return fwd(ctx, *args, **kwargs)

    return forward


def custom_bwd(bwd: Callable[..., Any] | None = None, *, device_type: str) -> Any:
    """Decorate a Function's `backward`, to run under the autocast that its `custom_fwd` did."""
    device_type = _device_type("custom_bwd", device_type)
    if bwd is None:
        return functools.partial(custom_bwd, device_type=device_type)

    @functools.wraps(bwd)
    def backward(ctx: Any, *grads: Any) -> Any:
        if not hasattr(ctx, "_autocast"):
            raise RuntimeError("custom_bwd: the Function's forward must have custom_fwd")
        with ctx._autocast:
            return bwd(ctx, *grads)

    return backward
