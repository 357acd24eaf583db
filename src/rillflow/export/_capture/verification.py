"""A second line of defence: the finished program must agree with its function at other sizes."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from rillflow._core.modes import switched
from rillflow._core.pytree import tree_leaves
from rillflow._core.tensor import Tensor
from rillflow._ops.creation.factories import arange
from rillflow._ops.random.generator import saved_defaults
from rillflow.export._capture.decisions import CaptureError
from rillflow.export._capture.expressions import evaluate
from rillflow.export._capture.interpreter import run_flat
from rillflow.export._capture.ir import Condition, Draw, Program, Value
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
    return program.updates.keys().isdisjoint(program.weights) and not _unrepeatable(program)


def _unrepeatable(program: Program) -> set[Value]:
    """The values that depend on random numbers or unset memory."""
    found = set[Value]()
    for node in program.nodes:
        is_unset = node.op == "full" and node.operands[0] is None
        if is_unset or Draw in map(type, node.operands) or not found.isdisjoint(node.values):
            found.update(node.results)
    return found


def _outcome(run: Callable[[], list[Any]], inputs: list[Tensor], state: list[Tensor]) -> list[Any]:
    """A run's results, and its inputs afterwards. The state and the generators are put back."""
    before, restore_generators = [x.clone() for x in state], saved_defaults()
    try:
        leaves = [*run(), *inputs]
        return [x.clone() if state and isinstance(x, Tensor) else x for x in leaves]
    finally:
        restore_generators()
        for x, old in zip(state, before, strict=True):
            x.copy_(old)


def _agrees_at(subject: Subject, program: Program, sizes: Mapping[str, int]) -> bool:
    shapes = [tuple(evaluate(n, sizes) for n in x.shape) for x in program.inputs]
    ours, theirs = (list(map(resized, subject.examples, shapes)) for _ in range(2))
    state = [x.tensor for value, x in program.weights.items() if value in program.updates]

    def eagerly() -> list[Any]:
        payloads: list[Any] = [(x, x._alias()) for x in subject.rebound.values()]
        try:
            with restoring(subject):
                return tree_leaves(subject.call(theirs))
        finally:
            for x, payload in payloads:
                x._take_payload(payload)

    try:
        expected = _outcome(eagerly, theirs, state)
    except (RuntimeError, ValueError, IndexError, AssertionError):
        return True  # The model does not take these values, so there is nothing to compare.
    results = _outcome(lambda: run_flat(program, ours), ours, state)
    if len(results) != len(expected):
        return False
    meanings = [*program.results, *(program.updates.get(x, x) for x in program.inputs)]
    loose = _unrepeatable(program)
    return all(
        a.shape == b.shape if type(x) is Value and x in loose else _agree(a, b)
        for x, a, b in zip(meanings, expected, results, strict=True)
    )


def verify(
    subject: Subject,
    program: Program,
    traced: Mapping[str, int],
    examples: Mapping[str, int] | None = None,
) -> None:
    """With `examples`, also at those sizes and at 1, which a table of names is likely to hold."""
    cases = [other_sizes(program, traced)] if traced else []
    if examples:
        ones = (repaired(program, program.conditions, examples, {name: 1}) for name in examples)
        cases += [dict(examples), *filter(None, ones)]
    with switched(grad=False):
        for position, sizes in enumerate(cases):
            is_new = sizes not in cases[:position] and (examples or sizes != traced)
            if is_new and not _agrees_at(subject, program, sizes):
                given = ", ".join(f"{name} = {size}" for name, size in sizes.items())
                raise CaptureError(
                    f"the program differs from the model at {given}. The model keeps state in"
                    " Python, puts a size in a string, tests the type of a size, or acts otherwise"
                    " while it is exported"
                )
