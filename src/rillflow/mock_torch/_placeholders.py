"""Placeholders for what rillflow lacks: they can be named, but not used."""

from __future__ import annotations

import re
import sys
import warnings
from abc import ABCMeta
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from rillflow.mock_torch import _probes
from rillflow.mock_torch._index import Kind

_AVAILABILITY = re.compile(r"is_(\w+_)?(available|built|initialized|supported)")
# What such a decorator is given would be used by PyTorch, so no later use raises an error.
_REGISTRATION = re.compile(r"(\.[a-z]\w*)+\.(register_\w+|impl)")
_USES = """iter len contains int float index complex fspath enter exit setitem delitem neg invert
    lt le gt ge add radd sub rsub mul rmul truediv rtruediv floordiv rfloordiv mod pow and rand"""


class Placeholder(ABCMeta):
    """A class that can be subclassed, subscripted and used in `isinstance`, but not called."""

    _lacking: str
    _member: Callable[[str], Any]

    @classmethod
    def _at(mcs, path: str, member: Callable[[str], Any]) -> Placeholder:
        module, _, name = path.rpartition(".")
        own = {"__module__": module, "_lacking": path, "_member": staticmethod(member)}
        return mcs(name, (), own | {"__init_subclass__": lambda cls, **options: None})

    @property
    def _is_pytorchs(cls) -> bool:
        """False for a program's own subclass, and for what it decorated."""
        return "_lacking" in vars(cls)

    def _refuse(cls, *operands: object) -> NoReturn:
        error = AttributeError if _probes.expects_attribute_error() else NotImplementedError
        raise error(f"rillflow lacks {cls._lacking}")

    def __call__(cls, *args: object, **kwargs: object) -> Placeholder:
        if not _probes.is_decorating():
            cls._refuse()
        if cls._is_pytorchs and _REGISTRATION.fullmatch(cls._lacking.removeprefix("torch")):
            warnings.warn(f"rillflow lacks {cls._lacking}, so nothing is registered", stacklevel=2)
        # The module goes on loading, and what was decorated fails when it is used.
        return type(cls)(cls.__name__, (cls,), {"__module__": cls.__module__})

    def __getattr__(cls, name: str) -> Any:
        return cls._member(name)

    def __getitem__(cls, parameters: object) -> Placeholder:
        return cls

    def __bool__(cls) -> bool:
        if not cls._is_pytorchs:
            return True  # Or `if callback:` would pass over the program's own code.
        asker = str(sys._getframe(1).f_globals.get("__name__"))
        if asker.startswith("rillflow.") and not asker.startswith("rillflow.mock_torch"):
            cls._refuse()  # It is an argument, which `layer or default` would drop.
        return False  # So `if torch.feature:` takes the path for its absence.

    def __repr__(cls) -> str:
        return f"<placeholder for {cls._lacking}>"


class ValuePlaceholder(Placeholder):
    """For what is no type, whose subscript would be a result."""

    __getitem__ = Placeholder._refuse


for _use in _USES.split():
    setattr(ValuePlaceholder, f"__{_use}__", Placeholder._refuse)
Placeholder.__iter__ = Placeholder._refuse  # type: ignore[attr-defined]


def placeholder(path: str, member: Callable[[str], Any], kind: Kind = Kind.CLASS) -> Any:
    """What stands for a dotted path. `member` answers for its attributes."""
    module, _, name = path.rpartition(".")
    if kind in (Kind.NONE, Kind.FALSE):  # As in `if torch.version.hip is not None`.
        return None if kind is Kind.NONE else False
    if kind is Kind.TYPE_VARIABLE:
        return TypeVar(name)
    if kind in (Kind.EXCEPTION, Kind.WARNING):  # It can be caught, and nothing raises it.
        return type(name, (Warning if kind is Kind.WARNING else Exception,), {"__module__": module})
    if kind is Kind.FUNCTION and _AVAILABILITY.fullmatch(name):
        return lambda *args, **kwargs: False
    if kind is Kind.FUNCTION and name == "device_count":
        return lambda: 0
    return (Placeholder if kind is Kind.CLASS else ValuePlaceholder)._at(path, member)
