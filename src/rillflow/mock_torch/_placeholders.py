"""Placeholders for what rillflow lacks: they can be imported, but not called."""

from __future__ import annotations

from abc import ABCMeta
from collections.abc import Callable
from typing import Any, NoReturn


class Placeholder(ABCMeta):
    """A class that can be subclassed, subscripted and used in `isinstance`, but not called."""

    _lacking: str
    _member: Callable[[str], Any]

    def __call__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"rillflow lacks {cls._lacking}")

    def __getattr__(cls, name: str) -> Any:
        return cls._member(name)

    def __getitem__(cls, parameters: object) -> Placeholder:
        return cls

    def __bool__(cls) -> bool:
        return False  # So `if torch.feature:` takes the path for its absence.

    def __repr__(cls) -> str:
        return f"<placeholder for {cls._lacking}>"


def placeholder(path: str, member: Callable[[str], Any]) -> Placeholder:
    """The placeholder for a dotted path. `member` answers for its attributes."""
    module, _, name = path.rpartition(".")
    return Placeholder(name, (), {"__module__": module, "_lacking": path, "_member": member})
