"""Placeholders for the members that PyTorch's `Tensor` has and rillflow's lacks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rillflow._core.tensor import Tensor
from rillflow.mock_torch import _index


class _Lacking:
    """The class gives a placeholder, for libraries' tables of methods. A tensor gives nothing."""

    def __init__(self, name: str, member: Callable[[str], Any]) -> None:
        self._name, self._member = name, member

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self._member(self._name)
        raise AttributeError(f"rillflow lacks Tensor.{self._name}")


def add(member: Callable[[str], Any]) -> None:
    """`member` gives the placeholder for a name."""
    for name in _index.names_in("torch.Tensor").keys() - set(dir(Tensor)):
        setattr(Tensor, name, _Lacking(name, member))


def remove() -> None:
    for name, value in list(vars(Tensor).items()):
        if isinstance(value, _Lacking):
            delattr(Tensor, name)
