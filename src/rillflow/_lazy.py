"""Names that load at their first use, which keeps `import rillflow` quick."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any


def submodules(package: str, **homes: str) -> Callable[[str], Any]:
    """A package's `__getattr__`: its submodules, and the names that `homes` places in one."""

    def load(name: str) -> Any:
        if name in homes:
            return getattr(importlib.import_module(f"{package}.{homes[name]}"), name)
        if not name.isidentifier() or importlib.util.find_spec(f"{package}.{name}") is None:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return importlib.import_module(f"{package}.{name}")

    return load


def function(module: str, name: str) -> Callable[..., Any]:
    """A function whose module is loaded at the first call."""
    return lambda *args, **kwargs: getattr(importlib.import_module(module), name)(*args, **kwargs)
