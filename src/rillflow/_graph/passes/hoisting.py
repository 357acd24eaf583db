"""For inference, hoist what depends on the weights alone. It runs again only if they change."""

from __future__ import annotations

from collections.abc import Collection

from rillflow._graph.ir import Program, Value
from rillflow._graph.passes.constants import is_worth_precomputing
from rillflow._graph.passes.dead_code import needed_for
from rillflow._graph.windows import window_p


def invariant_values(program: Program, weights: Collection[Value]) -> set[Value]:
    """The weights, the constants, and what is worth computing from those ahead of time."""
    invariant = {
        *weights,
        *(x for node in program.nodes for x in node.values if x.array is not None),
    }
    for node in program.nodes:
        if node.values and is_worth_precomputing(node, invariant.__contains__):
            invariant.update(node.results)
    return invariant


def hoist(program: Program, weights: Collection[Value]) -> Program:
    """Remove and return the invariant part. Its outputs become the program's last inputs."""
    invariant, nodes = invariant_values(program, weights), program.nodes
    ahead = {
        result: node
        for node in nodes
        for result in node.results
        if result in invariant and node.primitive is not window_p  # A window costs nothing to redo.
    }
    rest = [node for node in nodes if node.results[0] not in ahead]
    program.nodes = needed_for(rest, program.kept, with_effects=True)
    outputs = [value for value in program.use_counts() if value in ahead]
    program.inputs += outputs
    preparation = Program(nodes=needed_for(nodes, outputs), outputs=outputs)
    preparation.inputs = [value for value in preparation.use_counts() if value in weights]
    return preparation
