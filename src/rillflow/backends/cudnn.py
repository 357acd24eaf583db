"""cuDNN's switches, which change nothing on the CPU.

| switch | effect on a GPU |
| --- | --- |
| `enabled` | Without it, neither convolutions nor attention use cuDNN. |
| `allow_tf32` | Float32 convolutions may round their operands to 10 bits of mantissa. |
| `conv.fp32_precision` | The same, as "tf32" or "ieee". With "none", `fp32_precision` decides. |
| `deterministic` | Convolutions use only engines whose results repeat bit for bit. |
| `benchmark` | A new convolution times its first `benchmark_limit` engines, or with 0 all. |

`rnn.fp32_precision` is a hint: recurrent layers follow `backends.cuda.matmul`.
"""

import contextlib as _contextlib
import sys as _sys
from collections.abc import Iterator as _Iterator
from types import ModuleType as _ModuleType
from typing import Any as _Any

from rillflow import _lazy
from rillflow._core import checks as _checks
from rillflow._core import gpu_switches as _core

enabled = True
benchmark = False
benchmark_limit = 10
deterministic = False
allow_tf32 = True
fp32_precision = "none"


def _check_precision(precision: str) -> None:
    _checks.check_choice("fp32_precision", precision, ("none", "ieee", "tf32"), RuntimeError)


class _Operation:
    """The precision of one kind of operation."""

    __slots__ = ("_chosen",)

    def __init__(self) -> None:
        self._chosen: str | None = None

    @property
    def fp32_precision(self) -> str:
        """Its own choice, or else the module's. Until either is made, it is "tf32"."""
        if self._chosen in ("ieee", "tf32"):
            return self._chosen
        return fp32_precision if fp32_precision != "none" else self._chosen or "tf32"

    @fp32_precision.setter
    def fp32_precision(self, precision: str) -> None:
        _check_precision(precision)
        self._chosen = precision
        _publish()


conv, rnn = _Operation(), _Operation()


def _publish() -> None:
    tf32 = globals()["allow_tf32"] = conv.fp32_precision == "tf32"
    timed = benchmark_limit if benchmark else None
    wanted = _core.Convolutions(bool(enabled), tf32, bool(deterministic), timed)
    _core.gpu_switches.set_for_convolutions(wanted)


def _assign(**switches: _Any) -> None:
    if "fp32_precision" in switches:
        _check_precision(switches["fp32_precision"])
    if "benchmark_limit" in switches:
        limit = _checks.as_int("benchmark_limit", switches["benchmark_limit"])
        _checks.check_not_negative("benchmark_limit", limit)
    if "allow_tf32" in switches:
        conv._chosen = rnn._chosen = "tf32" if switches["allow_tf32"] else "none"
    globals().update(switches)
    _publish()


class _Switches(_ModuleType):
    def __setattr__(self, name: str, value: _Any) -> None:
        _assign(**{name: value})


_sys.modules[__name__].__class__ = _Switches


def is_available() -> bool:
    """Whether there is a GPU, and cuDNN is installed for it."""
    return version() is not None


def version() -> int | None:
    """cuDNN's version, such as 91901 for 9.19.1, or None if it is not available."""
    if not _lazy.module("rillflow._backends.cuda.runtime").probe().gpus:
        return None
    front_end = _lazy.module("rillflow._backends.cuda.cudnn").front_end()
    return front_end and front_end.backend_version()


@_contextlib.contextmanager
def flags(
    enabled: bool = False,
    benchmark: bool = False,
    benchmark_limit: int = 10,
    deterministic: bool = False,
    allow_tf32: bool = True,
    fp32_precision: str = "none",
) -> _Iterator[None]:
    """A block within which the switches have these values. One that is None stays as it is."""
    inside = {name: value for name, value in locals().items() if value is not None}
    outside, chosen = {name: globals()[name] for name in inside}, (conv._chosen, rnn._chosen)
    _assign(**inside)
    try:
        yield
    finally:
        conv._chosen, rnn._chosen = chosen
        globals().update(outside)
        _publish()
