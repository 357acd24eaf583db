"""Modules that hold other modules."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self

from rillflow._core.checks import as_int, check_positive, describe
from rillflow._core.tensor import Tensor
from rillflow.nn.modules.module import Module
from rillflow.nn.parameter import Parameter

__all__ = ["ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "Sequential"]


def _position(container: Any, index: int, spare: int = 0) -> int:
    """An index counted from the front. It may lie `spare` places past the last entry."""
    name, size = container._get_name(), len(container)
    index = as_int(f"{name}: index", index)
    if not -size <= index < size + spare:
        raise IndexError(f"{name}: index {index} is out of range for {size} entries")
    return index + size if index < 0 else index


def _entries(container: Module, values: Any) -> list[Any]:
    if not isinstance(values, Iterable) or isinstance(values, Tensor):
        raise TypeError(f"{container._get_name()}: expected a collection, not {describe(values)}")
    return list(values)


def _pairs(container: Module, source: Any) -> list[tuple[str, Any]]:
    """The entries of a mapping, or of a collection of pairs."""
    pairs = _entries(container, source.items() if hasattr(source, "items") else source)
    for pair in pairs:
        if len(_entries(container, pair)) != 2:
            raise ValueError(f"{container._get_name()}: expected pairs, got {len(pair)} values")
    return pairs


class _Ordered(Module):
    """Submodules that are reached by position."""

    def _get_abs_string_index(self, index: int) -> str:
        return list(self._modules)[_position(self, index)]

    def _renumber(self, modules: Iterable[Module]) -> None:
        modules = list(modules)
        self._modules.clear()
        self._modules.update((str(number), module) for number, module in enumerate(modules))

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(self._get_abs_string_index(index), module)

    def __delitem__(self, index: int | slice) -> None:
        for key in (
            list(self._modules)[index]
            if isinstance(index, slice)
            else [self._get_abs_string_index(index)]
        ):
            del self._modules[key]
        self._renumber(self)

    def __iadd__(self, modules: Iterable[Module]) -> Self:
        return self.extend(modules)

    def append(self, module: Module) -> Self:
        """Add a module at the end."""
        number = len(self)
        while str(number) in self._modules:  # A slice of a Sequential keeps its old numbers.
            number += 1
        self.add_module(str(number), module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        """Add modules at the end."""
        for module in _entries(self, modules):
            self.append(module)
        return self

    def insert(self, index: int, module: Module) -> Self:
        """Add a module before a position, and renumber the rest."""
        index = _position(self, index, spare=1)
        *modules, added = self.append(module)
        modules.insert(index, added)
        self._renumber(modules)
        return self

    def pop(self, key: int | slice) -> Any:
        """Remove what is at a position, and return it."""
        found = self[key]  # type: ignore[index]
        del self[key]
        return found


class Sequential(_Ordered):
    """Modules that are called in turn, each on the result of the one before.

    >>> nn.Sequential(nn.Linear(4, 2), nn.ReLU())(flow.ones(3, 4)).shape
    rillflow.Size([3, 2])
    """

    def __init__(self, *args: Module | Mapping[str, Module]) -> None:
        super().__init__()
        named = args[0] if len(args) == 1 and isinstance(args[0], Mapping) else enumerate(args)
        for name, module in _pairs(self, named):
            self.add_module(str(name), module)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return type(self)(OrderedDict(list(self._modules.items())[index]))
        return self._modules[self._get_abs_string_index(index)]

    def __add__(self, other: Sequential) -> Sequential:
        if not isinstance(other, Sequential):
            raise ValueError(f"Sequential: only another can be added to it, not {describe(other)}")
        return Sequential(*self, *other)

    def __mul__(self, count: int) -> Sequential:
        return Sequential(*self).__imul__(count)

    __rmul__ = __mul__

    def __imul__(self, count: int) -> Self:
        check_positive("Sequential: count", as_int("Sequential: count", count), ValueError)
        return self.extend(list(self) * (count - 1))

    def forward(self, input: Any) -> Any:
        for module in self._modules.values():
            input = module(input)
        return input


class ModuleList(_Ordered):
    """A list whose modules count as submodules."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        if modules is not None:
            self.extend(modules)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return type(self)(list(self)[index])
        return self._modules[str(_position(self, index))]

    def extend(self, modules: Iterable[Module]) -> Self:
        """Add modules at the end. As in PyTorch, a subclass's `append` is not called."""
        for module in _entries(self, modules):
            _Ordered.append(self, module)
        return self

    def __add__(self, other: Iterable[Module]) -> ModuleList:
        return ModuleList([*self, *other])

    def _child_reprs(self) -> list[str]:
        """A run of modules that print alike is shown once."""
        lines, first = [], 0
        for text, run in itertools.groupby(map(repr, self)):
            count = len(list(run))
            label = f"({first}):" if count == 1 else f"({first}-{first + count - 1}): {count} x"
            lines.append(f"{label} {text}")
            first += count
        return lines


