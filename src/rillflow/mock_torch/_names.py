"""Gives public classes and functions the `__module__` that they have in PyTorch or OneFlow."""

from __future__ import annotations

import _compat_pickle
import importlib
import inspect
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from rillflow._core.dialect import ModuleName, own_module
from rillflow.mock_torch import _table
from rillflow.mock_torch._additions import Additions, find_own, is_public
from rillflow.mock_torch._settings import Settings, public_name, runs_itself

# What pickle's protocols 0 to 2 write in place of a name. The later ones ask `ModuleName`.
_STORED_NAMES: dict[tuple[str, str], tuple[str, str]] = _compat_pickle.REVERSE_NAME_MAPPING
_STORED_MODULES: dict[str, str] = _compat_pickle.REVERSE_IMPORT_MAPPING
YAML_WRITERS = ("yaml.representer", "ruamel.yaml.representer")
# They repeat what other modules offer.
_LAST = ("rillflow.linalg", "rillflow.special", "rillflow.framework", "rillflow.nn.optimizer")


def _exports(module: ModuleType) -> Iterator[Any]:
    """The classes and functions that a module offers under their own names."""
    namespace = vars(module)
    offers_all = "__path__" in namespace or "__file__" not in namespace
    for name, value in list(namespace.items()):
        if not isinstance(value, type | FunctionType) or value.__qualname__ != name:
            continue
        own = own_module(value)
        is_offered = name in namespace.get("__all__", namespace if offers_all else ())
        if own == module.__name__ or (is_offered and f"{own}.".startswith("rillflow.")):
            yield value


def _holds(module: str, value: Any) -> bool:
    return getattr(sys.modules.get(module), value.__qualname__, None) is value


def _set_module(value: Any, name: str) -> None:
    line = vars(value).get("__firstlineno__")
    value.__module__ = name
    if line is not None:  # Python 3.13 drops it, and `inspect` needs it.
        value.__firstlineno__ = line


def register_with_yaml(module: ModuleType) -> None:
    """YAML writers go by a value's exact type, and must write a `ModuleName` as plain text."""
    classes = [module.SafeRepresenter]
    for cls in classes:
        classes += cls.__subclasses__()
        if table := vars(cls).get("yaml_representers"):
            table[ModuleName] = lambda writer, name: writer.represent_data(str(name))


class Names:
    """The renaming for one dialect, from when it is made until `retract`."""

    def __init__(self, package: str, additions: Additions) -> None:
        self._package, self._additions = package, additions
        self._renamed: dict[Any, tuple[str, str]] = {}  # The former `__module__`, and the new one.
        self._getfile = inspect.getfile
        inspect.getfile = self._file_of
        _STORED_MODULES[package] = "rillflow"  # For constants, such as dtypes.
        for path, members in _table.HOMES.items() if package == "torch" else ():
            own = Settings().own_name(path)
            for value in members.values():
                self._move(value, own, own_module(value))
        loaded = [name for name in list(sys.modules) if is_public(name)]
        for name in sorted(
            loaded, key=lambda name: (name.startswith(_LAST), -name.count("."), name)
        ):
            if getattr(module := sys.modules[name], "__name__", None) == name:
                self.rename(module)

    def rename(self, module: ModuleType) -> None:
        """What a private module defines takes the name of the first public one to offer it."""
        for inner in list(vars(module).values()):
            is_inner = type(inner) is ModuleType and "__file__" not in vars(inner)
            if is_inner and inner.__name__.startswith(f"{module.__name__}."):
                self.rename(inner)  # It was made without an import.
        for value in _exports(module):
            own = own_module(value) if _holds(own_module(value), value) else module.__name__
            self._move(value, own if is_public(own) else module.__name__, own)

    def _move(self, value: Any, home: str, stored: str) -> None:
        if value in self._renamed:
            return
        shown = public_name(home, self._package)
        if runs_itself(shown.partition(".")[0]):
            return
        self._renamed[value] = own_module(value), shown
        _set_module(value, ModuleName(shown, stored))
        _STORED_NAMES[shown, value.__qualname__] = stored, value.__qualname__
        if shown not in sys.modules:  # `inspect`, `typing` and `dataclasses` look it up there.
            is_real = home in sys.modules or find_own(home)
            module = importlib.import_module(home) if is_real else self._additions.module(shown)
            sys.modules[shown] = module

    def _file_of(self, object: Any) -> str:
        """`inspect.getfile`, which finds a class's file by its `__module__`."""
        if isinstance(object, type) and isinstance(object.__module__, ModuleName):
            object = sys.modules[own_module(object)]
        return self._getfile(object)

    def retract(self) -> None:
        for value, (before, shown) in self._renamed.items():
            _set_module(value, before)
            _STORED_NAMES.pop((shown, value.__qualname__), None)
        del _STORED_MODULES[self._package]
        if inspect.getfile == self._file_of:  # Or else another's wrapper still calls it.
            inspect.getfile = self._getfile
