"""A model's inner results, by way of a symbolic trace.

>>> from rillflow.vision.models.feature_extraction import create_feature_extractor
>>> model = nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 1))
>>> create_feature_extractor(model, {"1": "hidden"})(flow.ones(2))["hidden"].shape
rillflow.Size([3])
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Self

from rillflow import fx, nn
from rillflow._core.callers import warn
from rillflow.fx import _attributes
from rillflow.nn.modules._tree import joined
from rillflow.vision import ops

__all__ = ["create_feature_extractor", "get_graph_node_names"]

_Nodes = Iterable[str] | Mapping[str, str] | None
_Options = dict[str, Any] | None


class _NamingTracer(fx.Tracer):
    """Names each step after the module that takes it, and numbers the repeats of a name."""

    def __init__(
        self, leaf_modules: Iterable[type] = (), autowrap_modules: Any = (), **options: Any
    ) -> None:
        super().__init__((*autowrap_modules, math, ops), **options)
        layers = [x for x in vars(ops).values() if isinstance(x, type)]
        self._leaves = (*leaf_modules, *layers)
        self._repeats: Counter[str] = Counter()
        self.names: dict[str, fx.Node] = {}

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, self._leaves) or super().is_leaf_module(m, module_qualified_name)

    def create_proxy(self, *args: Any, **kwargs: Any) -> fx.Proxy:
        proxy = super().create_proxy(*args, **kwargs)
        path = next(reversed(self.module_stack.values()))[0] if self.module_stack else ""
        name = path if proxy.node.op == "call_module" else joined(path, proxy.node.name)
        stem = re.sub(r"(?<=.)_\d+$", "", name)
        self.names[f"{stem}_{self._repeats[stem]}" if self._repeats[stem] else stem] = proxy.node
        self._repeats[stem] += 1
        return proxy


def _traces(
    model: nn.Module, options: _Options, is_quiet: bool, concrete_args: _Options
) -> list[_NamingTracer]:
    """The model's traces in training and in evaluation. Its modules keep their modes."""
    before = {module: module.training for module in model.modules()}
    tracers = [_NamingTracer(**options or {}) for _ in range(2)]
    try:
        for tracer, mode in zip(tracers, (True, False), strict=True):
            model.train(mode)
            tracer.trace(model, concrete_args)
    finally:
        for module, mode in before.items():
            module.training = mode
    if not is_quiet and list(tracers[0].names) != list(tracers[1].names):
        warn(
            "the model has other nodes in training than in evaluation, so it may need"
            " train_return_nodes and eval_return_nodes"
        )
    return tracers


def get_graph_node_names(
    model: nn.Module,
    tracer_kwargs: _Options = None,
    suppress_diff_warning: bool = False,
    concrete_args: _Options = None,
) -> tuple[list[str], list[str]]:
    """The names of a model's steps in order: those in training, and those in evaluation.

    `tracer_kwargs` has the arguments of `fx.Tracer`, and `leaf_modules`: classes not to enter.
    """
    training, evaluation = _traces(model, tracer_kwargs, suppress_diff_warning, concrete_args)
    return list(training.names), list(evaluation.names)


def _returning(tracer: _NamingTracer, wanted: _Nodes) -> fx.Graph:
    """The traced graph, cut down to what some of its nodes need."""
    pairs = wanted.items() if isinstance(wanted, Mapping) else [(x, x) for x in wanted or ()]
    results = {}
    for query, key in pairs:
        found = [x for name, x in tracer.names.items() if f"{name}.".startswith(f"{query}.")]
        if not found:
            raise ValueError(
                f"create_feature_extractor: the model has no node {query!r}; get_graph_node_names"
                " lists those that it has"
            )
        results[str(key)] = found[-1]
    graph = tracer.graph
    graph.erase_node(graph.output_node())
    graph.output(dict(sorted(results.items(), key=lambda pair: pair[1])))
    graph.eliminate_dead_code()
    return graph


class FeatureExtractor(fx.GraphModule):
    """A graph module with one graph for training, and one for evaluation."""

    def __init__(self, root: nn.Module, train_graph: fx.Graph, eval_graph: fx.Graph) -> None:
        super().__init__(root, train_graph, type(root).__name__)
        for node in eval_graph.nodes:
            if node.op in ("get_attr", "call_module"):
                _attributes.copy_attribute(root, self, node.target)
        self.train_graph, self.eval_graph = train_graph, eval_graph
        self.train(root.training)

    def train(self, mode: bool = True) -> Self:
        """Switch the layers, and the graph."""
        super().train(mode)
        if (graph := self.train_graph if mode else self.eval_graph) is not self.graph:
            self.graph = graph
        return self


def create_feature_extractor(
    model: nn.Module,
    return_nodes: _Nodes = None,
    train_return_nodes: _Nodes = None,
    eval_return_nodes: _Nodes = None,
    tracer_kwargs: _Options = None,
    suppress_diff_warning: bool = False,
    concrete_args: _Options = None,
) -> fx.GraphModule:
    """A module that returns a dict of some steps' results, and shares the layers that they need.

    The nodes are a list of names from `get_graph_node_names`, or a dict from those to the keys
    that they are to have. A module's path stands for its last step. Give `return_nodes`, or else
    both of the other two.
    """
    given = [x is not None for x in (return_nodes, train_return_nodes, eval_return_nodes)]
    if given not in ([True, False, False], [False, True, True]):
        raise ValueError(
            "create_feature_extractor: needs either return_nodes, or both train_return_nodes and"
            " eval_return_nodes"
        )
    wanted = [return_nodes] * 2 if given[0] else [train_return_nodes, eval_return_nodes]
    tracers = _traces(model, tracer_kwargs, suppress_diff_warning, concrete_args)
    return FeatureExtractor(model, *map(_returning, tracers, wanted))
