"""The order of the passes."""

from __future__ import annotations

from collections.abc import Collection

from rillflow._core.modes import settings
from rillflow._graph.ir import Program, Value
from rillflow._graph.passes.batch_norm import expand_batch_norm, fold_batch_norm
from rillflow._graph.passes.common_subexpressions import merge_common_subexpressions
from rillflow._graph.passes.constants import fold_constants
from rillflow._graph.passes.copies import drop_copies
from rillflow._graph.passes.dead_code import drop_dead_code
from rillflow._graph.passes.early_updates import update_early
from rillflow._graph.passes.epilogues import fuse_epilogues
from rillflow._graph.passes.hoisting import hoist
from rillflow._graph.passes.packing import pack_weights
from rillflow._graph.passes.pointwise_fusion import fuse_pointwise
from rillflow._graph.passes.reduction_fusion import fuse_reductions


def simplify(program: Program, weights: Collection[Value] = ()) -> None:
    """The passes that suit any machine. `weights` are inputs that seldom change."""
    for improve in (drop_dead_code, drop_copies, fold_constants, merge_common_subexpressions):
        improve(program)
    fold_batch_norm(program, weights)
    drop_dead_code(program)


def optimize(program: Program, weights: Collection[Value] = ()) -> Program:
    """All passes. Returns the part that was hoisted, which prepares the weights."""
    simplify(program, weights)
    if program.uses_gpu:  # The other passes make primitives that only the CPU has.
        preparation = hoist(program, weights)
        if settings.jit:
            fuse_pointwise(program)
        return preparation
    if settings.jit:
        pack_weights(program, weights)
        expand_batch_norm(program)
    preparation = hoist(program, weights)
    for fuse in (fuse_pointwise, fuse_epilogues, fuse_reductions) if settings.jit else ():
        fuse(program)
        drop_dead_code(program)
    update_early(program)
    return preparation
