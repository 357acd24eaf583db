"""What a subclass of `Tensor` gets when it is defined.

`shape`, `size()` and the other members of `Tensor` itself are no operators, to keep them quick.
A subclass that overrides operators gets wrappers of them, which call its `__torch_function__`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, NoReturn

from rillflow._core.dialect import own_module
from rillflow._core.dispatch import overrides
from rillflow._core.methods import TensorMethods
from rillflow._core.modes import modes, switched

_NOT_CALLED_BY_COMPOSITES = frozenset({
    "__copy__", "__deepcopy__", "__doc__", "__firstlineno__", "__format__", "__module__", "__new__",
    "__reduce_ex__", "__repr__", "__slots__", "__static_attributes__",
})  # fmt: skip


def prepare(cls: Any, base: Any) -> None:
    if _redefines_members(cls, base):
        cls._as_plain = lambda tensor: base.as_subclass(tensor, base)
    if hasattr(cls, "__torch_dispatch__"):
        # Libraries define such classes as they are imported, so only an instance is refused.
        cls._spec = property(_refuse_dispatch, _refuse_dispatch)
    elif overrides.has_override(cls):
        for name, wrapper in _wrappers(base).items():
            found = (vars(parent).get(name, wrapper) for parent in cls.__mro__)
            member = next(x for x in found if x is not wrapper)
            # Another base's own member must come before the wrapper that an earlier base has.
            setattr(cls, name, wrapper if member is vars(base)[name] else member)


def _redefines_members(cls: type, base: type) -> bool:
    wrappers = _wrappers(base)
    names = {*wrappers, *vars(TensorMethods)} - _NOT_CALLED_BY_COMPOSITES
    return any(
        name in names and member is not wrappers.get(name)
        for parent in cls.__mro__[: cls.__mro__.index(base)]
        if own_module(parent).partition(".")[0] != "rillflow"
        for name, member in vars(parent).items()
    )


def _refuse_dispatch(tensor: object, *value: object) -> NoReturn:
    raise NotImplementedError(
        f"{type(tensor).__name__}: rillflow does not call __torch_dispatch__; override"
        " __torch_function__ instead"
    )


@functools.cache
def _wrappers(base: type) -> dict[str, Any]:
    wrappers: dict[str, Any] = {}
    for name, member in vars(base).items():
        if isinstance(member, property):
            accessors: list[Any] = [member.__get__, member.__set__, member.__delete__]
            get, put, delete = map(_wrapper, accessors)
            wrappers[name] = property(get, put, delete, member.__doc__)
        elif isinstance(member, FunctionType) and (name[0] != "_" or name == "__len__"):
            wrappers[name] = functools.wraps(member)(_wrapper(member))
    return wrappers


def _wrapper(func: Callable[..., Any]) -> Callable[..., Any]:
    def member(*args: Any, **kwargs: Any) -> Any:
        if not (arguments := overrides.overriding(args)):
            return func(*args, **kwargs)
        if not modes.function_modes:
            return overrides.handle(func, arguments, args, kwargs)
        # A mode would call `func`, which does not lead on to the subclass.
        with switched(function_modes=()):
            return overrides.handle(func, arguments, args, kwargs)

    return member
