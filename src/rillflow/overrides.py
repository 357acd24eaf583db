"""`__torch_function__`: how a tensor's class, any other class or a mode takes over operators.

>>> class Doubling(flow.overrides.TorchFunctionMode):
...     def __torch_function__(self, func, types, args=(), kwargs=None):
...         result = func(*args, **(kwargs or {}))
...         return result * 2 if func is flow.ones else result
>>> with Doubling():
...     x = flow.ones(2) + 1
>>> x
tensor([3., 3.])
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any, Self

from rillflow._core import dialect
from rillflow._core.dispatch import overrides as _overrides
from rillflow._core.dispatch.operator import NAMESPACES, PATHS
from rillflow._core.dispatch.overrides import DisableTorchFunction, DisableTorchFunctionSubclass
from rillflow._core.modes import modes
from rillflow._core.tensor import NOT_CONVERTED, Tensor
from rillflow.nn import init

__all__ = [
    "BaseTorchFunctionMode", "DisableTorchFunction", "DisableTorchFunctionSubclass",
    "TorchFunctionMode", "get_default_nowrap_functions", "get_ignored_functions",
    "get_overridable_functions", "handle_torch_function", "has_torch_function",
    "has_torch_function_unary", "has_torch_function_variadic", "is_tensor_like",
    "is_tensor_method_or_property", "resolve_name", "wrap_torch_function",
]  # fmt: skip

_Function = Callable[..., Any]


class TorchFunctionMode:
    """A context manager whose `__torch_function__` gets this thread's calls of operators.

    The mode is off while that method runs, so the method may call `func` or any other operator.
    """

    def __torch_function__(
        self, func: _Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        raise NotImplementedError(f"{type(self).__name__}: a mode must define __torch_function__")

    def __enter__(self) -> Self:
        modes.function_modes = (*modes.function_modes, self)
        return self

    def __exit__(self, *exception: object) -> None:
        modes.function_modes = modes.function_modes[:-1]


class BaseTorchFunctionMode(TorchFunctionMode):
    """A mode that makes each call as it is."""

    def __torch_function__(
        self, func: _Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return func(*args, **(kwargs or {}))


def has_torch_function(relevant_args: Iterable[Any]) -> bool:
    """Whether a mode is active, or one of the values overrides operators."""
    if _overrides.has_mode():
        return True
    classes = map(type, relevant_args)
    return _overrides.enabled.subclasses and any(map(_overrides.has_override, classes))


def has_torch_function_unary(value: Any, /) -> bool:
    """`has_torch_function` of one value."""
    return has_torch_function((value,))


def has_torch_function_variadic(*values: Any) -> bool:
    """`has_torch_function` of the arguments."""
    return has_torch_function(values)


def handle_torch_function(
    public_api: _Function, relevant_args: Iterable[Any], *args: Any, **kwargs: Any
) -> Any:
    """Hand the call `public_api(*args, **kwargs)` to the mode, or to one of `relevant_args`."""
    return _overrides.handle(public_api, _overrides.overriding(relevant_args), args, kwargs)


def wrap_torch_function(dispatcher: _Function) -> Callable[[_Function], _Function]:
    """Make a function overridable. `dispatcher` takes its arguments, and gives those that count."""

    def wrap(function: _Function) -> _Function:
        @functools.wraps(function)
        def public(*args: Any, **kwargs: Any) -> Any:
            if has_torch_function(relevant := tuple(dispatcher(*args, **kwargs))):
                return _overrides.handle(public, _overrides.overriding(relevant), args, kwargs)
            return function(*args, **kwargs)

        return public

    return wrap


def is_tensor_like(inp: Any) -> bool:
    """Whether a value is a tensor, or has `__torch_function__`."""
    return hasattr(inp, "__torch_function__")


def get_default_nowrap_functions() -> set[_Function]:
    """The functions whose results `Tensor.__torch_function__` leaves in their own class."""
    return set(NOT_CONVERTED)


def _functions() -> list[tuple[str, _Function]]:
    """The operators, initialisers and members of `Tensor`, under each of their paths."""
    found = [
        (f"{PATHS[form]}.{name}".lstrip("."), function)
        for form, namespace in NAMESPACES.items()
        for name, function in namespace.items()
    ]
    found += [(f"nn.init.{name}", getattr(init, name)) for name in init.__all__]
    for name, member in inspect.getmembers_static(Tensor):
        if isinstance(member, property):
            accessors = "__get__", "__set__"
            found += [(f"Tensor.{name}.{x}", getattr(member, x)) for x in accessors]
        elif inspect.isfunction(member):
            found.append((f"Tensor.{name}", member))
    return found


@functools.cache
def _paths() -> dict[_Function, str]:
    """Each function's path in the package. Its own name comes before an alias."""
    found = sorted(_functions(), key=lambda pair: pair[0].rpartition(".")[2] != pair[1].__name__)
    return {function: path for path, function in reversed(found)}


def get_ignored_functions() -> set[_Function]:
    """The public functions that call no argument's `__torch_function__`."""
    return set(filter(_overrides.is_ignored, _paths()))


def get_overridable_functions() -> dict[Any, list[_Function]]:
    """What `__torch_function__` may get as `func`, by the module, class or property that has it."""
    found: dict[Any, list[_Function]] = {}
    for path, function in _functions():
        *owners, name = path.split(".")
        owner = functools.reduce(getattr, owners, sys.modules["rillflow"])
        is_private = name.startswith("_") and not name.endswith("__")
        if not (is_private or _overrides.is_ignored(function)) and getattr(owner, name) == function:
            found.setdefault(owner, []).append(function)
    return found


def resolve_name(f: _Function) -> str | None:
    """The public name of what `__torch_function__` got as `func`, or None if it is not ours.

    >>> flow.overrides.resolve_name(flow.Tensor.add)
    'rillflow.Tensor.add'
    """
    return dialect.qualified(_paths()[f]) if f in _paths() else None


def is_tensor_method_or_property(func: _Function) -> bool:
    """Whether `func` is a method of `Tensor`, or reads one of its properties."""
    return _paths().get(func, "").startswith("Tensor.") or func.__name__ == "__get__"


def _get_current_function_mode() -> TorchFunctionMode | None:
    return modes.function_modes[-1] if modes.function_modes else None


def _get_current_function_mode_stack() -> list[TorchFunctionMode]:
    return list(modes.function_modes)
