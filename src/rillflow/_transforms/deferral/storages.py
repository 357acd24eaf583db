"""The classes that a storage has while deferred kernels use it.

Whoever reaches for its memory, in any thread, flushes the queue first. So no other code needs to
know that kernels can be late. A flush makes it a plain `Storage` again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from rillflow._core.spec import Spec
from rillflow._core.storage import PrivateLayout, Storage, locked_midway

_ARRAY: Any = vars(Storage)["array"]


class _Trap(Storage):
    __slots__ = ()

    flush: ClassVar[Callable[[str], None]]

    def _settle(self) -> None:
        with locked_midway():
            _Trap.flush("a value is needed")

    @property
    def array(self) -> np.ndarray:
        self._settle()
        if type(self) in (Pending, Lost):
            raise RuntimeError("the tensor has no values, since the code that computes them failed")
        return _ARRAY.__get__(self)

    @array.setter
    def array(self, array: np.ndarray) -> None:
        _ARRAY.__set__(self, array)

    @property
    def is_private(self) -> bool:
        self.array  # noqa: B018
        return vars(Storage)["is_private"].fget(self)

    def admit(self, spec: Spec, offset: int) -> None:
        """A graph can take any view of any layout."""

    def rewrite(self) -> None:
        self.array  # noqa: B018
        Storage.rewrite(self)


class Pending(_Trap):
    """The result of a deferred kernel. `number` says which, and lies where its array will."""

    __slots__ = ()
    number = _ARRAY

    def fill(self, array: np.ndarray) -> None:
        """Become a plain storage. No other thread runs between the assignments."""
        spec = self.spec
        layout = None if array.strides == spec.byte_strides else PrivateLayout(spec, array.strides)
        self.number, self.layout, self.__class__ = array, layout, Storage  # type: ignore[assignment]


class Claimed(_Trap):
    """Existing memory that a deferred kernel reads or writes."""

    __slots__ = ()
    held = _ARRAY


class Lost(_Trap):
    """A result whose stretch failed, as for lack of memory."""

    __slots__ = ()


def untrapped(storage: Storage) -> Storage:
    """The memory of a claimed storage, for a kernel that only reads it."""
    return Storage(_ARRAY.__get__(storage), storage.spec)


def on_access(flush: Callable[[str], None]) -> None:
    _Trap.flush = flush
