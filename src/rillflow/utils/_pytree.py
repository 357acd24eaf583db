"""Pytrees, with PyTorch's interface: values nested in containers, as leaves and a structure.

Tuples, named tuples, lists, dicts, `OrderedDict`, `defaultdict`, `deque` and `Size` are containers.
Any other type is a leaf until it is registered. `func`, `nn.Graph`, export and
`DistributedDataParallel` look inside the registered types too.

>>> from rillflow.utils._pytree import tree_map
>>> tree_map(lambda x: x + 1, {"a": 1, "b": [2, 3]})
{'a': 2, 'b': [3, 4]}
"""

from __future__ import annotations

import dataclasses
import importlib
import json
from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from rillflow._core import pytree
from rillflow._core.pytree import SUPPORTED_NODES as SUPPORTED_NODES
from rillflow._core.pytree import IsLeaf, is_namedtuple_class
from rillflow._core.pytree import NodeDef as NodeDef
from rillflow._core.pytree import TreeSpec as TreeSpec
from rillflow._core.pytree import tree_unflatten as tree_unflatten
from rillflow._core.spec import Size

PyTree: TypeAlias = Any
Context: TypeAlias = Any
KeyEntry: TypeAlias = Any
KeyPath: TypeAlias = tuple[KeyEntry, ...]
FlattenFunc: TypeAlias = Callable[[PyTree], tuple[list[Any], Context]]
UnflattenFunc: TypeAlias = Callable[[Iterable[Any], Context], PyTree]
PyTreeSpec: TypeAlias = TreeSpec
_Function: TypeAlias = Callable[..., Any]

# Libraries register their own kinds of dict with these.
_dict_flatten, _dict_unflatten = pytree.dict_flatten, pytree.dict_unflatten


def _dict_flatten_with_keys(d: dict[Any, Any]) -> tuple[list[tuple[KeyEntry, Any]], Context]:
    return [(MappingKey(key), value) for key, value in d.items()], list(d)


class _Serialized(NamedTuple):
    """How `treespec_dumps` writes a type and its context."""

    name: str
    dump: _Function = json.dumps
    load: _Function = json.loads


def _dump_defaultdict(context: Context) -> dict[str, Any]:
    factory, keys = context
    return {
        "default_factory_module": factory.__module__,
        "default_factory_name": factory.__qualname__,
        "dict_context": keys,
    }


def _load_defaultdict(stored: dict[str, Any]) -> Context:
    module = importlib.import_module(stored["default_factory_module"])
    return [getattr(module, stored["default_factory_name"]), stored["dict_context"]]


_SERIALIZED: dict[type, _Serialized] = {
    cls: _Serialized(f"{cls.__module__}.{cls.__name__}")
    for cls in (tuple, list, dict, OrderedDict, deque)
}
_SERIALIZED[defaultdict] = _Serialized(
    "collections.defaultdict", _dump_defaultdict, _load_defaultdict
)


def register_pytree_node(
    cls: type,
    flatten_fn: FlattenFunc,
    unflatten_fn: UnflattenFunc,
    *,
    serialized_type_name: str | None = None,
    to_dumpable_context: _Function | None = None,
    from_dumpable_context: _Function | None = None,
    flatten_with_keys_fn: _Function | None = None,
) -> None:
    """Make a type a container.

    `flatten_fn(node)` gives the children and a context, and `unflatten_fn(children, context)`
    rebuilds the node. Key paths need `flatten_with_keys_fn`, whose children are pairs of a key and
    a value. The other keywords serve `treespec_dumps` and `treespec_loads`.
    """
    if cls in SUPPORTED_NODES:
        raise ValueError(f"register_pytree_node: {cls.__name__} is registered already")
    if (to_dumpable_context is None) != (from_dumpable_context is None):
        raise ValueError(
            "register_pytree_node: to_dumpable_context and from_dumpable_context come together"
        )
    SUPPORTED_NODES[cls] = NodeDef(cls, flatten_fn, unflatten_fn, flatten_with_keys_fn)
    if serialized_type_name is not None:
        dump, load = to_dumpable_context or json.dumps, from_dumpable_context or json.loads
        _SERIALIZED[cls] = _Serialized(serialized_type_name, dump, load)


def _deregister_pytree_node(cls: type) -> None:
    del SUPPORTED_NODES[cls]
    _SERIALIZED.pop(cls, None)


def _register_pytree_node(cls: type, *functions: _Function, **options: Any) -> None:
    """The older spelling, which replaces an earlier registration."""
    SUPPORTED_NODES.pop(cls, None)
    register_pytree_node(cls, *functions, **options)


