"""How a saved program's arguments and results are nested.

A file only names a container's class. The class is used if this process has registered it under
that name. Otherwise a `Record` or a tuple takes its place, and nothing is imported.
"""

from __future__ import annotations

import functools
import json
import operator
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rillflow._core.pytree import SUPPORTED_NODES, TreeSpec, is_namedtuple_class, tree_structure
from rillflow._core.spec import Size
from rillflow.export._saved import data
from rillflow.export._saved.data import Unsavable, expect
from rillflow.serialization._format import Damaged
from rillflow.utils._pytree import _SERIALIZED

_SEQUENCES = {"tuple": tuple, "list": list, "size": Size}
_DICTS = {"dict": dict, "ordered_dict": OrderedDict}
_KINDS = {cls: kind for kind, cls in (_SEQUENCES | _DICTS).items()}


class Record(OrderedDict[Any, Any]):
    """A container whose class is not at hand. It gives items by key, attribute or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"this record has no {name!r}, only {list(self)}")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        is_position = isinstance(key, slice) or (isinstance(key, int) and key not in self)
        return self.to_tuple()[key] if is_position else super().__getitem__(key)

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


class _NamedTuple(tuple[Any, ...]):
    """`collections.namedtuple` would evaluate source text that holds the file's names."""

    _fields: tuple[str, ...] = ()

    def __new__(cls, *items: Any) -> Any:
        return super().__new__(cls, items)

    def __repr__(self) -> str:
        parts = ", ".join(f"{name}={x!r}" for name, x in self._asdict().items())
        return f"{type(self).__name__}({parts})"

    def __reduce__(self) -> tuple[Any, ...]:
        return named_tuple, (type(self).__name__, self._fields, tuple(self))

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))


@functools.lru_cache(maxsize=256)
def _named_tuple_class(name: str, fields: tuple[str, ...]) -> Any:
    members = {x: property(operator.itemgetter(i)) for i, x in enumerate(fields) if x[:1] != "_"}
    return type(name, (_NamedTuple,), {**members, "_fields": fields})


def named_tuple(name: str, fields: Sequence[str], items: Sequence[Any]) -> Any:
    return _named_tuple_class(name, tuple(fields))(*items)


@dataclass(repr=False)
class _Foreign(TreeSpec):
    """A named tuple, or a library's container. `context` is what the file says of it."""

    def __repr__(self) -> str:
        return f"{self.context['name']}({self.context['keys']}, {self.children()})"

    def _registered(self) -> Any:
        name = self.context["name"] if self.context.get("context") is not None else None
        found = (cls for cls, known in _SERIALIZED.items() if known.name == name)
        return next((x for x in found if x.__module__ not in ("builtins", "collections")), None)

    def _fill(self, leaves: Iterator[Any]) -> Any:
        children, stored = [child._fill(leaves) for child in self.children_specs], self.context
        if stored["kind"] == "named_tuple":
            return named_tuple(stored["name"], stored["keys"], children)
        if cls := self._registered():
            context = _SERIALIZED[cls].load(json.loads(stored["context"]))
            return SUPPORTED_NODES[cls].unflatten_fn(children, context)
        keys = stored["keys"]
        return tuple(children) if keys is None else Record(zip(keys, children, strict=True))

    def flatten_up_to(self, tree: Any) -> list[Any]:
        keys, children = self.context["keys"], None
        if type(tree) is self._registered():
            found, context = SUPPORTED_NODES[type(tree)].flatten_fn(tree)
            children = (
                list(found) if _dumped(type(tree), context) == self.context["context"] else None
            )
        elif isinstance(tree, Mapping) and keys is not None and tree.keys() == set(keys):
            children = [tree[key] for key in keys]
        elif isinstance(tree, tuple | list):
            is_alike = list(getattr(tree, "_fields", keys or ())) == (keys or [])
            children = list(tree) if is_alike else None
        if children is None or len(children) != self.num_children:
            raise ValueError(f"a tree must have the structure {self}, got {tree_structure(tree)}")
        pairs = zip(self.children_specs, children, strict=True)
        return [part for spec, child in pairs for part in spec.flatten_up_to(child)]


def _dumped(cls: type, context: Any) -> str | None:
    if cls not in _SERIALIZED or cls.__module__ == "collections":
        return None
    try:
        return json.dumps(_SERIALIZED[cls].dump(context))
    except (TypeError, ValueError):
        return None


def encode(tree: TreeSpec) -> Any:
    if (cls := tree.type) is None:
        return None
    described = {"children": list(map(encode, tree.children_specs))}
    if isinstance(tree, _Foreign):
        return tree.context | described
    if cls in _KINDS:
        keys = data.encode(tuple(tree.context)) if issubclass(cls, dict) else None
        return {"kind": _KINDS[cls], "keys": keys} | described
    if is_namedtuple_class(cls):
        return {"kind": "named_tuple", "name": cls.__name__, "keys": list(cls._fields)} | described
    options = [tree.context, *(tree.context if type(tree.context) in (list, tuple) else ())]
    lists = (list(x) for x in options if type(x) in (list, tuple) and len(x) == tree.num_children)
    keys = next((x for x in lists if all(type(key) in (str, int) for key in x)), None)
    if keys is None and issubclass(cls, Mapping):
        raise Unsavable(f"the keys of a {cls.__name__} must be strings or integers to be saved")
    name = _SERIALIZED[cls].name if cls in _SERIALIZED else cls.__name__
    context = _dumped(cls, tree.context)
    return {"kind": "object", "name": name, "keys": keys, "context": context} | described


def decode(stored: Any) -> TreeSpec:
    if stored is None:
        return TreeSpec()
    children = tuple(map(decode, expect(stored["children"], list, "a container's children")))
    if (kind := stored["kind"]) in _SEQUENCES:
        return TreeSpec(_SEQUENCES[kind], None, children)
    keys = stored["keys"]
    if keys is not None or kind != "object":
        keys = list(data.decode(expect(keys, list, "a container's keys"), {}))
        if not len(set(keys)) == len(keys) == len(children):
            raise Damaged("a container must have one key for each child")
    if kind in _DICTS:
        return TreeSpec(_DICTS[kind], keys, children)
    context = {"kind": kind, "name": expect(stored["name"], str, "a class's name"), "keys": keys}
    if kind == "named_tuple":
        named_tuple(context["name"], data.names(keys, "a named tuple's fields"), ())
    elif kind != "object":
        raise Damaged(f"there is no kind of container {kind!r:.40}")
    elif (text := stored["context"]) is not None:
        json.loads(expect(text, str, "a container's context"))
        context["context"] = text
    return _Foreign(Record, context, children)
