"""Names that load at their first use, which keeps `import rillflow` quick."""

import contextlib
import gc
import importlib
import importlib.util
import pkgutil
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, Generic, TypeVar

from rillflow import _moved, _system

T = TypeVar("T")


def module(name: str) -> ModuleType:
    """Import a module that is slow to import. `fork` waits, or the child could never import it."""
    if name in sys.modules:
        return importlib.import_module(name)
    with _system.fork_safe_lock():
        return importlib.import_module(name)


def submodules(package: str, **homes: str) -> Callable[[str], Any]:
    """A package's `__getattr__`: its submodules, and the names that `homes` places in one."""

    def load(name: str) -> Any:
        if name in homes:
            return getattr(module(f"{package}.{homes[name]}"), name)
        if not name.isidentifier() or importlib.util.find_spec(f"{package}.{name}") is None:
            return _moved.names_of(package)(name)
        return module(f"{package}.{name}")

    return load


def names(owner: str, **homes: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, for names that it publishes from the modules in `homes`."""

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {owner!r} has no attribute {name!r}")
        value = vars(sys.modules[owner])[name] = getattr(module(homes[name]), name)
        return value

    return load


def function(home: str, name: str) -> Callable[..., Any]:
    """A function whose module is loaded at the first call."""
    return lambda *args, **kwargs: getattr(module(home), name)(*args, **kwargs)


class attribute(Generic[T]):
    """`functools.cached_property`, without Python 3.11's lock, which a forked child may inherit."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For imports: what they make lasts, so the collector would walk it many times for nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if not gc.get_freeze_count():
                gc.freeze()  # These two move every object to the oldest generation, with no walk.
                gc.unfreeze()
            gc.enable()


def import_all(package: str) -> None:
    """Import every module below a package, for what each registers."""
    for found in pkgutil.walk_packages(module(package).__path__, f"{package}."):
        module(found.name)
