"""A module's members: how they are registered and found."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self

from rillflow._core.annotations import Tensor
from rillflow._core.checks import describe
from rillflow._core.hooks import Hooks
from rillflow.nn.parameter import Buffer, Parameter

if TYPE_CHECKING:
    from rillflow.nn.modules.module import Module

_TABLES = ("_parameters", "_buffers", "_modules")

registration_hooks: dict[str, Hooks] = {table: OrderedDict() for table in _TABLES}


def joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


class Tree:
    """The part of `Module` that holds parameters, buffers and submodules."""

    _parameters: dict[str, Any]
    _buffers: dict[str, Any]
    _modules: dict[str, Any]
    _non_persistent_buffers_set: set[str]

    def __init__(self) -> None:
        vars(self).update({table: {} for table in _TABLES}, _non_persistent_buffers_set=set())

    def _register(self, table: str, kind: type, name: str, value: Any) -> None:
        owner = type(self).__name__
        if table not in vars(self):
            raise AttributeError(f"{owner}: call super().__init__() before assigning {name!r}")
        if not isinstance(name, str):
            raise TypeError(f"{owner}: a member's name must be a string, not {type(name).__name__}")
        if not name or "." in name:
            raise KeyError(
                f"{owner}: a member's name must not be empty or contain a dot, got {name!r}"
            )
        if name not in vars(self)[table] and hasattr(self, name):
            raise KeyError(f"{owner}: there is already an attribute named {name!r}")
        if value is not None and not isinstance(value, kind):
            wanted = "Module" if kind is Tree else kind.__name__
            raise TypeError(
                f"{owner}: {name!r} must be a {wanted} or None, not {type(value).__name__}"
            )
        self._store_member(table, name, value)

    def _store_member(self, table: str, name: str, value: Any) -> None:
        for hook in list(registration_hooks[table].values()) if value is not None else ():
            if (changed := hook(self, name, value)) is not None:
                value = changed
        vars(self)[table][name] = value

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Add a parameter, or reserve its name with None."""
        self._register("_parameters", Parameter, name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add state that is not learned. A `persistent` buffer is in the state dict."""
        self._register("_buffers", Tensor, name, tensor)
        if persistent:
            self._non_persistent_buffers_set.discard(name)
        else:
            self._non_persistent_buffers_set.add(name)

    def add_module(self, name: str, module: Module | None) -> None:
        """Add a submodule."""
        self._register("_modules", Tree, name, module)

    register_module = add_module

    def __getattr__(self, name: str) -> Any:
        state = self.__dict__
        if (
            name in (members := state.get("_parameters", ()))
            or name in (members := state.get("_buffers", ()))
            or name in (members := state.get("_modules", ()))
        ):
            return members[name]
        raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")

    def __setattr__(self, name: str, value: Any) -> None:
        state = self.__dict__
        holder = next((table for table in _TABLES if name in state.get(table, ())), None)
        table = next((table for kind, table in _TABLE_OF if isinstance(value, kind)), holder)
        if table is None:
            super().__setattr__(name, value)
            return
        if holder == "_parameters":  # Anything else in a parameter's place is a mistake.
            table = holder
        if table != holder and (holder or name in state):
            delattr(self, name)
        if table == "_buffers":
            persistent = name not in state.get("_non_persistent_buffers_set", ())
            self.register_buffer(
                name, value, value.persistent if isinstance(value, Buffer) else persistent
            )
        elif table == "_parameters":
            self.register_parameter(name, value)
        elif table in state and isinstance(value, Tree):
            self._store_member(table, name, value)
        else:
            self.add_module(name, value)

    def __delattr__(self, name: str) -> None:
        for table in _TABLES:
            if name in vars(self).get(table, ()):
                del vars(self)[table][name]
                self._non_persistent_buffers_set.discard(name)
                return
        super().__delattr__(name)

    def __dir__(self) -> list[str]:
        members = [name for table in _TABLES for name in vars(self)[table] if name.isidentifier()]
        return sorted({*super().__dir__(), *members})

    def named_modules(
        self, memo: set[Any] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Any]]:
        """This module and all below it, with their dotted paths."""
        memo = set() if memo is None else memo
        if self not in memo:
            if remove_duplicate:
                memo.add(self)
            yield prefix, self
            for name, child in self._modules.items():
                if child is not None:
                    yield from child.named_modules(memo, joined(prefix, name), remove_duplicate)

    def _named_members(
        self,
        get_members_fn: Callable[[Any], Iterable[tuple[str, Any]]],
        prefix: str = "",
        recurse: bool = True,
        remove_duplicate: bool = True,
    ) -> Iterator[tuple[str, Any]]:
        seen: set[int] = set()
        modules = self.named_modules(prefix=prefix, remove_duplicate=remove_duplicate)
        for path, module in modules if recurse else [(prefix, self)]:
            for name, member in get_members_fn(module):
                if member is not None and id(member) not in seen:
                    if remove_duplicate:
                        seen.add(id(member))
                    yield joined(path, name), member

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """The parameters, with their dotted paths. A shared one appears once."""
        return self._named_members(
            lambda m: m._parameters.items(), prefix, recurse, remove_duplicate
        )

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """The buffers, with their dotted paths."""
        return self._named_members(lambda m: m._buffers.items(), prefix, recurse, remove_duplicate)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The direct submodules, with their names."""
        return self._named_members(lambda m: m._modules.items(), recurse=False)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """The parameters, as an optimizer takes them."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """The buffers."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def children(self) -> Iterator[Module]:
        """The direct submodules."""
        return (child for _, child in self.named_children())

    def modules(self) -> Iterator[Module]:
        """This module and all below it."""
        return (module for _, module in self.named_modules())

    def get_submodule(self, target: str) -> Any:
        """The module at a dotted path."""
        module = self
        for name in target.split(".") if target else ():
            if not isinstance(module := getattr(module, name), Tree):
                raise AttributeError(f"get_submodule: {name!r} in {target!r} is not a module")
        return module

    def set_submodule(self, target: str, module: Module, strict: bool = False) -> None:
        """Put a module at a dotted path. With `strict`, there must be one there already."""
        if not target or not isinstance(module, Tree):
            raise ValueError(
                f"set_submodule: needs a path and a module, got {target!r} and {describe(module)}"
            )
        path, _, name = target.rpartition(".")
        parent = self.get_submodule(path)
        if strict or hasattr(parent, name):
            self.get_submodule(target)
        setattr(parent, name, module)

    def _member(self, table: str, target: str) -> Any:
        path, _, name = target.rpartition(".")
        members = getattr(self.get_submodule(path), table)
        if name not in members or (members[name] is None and table == "_parameters"):
            raise AttributeError(f"{type(self).__name__}: {target!r} is not among its {table[1:]}")
        return members[name]

    def get_parameter(self, target: str) -> Any:
        """The parameter at a dotted path."""
        return self._member("_parameters", target)

    def get_buffer(self, target: str) -> Any:
        """The buffer at a dotted path."""
        return self._member("_buffers", target)

    def apply(self, fn: Callable[[Any], Any]) -> Self:
        """Call a function on every module, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self


_TABLE_OF = ((Parameter, "_parameters"), (Tree, "_modules"), (Buffer, "_buffers"))
