"""Weak references to tensors, whose `==` does not tell whether two are one."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any

__all__ = ["WeakIdKeyDictionary", "WeakTensorKeyDictionary"]


class WeakIdKeyDictionary(MutableMapping[Any, Any]):
    """Like `weakref.WeakKeyDictionary`, but keys are compared by identity.

    >>> notes, x = flow.utils.weak.WeakIdKeyDictionary(), flow.ones(2)
    >>> notes[x] = "ones"
    >>> x in notes, x.clone() in notes
    (True, False)
    >>> del x
    >>> len(notes)
    0
    """

    def __init__(self, dict: Any = ()) -> None:
        self._entries: MutableMapping[int, tuple[weakref.ref[Any], Any]] = {}
        self.update(dict or ())

    def __getitem__(self, key: Any) -> Any:
        if id(key) not in self._entries:
            raise KeyError(key)
        return self._entries[id(key)][1]

    def __setitem__(self, key: Any, value: Any) -> None:
        owner, number = weakref.ref(self), id(key)

        def forget(_: object) -> None:
            if (table := owner()) is not None:
                table._entries.pop(number, None)

        self._entries[number] = weakref.ref(key, forget), value

    def __delitem__(self, key: Any) -> None:
        if self._entries.pop(id(key), None) is None:
            raise KeyError(key)

    def __iter__(self) -> Iterator[Any]:
        keys = (reference() for reference, _ in list(self._entries.values()))
        return (key for key in keys if key is not None)

    def __len__(self) -> int:
        return len(self._entries)

    def copy(self) -> WeakIdKeyDictionary:
        """Another dictionary with the same entries."""
        return WeakIdKeyDictionary(self)

    def __reduce__(self) -> Any:
        raise TypeError("WeakIdKeyDictionary: it goes by its keys' identity; use copy()")


WeakTensorKeyDictionary = WeakIdKeyDictionary
