"""Rewrites of a model for inference."""

from __future__ import annotations

import copy
import functools
from collections import Counter
from collections.abc import Iterable
from typing import Any

from rillflow import nn
from rillflow.fx import _attributes
from rillflow.fx._symbolic_trace import symbolic_trace
from rillflow.fx.graph_module import GraphModule
from rillflow.fx.node import Node
from rillflow.nn.utils.fusion import fuse_conv_bn_eval, fuse_linear_bn_eval

__all__ = ["fuse", "matches_module_pattern", "remove_dropout", "replace_node_module"]

_FUSIONS: dict[tuple[type, type], Any] = {
    (nn.Conv1d, nn.BatchNorm1d): fuse_conv_bn_eval,
    (nn.Conv2d, nn.BatchNorm2d): fuse_conv_bn_eval,
    (nn.Conv3d, nn.BatchNorm3d): fuse_conv_bn_eval,
    (nn.Linear, nn.BatchNorm1d): fuse_linear_bn_eval,
}
_RANKS: dict[type, int] = {nn.Linear: 2, nn.Conv1d: 3}
"""`BatchNorm1d` takes two ranks, and at only one are its channels the layer's outputs."""


def matches_module_pattern(pattern: Iterable[type], node: Node, modules: dict[str, Any]) -> bool:
    """Whether a node's first argument, and the node, call modules of exactly these two types."""
    return bool(node.args) and all(
        isinstance(x, Node) and x.op == "call_module" and type(modules.get(x.target)) is cls
        for cls, x in zip(pattern, (node.args[0], node), strict=False)
    )


def replace_node_module(node: Node, modules: dict[str, Any], new_module: nn.Module) -> None:
    """Replace the module that a node calls. `modules` has the model's, by their paths."""
    parent, _, name = node.target.rpartition(".")
    modules[node.target] = new_module
    _attributes.store(modules[parent], name, new_module)


def _check_rank(rank: int, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    """A hook on a layer that has a batch norm folded in. Stored pickles name this function."""
    x = args[0] if args else kwargs["input"]
    if x.ndim != rank:
        raise RuntimeError(
            f"fuse: this {type(layer).__name__} has a BatchNorm1d folded in, which holds only for"
            f" input of {rank} dimensions, got {x.ndim}; trace the model, run ShapeProp on it and"
            " call fuse with no_trace=True, which then leaves this pair alone"
        )


def _can_fold(node: Node, layer: nn.Module, norm: nn.Module) -> bool:
    """`node` calls the layer. Hooks between the two would be lost, or see other values."""
    has_hooks = layer._forward_hooks or norm._forward_pre_hooks or norm._forward_hooks
    if has_hooks or "weight" not in layer._parameters or not norm.track_running_stats:
        return False
    rank, known = _RANKS.get(type(layer)), node.meta.get("tensor_meta")
    if rank and known and len(known.shape) != rank:
        return False
    return len(layer.weight) == norm.num_features or norm.num_features == 1


def fuse(model: nn.Module, inplace: bool = False, no_trace: bool = False) -> GraphModule:
    """A model in evaluation mode, with its batch norms folded into the layers before them.

    With `no_trace`, a graph module is taken as it is. A `BatchNorm1d` folds into a `Linear` only
    for input of two dimensions, and into a `Conv1d` for three. The pair stays if its sizes, or
    shapes from `ShapeProp`, show otherwise. A folded layer refuses other input.
    """
    model = model if inplace else copy.deepcopy(model)
    traced = model if no_trace and isinstance(model, GraphModule) else symbolic_trace(model)
    modules, graph = dict(traced.named_modules()), copy.deepcopy(traced.graph)
    uses = Counter(x.target for x in graph.nodes if x.op == "call_module")
    uses.update(x.target.rpartition(".")[0] for x in graph.find_nodes(op="get_attr"))
    for pattern, fold in _FUSIONS.items():
        for node in graph.nodes:
            if not matches_module_pattern(pattern, node, modules):
                continue
            before, norm = node.args[0], modules[node.target]
            layer = modules[before.target]
            if len(before.users) == uses[before.target] == 1 and _can_fold(before, layer, norm):
                folded = fold(layer, norm)
                if (rank := _RANKS.get(type(layer))) and norm.num_features > 1:
                    check = functools.partial(_check_rank, rank)
                    folded.register_forward_pre_hook(check, with_kwargs=True)
                replace_node_module(before, modules, folded)
                node.replace_all_uses_with(before)
                graph.erase_node(node)
    return GraphModule(traced, graph)


def remove_dropout(model: nn.Module) -> GraphModule:
    """The model without the calls of its `nn.Dropout` layers."""
    traced = symbolic_trace(model)
    for node in traced.graph.find_nodes(op="call_module"):
        if isinstance(_attributes.fetch(traced, node.target), nn.Dropout):
            node.replace_all_uses_with(node.all_input_nodes[0])
            traced.graph.erase_node(node)
    return GraphModule(traced, traced.graph)
