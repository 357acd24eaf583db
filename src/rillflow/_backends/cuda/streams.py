"""A queue of work on one GPU, with the memory and the libraries' handles that belong to it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from rillflow._backends.cuda.memory import Pool, Usage

T = TypeVar("T")


class Stream:
    """`native` is CuPy's stream, and `handle` the driver's."""

    def __init__(self, native: Any, usage: Usage) -> None:
        self.native, self.handle, self.gpu = native, native.ptr, usage.gpu
        self.pool = Pool(usage)
        self._resources: dict[Any, Any] = {}

    def resource(self, create: Callable[[Stream], T]) -> T:
        """What `create(stream)` gave at its first call, such as a library's handle."""
        if (made := self._resources.get(create)) is None:
            made = self._resources.setdefault(create, create(self))
        return made
