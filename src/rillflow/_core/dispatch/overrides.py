"""`__torch_function__`: the function modes and the arguments that take over a call.

The entry asks `applies` only about a call that gets no plan, so plain tensors do not come here.
The innermost mode goes first, and is off the stack while it runs. Then come the arguments' types:
subclasses before their bases, and otherwise from left to right.

A subclass may also redefine a method, such as `to`. A composite must not call that, so it gets
plain views of such tensors.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable, Mapping
from types import NoneType
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from rillflow._core.dtype import DType
from rillflow._core.modes import modes, switched
from rillflow._core.pytree import tree_map

F = TypeVar("F", bound=Callable[..., Any])
Function: TypeAlias = Callable[..., Any]

PLAIN_TENSORS: set[type] = set()
"""The classes of our own that override no operator: `Tensor`, `nn.Parameter` and `nn.Buffer`."""

ROUTES: dict[Function, Function] = {}
"""What runs in place of an operator that overrides see under another name, as `+` is `add`."""

INERT = frozenset((int, float, bool, complex, str, slice, NoneType, np.ndarray, DType))
"""Common types that override nothing, and hold nothing that does."""
_DEPTH = 2  # As in `x[[a, b], c]`.

_SEEN_BY_MODES_ONLY = frozenset(("as_tensor", "asarray", "tensor"))
_NO_OPERATORS = """
    __copy__ as_subclass from_dlpack from_numpy is_storage is_tensor typename

    are_deterministic_algorithms_enabled get_default_device get_default_dtype
    get_deterministic_debug_mode get_float32_matmul_precision get_num_interop_threads
    get_num_threads get_rng_state initial_seed is_deterministic_algorithms_warn_only_enabled
    is_warn_always_enabled manual_seed seed set_default_device set_default_dtype
    set_default_tensor_type set_deterministic_debug_mode set_float32_matmul_precision
    set_flush_denormal set_num_interop_threads set_num_threads set_printoptions set_rng_state
    set_warn_always use_deterministic_algorithms
"""
_UNSEEN = frozenset(_NO_OPERATORS.split())
_ABOUT_THE_OBJECT = frozenset({
    "__copy__", "__deepcopy__", "__format__", "__reduce_ex__", "__repr__", "as_subclass",
    "output_nr", "register_hook", "register_post_accumulate_grad_hook", "retain_grad",
    "retains_grad",
})  # fmt: skip
"""For these, as for in-place methods, no view can stand for the tensor."""


class _Enabled(threading.local):
    subclasses = True
    anything = True
    plain_views = True


enabled = _Enabled()


class DisableTorchFunctionSubclass:
    """In the block, no argument's `__torch_function__` is called. Modes still are."""

    def __init__(self) -> None:
        self._outer: list[bool] = []

    def __enter__(self) -> None:
        self._outer.append(enabled.subclasses)
        enabled.subclasses = False

    def __exit__(self, *exception: object) -> None:
        enabled.subclasses = self._outer.pop()


class DisableTorchFunction:
    """In the block, no `__torch_function__` is called, of an argument or of a mode."""

    def __init__(self) -> None:
        self._outer: list[tuple[bool, bool]] = []

    def __enter__(self) -> None:
        self._outer.append((enabled.subclasses, enabled.anything))
        enabled.subclasses = enabled.anything = False

    def __exit__(self, *exception: object) -> None:
        enabled.subclasses, enabled.anything = self._outer.pop()


class _NoOverride:
    """The `__torch_function__` of a class that overrides nothing, and so gives plain results."""

    def __call__(
        self, func: Function, types: Any, args: Iterable[Any] = (), kwargs: Any = None
    ) -> Any:
        with DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


NO_OVERRIDE: Any = _NoOverride()


def has_override(cls: type) -> bool:
    if cls in PLAIN_TENSORS:
        return False
    if getattr(cls, "__torch_function__", NO_OVERRIDE) is NO_OVERRIDE:
        return False
    return not is_pytorchs_tensor(cls)  # It would call the operator again, without end.


def is_pytorchs_tensor(cls: type) -> bool:
    """Whether this is a class of the real PyTorch's tensors."""
    return hasattr(cls, "__torch_function__") and cls.__mro__[-2].__module__ == "torch._C"


def refuse_pytorchs_function(func: Any) -> None:
    """The real PyTorch offers its calls to our tensors, and would do so again without end."""
    if hasattr(func, "__globals__"):  # Under the aliases, our own `__module__` is like PyTorch's.
        home = func.__globals__.get("__name__")
    else:
        home = getattr(getattr(func, "__objclass__", func), "__module__", None)
    if type(home) is str and home.partition(".")[0] == "torch":
        raise TypeError(
            f"{func.__name__}: this function is PyTorch's own, and cannot take rillflow's tensors;"
            " convert them with from_dlpack"
        )


def _unusual(values: Iterable[Any], depth: int = _DEPTH) -> list[Any]:
    """The values, also in lists and tuples, that are neither plain tensors nor scalars."""
    found = []
    for x in values:
        cls = type(x)
        if cls in PLAIN_TENSORS or cls in INERT:
            continue
        if not issubclass(cls, list | tuple) or has_override(cls):
            found.append(x)
        elif depth and not (len(x) > 32 and type(x[0]) in INERT):  # Data may be very long.
            found += _unusual(x, depth - 1)
    return found


