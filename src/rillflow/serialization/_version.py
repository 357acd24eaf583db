"""The class of `torch.__version__`, which checkpoints often hold."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from typing import Any


def release(version: object) -> tuple[int, ...] | None:
    """The leading numbers of a version, without the zeros at their end; None if there are none."""
    text = ".".join(map(str, version)) if isinstance(version, tuple | list) else str(version)
    if not (numbers := re.match(r"\d+(\.\d+)*", text)):
        return None
    return tuple(map(int, re.sub(r"(\.0+)+$", "", numbers[0]).split(".")))


def _by_release(compare: Callable[[Any, Any], bool]) -> Callable[[str, object], bool]:
    def method(self: str, other: object) -> bool:
        theirs = release(other)
        return compare(str(self), other) if theirs is None else compare(release(self), theirs)

    return method


class Version(str):
    """A string that is ordered by its numbers, so that 2.13 comes after "2.8" and (2, 8)."""

    __lt__, __le__ = _by_release(operator.lt), _by_release(operator.le)
    __gt__, __ge__ = _by_release(operator.gt), _by_release(operator.ge)
    __eq__, __ne__ = _by_release(operator.eq), _by_release(operator.ne)
    __hash__ = str.__hash__

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)  # Checkpoints that note the version must load anywhere.
