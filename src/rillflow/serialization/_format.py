"""What the formats, and their readers and writers, have in common."""

import functools
import os
import pickle
import re
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from rillflow._core.device import Device
from rillflow._core.dtype import DType
from rillflow._tensor.constructors import TYPE_NAMES

_P = ParamSpec("_P")
_R = TypeVar("_R")

STORAGE_NAMES: dict[DType, str] = {dtype: f"{name}Storage" for dtype, name in TYPE_NAMES.items()}
"""The dtypes that have a storage class. The others are stored as bytes, and named by the tensor."""

PIECE_SIZE = 2**20
"""Values move in pieces of this many bytes, which stay in the cache for their checksum."""

HEAD_SIZE = 64
"""The number of leading bytes by which a file's format is detected."""

FORCE_SAFE = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"

Placer = Callable[[str], Device]
"""From the device that a storage was saved on to the one that it is loaded on."""

_FAILED_DOWNLOADS = {
    rb"version https://git-lfs": "a Git LFS pointer; `git lfs pull` fetches the file itself",
    rb"(\xef\xbb\xbf)?\s*<[!?a-zA-Z][ -~\s]{4}": "a web page, so its download probably failed",
}


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "y", "yes", "true")


class Damaged(Exception):
    """The file contradicts its format or itself."""


class Unreadable(Exception):
    """The file may be whole, but it is not something that we can load."""


def check_genuine(name: str, head: bytes) -> None:
    """Refuse a web page or a Git LFS pointer, as a failed download leaves."""
    for pattern, description in _FAILED_DOWNLOADS.items():
        if re.match(pattern, head):
            raise Unreadable(f"{name} is {description}")


def check_counts(name: str, counts: Any) -> tuple[int, ...]:
    """Check that sizes or offsets are ints. An equal float or bool would corrupt cached specs."""
    if not isinstance(counts, tuple | list) or any(type(n) is not int or n < 0 for n in counts):
        raise Damaged(f"{name} must be whole numbers that are not negative")
    return tuple(counts)


def f_also_called(*names: str) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Accept OneFlow's names for the argument `f`."""

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        @functools.wraps(function)
        def renaming(*arguments: _P.args, **keywords: _P.kwargs) -> _R:
            for name in names:
                if name in keywords and "f" not in keywords:
                    keywords["f"] = keywords.pop(name)
            return function(*arguments, **keywords)

        return renaming

    return decorate


def check_pickle_module(caller: str, module: Any) -> None:
    if module is not pickle:
        raise ValueError(f"{caller}: pickle_module must be Python's own pickle, got {module!r}")