def register_dataclass(
    cls: type,
    *,
    field_names: list[str] | None = None,
    drop_field_names: list[str] | None = None,
    serialized_type_name: str | None = None,
) -> None:
    """Make a dataclass a container of its fields, apart from those that are None or dropped.

    Any other class needs `field_names`, which its constructor must take as keywords.
    """
    if field_names is None:
        if not dataclasses.is_dataclass(cls):
            raise ValueError(f"register_dataclass: {cls.__name__} is no dataclass; name its fields")
        field_names = [field.name for field in dataclasses.fields(cls) if field.init]
    names = [name for name in field_names if name not in (drop_field_names or ())]

    def flatten(node: Any) -> tuple[list[Any], Context]:
        given = {name: value for name in names if (value := getattr(node, name)) is not None}
        return list(given.values()), [list(given), [name for name in names if name not in given]]

    def unflatten(values: Iterable[Any], context: Context) -> Any:
        return cls(**_dict_unflatten(values, context[0]), **dict.fromkeys(context[1]))

    def flatten_with_keys(node: Any) -> tuple[list[tuple[KeyEntry, Any]], Context]:
        values, context = flatten(node)
        return list(zip(map(GetAttrKey, context[0]), values, strict=True)), context

    _register_pytree_node(
        cls,
        flatten,
        unflatten,
        serialized_type_name=serialized_type_name,
        flatten_with_keys_fn=flatten_with_keys,
    )


def is_namedtuple_instance(obj: object) -> bool:
    return is_namedtuple_class(type(obj))


def is_namedtuple(obj: object) -> bool:
    """Whether a value is a named tuple, or a class of them."""
    return is_namedtuple_class(obj) or is_namedtuple_instance(obj)


# Libraries that flatten trees themselves look every named tuple up under this one key.
_NAMED_TUPLE: Any = namedtuple
SUPPORTED_NODES[_NAMED_TUPLE] = NodeDef(
    _NAMED_TUPLE, lambda node: (list(node), type(node)), lambda items, cls: cls(*items)
)


def _get_node_type(tree: PyTree) -> Any:
    """A container's key in `SUPPORTED_NODES`."""
    is_derived = type(tree) not in SUPPORTED_NODES and is_namedtuple_instance(tree)
    return _NAMED_TUPLE if is_derived else type(tree)


class _LeafSpecType(type):
    def __call__(cls) -> TreeSpec:
        return TreeSpec()

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, TreeSpec) and instance.is_leaf()


class LeafSpec(metaclass=_LeafSpecType):
    """Makes the structure of a leaf, and recognises one in `isinstance`."""


def tree_is_leaf(tree: PyTree, is_leaf: IsLeaf = None) -> bool:
    """Whether a value is no container, or `is_leaf` says to take it whole."""
    if is_leaf is not None and is_leaf(tree):
        return True
    return type(tree) not in SUPPORTED_NODES and not is_namedtuple_instance(tree)


def tree_flatten(tree: PyTree, is_leaf: IsLeaf = None) -> tuple[list[Any], TreeSpec]:
    """The leaves, from left to right, and the structure."""
    return pytree.tree_flatten(tree, lambda part: tree_is_leaf(part, is_leaf))


def tree_leaves(tree: PyTree, is_leaf: IsLeaf = None) -> list[Any]:
    return tree_flatten(tree, is_leaf)[0]


def tree_iter(tree: PyTree, is_leaf: IsLeaf = None) -> Iterator[Any]:
    return iter(tree_leaves(tree, is_leaf))


def arg_tree_leaves(*args: PyTree, **kwargs: PyTree) -> list[Any]:
    return tree_leaves((args, kwargs))


def tree_structure(tree: PyTree, is_leaf: IsLeaf = None) -> TreeSpec:
    return tree_flatten(tree, is_leaf)[1]


def treespec_leaf() -> TreeSpec:
    return TreeSpec()


def tree_map(func: _Function, tree: PyTree, *rests: PyTree, is_leaf: IsLeaf = None) -> PyTree:
    """A tree of the results of `func` on each leaf, and on the parts of `rests` at its place."""
    leaves, spec = tree_flatten(tree, is_leaf)
    return spec.unflatten(map(func, leaves, *map(spec.flatten_up_to, rests)))


def tree_map_(func: _Function, tree: PyTree, *rests: PyTree, is_leaf: IsLeaf = None) -> PyTree:
    """`tree_map` for its effects. It returns `tree` itself."""
    leaves, spec = tree_flatten(tree, is_leaf)
    for parts in zip(leaves, *map(spec.flatten_up_to, rests), strict=True):
        func(*parts)
    return tree


def _selector(kind: Any) -> Callable[[Any], bool]:
    is_test = callable(kind) and not isinstance(kind, type)
    return kind if is_test else lambda leaf: isinstance(leaf, kind)


def map_only(kind: Any, /) -> Callable[[_Function], _Function]:
    """A decorator: the function applies only to values of some types, or that pass a test."""
    chosen = _selector(kind)
    return lambda func: lambda leaf: func(leaf) if chosen(leaf) else leaf


def tree_map_only(kind: Any, /, func: _Function, tree: PyTree, is_leaf: IsLeaf = None) -> PyTree:
    """`tree_map` on the leaves that are of some types, or that pass a test."""
    return tree_map(map_only(kind)(func), tree, is_leaf=is_leaf)


def tree_map_only_(kind: Any, /, func: _Function, tree: PyTree, is_leaf: IsLeaf = None) -> PyTree:
    return tree_map_(map_only(kind)(func), tree, is_leaf=is_leaf)


