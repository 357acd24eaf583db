"""Plain data as JSON. A tuple is an array, and what JSON lacks is an object with one key."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

import numpy as np

from rillflow._core.checks import describe
from rillflow._core.device import Device
from rillflow._core.dtype import BY_NAME, DType
from rillflow._core.spec import Layout, MemoryFormat, Size
from rillflow.serialization._format import Damaged

T = TypeVar("T")
Tags: TypeAlias = Mapping[str, Callable[[Any], Any]]
"""How to read the contents under each further key."""


class Unsavable(RuntimeError):
    """The format cannot express this."""


def expect(x: Any, kind: type[T], what: str) -> T:
    if type(x) is not kind:
        raise Damaged(f"{what} must be of type {kind.__name__}, not {type(x).__name__}")
    return x


def names(x: Any, what: str) -> list[str]:
    return [expect(name, str, f"each of {what}") for name in expect(x, list, what)]


def item(table: list[T], index: Any, what: str) -> T:
    if type(index) is not int or not 0 <= index < len(table):
        raise Damaged(f"there is no {what} {index!r:.40}")
    return table[index]


def entry(table: Mapping[str, T], name: Any, what: str) -> T:
    if type(name) is not str or name not in table:
        raise Damaged(f"there is no {what} {name!r:.80}")
    return table[name]


def encode(x: Any, other: Callable[[Any], Any] = lambda x: None) -> Any:
    """`other` is asked first about all but numbers and text, and gives None to decline."""
    x = x.item() if isinstance(x, np.number | np.bool_) else x
    if x is None or type(x) in (bool, str) or (type(x) is int and abs(x) < 2**64):
        return x
    if type(x) is float:
        return x if math.isfinite(x) else {"float": repr(x)}
    if (known := other(x)) is not None:
        return known

    def every(parts: Any) -> list[Any]:
        return [encode(part, other) for part in parts]

    match x:
        case Size():
            return {"size": every(x)}
        case tuple() if type(x) is tuple:
            return every(x)
        case list():
            return {"list": every(x)}
        case dict() if type(x).__module__ in ("builtins", "collections"):
            return {"dict": every(x.items())}
        case slice():
            return {"slice": every((x.start, x.stop, x.step))}
        case complex():
            return {"complex": every((x.real, x.imag))}
        case DType():
            return {"dtype": x._name}
        case Device():
            return {"device": str(x)}
        case MemoryFormat():
            return {"memory_format": x.name}
        case Layout():
            return {"layout": x.name}
    if x is ...:
        return {"ellipsis": None}
    raise Unsavable(f"a saved program cannot hold {describe(x)}")


def decode(x: Any, tags: Tags) -> Any:
    if type(x) is list:
        return tuple([decode(part, tags) for part in x])
    if type(x) is int and abs(x) >= 2**64:
        raise Damaged("an integer has over 64 bits")
    if type(x) is not dict:
        return x
    if len(x) != 1:
        raise Damaged(f"a value must have one key, not {len(x)}")
    ((tag, contents),) = x.items()
    if tag in tags:
        return tags[tag](contents)
    return entry(_TAGS, tag, "kind of value")(decode(contents, tags))


_TAGS: Tags = {
    "float": lambda x: entry({"inf": math.inf, "-inf": -math.inf, "nan": math.nan}, x, "float"),
    "complex": lambda x: complex(*(expect(part, float, "a complex number's part") for part in x)),
    "size": lambda x: Size([expect(n, int, "a size") for n in x]),
    "list": lambda x: list(expect(x, tuple, "a list")),
    "dict": lambda x: dict(expect(x, tuple, "a dict")),
    "slice": lambda x: slice(*x),
    "ellipsis": lambda x: ...,
    "dtype": lambda x: entry(BY_NAME, x, "dtype"),
    "device": lambda x: Device(expect(x, str, "a device")),
    "memory_format": lambda x: entry(MemoryFormat.__members__, x, "memory format"),
    "layout": lambda x: entry(Layout.__members__, x, "layout"),
}
