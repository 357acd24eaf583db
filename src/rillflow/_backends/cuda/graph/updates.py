"""Small updates that are alike, such as an optimizer's, as one launch for many tensors.

Each node of a CUDA graph costs the host's time at every replay, and so does an edge between lanes.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from rillflow._backends.cuda.buffers import Buffer
from rillflow._backends.cuda.commands import CommandList
from rillflow._backends.cuda.graph.chains import Chain, Registers, Steps, evaluate
from rillflow._backends.cuda.graph.fusion import as_chain
from rillflow._backends.cuda.mapping import Job, map_many
from rillflow._backends.cuda.registry import builder
from rillflow._backends.fusion import no_signatures
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.spec import Spec
from rillflow._graph.ir import Node, Program, Value
from rillflow._graph.windows import window_p
from rillflow._ops.shape.conversion import copy_p

_MOST_JOBS, _MOST_ELEMENTS = 64, 2**21
"""Of one node. Its gradients stay alive until the last of them is there."""


@primitive(sbp=no_signatures, writes_in_place=True)
def updates_p(*operands: Spec, expression: Chain, jobs: int, results: tuple[Spec, ...]) -> Any:
    """A chain for several jobs. The operands are its numbers, and then each job's tensors."""
    return results


def _job(*values: Any, steps: Steps, outputs: tuple[int, ...], tensors: int) -> tuple[Any, ...]:
    known = evaluate(steps, dict(enumerate([*values[tensors:], *values[:tensors]])))
    return tuple(known[register] for register in outputs)


@builder(updates_p)
def _build(
    commands: CommandList,
    out: Sequence[Spec],
    *operands: Any,
    expression: Chain,
    jobs: int,
    results: Sequence[Spec],
    into: Sequence[Buffer] = (),
) -> Sequence[Buffer]:
    tensors = [x for x in operands if type(x) is Buffer]
    count, reads, writes = len(operands) - len(tensors), len(tensors) // jobs, len(out) // jobs
    registers = Registers(commands, expression, operands[: count + reads], ())
    made = into or [commands.empty(spec.shape, spec.dtype) for spec in out]
    listed = [Job(made[i * writes :][:writes], tensors[i * reads :][:reads]) for i in range(jobs)]
    map_many(
        commands, _job, listed, *(registers[i] for i in range(count)),
        steps=expression.steps, outputs=expression.outputs, tensors=reads,
    )  # fmt: skip
    return made


def _kind(node: Node) -> Hashable | None:
    """Equal for chains that can share a launch."""
    chain, spec = node.attrs["expression"], node.results[0].spec
    is_plain = all(step.formula and min(step.arguments) >= 0 for step in chain.steps)
    if not is_plain or not node.values or any(x.spec.shape != spec.shape for x in node.values):
        return None
    numbers = [repr(x) for x in node.operands if type(x) is not Value]
    return chain.steps, chain.outputs, *numbers


def _joined(nodes: Sequence[Node]) -> Node:
    first, results = nodes[0], [x for node in nodes for x in node.results]
    numbers = [x for x in first.operands if type(x) is not Value]
    specs = tuple(x.spec for x in results)
    return nodes[-1].derive(
        updates_p, [*numbers, *(x for node in nodes for x in node.values)], results,
        expression=first.attrs["expression"], jobs=len(nodes), results=specs,
    )  # fmt: skip


def join_updates(program: Program) -> None:
    """An update waits for later ones. Jobs run in any order, so each reads only its own state."""
    states, uses = {new: x for x, new in program.updates.items()}, program.use_counts()
    device, viewed = program.device, dict[Value, Value]()
    batches: list[list[tuple[Node, Node]]] = []
    open_batches: dict[Hashable, list[tuple[Node, Node]]] = {}
    for node in program.nodes:
        if node.primitive in (window_p, copy_p):
            viewed[node.results[0]] = viewed.get(node.operands[0], node.operands[0])
        if not all(x in states and uses[x] == 1 for x in node.results):
            continue
        others = {viewed.get(x, x) for x in node.values} - {states[x] for x in node.results}
        size = node.results[0].spec.numel
        if size > _MOST_ELEMENTS // 2 or not others.isdisjoint(program.updates):
            continue
        if (
            node.results[0].spec.device is device
            and (chain := as_chain(node))
            and (kind := _kind(chain))
        ):
            batch = open_batches.get(kind, [])
            total = size + sum(x.results[0].spec.numel for x, _ in batch)
            if not batch or len(batch) == _MOST_JOBS or total > _MOST_ELEMENTS:
                batches.append(batch := [])
                open_batches[kind] = batch
            batch.append((node, chain))
    places: dict[Node, Node | None] = {}
    for batch in (x for x in batches if len(x) > 1):
        places |= {node: None for node, _ in batch}
        places[batch[-1][0]] = _joined([chain for _, chain in batch])
    program.nodes = [x for node in program.nodes if (x := places.get(node, node))]
