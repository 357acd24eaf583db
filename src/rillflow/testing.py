"""Comparing tensors in tests."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rillflow._core.checks import INEXACT, check_not_negative
from rillflow._core.dtype import DType, complex128, float64, promote_types
from rillflow._core.tensor import Tensor
from rillflow._operators import tensor

__all__ = ["assert_allclose", "assert_close"]

_SINGLE, _DOUBLE = (1.3e-6, 1e-5), (1e-7, 1e-7)
_TOLERANCES = {
    "float16": (1e-3, 1e-5), "bfloat16": (1.6e-2, 1e-5), "float32": _SINGLE, "float64": _DOUBLE,
    "complex64": _SINGLE, "complex128": _DOUBLE,
}  # fmt: skip
_OLDER_TOLERANCES = {"float16": (1e-3, 1e-3), "float32": (1e-4, 1e-5), "float64": (1e-5, 1e-8)}
_SCALARS = (numbers.Number, np.bool_)


def _default_tolerances(*dtypes: DType) -> tuple[float, float]:
    relative, absolute = zip(*(_TOLERANCES.get(x._name, (0, 0)) for x in dtypes), strict=True)
    return max(relative), max(absolute)


def _pairs(actual: Any, expected: Any, path: str = "") -> Iterator[tuple[Any, Any, str]]:
    """The values that stand at the same place in two pytrees, and that place."""
    both, where = (actual, expected), f" at {path}" if path else ""
    keys: Any
    if all(isinstance(x, Mapping) for x in both):
        if (keys := actual.keys()) != expected.keys():
            raise AssertionError(f"the keys differ{where}: {[*keys]} and {[*expected]}")
    elif all(isinstance(x, Sequence) and not isinstance(x, str) for x in both):
        if (keys := range(len(actual))) != range(len(expected)):
            raise AssertionError(f"the lengths differ{where}: {len(actual)} and {len(expected)}")
    else:
        yield actual, expected, where
        return
    for key in keys:
        yield from _pairs(actual[key], expected[key], f"{path}[{key!r}]")


def _as_tensors(actual: Any, expected: Any, allow_subclasses: bool) -> list[Tensor]:
    both = actual, expected
    if all(isinstance(x, _SCALARS) for x in both):
        return [tensor(np.array(x.item() if isinstance(x, np.generic) else x)) for x in both]
    if allow_subclasses or type(actual) is type(expected):
        if all(isinstance(x, Tensor) for x in both):
            return [x.detach() for x in both]
        if all(isinstance(x, np.ndarray) for x in both):
            return [tensor(x) for x in both]
    names = " and ".join(type(x).__name__ for x in both)
    raise TypeError(f"assert_close: needs two tensors, two arrays or two numbers, got {names}")


def _mismatch(a: Tensor, b: Tensor, rtol: float, atol: float, equal_nan: bool) -> str | None:
    """How far apart two tensors' values are, if that is too far."""
    if a.is_meta or b.is_meta:
        return None
    exact = not (rtol or atol) and not {a.dtype._kind, b.dtype._kind} & INEXACT
    wide = complex128 if a.is_complex() or b.is_complex() else float64
    dtype = promote_types(a.dtype, b.dtype) if exact else wide
    x, y = (np.asarray(z.to_dense().to("cpu", dtype, copy=True)).ravel() for z in (a, b))
    with np.errstate(all="ignore"):
        wrong = np.flatnonzero(x != y if exact else ~np.isclose(x, y, rtol, atol, equal_nan))
        if not wrong.size:
            return None
        gaps = abs(x[wrong].astype(wide._numpy) - y[wrong])
        measures = {"absolute": (gaps, atol), "relative": (gaps / abs(y[wrong]), rtol)}
    lines = [f"{wrong.size} of {x.size} elements are not close"]
    for name, (sizes, allowed) in measures.items():
        worst = wrong[sizes.argmax()]
        index = tuple(map(int, np.unravel_index(worst, a.shape)))
        lines.append(
            f"largest {name} difference: {sizes.max():.6g} at index {index}, between {x[worst]}"
            f" and {y[worst]} ({allowed:g} is allowed)"
        )
    return "\n".join(lines)


def assert_close(
    actual: Any,
    expected: Any,
    *,
    allow_subclasses: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Raise AssertionError unless `|actual - expected| <= atol + rtol * |expected|` everywhere.

    It takes tensors, arrays and numbers, also in sequences and mappings. The default tolerances
    go by dtype. `msg` is the error's message, or a function of the one that it would have had.

    >>> flow.testing.assert_close(flow.tensor([0.1]) * 3, flow.tensor([0.3]))
    >>> flow.testing.assert_close({"n": flow.tensor([1, 2])}, {"n": flow.tensor([1, 4])})
    Traceback (most recent call last):
    AssertionError: assert_close: the values differ at ['n']: 1 of 2 elements are not close
    largest absolute difference: 2 at index (1,), between 2 and 4 (0 is allowed)
    largest relative difference: 0.5 at index (1,), between 2 and 4 (0 is allowed)
    """
    __tracebackhide__ = True  # Pytest then points at the caller.
    if (rtol is None) != (atol is None):
        raise ValueError("assert_close: give both rtol and atol, or neither")
    given = None if rtol is None or atol is None else (rtol, atol)
    check_not_negative("assert_close: rtol and atol", given or 0, ValueError)  # type: ignore[arg-type]
    checked = {"shape": True, "layout": check_layout, "device": check_device, "dtype": check_dtype}
    names = [name for name, wanted in checked.items() if wanted]
    try:
        for left, right, where in _pairs(actual, expected):
            if left is None or right is None:
                if left is not right:
                    raise AssertionError(f"only one of the values{where} is None")
                continue
            a, b = _as_tensors(left, right, allow_subclasses)
            facts = {name: (getattr(a, name), getattr(b, name)) for name in names}
            if check_stride:
                facts["stride"] = a.stride(), b.stride()
            for name, (ours, theirs) in facts.items():
                if ours != theirs:
                    raise AssertionError(f"the {name}s differ{where}: {ours} and {theirs}")
            if fault := _mismatch(a, b, *given or _default_tolerances(a.dtype, b.dtype), equal_nan):
                raise AssertionError(f"the values differ{where}: {fault}")
    except AssertionError as error:
        text = f"assert_close: {error}"
        raise AssertionError(msg(text) if callable(msg) else msg or text) from None


def assert_allclose(
    actual: Any,
    expected: Any,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = True,
    msg: str = "",
) -> None:
    """The older `assert_close`: dtypes may differ, and single precision gets wider tolerances."""
    actual = actual if isinstance(actual, Tensor) else tensor(actual)
    expected = expected if isinstance(expected, Tensor) else tensor(expected, dtype=actual.dtype)
    if rtol is None and atol is None:
        pairs = (_OLDER_TOLERANCES.get(x.dtype._name, (0, 0)) for x in (actual, expected))
        rtol, atol = map(max, zip(*pairs, strict=True))
    options: dict[str, Any] = {"equal_nan": equal_nan, "check_dtype": False, "msg": msg or None}
    assert_close(actual, expected, rtol=rtol, atol=atol, **options)
