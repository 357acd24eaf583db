"""Whole steps, compiled. `docs/graph.md` is the guide."""

from rillflow import _lazy

__all__ = ["Graph", "GraphConfig", "GraphModule", "GraphTensor", "ShardingPlan"]

# Graphs lie above the modules and optimizers that they run, so `compiler` defines them.
__getattr__ = _lazy.names(
    __name__,
    Graph="rillflow.compiler._nn_graph",
    GraphConfig="rillflow.compiler._config",
    GraphModule="rillflow.compiler._config",
    GraphTensor="rillflow.compiler._config",
    ShardingPlan="rillflow.compiler._auto_parallel",
)
