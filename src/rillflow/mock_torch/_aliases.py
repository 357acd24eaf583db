"""An import hook that answers other frameworks' module names with rillflow's own modules."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType

from rillflow import _extras
from rillflow._core import dialect
from rillflow._core.tensor import Tensor
from rillflow._tensor.shared_memory import share_when_sent
from rillflow.mock_torch import _index, _table, _torchvision
from rillflow.mock_torch._additions import Additions, find_own, is_public, skip_binding
from rillflow.mock_torch._name_checks import NAME_CHECKERS, NameCheckerLoader
from rillflow.mock_torch._names import YAML_WRITERS, Names, register_with_yaml
from rillflow.mock_torch._script import dialect_of_script
from rillflow.mock_torch._settings import (
    ALIASES,
    DIALECTS,
    VERSIONS,
    VISION,
    Settings,
    public_name,
    runs_itself,
)
from rillflow.mock_torch._versions import Distribution
from rillflow.nn.parameter import Parameter

_FUNCTORCH = "functorch"  # PyTorch's other package, which only the table and the index have.
# Programs try these imports to learn whether the library, which is also an extra, is installed.
_NEEDED_TO_IMPORT = {"rillflow.utils.tensorboard": "tensorboard"}


def _takes_additions(name: str) -> bool:
    """Public modules do, and a private one that has the name of one of PyTorch's: `_tensor`."""
    if is_public(name) or not name.startswith("rillflow."):
        return is_public(name)
    return (path := public_name(name)) in _table.MODULES or _index.is_module(path)


class _ExtendingLoader(SourceFileLoader):
    """Loads a module that we add to, if it is first imported while the aliases are on."""

    extend: Callable[[ModuleType], None]

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        self.extend(module)


class Aliaser(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._additions = Additions(settings)
        self._hidden: dict[str, ModuleType] = {}  # Real modules that were imported already.
        self.dialect: str | None = None  # Picked when the first alias is imported.
        self.serves_script = False  # Whether the aliases were on before the script's first line.
        self._names: Names | None = None

    def install(self) -> None:
        packages = set(self.settings.aliases)
        # A real vision package may be in the act of importing its framework.
        packages -= {vision for framework, vision in VISION.items() if framework not in sys.modules}
        self._hidden = self._take_imported(packages, self.settings.afresh)
        sys.meta_path.insert(0, self)
        self._additions.extend_tensor()
        for name, module in list(sys.modules.items()):
            if _takes_additions(name) and getattr(module, "__name__", None) == name:
                self._additions.extend(module)
            elif name in YAML_WRITERS:
                register_with_yaml(module)
        if self.dialect:
            self.pick(self.dialect)

    def pick(self, package: str | None) -> None:
        """Select the dialect of `torch` or `oneflow`. With None, the next import selects it."""
        self._drop_dialect()
        self.dialect = package
        if package:
            dialect.select(package)
            share_when_sent(Tensor, Parameter)
            os.environ[dialect.VARIABLE] = package
            self._names = Names(package, self._additions)
        else:
            self._take_imported(self.settings.aliases)

    def _drop_dialect(self) -> None:
        if self._names:
            self._names.retract()
            self._names = None
            dialect.select("rillflow")
            os.environ.pop(dialect.VARIABLE, None)

    def _extend(self, module: ModuleType) -> None:
        self._additions.extend(module)
        if self._names:
            self._names.rename(module)

    def uninstall(self) -> None:
        self._drop_dialect()
        self._additions.retract()
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
        self._take_imported(self.settings.aliases, self.settings.afresh)
        sys.modules.update(self._hidden)

    def _take_imported(self, *groups: Iterable[str]) -> dict[str, ModuleType]:
        packages = {package for group in groups for package in group}
        packages |= {_FUNCTORCH} if "torch" in packages else set()
        names = [name for name in list(sys.modules) if name.partition(".")[0] in packages]
        return {name: sys.modules.pop(name) for name in names}

    def _stands_in_for(self, package: str) -> bool:
        if package not in VISION.values() or self.settings.aliases.get(package) != ALIASES[package]:
            return package in self.settings.aliases
        if imported := sys.modules.get(package):
            return imported.__name__ != package
        return not runs_itself(package)

    def _is_functorch(self, name: str) -> bool:
        aliases = self.settings.aliases
        return (
            name.partition(".")[0] == _FUNCTORCH
            and "torch" in aliases
            and _FUNCTORCH not in aliases
        )

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if _takes_additions(name) or name in YAML_WRITERS:
            spec = PathFinder.find_spec(name, path)
            if spec and isinstance(spec.loader, SourceFileLoader):
                spec.loader = loader = _ExtendingLoader(name, spec.loader.path)
                loader.extend = register_with_yaml if name in YAML_WRITERS else self._extend
            return spec
        if name in NAME_CHECKERS:
            spec = PathFinder.find_spec(name, path)
            if spec and isinstance(spec.loader, SourceFileLoader):
                spec.loader = NameCheckerLoader(name, spec.loader.path)
            return spec
        if self._is_functorch(name):
            importlib.import_module("torch")
            is_found = self._additions.has_module(name)
            return ModuleSpec(name, self, is_package=True) if is_found else None
        if not self._stands_in_for(package := name.partition(".")[0]):
            is_ours = package == "torchvision" and package in self.settings.aliases
            return _torchvision.find_spec(name, path) if is_ours else None
        own = self.settings.own_name(name)
        if (real := find_own(own)) is not None:
            is_package = real.submodule_search_locations is not None
            return ModuleSpec(name, self, origin=real.origin, is_package=is_package)
        if "." not in name:  # Another finder would go on to the real package.
            raise ModuleNotFoundError(f"{name} stands for {own}, which is not installed", name=own)
        if own.startswith("rillflow.") and self._additions.has_module(public_name(own)):
            return ModuleSpec(name, self, is_package=True)
        return None  # Other finders look under the stub module's path, so they find nothing either.

    def exec_module(self, module: ModuleType) -> None:
        """An import gives whatever is in `sys.modules` afterwards: the real module, not a copy."""
        if self.dialect is None and module.__name__ in DIALECTS:
            own_choice = dialect_of_script() if self.serves_script else None
            is_aliased = own_choice in self.settings.aliases
            self.pick(own_choice if is_aliased else DIALECTS[module.__name__])
        own = self.settings.own_name(module.__name__)
        if (library := _NEEDED_TO_IMPORT.get(own)) and not importlib.util.find_spec(library):
            message = f"{module.__name__} needs {library}; {_extras.advice(library)}"
            raise ModuleNotFoundError(message, name=library)
        if self._is_functorch(module.__name__):
            sys.modules[module.__name__] = self._additions.module(module.__name__)
        elif find_own(own):
            sys.modules[module.__name__] = importlib.import_module(own)
        else:
            sys.modules[module.__name__] = self._additions.module(public_name(own))
            parent, _, name = module.__name__.rpartition(".")
            skip_binding(sys.modules[parent], name)

    def get_code(self, name: str) -> CodeType | None:
        """What `python -m` runs."""
        real = find_own(own := self.settings.own_name(name))
        loader = real and real.loader
        return loader.get_code(own) if isinstance(loader, importlib.abc.InspectLoader) else None

    def find_distributions(
        self, context: metadata.DistributionFinder.Context | None = None
    ) -> Iterator[Distribution]:
        wanted = context.name if context else None
        for name, version in (VERSIONS | {"torch": self.settings.version}).items():
            if (wanted is None or wanted.lower() == name) and self._stands_in_for(name):
                yield Distribution(name, version)