def overriding(values: Iterable[Any]) -> list[Any]:
    """One value of each type that overrides operators, in the order in which they are tried."""
    found: list[Any] = []
    for x in _unusual(values) if enabled.subclasses else ():
        if has_override(cls := type(x)) and cls not in map(type, found):
            bases = (i for i, earlier in enumerate(found) if issubclass(cls, type(earlier)))
            found.insert(next(bases, len(found)), x)
    return found


def has_mode() -> bool:
    return bool(modes.function_modes) and enabled.anything


def is_overridden(values: Iterable[Any]) -> bool:
    """Whether a mode, or one of its arguments, takes over a call."""
    return has_mode() or bool(overriding(values))


def applies(args: Iterable[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether an operator's call must go to `dispatch`."""
    if modes.function_modes and enabled.anything:
        return True
    for x in (*args, *kwargs.values()) if kwargs else args:
        if type(x) not in PLAIN_TENSORS and type(x) not in INERT:
            classes = set(map(type, _unusual((*args, *kwargs.values()))))
            return (enabled.subclasses and any(map(has_override, classes))) or (
                enabled.plain_views and any(hasattr(cls, "_as_plain") for cls in classes)
            )
    return False


def is_ignored(public: Function) -> bool:
    """Whether no argument can take over this function's calls."""
    name = public.__name__
    return name.endswith("Tensor") or name in _UNSEEN or name in _SEEN_BY_MODES_ONLY


def dispatch(public: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make an operator's call, for which `applies` is true."""
    if not is_overridden(values := (*args, *kwargs.values())):
        return _on_plain_views(public, args, kwargs)
    if route := ROUTES.get(public):
        return route(*args, **kwargs)
    if is_ignored(public) and not (public.__name__ in _SEEN_BY_MODES_ONLY and has_mode()):
        with DisableTorchFunction():
            return public(*args, **kwargs)
    return handle(public, overriding(values), args, kwargs)


def _on_plain_views(public: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name, originals = public.__name__, {}
    is_in_place = name.endswith("_") and not name.endswith("__")
    views = {id(x): x for x in args[:1] if is_in_place or name in _ABOUT_THE_OBJECT}

    def plain(x: Any) -> Any:
        if id(x) not in views and hasattr(type(x), "_as_plain") and x._spec.kind is None:
            view = views[id(x)] = x._as_plain()
            originals[id(view)] = x
        return views.get(id(x), x)

    enabled.plain_views = False
    try:
        # A dict is `deepcopy`'s memo, which must not be rebuilt.
        given = [x if type(x) is dict else tree_map(plain, x) for x in args]
        named = {key: x if key == "out" else tree_map(plain, x) for key, x in kwargs.items()}
        result = public(*given, **named)
    finally:
        enabled.plain_views = True
    return originals.get(id(result), result)


def offer(func: Function, arguments: list[Any], args: tuple[Any, ...], kwargs: Any) -> Any:
    """The result of the first of the mode and the `arguments` that gives no NotImplemented."""
    if has_mode():
        *outer, mode = modes.function_modes
        with switched(function_modes=tuple(outer)):
            result = mode.__torch_function__(func, tuple(map(type, arguments)), args, kwargs)
        if result is not NotImplemented:
            return result
    types = tuple(map(type, arguments))
    for argument in arguments:
        result = argument.__torch_function__(func, types, args, kwargs)
        if result is not NotImplemented:
            return result
    return NotImplemented


def handle(func: Function, arguments: list[Any], args: tuple[Any, ...], kwargs: Any) -> Any:
    """`offer`, where it is an error if none takes the call."""
    if (result := offer(func, arguments, args, kwargs)) is NotImplemented:
        tried = [*(modes.function_modes[-1:] if has_mode() else ()), *arguments]
        names = ", ".join(type(x).__name__ for x in tried)
        raise TypeError(
            f"{getattr(func, '__name__', func)}: no implementation found, as __torch_function__"
            f" returned NotImplemented for each of [{names}]"
        )
    return result


def overridable(function: F) -> F:
    """Show overrides the calls of a public function that is no operator."""

    @functools.wraps(function)
    def public(*args: Any, **kwargs: Any) -> Any:
        if applies(args, kwargs) and is_overridden(values := (*args, *kwargs.values())):
            return handle(public, overriding(values), args, kwargs)
        return function(*args, **kwargs)

    return cast(F, public)


def symbolic_call(func: Function, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """If an argument is a proxy of `fx`, the proxy of this call as one node. Otherwise None."""
    for x in _unusual((*args, *kwargs.values())):
        if hasattr(type(x), "_as_one_node"):
            return x._as_one_node(func, args, kwargs)
    return None


def reported_as(func: Function) -> Function:
    """A route that shows overrides `func`, with the same arguments."""
    return lambda *args: handle(func, overriding(args), args, {})
