"""Process-wide switches that programs set before they start."""

from __future__ import annotations

from rillflow._core.checks import as_int, check_choice, check_positive, describe
from rillflow._core.dispatch.operator import FLOW, operator
from rillflow._core.modes import configure, settings

_DEBUG_MODES = ("default", "warn", "error")


class _Wishes:
    """Settings that change nothing here, kept so that a program can read them back."""

    warn_only = False
    warn_always = False
    interop_threads = 1


@operator(FLOW)
def get_num_interop_threads() -> int:
    """The limit that `set_num_interop_threads` set."""
    return _Wishes.interop_threads


@operator(FLOW)
def set_num_interop_threads(count: int) -> None:
    """Limit how many operators run at once. Only a hint: they run one after another."""
    check_positive("count", count := as_int("count", count))
    _Wishes.interop_threads = count


@operator(FLOW)
def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Ask that results repeat bit for bit. On the CPU they always do, for the same input.

    It also turns Winograd's method off, so that no bit of a convolution's output depends on a
    value outside its window. On a GPU, scatters and the gradients of gathers then sort their
    entries, which is slower than the atomic sums that they otherwise use.
    """
    for name, value in ("mode", mode), ("warn_only", warn_only):
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {describe(value)}")
    if mode != settings.deterministic:
        configure(deterministic=mode)
    _Wishes.warn_only = warn_only


@operator(FLOW)
def are_deterministic_algorithms_enabled() -> bool:
    """The `mode` that `use_deterministic_algorithms` was last given."""
    return settings.deterministic


@operator(FLOW)
def is_deterministic_algorithms_warn_only_enabled() -> bool:
    """The `warn_only` that `use_deterministic_algorithms` was last given."""
    return _Wishes.warn_only


@operator(FLOW)
def set_deterministic_debug_mode(debug_mode: int | str) -> None:
    """`use_deterministic_algorithms`, by "default", "warn" or "error", or by 0, 1 or 2."""
    check_choice("debug_mode", debug_mode, (*_DEBUG_MODES, 0, 1, 2), RuntimeError)
    level = _DEBUG_MODES.index(debug_mode) if isinstance(debug_mode, str) else debug_mode
    use_deterministic_algorithms(level > 0, warn_only=level == 1)


@operator(FLOW)
def get_deterministic_debug_mode() -> int:
    """The level that `set_deterministic_debug_mode` set, as 0, 1 or 2."""
    return (1 if _Wishes.warn_only else 2) if settings.deterministic else 0


@operator(FLOW)
def set_float32_matmul_precision(precision: str) -> None:
    """With less than "highest", float32 products on a GPU use TF32. The CPU's never change."""
    check_choice("precision", precision, ("highest", "high", "medium"))
    configure(matmul_precision=precision)


@operator(FLOW)
def get_float32_matmul_precision() -> str:
    """What `set_float32_matmul_precision` last allowed."""
    return settings.matmul_precision


@operator(FLOW)
def set_flush_denormal(mode: bool) -> bool:
    """Ask that subnormal numbers count as zero. Returns False, which says that they will not."""
    return False


@operator(FLOW)
def set_warn_always(b: bool, /) -> None:
    """Ask that no warning be limited to once a process. None is: Python's filters decide."""
    _Wishes.warn_always = bool(b)


@operator(FLOW)
def is_warn_always_enabled() -> bool:
    """What `set_warn_always` was last given."""
    return _Wishes.warn_always
