"""Adds the table's names to rillflow's modules, for as long as the aliases are on.

An alias is the module itself, so the names are answered by a module's `__getattr__`. That is asked
last, and so whatever rillflow has of its own comes before the table.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from rillflow.mock_torch import _table
from rillflow.mock_torch._placeholders import placeholder
from rillflow.mock_torch._settings import VERSIONS, Settings, public_name
from rillflow.serialization._version import Version

_ABSENT = object()


class StubModule(ModuleType):
    """A module that only the table has."""


def is_public(own: str) -> bool:
    """Whether this names one of rillflow's modules that an alias is meant to reach."""
    return f"{own}.".startswith("rillflow.") and "._" not in own and ".mock_torch" not in own


def find_own(own: str) -> ModuleSpec | None:
    """The spec of a real module, found without a look at the additions."""
    parent = own.rpartition(".")[0]
    if parent and not (find_own(parent) and "__path__" in vars(importlib.import_module(parent))):
        return None
    return importlib.util.find_spec(own)


class Additions:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._made: dict[str, Any] = {}  # By path, so that a name always gives the same object.
        self._replaced: dict[tuple[ModuleType, str], Any] = {}

    def extend(self, module: ModuleType) -> None:
        path = public_name(module.__name__)
        self._replace(module, "__getattr__", partial(self._attribute, module, path))
        for parent, _, name in (mirror.rpartition(".") for mirror in _table.MIRRORS):
            if parent == path:  # The module may hold the mirrored one under the same name.
                self._replace(module, name, self.module(f"{path}.{name}"))
        if (package := self._shown(path)) in VERSIONS:
            version = self._settings.version if package == "torch" else VERSIONS[package]
            self._replace(module, "__version__", Version(version))

    def _shown(self, path: str) -> str:
        """A path of the table, by OneFlow's name if PyTorch's leads to the real package."""
        if "torch" in self._settings.aliases:
            return path
        return public_name(Settings().own_name(path), "oneflow")

    def retract(self) -> None:
        for (module, name), before in self._replaced.items():
            namespace = vars(module)
            namespace[name] = before
            for key, value in list(namespace.items()):
                if value is _ABSENT or isinstance(
                    value, StubModule
                ):  # An import binds a submodule.
                    del namespace[key]

    def _replace(self, module: ModuleType, name: str, value: object) -> None:
        self._replaced.setdefault((module, name), vars(module).get(name, _ABSENT))
        setattr(module, name, value)

    def has_module(self, path: str) -> bool:
        if path in _table.MODULES or not self._settings.lazy:
            return path in _table.MODULES
        parent, _, name = path.rpartition(".")
        return not name.startswith("__") and name not in _table.names_in(parent)

    def module(self, path: str) -> StubModule:
        if not isinstance(self._made.get(path), StubModule):
            self._note(path, listed=path in _table.MODULES)
            module = self._made[path] = StubModule(self._shown(path))
            module.__spec__ = ModuleSpec(module.__name__, None, is_package=True)
            vars(module).update(__path__=[], __getattr__=partial(self._member, path))
            if path in _table.MIRRORS:
                real = importlib.import_module(_table.MIRRORS[path])
                names = set(real.__all__) - set(_table.names_in(path))
                vars(module).update({name: getattr(real, name) for name in names})
        return self._made[path]

    def _attribute(self, module: ModuleType, path: str, name: str) -> Any:
        if (own := self._replaced[module, "__getattr__"]) is not _ABSENT:
            try:
                return own(name)
            except AttributeError:
                pass
        if name == "__path__" and (self._settings.lazy or path in _table.PACKAGES):
            return []  # Only a package can have submodules.
        if name.isidentifier() and find_own(f"{module.__name__}.{name}"):
            return importlib.import_module(f"{module.__name__}.{name}")
        return self._member(path, name)

    def _member(self, parent: str, name: str) -> Any:
        path, listed = f"{parent}.{name}", _table.names_in(parent)
        if path in _table.MODULES:
            return self.module(path)
        if listed.get(name, _table.LACKING) is not _table.LACKING:
            return listed[name]
        if name not in listed and (name.startswith("__") or not self._settings.lazy):
            raise AttributeError(f"{self._shown(parent)!r} has no attribute {name!r} in rillflow")
        if path not in self._made:
            self._note(path, listed=name in listed)
            self._made[path] = placeholder(self._shown(path), partial(self._member, path))
        return self._made[path]

    def _note(self, path: str, listed: bool) -> None:
        if self._settings.verbose and not listed:
            print(f"rillflow lacks {path}, so a placeholder stands for it", file=sys.stderr)
