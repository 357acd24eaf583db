"""Errors that name their operator, and the arguments that broke its signature."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

from rillflow._core.checks import describe
from rillflow._core.oneflow_forms import own_arguments
from rillflow._core.tensor import Tensor

F = TypeVar("F", bound=Callable[..., Any])

SYNONYMS: dict[str, str] = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input"}
_REFUSALS = (RuntimeError, ValueError, IndexError, TypeError, OverflowError)
FAILURES = (*_REFUSALS, AttributeError, MemoryError)


@overload
def reporting(function: F, /) -> F: ...
@overload
def reporting(*, name: str) -> Callable[[F], F]: ...
def reporting(function: Any = None, /, *, name: str | None = None) -> Any:
    """Have a public function that is no operator put its name before its refusals too."""

    def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
        own = name or function.__name__

        @functools.wraps(function)
        def public(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except _REFUSALS as error:
                named(error, own)
                raise

        return public

    return wrap if function is None else wrap(function)


def explain(
    error: Exception,
    name: str,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> None:
    """Put an operator's name before one of its `FAILURES`, or raise a better error."""
    if isinstance(error, MemoryError):
        raise named(RuntimeError(f"out of memory. {error}"), name) from None
    if misuse := _find_misuse(function, args, kwargs):
        raise named(TypeError(misuse), name) from None
    if isinstance(error, _REFUSALS):
        named(error, name)


def named(error: Exception, name: str, final: bool = False) -> Exception:
    """Put a name before an error's message, in place of any earlier one that is not `final`."""
    if vars(error).get("_is_named"):
        return error
    vars(error)["_is_named"] = final
    reason = vars(error).setdefault("_reason", str(error))
    name = name.strip("_") if name.startswith("__") else name
    error.args = (f"{name}: {reason.removeprefix(f'{name}: ')}",)
    return error


_EXPECTED: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "Tensor": ("a tensor", lambda x: isinstance(x, Tensor)),
    "Tensor | None": ("a tensor or None", lambda x: isinstance(x, Tensor | None)),
    "Sequence[Tensor]": (
        "a list or tuple of tensors",
        lambda xs: isinstance(xs, list | tuple) and all(isinstance(x, Tensor) for x in xs),
    ),
}


def _find_misuse(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> str | None:
    """After a failure, see whether the arguments broke the signature. Good calls pay nothing."""
    signature = inspect.signature(function)
    kwargs = {parameter_for(function, key): value for key, value in kwargs.items() if key != "out"}
    try:
        args, kwargs = own_arguments(function, args, kwargs)
        given = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        return f"{error}; the parameters are ({', '.join(signature.parameters)})"
    for key, value in given.items():
        parameter = signature.parameters[key]
        expected, accepts = _EXPECTED.get(parameter.annotation, (None, None))
        if accepts and parameter.kind is not parameter.VAR_POSITIONAL and not accepts(value):
            return f"{key} must be {expected}, not {describe(value)}"
    return None


def parameter_for(function: Callable[..., Any], key: str) -> str:
    """The parameter that a keyword means, allowing for NumPy's spellings."""
    code = inspect.unwrap(function).__code__
    own = key in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return key if own else SYNONYMS.get(key, key)
