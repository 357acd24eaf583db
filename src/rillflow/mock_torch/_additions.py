"""Adds PyTorch's other names to rillflow's modules, for as long as the aliases are on.

An alias is the module itself, so the names are answered by a module's `__getattr__`. That is asked
last, and so whatever rillflow has of its own comes first. Then comes the table, then what either
has under another of PyTorch's names for the same object, and then a placeholder.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from rillflow import _system
from rillflow.mock_torch import _index, _probes, _table, _tensor_members
from rillflow.mock_torch._index import Kind
from rillflow.mock_torch._placeholders import placeholder
from rillflow.mock_torch._settings import VERSIONS, Settings, public_name
from rillflow.serialization._version import Version

_ABSENT = object()
_importing: set[tuple[ModuleType, str]] = set()
_importing_lock = _system.fork_safe_lock()


class StubModule(ModuleType):
    """A module that only the table or the index has."""

    def __setattr__(self, name: str, value: object) -> None:
        if not isinstance(value, StubModule):  # See `skip_binding`.
            super().__setattr__(name, value)


def is_public(own: str) -> bool:
    """Whether this names one of rillflow's modules that an alias is meant to reach."""
    return f"{own}.".startswith("rillflow.") and "._" not in own and ".mock_torch" not in own


def find_own(own: str) -> ModuleSpec | None:
    """The spec of a real module, found without a look at the additions."""
    parent = own.rpartition(".")[0]
    if parent and not (find_own(parent) and "__path__" in vars(importlib.import_module(parent))):
        return None
    return importlib.util.find_spec(own)


class _Importing(ModuleType):
    """A module's class while a stub module is imported below it. Other classes are slower."""

    def __setattr__(self, name: str, value: object) -> None:
        if not isinstance(value, StubModule):
            return super().__setattr__(name, value)
        with _importing_lock:
            _importing.discard((self, name))
            if all(parent is not self for parent, _ in _importing):
                super().__setattr__("__class__", ModuleType)


def skip_binding(parent: ModuleType, name: str) -> None:
    """Keep the running import from binding a stub module in its parent.

    It would hide a function of the same name, and be found by `hasattr`.
    """
    if type(parent) in (ModuleType, _Importing):
        with _importing_lock:
            _importing.add((parent, name))
            parent.__class__ = _Importing


