"""Pytrees: values nested in containers, as a list of leaves and a structure.

The containers are the registered types, named tuples, and subclasses of dict, list and tuple.
`utils._pytree` is the public interface. As in PyTorch, it takes those subclasses for leaves.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from rillflow._core.spec import Size

IsLeaf: TypeAlias = Callable[[Any], bool] | None


class NodeDef(NamedTuple):
    """How a container splits into its children and a context, and how it is rebuilt from them."""

    type: Any
    flatten_fn: Callable[[Any], tuple[Iterable[Any], Any]]
    unflatten_fn: Callable[[list[Any], Any], Any]
    flatten_with_keys_fn: Callable[[Any], tuple[Iterable[tuple[Any, Any]], Any]] | None = None


def _sequence_flatten(node: Any) -> tuple[list[Any], None]:
    return list(node), None


def dict_flatten(node: dict[Any, Any]) -> tuple[list[Any], list[Any]]:
    return list(node.values()), list(node)


def dict_unflatten(values: Iterable[Any], context: list[Any]) -> dict[Any, Any]:
    return dict(zip(context, values, strict=True))


def _size_unflatten(items: list[Any], context: None) -> tuple[Any, ...]:
    return Size(items) if all(type(x) is int for x in items) else tuple(items)


def _derived_node(cls: type[Any]) -> NodeDef | None:
    if issubclass(cls, dict):
        make = dict if issubclass(cls, defaultdict) else cls
        return NodeDef(cls, dict_flatten, lambda values, keys: make(dict_unflatten(values, keys)))
    if is_namedtuple_class(cls):
        return NodeDef(cls, lambda node: (list(node), cls), lambda items, _: cls(*items))
    if issubclass(cls, tuple | list):
        return NodeDef(cls, _sequence_flatten, lambda items, _: cls(items))
    return None


def is_namedtuple_class(cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields")


SUPPORTED_NODES: dict[Any, NodeDef] = {
    node.type: node
    for node in (
        *filter(None, map(_derived_node, (tuple, list, OrderedDict))),
        NodeDef(dict, dict_flatten, dict_unflatten),
        NodeDef(Size, _sequence_flatten, _size_unflatten),
        NodeDef(deque, lambda node: (list(node), node.maxlen), deque),
        NodeDef(
            defaultdict,
            lambda node: (list(node.values()), [node.default_factory, list(node)]),
            lambda values, context: defaultdict(context[0], dict_unflatten(values, context[1])),
        ),
    )
}
_DICTS = dict, OrderedDict, defaultdict
_BUILT_IN = dict, tuple, list


def node_of(cls: type) -> NodeDef | None:
    """How a type is a container, or None for a leaf's type."""
    return SUPPORTED_NODES.get(cls) or (_derived_node(cls) if issubclass(cls, _BUILT_IN) else None)


@dataclass(unsafe_hash=True, repr=False)
class TreeSpec:
    """A tree without its leaves. A leaf's spec has no type."""

    type: Any = None
    context: Any = field(default=None, hash=False)  # It may be a list.
    children_specs: tuple[TreeSpec, ...] = ()
    _metadata: Any = field(default=None, compare=False)
    """The versions of a state dict's layers."""

    def __post_init__(self) -> None:
        self.children_specs = tuple(self.children_specs)

    def __repr__(self) -> str:
        if self.type is None:
            return "*"
        return f"TreeSpec({self.type.__name__}, {self.context}, {self.children()})"

    @property
    def num_leaves(self) -> int:
        return sum([child.num_leaves for child in self.children_specs]) if self.type else 1

    @property
    def num_nodes(self) -> int:
        return 1 + sum(child.num_nodes for child in self.children_specs)

    @property
    def num_children(self) -> int:
        return len(self.children_specs)

    def is_leaf(self) -> bool:
        return self.type is None

    def children(self) -> list[TreeSpec]:
        return list(self.children_specs)

    def child(self, index: int) -> TreeSpec:
        return self.children_specs[index]

    def flatten_up_to(self, tree: Any) -> list[Any]:
        """The parts of a tree that are where this structure has leaves. Dicts match by key."""
        if self.type is None:
            return [tree]
        if self.type in _DICTS and type(tree) in _DICTS:
            keys = self.context[1] if self.type is defaultdict else self.context
            fits = tree.keys() == set(keys)
            children = [tree[key] for key in keys if fits]
        elif fits := type(tree) is self.type:
            found, context = self._node().flatten_fn(tree)
            children = list(found)
            fits = len(children) == self.num_children and (
                context == self.context or self.type is deque
            )
        if not fits:
            raise ValueError(f"a tree must have the structure {self}, got {tree_structure(tree)}")
        pairs = zip(self.children_specs, children, strict=True)
        return [part for spec, child in pairs for part in spec.flatten_up_to(child)]

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        """The tree of this structure that has these leaves."""
        if len(leaves := list(leaves)) != self.num_leaves:
            raise ValueError(f"tree_unflatten: needs {self.num_leaves} leaves, got {len(leaves)}")
        return self._fill(iter(leaves))

    def _node(self) -> NodeDef:
        if (node := node_of(self.type)) is None:
            raise ValueError(f"{self.type.__name__} is not registered as a pytree node")
        return node

    def _fill(self, leaves: Iterator[Any]) -> Any:
        if self.type is None:
            return next(leaves)
        children = [child._fill(leaves) for child in self.children_specs]
        tree = self._node().unflatten_fn(children, self.context)
        if self._metadata is not None and hasattr(tree, "__dict__"):
            vars(tree)["_metadata"] = self._metadata
        return tree


