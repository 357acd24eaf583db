"""Finds the parts of a graph that have the form of a smaller one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rillflow._core.tensor import Tensor
from rillflow.fx import _attributes
from rillflow.fx.graph import Graph
from rillflow.fx.node import Node, map_arg

__all__ = ["InternalMatch", "SubgraphMatcher"]

_Found = dict[Node, Any]


@dataclass
class InternalMatch:
    """Where a pattern was found.

    `anchors` are the pattern's last nodes, and `nodes_map` leads from its nodes to the graph's.
    The other two lists have what the graph has for the pattern's inputs and results.
    """

    anchors: list[Node]
    nodes_map: dict[Node, Node] = field(default_factory=dict)
    placeholder_nodes: list[Any] = field(default_factory=list)
    returning_nodes: list[Node] = field(default_factory=list)


def _parts(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, slice):
        return {"start": value.start, "stop": value.stop, "step": value.step}
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else None


def _same_member(wanted: Node, node: Node) -> bool:
    """Any tensor stands for a parameter or a buffer, but a constant only for an equal one."""
    owners = wanted.graph.owning_module, node.graph.owning_module
    if None in owners:
        return bool(wanted.target == node.target)
    a, b = (_attributes.fetch(x.graph.owning_module, x.target) for x in (wanted, node))
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return bool(wanted.target == node.target and type(a) is type(b))
    if wanted.target.startswith("_tensor_constant"):
        return a.dtype is b.dtype and a.equal(b)
    return type(a) is type(b)


class SubgraphMatcher:
    """Finds a pattern, whose placeholders match any value, but no two the same node.

    With `match_placeholder` they match only placeholders, and with `match_output` the results must
    be the graph's. With `ignore_literals`, any constant matches any other.
    """

    def __init__(
        self,
        pattern: Graph,
        match_output: bool = False,
        match_placeholder: bool = False,
        remove_overlapping_matches: bool = True,
        ignore_literals: bool = False,
    ) -> None:
        self.pattern, self.ignore_literals = pattern, ignore_literals
        self.match_output, self.match_placeholder = match_output, match_placeholder
        self.remove_overlapping_matches = remove_overlapping_matches
        if unused := [x for x in pattern.nodes if x.op != "output" and not x.users]:
            raise ValueError(f"a pattern must use all its arguments and results, but not {unused}")
        output = pattern.output_node()
        self.pattern_placeholder_nodes = pattern.find_nodes(op="placeholder")
        self.pattern_returning_nodes = output.all_input_nodes
        last = [x for x in output.all_input_nodes if len(x.users) == 1]
        if not last or any(x.op == "placeholder" for x in output.all_input_nodes):
            raise ValueError("a pattern must compute each of its results")
        self.pattern_anchors = [output] if match_output else last

    def _match_value(self, wanted: Any, value: Any, found: _Found) -> bool:
        if isinstance(wanted, Node):
            return self._match_node(wanted, value, found)
        ours, theirs = _parts(wanted), _parts(value)
        if ours is not None and theirs is not None:
            same = ours.keys() == theirs.keys()
            return same and all(self._match_value(ours[key], theirs[key], found) for key in ours)
        if isinstance(value, Node) or ours is not None or theirs is not None:
            return False
        return self.ignore_literals or (type(wanted) is type(value) and bool(wanted == value))

    def _match_node(self, wanted: Node, node: Any, found: _Found) -> bool:
        if wanted in found:
            return found[wanted] is node or bool(found[wanted] == node)
        if isinstance(node, Node) and any(node is x for x in found.values()):
            return False
        if wanted.op == "placeholder":
            found[wanted] = node
            return not self.match_placeholder or getattr(node, "op", None) == "placeholder"
        if not isinstance(node, Node) or node.op != wanted.op:
            return False
        if not (
            _same_member(wanted, node) if node.op == "get_attr" else node.target == wanted.target
        ):
            return False
        found[wanted] = node
        return self._match_value((wanted.args, wanted.kwargs), (node.args, node.kwargs), found)

    def _search(self, anchors: list[Node], graph: Graph, found: _Found) -> Iterator[_Found]:
        if not anchors:
            yield found
            return
        for node in graph.find_nodes(op=anchors[0].op):
            if self._match_node(anchors[0], node, extended := dict(found)):
                yield from self._search(anchors[1:], graph, extended)

    def _is_replaceable(self, found: _Found, inner: set[Node]) -> bool:
        """Whether only the results are read from outside, and no input depends on the match."""
        results = {found[x] for x in self.pattern_returning_nodes}
        hidden = [x for x in inner - results if x.op != "get_attr"]
        if any(not inner.issuperset(x.users) for x in hidden):
            return False
        inputs: list[Node] = []
        map_arg([found[x] for x in self.pattern_placeholder_nodes], inputs.append)
        first, seen = min(inner), set[Node]()
        while inputs:
            if (node := inputs.pop()) in inner and node.op != "get_attr":
                return False
            if node not in seen and first < node:
                seen.add(node)
                inputs += node.all_input_nodes
        return True

    def match(self, graph: Graph) -> list[InternalMatch]:
        """The matches, in the graph's order."""
        matches, taken = [], set[Node]()
        for found in self._search(self.pattern_anchors, graph, {}):
            inner = {x for key, x in found.items() if key.op not in ("placeholder", "output")}
            if self._is_replaceable(found, inner) and taken.isdisjoint(inner):
                if self.remove_overlapping_matches:
                    taken.update(x for x in inner if x.op != "get_attr")
                inputs = [found[x] for x in self.pattern_placeholder_nodes]
                results = [found[x] for x in self.pattern_returning_nodes]
                matches.append(InternalMatch(self.pattern_anchors, found, inputs, results))
        return matches