class Additions:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._made: dict[str, Any] = {}  # By path, so that a name always gives the same object.
        self._modules: dict[str, StubModule] = {}
        self._presence: dict[str, bool] = {}
        self._replaced: dict[tuple[ModuleType, str], Any] = {}

    def extend(self, module: ModuleType, imported_as: str | None = None) -> None:
        path = public_name(imported_as or module.__name__)
        self._replace(module, "__getattr__", partial(self._attribute, module, path))
        for key, inner in list(vars(module).items()):
            is_inner = sys.modules.get(own := f"{module.__name__}.{key}", _ABSENT) is inner
            if is_inner and (inner.__name__ != own or "__file__" not in vars(inner)):
                self.extend(inner, own)  # It was put there without an import.
        if (package := self._shown(path)) in VERSIONS:
            version = self._settings.version if package == "torch" else VERSIONS[package]
            self._replace(module, "__version__", Version(version))

    def extend_tensor(self) -> None:
        _tensor_members.add(partial(self._member, "torch.Tensor"))

    def _shown(self, path: str) -> str:
        """A path of the table, by OneFlow's name if PyTorch's leads to the real package."""
        if "torch" in self._settings.aliases:
            return path
        return public_name(Settings().own_name(path), "oneflow")

    def retract(self) -> None:
        _tensor_members.remove()
        for (module, name), before in self._replaced.items():
            namespace = vars(module)
            namespace[name] = before
            for key, value in list(namespace.items()):
                if value is _ABSENT or isinstance(value, StubModule):
                    del namespace[key]

    def _replace(self, module: ModuleType, name: str, value: object) -> None:
        self._replaced.setdefault((module, name), vars(module).get(name, _ABSENT))
        setattr(module, name, value)

    def has_module(self, path: str) -> bool:
        """Whether an import of this path gives a stub module, if rillflow has no real one."""
        if _index.is_module(path):
            return not self._hides(lambda: _probes.tests_import(path) and not self._has_any(path))
        parent, _, name = path.rpartition(".")
        is_name = name in _table.names_in(parent) or name in _index.names_in(parent)
        is_made_up = self._settings.lazy and not (name.startswith("__") or is_name)
        return path in _table.MODULES or is_made_up

    def module(self, path: str) -> StubModule:
        if path not in self._modules:
            self._note(path, listed=path in _table.MODULES or _index.is_module(path))
            module = self._modules[path] = StubModule(self._shown(path))
            module.__spec__ = ModuleSpec(module.__name__, None, is_package=True)
            vars(module).update(__path__=[], __getattr__=partial(self._stub_attribute, path))
        return self._modules[path]

    def _own(self, module: ModuleType, name: str) -> Any:
        """What a real module has without the additions."""
        if name in (namespace := vars(module)):
            return namespace[name]
        own = self._replaced.get((module, "__getattr__"), namespace.get("__getattr__", _ABSENT))
        if own is not _ABSENT:
            with contextlib.suppress(AttributeError):
                return own(name)
        return _ABSENT

    def _attribute(self, module: ModuleType, path: str, name: str) -> Any:
        if (own := self._own(module, name)) is not _ABSENT:
            return own
        if name == "__path__" and (
            self._settings.lazy or path in _table.PACKAGES or _index.is_package(path)
        ):
            return []  # Only a package can have submodules.
        if name.isidentifier() and find_own(f"{module.__name__}.{name}"):
            return importlib.import_module(f"{module.__name__}.{name}")
        return self._member(path, name)

    def _stub_attribute(self, path: str, name: str) -> Any:
        if name != "__all__" or not _index.is_module(path):
            return self._member(path, name)
        imported = Kind.FOREIGN.value, Kind.MODULE.value
        entries = _index.names_in(path).items()
        return [x for x, text in entries if not (x.startswith("_") or text.startswith(imported))]

    def _member(self, parent: str, name: str) -> Any:
        path, listed = f"{parent}.{name}", _table.names_in(parent)
        if listed.get(name, _table.LACKING) is not _table.LACKING:
            return listed[name]
        entry = _index.find(path)
        if entry and entry.kind is Kind.MODULE:
            return self._module_at(entry.paths[0])
        if not entry and (path in _table.MODULES or _index.is_module(path)):
            return self._module_at(path)
        if entry and (found := self._equivalent(entry)) is not _ABSENT:
            return found
        if entry or name in listed:
            if self._hides(_probes.tests_attribute):
                raise AttributeError(f"rillflow lacks {self._shown(path)}")
            return self._placeholder(entry or _index.Entry(Kind.CLASS, path, (path,)))
        if name.startswith("__") or not self._settings.lazy:
            raise AttributeError(f"module {self._shown(parent)!r} has no attribute {name!r}")
        self._note(path, listed=path in self._made)
        return self._placeholder(_index.Entry(Kind.CLASS, path, (path,)))

    def _hides(self, is_tested: Callable[[], bool]) -> bool:
        return not self._settings.lazy and is_tested()

    def _real_module(self, path: str) -> ModuleType | None:
        own = Settings().own_name(path)
        return importlib.import_module(own) if own != path and find_own(own) else None

    def _module_at(self, path: str) -> ModuleType:
        if real := self._real_module(path):
            return real
        if self._hides(lambda: _probes.tests_submodule() and not self._has_any(path)):
            raise AttributeError(f"rillflow lacks {self._shown(path)}")
        return self.module(path)

    def _working(self, path: str) -> Any:
        """What rillflow or the table has at just this path."""
        parent, _, name = path.rpartition(".")
        if (real := self._real_module(parent)) and (own := self._own(real, name)) is not _ABSENT:
            return _ABSENT if isinstance(own, ModuleType) else own
        listed = _table.names_in(parent).get(name, _table.LACKING)
        return _ABSENT if listed is _table.LACKING else listed

    def _equivalent(self, entry: _index.Entry) -> Any:
        """The object of an entry, if it is there by any of its names."""
        if entry.kind is Kind.FOREIGN:
            module, _, name = entry.paths[0].partition(":")
            with contextlib.suppress(ImportError, AttributeError):
                found = importlib.import_module(module)
                return getattr(found, name) if name else found
            return _ABSENT
        return next((x for x in map(self._working, entry.paths) if x is not _ABSENT), _ABSENT)

    def _has_any(self, package: str) -> bool:
        """Whether any function or class works that PyTorch defines in this module or below it."""
        if package not in self._presence:
            entries = (
                entry
                for module in _index.modules_under(package)
                for name in _index.names_in(module)
                if (entry := _index.find(path := f"{module}.{name}")) and entry.home == path
            )
            defined = (x for x in entries if x.kind in (Kind.CLASS, Kind.FUNCTION))
            self._presence[package] = (
                not _index.is_module(package)
                or any(map(callable, _table.names_in(package).values()))
                or any(self._equivalent(entry) is not _ABSENT for entry in defined)
            )
        return self._presence[package]

    def _placeholder(self, entry: _index.Entry) -> Any:
        if entry.home not in self._made:
            path = entry.home if entry.kind is Kind.FOREIGN else entry.paths[0]
            member = partial(self._member_of_placeholder, entry.home, path)
            self._made[entry.home] = placeholder(self._shown(path), member, entry.kind)
        return self._made[entry.home]

    def _member_of_placeholder(self, home: str, path: str, name: str) -> Any:
        """The index has the members of enumerations. Anything else may have any."""
        members = _index.names_in(home)
        is_absent = name.startswith("__") or (members and name not in members)
        if is_absent or self._hides(partial(_probes.tests_attribute, name in members)):
            raise AttributeError(f"{self._shown(path)}, which rillflow lacks, has no {name!r}")
        kind = Kind.VALUE if members else Kind.CLASS
        return self._placeholder(_index.Entry(kind, f"{home}.{name}", (f"{path}.{name}",)))

    def _note(self, path: str, listed: bool) -> None:
        if self._settings.verbose and not listed:
            print(f"rillflow lacks {path}, so a placeholder stands for it", file=sys.stderr)
