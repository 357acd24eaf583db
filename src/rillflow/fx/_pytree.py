"""Flattening a value by a structure that is known already."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rillflow._core.pytree import TreeSpec

_Flatten = Callable[[Any, TreeSpec], list[Any]]
SUPPORTED_NODES: dict[type, _Flatten] = {}


def register_pytree_flatten_spec(
    cls: type, flatten_fn_spec: _Flatten, flatten_fn_exact_match_spec: Any = None
) -> None:
    """Give a container a way of its own to list the children that a structure expects.

    The last argument is for exact matching, which nothing here asks for.
    """
    SUPPORTED_NODES[cls] = flatten_fn_spec


def tree_flatten_spec(pytree: Any, spec: TreeSpec) -> list[Any]:
    """The parts of a tree that are where a structure has leaves."""
    if spec.is_leaf():
        return [pytree]
    if spec.type in SUPPORTED_NODES:
        children = SUPPORTED_NODES[spec.type](pytree, spec)
    else:
        if spec.type in (list, tuple) and isinstance(pytree, list | tuple):
            pytree = spec.type(pytree)
        top = TreeSpec(spec.type, spec.context, (TreeSpec(),) * spec.num_children)
        children = top.flatten_up_to(pytree)
    pairs = zip(children, spec.children_specs, strict=True)
    return [leaf for child, inner in pairs for leaf in tree_flatten_spec(child, inner)]
