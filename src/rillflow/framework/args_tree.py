"""OneFlow's walk over nested lists, tuples and dicts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from rillflow._core.pytree import node_of, tree_map

__all__ = ["ArgsTree"]


def _nodes(tree: Any) -> Iterator[Any]:
    yield tree
    if node := node_of(type(tree)):
        for child in node.flatten_fn(tree)[0]:
            yield from _nodes(child)


class ArgsTree:
    """Nested containers, as in `utils._pytree`. Their nodes have no names.

    >>> tree = flow.framework.args_tree.ArgsTree([1, {"a": 2}])
    >>> list(tree.iter_nodes())[1:], tree.map_leaf(float)
    ([1, {'a': 2}, 2], [1.0, {'a': 2.0}])
    """

    def __init__(self, io_args: Any, gen_name: bool = False) -> None:
        if gen_name:
            raise NotImplementedError("ArgsTree: gen_name must be False; nodes have no names")
        self._tree = io_args

    def iter_nodes(self) -> Iterator[Any]:
        """Every container and every leaf, each container before its contents."""
        return _nodes(self._tree)

    def map_leaf(self, map_function: Callable[[Any], Any]) -> Any:
        """The same containers, with the function's value in the place of each leaf."""
        return tree_map(map_function, self._tree)

    map_tuple_leaf = map_leaf
