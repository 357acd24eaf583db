"""The order of the passes."""

from __future__ import annotations

from collections.abc import Collection

from rillflow._graph.ir import Program, Value
from rillflow._graph.passes.batch_norm import fold_batch_norm
from rillflow._graph.passes.common_subexpressions import merge_common_subexpressions
from rillflow._graph.passes.constants import fold_constants
from rillflow._graph.passes.copies import drop_copies
from rillflow._graph.passes.dead_code import drop_dead_code
from rillflow._graph.passes.hoisting import hoist


def simplify(program: Program, weights: Collection[Value] = ()) -> None:
    """The passes that suit any device. `weights` are inputs that seldom change."""
    for improve in (drop_dead_code, drop_copies, fold_constants, merge_common_subexpressions):
        improve(program)
    fold_batch_norm(program, weights)
    drop_dead_code(program)


def optimize(program: Program, weights: Collection[Value] = ()) -> Program:
    """Run all passes, the back end's too. Returns the hoisted part, which prepares the weights."""
    simplify(program, weights)
    passes = program.device._backend.graph_passes()
    for rewrite in passes.before_hoisting:
        rewrite(program, weights)
    preparation = hoist(program, weights)
    for improve in passes.after_hoisting:
        improve(program)
        drop_dead_code(program)
    return preparation
