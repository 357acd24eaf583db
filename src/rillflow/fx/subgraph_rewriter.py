"""Replaces each occurrence of a pattern in a graph."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rillflow.fx import _attributes
from rillflow.fx._symbolic_trace import symbolic_trace
from rillflow.fx._writes import Writes
from rillflow.fx.graph import Graph
from rillflow.fx.graph_module import GraphModule
from rillflow.fx.node import Node, map_arg
from rillflow.fx.passes.utils.matcher_utils import InternalMatch, SubgraphMatcher
from rillflow.nn.modules.module import Module

__all__ = ["Match", "ReplacedPatterns", "replace_pattern", "replace_pattern_with_filters"]

_Source = Callable[..., Any] | Graph


class Match(NamedTuple):
    """The pattern's last node, and for each of its nodes the one that was found."""

    anchor: Node
    nodes_map: dict[Node, Node]


@dataclass
class ReplacedPatterns:
    """A `Match`, with the nodes that took its place."""

    anchor: Node
    nodes_map: dict[Node, Node]
    replacements: list[Node]


def _graph_of(source: _Source) -> Graph:
    if isinstance(source, Graph):
        return source
    return (source if isinstance(source, GraphModule) else symbolic_trace(source)).graph


def replace_pattern(gm: GraphModule, pattern: _Source, replacement: _Source) -> list[Match]:
    """Replace the parts of a graph that make the calls of one function by those of another.

    Both functions must take as many arguments, and return as many values. Matches do not overlap,
    and only their results may be read from outside them. A match is skipped if replacing it would
    change what an in-place write affects. The module is recompiled.

    >>> traced = flow.fx.symbolic_trace(lambda x: x.neg().neg() + 1)
    >>> _ = flow.fx.replace_pattern(traced, lambda x: x.neg().neg(), lambda x: x)
    >>> [node.name for node in traced.graph.nodes]
    ['x', 'add', 'output']
    """
    replaced = replace_pattern_with_filters(gm, pattern, replacement)
    return [Match(x.anchor, x.nodes_map) for x in replaced]


def replace_pattern_with_filters(
    gm: GraphModule,
    pattern: _Source,
    replacement: _Source | None = None,
    match_filters: Sequence[Callable[[InternalMatch, Graph, Graph], bool]] | None = None,
    ignore_literals: bool = False,
    replacement_callback: Callable[[InternalMatch, Graph, Graph], Graph] | None = None,
) -> list[ReplacedPatterns]:
    """`replace_pattern`, for the matches that pass each `filter(match, graph, pattern)`.

    `replacement_callback` takes the same arguments, and gives each match a graph of its own.
    """
    graph, wanted = gm.graph, _graph_of(pattern)
    if (replacement is None) == (replacement_callback is None):
        raise ValueError("replace_pattern: needs either a replacement or a replacement_callback")
    common = None if replacement is None else _graph_of(replacement)
    matches = SubgraphMatcher(wanted, ignore_literals=ignore_literals).match(graph)
    matches = [x for x in matches if all(test(x, graph, wanted) for test in match_filters or ())]
    plans = [(x, common or replacement_callback(x, graph, wanted)) for x in matches]  # type: ignore[misc]
    for match, new in plans:
        _check_fit(match, new)
    writes = Writes(graph.nodes, gm)
    pairs = writes.ordered_pairs()
    plans = [
        (x, new)
        for x, new in plans
        if _keeps_order(x, pairs) and _keeps_sharing(x, new, writes, gm)
    ]
    successors: dict[Node, Any] = {}
    paths: dict[tuple[Graph, str], str] = {}
    replaced = [
        ReplacedPatterns(x.anchors[0], x.nodes_map, _splice(gm, x, new, successors, paths))
        for x, new in plans
    ]
    _sort(graph)
    gm.recompile()
    return replaced


def _results(value: Any) -> list[Any]:
    """A graph's results, one by one."""
    if not isinstance(value, tuple | list | dict):
        return [value]
    return [
        x for item in (value.values() if isinstance(value, dict) else value) for x in _results(item)
    ]


def _check_fit(match: InternalMatch, new: Graph) -> None:
    expected = len(match.placeholder_nodes), len(match.returning_nodes)
    given = len(new.find_nodes(op="placeholder")), len(_results(new.output_node().args[0]))
    if given != expected:
        raise ValueError(
            "replace_pattern: the replacement must have as many arguments and results as the"
            f" pattern, {expected}, got {given}"
        )


