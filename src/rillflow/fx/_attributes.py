"""Reading and writing a module's members by their dotted paths."""

from __future__ import annotations

from typing import Any

from rillflow._core.tensor import Tensor
from rillflow.nn.modules.module import Module
from rillflow.nn.parameter import Parameter

TABLES = ("_parameters", "_buffers", "_modules")
SHADOWED = frozenset((
    "add_submodule", "code", "delete_all_unused_submodules", "delete_submodule", "graph", "meta",
    "print_readable", "recompile", "to_folder",
))  # fmt: skip
"""A `GraphModule`'s own attributes, which hide a model's members of the same names."""


def member(owner: Any, name: str) -> Any:
    if name in SHADOWED and isinstance(owner, Module):
        for table in TABLES:
            if name in vars(owner)[table]:
                return vars(owner)[table][name]
    return getattr(owner, name)


def fetch(root: Any, path: str) -> Any:
    for name in path.split("."):
        root = member(root, name)
    return root


def exists(root: Any, path: str) -> bool:
    try:
        fetch(root, path)
    except AttributeError:
        return False
    return True


def store(owner: Module, name: str, value: Any) -> None:
    """Set one member. A tensor that is no parameter becomes a buffer, so that `to` converts it."""
    kinds = zip((Parameter, Tensor, Module), TABLES, strict=True)
    if (table := next((table for kind, table in kinds if isinstance(value, kind)), None)) is None:
        setattr(owner, name, value)
        return
    for other in TABLES:
        if other != table:
            vars(owner)[other].pop(name, None)
    if name not in SHADOWED:
        vars(owner).pop(name, None)
    vars(owner)[table][name] = value


def assign(root: Module, path: str, value: Any) -> None:
    """Set the member at a path, with empty modules for the parents that are missing."""
    *parents, name = path.split(".")
    for parent in parents:
        if root._modules.get(parent) is None:
            store(root, parent, Module())
        root = root._modules[parent]
    store(root, name, value)


def copy_attribute(from_module: Module, to_module: Module, target: str) -> None:
    """Give one module the member that another has at a path."""
    try:
        value = fetch(from_module, target)
    except AttributeError as error:
        raise AttributeError(f"the graph refers to {target!r}, which the root lacks") from error
    parents = target.split(".")[:-1]
    for depth in range(1, len(parents) + 1):
        path = ".".join(parents[:depth])
        if exists(to_module, path) and fetch(to_module, path) is fetch(from_module, path):
            return  # It came with a parent, which must not be changed.
    assign(to_module, target, value)
