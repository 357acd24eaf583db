"""What code says to TorchScript's compiler. None of it changes a result, since the Python runs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from types import FunctionType, UnionType
from typing import Any, Union, get_args, get_origin

from rillflow import _lazy


def ignore(drop: Any = False, **options: object) -> Any:
    """A decorator that changes nothing, whether it is used bare or is first given options."""
    return ignore if drop is None or isinstance(drop, bool) else drop


def unused(fn: Any) -> Any:
    """A decorator that changes nothing."""
    return fn


interface = script_if_tracing = unused


def export(fn: Any) -> Any:
    """Mark a method that `save` keeps beside `forward`."""
    if isinstance(fn, FunctionType):
        vars(fn)["_is_exported"] = True
    return fn


script_method = export


def annotate(the_type: object, the_value: Any) -> Any:
    """The value itself."""
    return the_value


def is_scripting() -> bool:
    """Always False: a scripted module runs its Python."""
    return False


@contextlib.contextmanager
def optimized_execution(should_optimize: bool) -> Iterator[None]:
    """A speed hint, which does nothing."""
    yield


def fork(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function now, and give a future that has its result."""
    (future := _lazy.module("rillflow.futures").Future()).set_result(func(*args, **kwargs))
    return future


def wait(future: Any) -> Any:
    """The result of a `fork`."""
    return future.wait()


def has_type(obj: Any, target_type: Any) -> bool:
    """`isinstance`, which also looks into containers, for a type such as `list[Tensor]`."""
    origin, parts = get_origin(target_type), get_args(target_type)
    if isinstance(target_type, tuple) or origin in (Union, UnionType):
        return any(has_type(obj, option) for option in parts or target_type)
    if not isinstance(obj, origin or target_type):
        return False
    if origin is dict and parts:
        return all(has_type(pair, tuple[parts]) for pair in obj.items())  # type: ignore[valid-type]
    if origin is tuple and parts and parts[-1] is not ...:
        return len(obj) == len(parts) and all(map(has_type, obj, parts))
    return not parts or all(has_type(item, parts[0]) for item in obj)