def _adopt(gm: GraphModule, source: Module | None, node: Node) -> str:
    """The path at which `gm` has a member that a replacement's node refers to."""
    path, has_path = node.target, _attributes.exists(gm, node.target)
    if source is None or not _attributes.exists(source, path):
        if not has_path:
            raise RuntimeError(f"replace_pattern: neither module has the member {path!r}")
        return path
    if has_path and not path.startswith("_tensor_constant"):
        return path  # A replacement names the model's own layers by their paths.
    while _attributes.exists(gm, path):
        path += "_"
    value = _attributes.fetch(source, node.target)
    _attributes.assign(gm, path, copy.deepcopy(value) if isinstance(value, Module) else value)
    return path


def _matched(match: InternalMatch) -> list[Node]:
    return sorted({x for key, x in match.nodes_map.items() if key.op != "placeholder"})


def _keeps_order(match: InternalMatch, pairs: set[tuple[Node, Node]]) -> bool:
    """Whether a match's nodes can be brought together, with no read moving past a write."""
    old = _matched(match)
    inner, last = set(old), old[-1]
    delayed, node = set(old), old[0]
    while (node := node.next) < last:  # Those that read an early result may have to wait.
        if any(x in delayed and x.op != "get_attr" for x in node.all_input_nodes):
            delayed.add(node)
    if any(a in delayed and b not in delayed and b < last for a, b in pairs):
        return False
    waiting = delayed - inner
    return not waiting or not any(
        b in inner and a not in inner and min(waiting) <= a for a, b in pairs
    )


def _keeps_sharing(match: InternalMatch, new: Graph, writes: Writes, gm: GraphModule) -> bool:
    """Whether no write can tell that a result has become a view of an input, or ceased to be."""
    inner, theirs = _matched(match), Writes(new.nodes, new.owning_module or gm)
    inputs = list(zip(match.placeholder_nodes, new.find_nodes(op="placeholder"), strict=True))
    for old, result in zip(match.returning_nodes, _results(new.output_node().args[0]), strict=True):
        for given, placeholder in inputs:
            made, source = writes.memory_of(old), writes.memory_of(given)
            was_view = bool(made & source)
            if was_view == (placeholder in theirs.memory_of(result)):
                continue
            if was_view and any(x in writes.written for x in inner):
                continue  # The caller has asked for a write to be replaced.
            is_read_later = any(old < x for x in getattr(given, "users", ()))
            if was_view and not (is_read_later or writes.outlives_call(source)):
                continue
            for write, places in writes.written.items():
                other = source if places & made else made if places & source else None
                if other and old < write and writes.is_seen_after(write, other):
                    return False
    return True


def _splice(
    gm: GraphModule,
    match: InternalMatch,
    new: Graph,
    successors: dict[Node, Any],
    paths: dict[tuple[Graph, str], str],
) -> list[Node]:
    """Put a copy of `new` in a match's place. `successors` has what stands for erased nodes."""

    def current(node: Node) -> Any:
        return map_arg(successors[node], current) if node in successors else node

    graph, inputs = gm.graph, new.find_nodes(op="placeholder")
    given = [map_arg(x, current) for x in match.placeholder_nodes]
    copies = dict(zip(inputs, given, strict=True))
    old = _matched(match)
    users = [user for node in match.returning_nodes for user in node.users if user not in old]
    point, first_user = old[-1].next, min(users, default=old[-1])
    stays = Writes(old, gm).written or Writes(new.nodes, new.owning_module or gm).written
    while not stays and point.op != "root" and point < first_user:
        if Writes([point], gm).written:
            break
        point = point.next
    with graph.inserting_before(first_user if users and first_user < old[-1] else point):
        results = _results(graph.graph_copy(new, copies))
    added = [x for key, x in copies.items() if key not in inputs]
    for node in added:
        if node.op in ("get_attr", "call_module"):
            if (key := (new, node.target)) not in paths:
                paths[key] = _adopt(gm, new.owning_module, node)
            node.target = paths[key]
    for node, result in zip(match.returning_nodes, results, strict=True):
        node.replace_all_uses_with(result, lambda user: user not in added)
        successors[node] = result
    for node in reversed(old):
        if not node.users:  # Others may read a member too.
            graph.erase_node(node)
    return added


def _sort(graph: Graph) -> None:
    """Delay each node that comes before one of its inputs, as after a match of several results."""
    end, waiting = graph._root, list[Node]()
    placed: set[Node] = set()
    for node in list(graph.nodes):
        waiting.append(node)
        while ready := next((x for x in waiting if placed.issuperset(x.all_input_nodes)), None):
            waiting.remove(ready)
            placed.add(ready)
            end.prepend(ready)
