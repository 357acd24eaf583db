"""Drop plain copies. Eager code makes them to be safe from writes, and a program has none."""

from __future__ import annotations

from rillflow._graph.ir import Program, Value, replaced
from rillflow._graph.windows import window_p
from rillflow._ops.shape.conversion import copy_p


def drop_copies(program: Program) -> None:
    """Copies of windows stay, since they gather. So does a copy of an input that is an output."""
    producers, kept = program.producers(), set(program.kept)
    kept.update(
        producers[x].operands[0]
        for x in program.kept
        if x in producers and producers[x].primitive is window_p
    )
    originals: dict[Value, Value] = {}
    for node in program.nodes:
        if node.primitive is copy_p:
            (source,), (copy,) = replaced(node.operands, originals), node.results
            maker = producers.get(source)
            is_plain = copy not in kept if maker is None else maker.primitive is not window_p
            if is_plain and source.spec.dtype is copy.spec.dtype:
                originals[copy] = source
    program.substitute(originals)
    program.nodes = [node for node in program.nodes if node.results[0] not in originals]
