"""Update each parameter as soon as its gradient is there: still in cache, and soon freed."""

from __future__ import annotations

from rillflow._graph.ir import Node, Phase, Program, Value
from rillflow._graph.windows import window_p


def update_early(program: Program) -> None:
    """Move each update node to just after the last other node that it must follow."""
    states = {final: state for state, final in program.updates.items()}
    made_at: dict[Value, int] = {}
    read_at: dict[Value, int] = {}
    bases: dict[Value, Value] = {}
    places: dict[Node, int] = {}
    for i, node in enumerate(program.nodes):
        if node.primitive is window_p:
            bases[node.results[0]] = node.operands[0]
        if node.section.phase is not Phase.UPDATE or node.primitive.communicates:
            places[node] = i
            read_at.update({bases.get(value, value): i for value in node.values})
        elif earlier := [made_at[value] for value in node.values if value in made_at]:
            readers = [read_at.get(states[x], 0) for x in node.results if x in states]
            places[node] = max(earlier + readers)
        made_at.update({result: places[node] for result in node.results if node in places})
    wanted_at: dict[Value, int] = {}
    for i, node in reversed(list(enumerate(program.nodes))):  # The rest goes just before its user.
        place = places.setdefault(node, min(wanted_at.get(result, i) for result in node.results))
        wanted_at.update({value: min(place, wanted_at.get(value, place)) for value in node.values})
    program.nodes.sort(key=places.__getitem__)
