"""A transformation with checks before and after it."""

from __future__ import annotations

import abc
from typing import Any, NamedTuple

from rillflow.fx.graph_module import GraphModule

__all__ = ["PassBase", "PassResult"]


class PassResult(NamedTuple):
    """A pass's module, and whether the pass changed it."""

    graph_module: Any
    modified: bool


class PassBase(abc.ABC):
    """Subclass it, and define `call`."""

    def __call__(self, graph_module: GraphModule) -> PassResult | None:
        self.requires(graph_module)
        result = self.call(graph_module)
        self.ensures(graph_module)
        return result

    @abc.abstractmethod
    def call(self, graph_module: GraphModule) -> PassResult | None:
        """Transform a module."""

    def requires(self, graph_module: GraphModule) -> None:  # noqa: B027
        """Optionally check the module before the pass."""

    def ensures(self, graph_module: GraphModule) -> None:  # noqa: B027
        """Optionally check the module after the pass."""
