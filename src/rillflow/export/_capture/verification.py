"""A second line of defence: the finished program must agree with its function at other sizes."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from rillflow._core.modes import switched
from rillflow._core.pytree import tree_leaves
from rillflow._core.tensor import Tensor
from rillflow._ops.creation.factories import arange
from rillflow.export._capture.decisions import CaptureError
from rillflow.export._capture.expressions import evaluate
from rillflow.export._capture.interpreter import run_flat
from rillflow.export._capture.ir import Condition, Draw, Program
from rillflow.export._capture.tracing import Subject, restoring

_STEPS = [sign * n for n in (*range(1, 9), 14, 16, 32, 64) for sign in (1, -1)]


def _failures(program: Program, conditions: list[Condition], sizes: Mapping[str, int]) -> int:
    if not all(low <= sizes[name] <= high for name, (low, high) in program.ranges.items()):
        return len(conditions) + 1
    with contextlib.suppress(ZeroDivisionError):
        return sum(not evaluate(x.holds, sizes) for x in conditions)
    return len(conditions) + 1


def repaired(
    program: Program, conditions: list[Condition], sizes: Mapping[str, int], pins: Mapping[str, int]
) -> dict[str, int] | None:
    """Sizes with the `pins`, where the others have moved as far as the conditions need."""
    moves = [pins[name] - sizes[name] for name in pins]
    sizes, free = {**sizes, **pins}, [name for name in sizes if name not in pins]
    while count := _failures(program, conditions, sizes):
        options = (
            sizes | {name: sizes[name] + step}
            for step in (*moves, sum(moves), *(-n for n in moves), *_STEPS)
            for name in reversed(free)
            if sizes[name] + step > 0
        )
        better = next((x for x in options if _failures(program, conditions, x) < count), None)
        if better is None:
            return None
        sizes = better
    return sizes


def other_sizes(program: Program, traced: Mapping[str, int]) -> dict[str, int]:
    """As many as can be differ from the traced ones, and from each other in their steps."""
    sizes = dict(traced)
    for position, name in enumerate(traced):
        if sizes[name] == traced[name]:
            steps = itertools.chain(_STEPS[position * 2 :], _STEPS, [traced[name]])
            pins = ({name: traced[name] + n} for n in steps if traced[name] + n > 0)
            found = (repaired(program, program.conditions, sizes, x) for x in pins)
            sizes = next(filter(None, found), sizes)
    return sizes


def resized(example: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A copy whose elements repeat or are cut short, so that indices and masks stay valid."""
    if not example.numel():
        return example.new_zeros(shape)
    for dim, size in enumerate(shape):
        positions = arange(size, device=example.device) % example.shape[dim]
        example = example.index_select(dim, positions)
    return example.detach().contiguous().clone()


def _agree(a: Any, b: Any) -> bool:
    if not isinstance(a, Tensor) or not isinstance(b, Tensor):
        return type(a) is type(b) and (a is b or a == b or a != a)
    if a.shape != b.shape or a.dtype is not b.dtype:
        return False
    if not (a.is_floating_point() or a.is_complex()) or not a.numel():
        return bool((a == b).all())
    share = 5e-2 if a.dtype._is_half else 1e-3
    a, b = a._upcast(), b._upcast()
    scale = a.abs().nan_to_num(0, 0, 0).mean().item()
    return bool(a.isclose(b, share, share * min(scale, 1e3) + 1e-6, equal_nan=True).all())


def _is_repeatable(program: Program) -> bool:
    """Running any other would change the weights or the generator, or give unset memory."""
    operands: Iterator[Any] = (x for node in program.nodes for x in node.operands)
    if any(node.op == "full" and node.operands[0] is None for node in program.nodes):
        return False
    return program.updates.keys().isdisjoint(program.weights) and Draw not in map(type, operands)


def verify(subject: Subject, program: Program, traced: Mapping[str, int]) -> None:
    if (sizes := other_sizes(program, traced)) == traced or not _is_repeatable(program):
        return
    shapes = [tuple(evaluate(n, sizes) for n in x.shape) for x in program.inputs]
    with switched(grad=False):
        ours, theirs = (list(map(resized, subject.examples, shapes)) for _ in range(2))
        try:
            with restoring(subject):
                expected = tree_leaves(subject.call(theirs))
        except (RuntimeError, ValueError, IndexError, AssertionError):
            return  # The model does not take these values, so there is nothing to compare.
        results = run_flat(program, ours)
        if len(results) != len(expected) or not all(map(_agree, expected + theirs, results + ours)):
            given = ", ".join(f"{name} = {size}" for name, size in sizes.items())
            raise CaptureError(
                f"the program differs from the model at {given}. The model keeps state in Python,"
                " tests the type of a size, or acts otherwise while it is exported"
            )
