"""Nested containers as leaves and a structure, with a registry of the types that are containers."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from rillflow._core.spec import Size

_IsLeaf = Callable[[Any], bool] | None


class NodeDef(NamedTuple):
    flatten_fn: Callable[[Any], tuple[Iterable[Any], Any]]
    unflatten_fn: Callable[[list[Any], Any], Any]


def _dict_flatten(node: dict) -> tuple[list[Any], list[Any]]:
    return list(node.values()), list(node)


def _dict_unflatten(values: Iterable[Any], context: list[Any]) -> dict:
    return dict(zip(context, values, strict=True))


_DICTS = dict, OrderedDict, defaultdict
_NAMED_TUPLE = NodeDef(lambda node: (node, type(node)), lambda items, kind: kind(*items))
SUPPORTED_NODES: dict[type, NodeDef] = {
    tuple: NodeDef(lambda node: (node, None), lambda items, _: tuple(items)),
    list: NodeDef(lambda node: (node, None), lambda items, _: items),
    Size: NodeDef(lambda node: (node, None), lambda items, _: tuple(items)),
    deque: NodeDef(lambda node: (node, node.maxlen), deque),
    dict: NodeDef(_dict_flatten, _dict_unflatten),
    OrderedDict: NodeDef(_dict_flatten, lambda *parts: OrderedDict(_dict_unflatten(*parts))),
    defaultdict: NodeDef(
        lambda node: (node.values(), (node.default_factory, list(node))),
        lambda items, context: defaultdict(context[0], _dict_unflatten(items, context[1])),
    ),
}


def register_pytree_node(cls: type, flatten_fn: Any, unflatten_fn: Any, **for_export: Any) -> None:
    SUPPORTED_NODES[cls] = NodeDef(flatten_fn, unflatten_fn)


def _node(kind: type) -> NodeDef | None:
    is_named = issubclass(kind, tuple) and hasattr(kind, "_fields")
    return SUPPORTED_NODES.get(kind, _NAMED_TUPLE if is_named else None)


@dataclass(frozen=True)
class TreeSpec:
    """A tree without its leaves. A leaf's place has no type."""

    type: Any = None
    context: Any = None
    children_specs: tuple[TreeSpec, ...] = ()

    @property
    def num_leaves(self) -> int:
        return sum(child.num_leaves for child in self.children_specs) if self.type else 1

    @property
    def num_children(self) -> int:
        return len(self.children_specs)

    def is_leaf(self) -> bool:
        return self.type is None

    def __hash__(self) -> int:
        return hash((self.type, self.children_specs))  # A context may be a list.

    def flatten_up_to(self, tree: Any) -> list[Any]:
        """The parts of a tree that are where this structure has leaves. Dicts match by key."""
        if not (node := self.type and _node(self.type)):
            return [tree]
        if self.type in _DICTS and type(tree) in _DICTS:
            keys = self.context[1] if self.type is defaultdict else self.context
            fits = tree.keys() == set(keys)
            children = [tree[key] for key in keys if fits]
        elif fits := type(tree) is self.type:
            found, context = node.flatten_fn(tree)
            children = list(found)
            fits = len(children) == self.num_children and (
                context == self.context or self.type is deque
            )
        if not fits:
            raise ValueError("tree_map: the trees must have the structure of the first")
        pairs = zip(self.children_specs, children, strict=True)
        return [part for spec, child in pairs for part in spec.flatten_up_to(child)]

    def _fill(self, leaves: Iterator[Any]) -> Any:
        if not (node := self.type and _node(self.type)):
            return next(leaves)
        return node.unflatten_fn([c._fill(leaves) for c in self.children_specs], self.context)


def tree_flatten(tree: Any, is_leaf: _IsLeaf = None) -> tuple[list[Any], TreeSpec]:
    if (node := _node(type(tree))) is None or (is_leaf and is_leaf(tree)):
        return [tree], TreeSpec()
    children, context = node.flatten_fn(tree)
    parts = [tree_flatten(child, is_leaf) for child in children]
    spec = TreeSpec(type(tree), context, tuple(spec for _, spec in parts))
    return [leaf for leaves, _ in parts for leaf in leaves], spec


def tree_unflatten(leaves: Iterable[Any], treespec: TreeSpec) -> Any:
    if len(leaves := list(leaves)) != treespec.num_leaves:
        raise ValueError(f"tree_unflatten: needs {treespec.num_leaves} leaves, got {len(leaves)}")
    return treespec._fill(iter(leaves))


def tree_leaves(tree: Any, is_leaf: _IsLeaf = None) -> list[Any]:
    return tree_flatten(tree, is_leaf)[0]


def tree_map(func: Callable[..., Any], tree: Any, *rests: Any, is_leaf: _IsLeaf = None) -> Any:
    leaves, spec = tree_flatten(tree, is_leaf)
    return tree_unflatten(map(func, leaves, *map(spec.flatten_up_to, rests)), spec)


def tree_map_only(kind: Any, func: Callable[..., Any], tree: Any, is_leaf: _IsLeaf = None) -> Any:
    """`tree_map` on the leaves that are of a type, or that pass a test."""
    is_test = callable(kind) and not isinstance(kind, type)
    chosen = kind if is_test else lambda leaf: isinstance(leaf, kind)
    return tree_map(lambda leaf: func(leaf) if chosen(leaf) else leaf, tree, is_leaf=is_leaf)
