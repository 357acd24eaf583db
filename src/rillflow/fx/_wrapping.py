"""Functions and classes whose calls become single nodes, and are not traced through."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from rillflow.fx._patching import Patcher, unpatched
from rillflow.fx.proxy import _find_proxy

T = TypeVar("T", bound=Callable[..., Any] | str)

LEAVES = "__fx_leaves__"
"""The global in which generated code lists its wrapped functions."""

_wrapped: dict[tuple[int, str], dict[str, Any]] = {}


def wrap(fn_or_name: T) -> T:
    """Record the calls that this file makes of a function, and do not trace through it.

    Call it at the top level of the file, with the function or its name, or use it as a decorator.
    A call with no proxy among its arguments runs as usual.
    """
    name = fn_or_name if isinstance(fn_or_name, str) else getattr(fn_or_name, "__name__", None)
    if not isinstance(name, str):
        raise RuntimeError(f"wrap: needs a function or its name, got {fn_or_name!r}")
    frame = sys._getframe(1)
    if frame.f_code.co_name != "<module>":
        raise NotImplementedError("wrap: marks a file's global, so move the call to its top level")
    _wrapped[id(frame.f_globals), name] = frame.f_globals
    return fn_or_name


def _recorded(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The proxy of a call, or None if the function is to run."""
    if (proxy := _find_proxy(args, kwargs)) is None or not proxy.tracer._keeps_call(function):
        return None
    result = proxy.tracer.create_proxy("call_function", function, args, kwargs)
    result.node.meta["is_wrapped"] = True
    return result


def _patch(patcher: Patcher, namespace: dict[str, Any], name: str) -> None:
    function = unpatched(namespace.get(name, getattr(builtins, name, None)))

    def record(*args: Any, **kwargs: Any) -> Any:
        result = _recorded(function, args, kwargs)
        return function(*args, **kwargs) if result is None else result

    if callable(function):
        patcher.patch(namespace, name, record)


def patch_wrapped_functions(patcher: Patcher) -> None:
    for (_, name), namespace in list(_wrapped.items()):
        _patch(patcher, namespace, name)


def autowrap(patcher: Patcher, namespace: dict[str, Any], function_ids: Collection[int]) -> None:
    """Wrap those of a file's globals that are among some functions."""
    if patcher.visit_once(namespace):
        leaves = namespace.get(LEAVES, ())
        for name, value in list(namespace.items()):
            if name in leaves or (callable(value) and id(unpatched(value)) in function_ids):
                _patch(patcher, namespace, name)


class ProxyableClassMeta(type):
    """The metaclass of a class whose construction from proxies becomes a node."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if (proxy := _find_proxy(args, kwargs)) is None:
            return super().__call__(*args, **kwargs)
        return proxy.tracer.create_proxy("call_function", cls, args, kwargs)
