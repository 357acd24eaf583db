"""Cuts a graph into submodules, as for the stages of a pipeline."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from rillflow.fx import _attributes
from rillflow.fx._writes import Writes
from rillflow.fx.graph import Graph
from rillflow.fx.graph_module import GraphModule
from rillflow.fx.node import Node, map_arg
from rillflow.nn.modules.module import Module

__all__ = ["split_module"]


def _ordered(parts: dict[str, list[Node]], homes: dict[Node, str], writes: Writes) -> list[str]:
    """The parts' names, each after those whose results it reads, and in the order of writes."""
    needs = {
        name: {homes[x] for node in nodes for x in node.all_input_nodes if x in homes} - {name}
        for name, nodes in parts.items()
    }
    for early, late in writes.ordered_pairs():
        if late in homes and homes[early] != homes[late]:
            needs[homes[late]].add(homes[early])
    order: list[str] = []
    while needs:
        ready = next((name for name in needs if needs[name].issubset(order)), None)
        if ready is None:
            raise RuntimeError(
                f"split_module: the parts {list(needs)} depend on each other, by their results or"
                " their in-place writes"
            )
        order.append(ready)
        del needs[ready]
    return order


def split_module(
    m: GraphModule,
    root_m: Module,
    split_callback: Callable[[Node], int],
    qualname_map: dict[str, str] | None = None,
    keep_original_order: bool | None = False,
    keep_original_node_name: bool | None = False,
) -> GraphModule:
    """A module that calls `submod_<n>` for the nodes to which the callback gives the number n.

    Members come from `m`, so `root_m` is not read, and the nodes always keep their order where they
    can. `qualname_map` is filled with the layers' new paths and their old ones.
    """
    homes = {x: f"submod_{split_callback(x)}" for x in m.graph.nodes if x.op.startswith("call_")}
    parts: dict[str, list[Node]] = {}
    for node, name in homes.items():
        parts.setdefault(name, []).append(node)
    graph, members = Graph(), dict[str, Any]()
    graph.set_codegen(m.graph._codegen)
    outer: dict[Node, Node] = {}
    for node in m.graph.nodes:
        if node.op in ("placeholder", "get_attr"):
            outer[node] = graph.node_copy(node)
        if node.op == "get_attr":
            members[node.target] = _attributes.fetch(m, node.target)
    for name in _ordered(parts, homes, Writes(m.graph.nodes, m)):
        nodes, part, layers = parts[name], Graph(), dict[str, Any]()
        read = dict.fromkeys(x for node in nodes for x in node.all_input_nodes)
        inputs = [x for x in read if homes.get(x) != name]
        inner = {x: part.placeholder(x.name, x.type) for x in inputs}
        for node in nodes:
            target = node.target
            if node.op == "call_module":
                target, layer = target.replace(".", "_"), _attributes.fetch(m, node.target)
                while layers.setdefault(target, layer) is not layer:
                    target += "_"
                if qualname_map is not None:
                    qualname_map[f"{name}.{target}"] = node.target
            args, kwargs = map_arg((node.args, node.kwargs), inner.__getitem__)
            label = node.name if keep_original_node_name else None
            inner[node] = part.create_node(node.op, target, args, kwargs, label, node.type)
            inner[node].meta = dict(node.meta)
        results = [x for x in nodes if any(homes.get(user) != name for user in x.users)]
        part.output(inner[results[0]] if len(results) == 1 else tuple(inner[x] for x in results))
        members[name] = GraphModule(layers, part)
        members[name].training = m.training
        call = graph.call_module(name, tuple(outer[x] for x in inputs))
        for position, node in enumerate(results):
            is_alone = len(results) == 1
            outer[node] = (
                call if is_alone else graph.call_function(operator.getitem, (call, position))
            )
    graph.node_copy(m.graph.output_node(), outer.__getitem__)
    split = GraphModule(members, graph)
    split.training = m.training
    return split
