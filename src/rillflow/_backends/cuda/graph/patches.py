"""Gradients of slices, as those of `unbind`, written once and where their user wants them.

The engine adds each slice's gradient into zeros. Where the slices are apart, the sums go. If they
cover the whole, so do the zeros. A copy into another order then finds its work done.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from rillflow._graph.ir import Node, Program, Value, replaced
from rillflow._graph.passes.dead_code import drop_dead_code
from rillflow._graph.windows import Frame, update_p, window_p
from rillflow._ops.creation.factories import full_p
from rillflow._ops.pointwise.arithmetic import add_p
from rillflow._ops.shape.conversion import copy_p

_MOST_PATCHES = 16


def _box(frame: Frame) -> Sequence[range] | None:
    """The ranges of the base's dimensions that a window covers, if that is all it does."""
    steps = frame.steps()
    is_slice = steps and steps[0].kind == "slice" and all(x.kind != "slice" for x in steps[1:])
    return steps[0].argument if steps and is_slice else None


def _are_apart(a: Frame, b: Frame) -> bool:
    first, second = _box(a), _box(b)
    if a.layout is not b.layout or first is None or second is None:
        return False
    return any(x.stop <= y.start or y.stop <= x.start for x, y in zip(first, second, strict=True))


def _patched_zeros(value: Value, producers: dict[Value, Node]) -> list[Node]:
    """The node of the zeros and its updates, if that is how a value is made."""
    nodes: list[Any] = [producers.get(value)]
    while nodes[-1] and nodes[-1].primitive is update_p and len(nodes) <= _MOST_PATCHES:
        nodes.append(producers.get(nodes[-1].operands[0]))
    is_full = nodes[-1] and nodes[-1].primitive is full_p
    is_zero = is_full and type(nodes[-1].operands[0]) in (int, float) and not nodes[-1].operands[0]
    return nodes[::-1] if is_zero else []


def _drop_sums(program: Program) -> None:
    producers, terms = program.producers(), dict[Value, Value]()
    for node in program.nodes:
        if node.primitive is not add_p or len(node.values) < 2:
            continue
        (zeros, term), (total,) = replaced(node.operands, terms), node.results
        window = producers.get(zeros)
        if window is None or window.primitive is not window_p:
            continue
        nodes, frame = _patched_zeros(window.operands[0], producers), window.attrs["frame"]
        is_alike = (term.spec.shape, term.spec.dtype) == (total.spec.shape, total.spec.dtype)
        if is_alike and nodes and all(_are_apart(frame, x.attrs["frame"]) for x in nodes[1:]):
            terms[total] = term
    program.substitute(terms)


def _unshare_zeros(program: Program) -> None:
    """Equal fills were merged, and each update of a shared one would copy it."""
    producers, nodes = program.producers(), list[Node]()
    for node in program.nodes:
        fill = producers.get(node.operands[0]) if node.primitive is update_p else None
        if fill is not None and fill.primitive is full_p:
            node.operands[0] = Value(node.operands[0].spec)
            nodes.append(node.derive(full_p, fill.operands, node.operands[:1], **fill.attrs))
        nodes.append(node)
    program.nodes = nodes
    drop_dead_code(program)


def _drop_zeros(program: Program) -> None:
    producers, uses = program.producers(), program.use_counts()
    for node in program.nodes:
        nodes = _patched_zeros(node.results[0], producers) if node.primitive is update_p else []
        frames = [x.attrs["frame"] for x in nodes[1:]]
        is_covered = sum(x.view.numel for x in frames) == node.results[0].spec.numel
        if nodes and is_covered and all(uses[x.results[0]] == 1 for x in nodes[:-1]):
            pairs = ((a, b) for i, a in enumerate(frames) for b in frames[:i])
            if all(_are_apart(*pair) for pair in pairs):
                nodes[0].operands = [None]


def _order_as_copied(program: Program) -> None:
    producers = program.producers()
    for node in program.nodes:
        window = producers.get(node.operands[0]) if node.primitive is copy_p else None
        if window is None or window.primitive is not window_p or node.attrs["order"] is None:
            continue
        frame, nodes = window.attrs["frame"], _patched_zeros(window.operands[0], producers)
        steps = frame.steps() if nodes else None
        if steps and [x.kind for x in steps] == ["permute"]:
            order = tuple(steps[0].argument[dim] for dim in node.attrs["order"])
            nodes[0].attrs = nodes[0].attrs | {"order": order}


def simplify_patches(program: Program, weights: Collection[Value]) -> None:
    _drop_sums(program)
    _unshare_zeros(program)
    _order_as_copied(program)
    _drop_zeros(program)