def tree_all(pred: _Function, tree: PyTree, is_leaf: IsLeaf = None) -> bool:
    return all(map(pred, tree_iter(tree, is_leaf)))


def tree_any(pred: _Function, tree: PyTree, is_leaf: IsLeaf = None) -> bool:
    return any(map(pred, tree_iter(tree, is_leaf)))


def tree_all_only(kind: Any, /, pred: _Function, tree: PyTree, is_leaf: IsLeaf = None) -> bool:
    return all(map(pred, filter(_selector(kind), tree_iter(tree, is_leaf))))


def tree_any_only(kind: Any, /, pred: _Function, tree: PyTree, is_leaf: IsLeaf = None) -> bool:
    return any(map(pred, filter(_selector(kind), tree_iter(tree, is_leaf))))


@dataclasses.dataclass(frozen=True)
class SequenceKey:
    idx: int

    def __str__(self) -> str:
        return f"[{self.idx}]"

    def get(self, sequence: Any) -> Any:
        return sequence[self.idx]


@dataclasses.dataclass(frozen=True)
class MappingKey:
    key: Any

    def __str__(self) -> str:
        return f"[{self.key!r}]"

    def get(self, mapping: Any) -> Any:
        return mapping[self.key]


@dataclasses.dataclass(frozen=True)
class GetAttrKey:
    name: str

    def __str__(self) -> str:
        return f".{self.name}"

    def get(self, obj: Any) -> Any:
        return getattr(obj, self.name)


def _keyed_children(tree: PyTree) -> Iterable[tuple[KeyEntry, Any]]:
    cls = type(tree)
    if (node := SUPPORTED_NODES.get(cls)) is None:
        return zip(map(GetAttrKey, tree._fields), tree, strict=True)
    if node.flatten_with_keys_fn is not None:
        return node.flatten_with_keys_fn(tree)[0]
    if cls in (dict, OrderedDict, defaultdict):
        return _dict_flatten_with_keys(tree)[0]
    if cls in (tuple, list, deque, Size):
        return [(SequenceKey(i), child) for i, child in enumerate(tree)]
    raise ValueError(f"key paths need {cls.__name__} to be registered with a flatten_with_keys_fn")


def tree_leaves_with_path(tree: PyTree, is_leaf: IsLeaf = None) -> list[tuple[KeyPath, Any]]:
    """Each leaf, after the keys that lead to it."""
    if tree_is_leaf(tree, is_leaf):
        return [((), tree)]
    return [
        ((key, *path), leaf)
        for key, child in _keyed_children(tree)
        for path, leaf in tree_leaves_with_path(child, is_leaf)
    ]


def tree_flatten_with_path(
    tree: PyTree, is_leaf: IsLeaf = None
) -> tuple[list[tuple[KeyPath, Any]], TreeSpec]:
    return tree_leaves_with_path(tree, is_leaf), tree_structure(tree, is_leaf)


def tree_map_with_path(
    func: _Function, tree: PyTree, *rests: PyTree, is_leaf: IsLeaf = None
) -> PyTree:
    """`tree_map`, where `func` takes the leaf's key path first."""
    paths = (path for path, _ in tree_leaves_with_path(tree, is_leaf))
    return tree_map(lambda *parts: func(next(paths), *parts), tree, *rests, is_leaf=is_leaf)


def keystr(kp: KeyPath) -> str:
    """A key path as Python would spell it, such as `['a'][0].x`."""
    return "".join(map(str, kp))


def key_get(obj: Any, kp: KeyPath) -> Any:
    """The part of a tree that a key path leads to."""
    for key in kp:
        obj = key.get(obj)
    return obj


def treespec_dumps(treespec: TreeSpec, protocol: int | None = None) -> str:
    """A structure as JSON. Each of its registered types needs a `serialized_type_name`."""

    def dumped(spec: TreeSpec) -> dict[str, Any]:
        if spec.is_leaf():
            return {"type": None, "context": None, "children_spec": []}
        if (form := _SERIALIZED.get(spec.type)) is None:
            raise NotImplementedError(
                f"treespec_dumps: {spec.type.__name__} has no serialized_type_name"
            )
        children = list(map(dumped, spec.children_specs))
        return {"type": form.name, "context": form.dump(spec.context), "children_spec": children}

    if protocol not in (None, 1):
        raise ValueError(f"treespec_dumps: protocol must be 1, got {protocol}")
    return json.dumps((1, dumped(treespec)))


def treespec_loads(serialized: str) -> TreeSpec:
    """The inverse of `treespec_dumps`."""
    types = {form.name: cls for cls, form in _SERIALIZED.items()}

    def loaded(stored: dict[str, Any]) -> TreeSpec:
        if stored["type"] is None:
            return TreeSpec()
        if (cls := types.get(stored["type"])) is None:
            raise NotImplementedError(f"treespec_loads: {stored['type']} is not registered")
        context = _SERIALIZED[cls].load(stored["context"])
        return TreeSpec(cls, context, tuple(map(loaded, stored["children_spec"])))

    protocol, stored = json.loads(serialized)
    if protocol != 1:
        raise ValueError(f"treespec_loads: the protocol must be 1, got {protocol}")
    return loaded(stored)
