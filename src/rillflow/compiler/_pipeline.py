"""The order in which a pipeline's stages run their micro-batches."""

from __future__ import annotations

import math

from rillflow._comm import world
from rillflow._comm.process_group import world_communicator
from rillflow._distributed.placement import Placement
from rillflow._distributed.reshard import exchange_p
from rillflow._graph.ir import Node, Phase, Program


def schedule(program: Program, stages: dict[Placement, int]) -> bool:
    """Reorder this rank's nodes as one forward, one backward, and say whether that was possible.

    Of n stages, stage s runs micro-batch m forward at time 2m + s, and backward at 2m + 2n - 1 - s.
    So it holds at most n - s micro-batches. A transfer happens half a tick after its sender's
    turn. Both ends agree on that time, so they cannot deadlock.
    """
    own = [stage for placement, stage in stages.items() if world.rank() in placement._members]

    def time(node: Node) -> float:
        (micro_batch, phase), stage, delay = node.section, own[0] if own else 0, 0.0
        if phase is Phase.UPDATE:
            return math.inf
        if node.primitive is exchange_p:
            step = node.attrs["step"]
            if step.ranks and step.source.placement is not step.target.placement:
                stage, delay = stages.get(step.source.placement, -1), 0.5
            elif world.rank() not in step.source.placement._members:  # It only stands by.
                stage = stages.get(step.source.placement, stage)
        turn = stage if phase is Phase.FORWARD else 2 * len(stages) - 1 - stage
        return 2 * micro_batch + turn + delay

    def spans_stages(node: Node) -> bool:
        """Whether a collective's ranks are in different stages, and so disagree on its time."""
        step = node.attrs.get("step") if node.primitive is exchange_p else None
        if step is not None and step.source.placement is not step.target.placement:
            return False
        ranks = set(node.attrs["ranks"] if step is None else step.ranks)
        return len(ranks) > 1 and not any(ranks <= set(placement._members) for placement in stages)

    nodes, made = sorted(program.nodes, key=time), program.producers()
    is_valid = len(own) <= 1 and all(
        all(time(made[x]) <= time(node) for x in node.values if x in made)
        and not (node.primitive.communicates and time(node) < math.inf and spans_stages(node))
        for node in nodes
    )
    if is_valid := all(world_communicator().all_gather_object("nn.Graph", is_valid)):
        program.nodes = nodes
    return is_valid