class ModuleDict(Module):
    """A dict whose modules count as submodules."""

    def __init__(
        self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None
    ) -> None:
        super().__init__()
        if modules is not None:
            self.update(modules)

    def __getitem__(self, key: str) -> Any:
        return self._modules[key]

    def __setitem__(self, key: str, module: Module) -> None:
        self.add_module(key, module)

    def __delitem__(self, key: str) -> None:
        del self._modules[key]

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)

    def __contains__(self, key: object) -> bool:
        return key in self._modules

    def keys(self) -> KeysView[str]:
        """The names."""
        return self._modules.keys()

    def values(self) -> ValuesView[Any]:
        """The modules."""
        return self._modules.values()

    def items(self) -> ItemsView[str, Any]:
        """The names with their modules."""
        return self._modules.items()

    def pop(self, key: str) -> Any:
        """Remove a module, and return it."""
        return self._modules.pop(key)

    def clear(self) -> None:
        """Remove every module."""
        self._modules.clear()

    def update(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]]) -> None:
        """Add or replace modules, from a mapping or from pairs."""
        for name, module in _pairs(self, modules):
            self[name] = module


class _Parameters(Module):
    """Values that are kept as attributes under their keys. Tensors become parameters."""

    def __init__(self) -> None:
        super().__init__()
        self._keys: dict[str, None] = {}

    def _store(self, key: str, value: Any) -> None:
        plain = isinstance(value, Tensor) and not isinstance(value, Parameter)
        setattr(self, key, Parameter(value) if plain else value)
        self._keys[key] = None

    def __len__(self) -> int:
        return len(self._keys)

    def _child_reprs(self) -> list[str]:
        def summary(value: Any) -> str:
            if isinstance(value, Tensor):
                return f"Parameter of {value.dtype} and shape {tuple(value.shape)}"
            return repr(value)

        return [f"({key}): {summary(getattr(self, key))}" for key in self._keys]


class ParameterList(_Parameters):
    """A list whose tensors count as parameters.

    >>> list(nn.ParameterList([flow.ones(2), flow.ones(3)]).state_dict())
    ['0', '1']
    """

    def __init__(self, values: Iterable[Any] | None = None) -> None:
        super().__init__()
        if values is not None:
            self.extend(values)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_size" in vars(self) and "_keys" not in state:  # PyTorch wrote it.
            self._keys = dict.fromkeys(map(str, range(vars(self).pop("_size"))))

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return type(self)(list(self)[index])
        return getattr(self, str(_position(self, index)))

    def __setitem__(self, index: int, value: Any) -> None:
        self._store(str(_position(self, index)), value)

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, key) for key in list(self._keys))

    def __iadd__(self, values: Iterable[Any]) -> Self:
        return self.extend(values)

    def append(self, value: Any) -> Self:
        """Add a value at the end."""
        self._store(str(len(self)), value)
        return self

    def extend(self, values: Iterable[Any]) -> Self:
        """Add values at the end."""
        for value in _entries(self, values):
            self.append(value)
        return self


class ParameterDict(_Parameters):
    """A dict whose tensors count as parameters."""

    def __init__(self, parameters: Any = None) -> None:
        super().__init__()
        if parameters is not None:
            self.update(parameters)

    def _checked(self, key: str) -> str:
        if not isinstance(key, str):
            raise TypeError(f"ParameterDict: a key must be a string, not {describe(key)}")
        return key

    def __getitem__(self, key: str) -> Any:
        if self._checked(key) not in self._keys:
            raise _MissingKey(f"ParameterDict: there is no key {key!r}")
        return getattr(self, key)

    def __setitem__(self, key: str, value: Any) -> None:
        self._store(self._checked(key), value)

    def __delitem__(self, key: str) -> None:
        del self._keys[key]
        delattr(self, key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __reversed__(self) -> Iterator[str]:
        return reversed(self._keys)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __or__(self, other: ParameterDict) -> ParameterDict:
        return self.copy().__ior__(other)

    def __ior__(self, other: ParameterDict) -> Self:
        self.update(other)
        return self

    def keys(self) -> KeysView[str]:
        """The names."""
        return self._keys.keys()

    def values(self) -> Iterator[Any]:
        """The values."""
        return (self[key] for key in self._keys)

    def items(self) -> Iterator[tuple[str, Any]]:
        """The names with their values."""
        return ((key, self[key]) for key in self._keys)

    def get(self, key: str, default: Any = None) -> Any:
        """A key's value, or `default` if there is none."""
        return self[key] if key in self._keys else default

    def setdefault(self, key: str, default: Any = None) -> Any:
        """A key's value, which is set to `default` if there is none."""
        if key not in self:
            self[key] = default
        return self[key]

    def pop(self, key: str) -> Any:
        """Remove a value, and return it."""
        value = self[key]
        del self[key]
        return value

    def popitem(self) -> tuple[str, Any]:
        """Remove the latest entry, and return it."""
        if not self._keys:
            raise KeyError("ParameterDict: there is no entry to pop")
        key = next(reversed(self._keys))
        return key, self.pop(key)

    def clear(self) -> None:
        """Remove every entry."""
        for key in list(self._keys):
            del self[key]

    def copy(self) -> ParameterDict:
        """Another dict of the same parameters."""
        return ParameterDict(self)

    def fromkeys(self, keys: Iterable[str], default: Any = None) -> ParameterDict:
        """A new dict that has one value under all of `keys`."""
        return ParameterDict([(key, default) for key in keys])

    def update(self, parameters: Any) -> None:
        """Add or replace entries. Those of a plain dict are added in the order of their keys."""
        pairs = _pairs(self, parameters)
        if isinstance(parameters, Mapping) and not isinstance(parameters, OrderedDict):
            pairs.sort(key=lambda pair: pair[0])
        for key, value in pairs:
            self[key] = value


class _MissingKey(KeyError, AttributeError):
    """Both a `KeyError`, as a dict raises, and the `AttributeError` that PyTorch raises."""