_LEAF = TreeSpec()


def _flatten(tree: Any, is_leaf: IsLeaf, leaves: list[Any]) -> TreeSpec:
    if (is_leaf and is_leaf(tree)) or (node := node_of(type(tree))) is None:
        leaves.append(tree)
        return _LEAF
    children, context = node.flatten_fn(tree)
    specs = tuple([_flatten(child, is_leaf, leaves) for child in children])
    metadata = getattr(tree, "__dict__", {}).get("_metadata") if isinstance(tree, dict) else None
    return TreeSpec(type(tree), context, specs, metadata)


def tree_flatten(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], TreeSpec]:
    leaves: list[Any] = []
    return leaves, _flatten(tree, is_leaf, leaves)


def tree_unflatten(leaves: Iterable[Any], treespec: TreeSpec) -> Any:
    """The inverse of `tree_flatten`. The arguments may come in JAX's order too."""
    if isinstance(leaves, TreeSpec):
        leaves, treespec = treespec, leaves  # type: ignore[assignment]
    if not isinstance(treespec, TreeSpec):
        raise TypeError(f"tree_unflatten: needs a TreeSpec, not {type(treespec).__name__}")
    return treespec.unflatten(leaves)


def tree_structure(tree: Any) -> TreeSpec:
    return _flatten(tree, None, [])


def tree_leaves(tree: Any) -> list[Any]:
    if (node := node_of(type(tree))) is None:
        return [tree]
    return [leaf for child in node.flatten_fn(tree)[0] for leaf in tree_leaves(child)]


def tree_map(func: Callable[[Any], Any], tree: Any) -> Any:
    leaves, spec = tree_flatten(tree)
    return spec._fill(iter([func(leaf) for leaf in leaves]))


def broadcast_prefix(name: str, prefix: Any, tree: Any) -> list[Any]:
    """For each leaf of `tree`, the leaf of `prefix` at its place or above it.

    Dicts match by key, and other containers by position.
    """
    if (given := _children_by_key(prefix)) is None:
        return [prefix] * len(tree_leaves(tree))
    if (children := _children_by_key(tree)) is None or children.keys() != given.keys():
        outlines = [tree_map(lambda _: "*", x) for x in (tree, prefix)]
        raise _Mismatch(f"{name} must be nested like {outlines[0]}, got {outlines[1]}")
    return [x for key, child in children.items() for x in broadcast_prefix(name, given[key], child)]


def _children_by_key(tree: Any) -> dict[Any, Any] | None:
    if (node := node_of(type(tree))) is None:
        return None
    children = list(node.flatten_fn(tree)[0])
    has_keys = isinstance(tree, dict) and list(map(id, children)) == list(map(id, tree.values()))
    return dict(tree.items() if has_keys else enumerate(children))


class _Mismatch(ValueError, RuntimeError):
    """PyTorch raises either type, by function."""
