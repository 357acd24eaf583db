"""Lifting the conditions that shut out sizes of 0 and 1 for no reason.

Code often asks whether a sequence has one token, or a cache is empty, and then does the same either
way. So the function is traced again with such sizes fixed. If that gives the program that we have,
with those sizes put in, the program holds there too.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

from rillflow._ops.creation.data import elements
from rillflow.export._capture.decisions import Decisions
from rillflow.export._capture.expressions import (
    Expr,
    build,
    evaluate,
    substitute,
)
from rillflow.export._capture.ir import Condition, Program, Value, mapped
from rillflow.export._capture.proofs import Prover
from rillflow.export._capture.tracer import place_of
from rillflow.export._capture.tracing import Subject, trace

_MOST_TRACES, _MOST_NAMES = 12, 4
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1}


def _numbered(program: Program, sizes: Mapping[str, Any], table: dict[Any, int]) -> list[Any]:
    """The results as numbers that are equal, within one `table`, only for equal computations."""
    numbers: dict[Value, tuple[int, Any]] = {}  # Elements in row-major order, and a shape.

    def key(x: Any) -> Any:
        return numbers[x] if type(x) is Value else repr(mapped(lambda n: substitute(n, sizes), x))

    def define(x: Value, *meaning: Any, same_as: Value | None = None) -> None:
        shape = tuple(substitute(n, sizes) for n in x.shape)
        number = table.setdefault((x.dtype, shape, *(() if 0 in shape else meaning)), len(table))
        numbers[x] = numbers[same_as][0] if same_as and 0 not in shape else number, shape

    for position, x in enumerate(program.inputs):
        define(x, "input", position)
    for x, (tensor, name) in program.weights.items():
        is_small = name is None and tensor.numel() <= 2**16
        define(x, elements(tensor).tobytes() if is_small else place_of(tensor))
    for node in program.nodes:
        operands, result = node.operands, node.results[0]
        shape = tuple(substitute(n, sizes) for n in result.shape)
        if node.op == "cat":
            operands = [x for x in operands if 0 not in numbers[x][1]]
        is_same = node.op in ("view", "squeeze", "unsqueeze") or (node.op, len(operands)) == (
            "cat",
            1,
        )
        if node.op in ("expand", "slice", "select"):
            is_same = build("mul", 1, *shape) == build("mul", 1, *numbers[operands[0]][1])
        elif node.op == "permute":
            moved = [d for d, n in zip(node.attrs["dims"], shape, strict=True) if n != 1]
            is_same = moved == sorted(moved)
        elif node.op in _NEUTRAL and type(operands[0]) is Value:
            is_same = operands[0].dtype is result.dtype and key(operands[1]) == str(
                _NEUTRAL[node.op]
            )
        meaning = (
            node.op,
            *map(key, operands),
            *((k, key(x)) for k, x in sorted(node.attrs.items())),
        )
        for position, x in enumerate(node.results):
            define(x, position, *meaning, same_as=operands[0] if is_same else None)
    updates = itertools.chain(*program.updates.items())
    return [program.result_tree, *map(key, program.results), *map(key, updates)]


def _solved(program: Program) -> tuple[dict[str, Any], list[Condition]]:
    """The sizes that follow from others, and the conditions that say so."""
    solved: dict[str, Any] = {}
    used = []
    for condition in program.conditions:
        holds = substitute(condition.holds, solved)
        if type(holds) is Expr and holds.op == "eq":
            for side, other in holds.args[::-1], holds.args:
                is_size = type(side) is Expr and side.op == "size"
                if is_size and side.args[0] not in getattr(other, "names", ()):
                    new = {side.args[0]: other}
                    solved = {name: substitute(x, new) for name, x in solved.items()} | new
                    used.append(condition)
                    break
    return solved, used


def _holds_always(holds: Any, ranges: Mapping[str, Any]) -> bool:
    """It takes 0, 1 and the larger values of each size apart."""
    names = sorted(getattr(holds, "names", ()))
    if len(names) > _MOST_NAMES:
        return False
    larger = Prover({name: (max(low, 2), max(high, 2)) for name, (low, high) in ranges.items()})
    options = [[*range(ranges[name].low, 2), Expr("size", name)] for name in names]
    cases = (dict(zip(names, x, strict=True)) for x in itertools.product(*options))
    try:
        return all(larger.truth(substitute(holds, case)) for case in cases)
    except ZeroDivisionError:
        return False


def _fails(holds: Any, hints: Mapping[str, int]) -> bool:
    try:
        return not evaluate(holds, hints)
    except ZeroDivisionError:
        return True


def _following(
    program: Program, hints: Mapping[str, int], pins: Mapping[str, int]
) -> dict[str, int]:
    """The sizes to trace at beside the `pins`. One that is compared with a sum stays that sum."""
    sizes = {**hints, **pins}
    for a, b, total in itertools.permutations(hints, 3):
        is_sum = a in pins and total not in pins and hints[a] + hints[b] == hints[total]
        if is_sum and any(x.holds.names >= {a, b, total} for x in program.conditions):
            sizes[total] = sizes[a] + sizes[b]
    return sizes


def admit_small_sizes(
    subject: Subject, program: Program, hints: Mapping[str, int], examples: Mapping[str, int]
) -> None:
    solved, equations = _solved(program)
    others = [x._replace(holds=substitute(x.holds, solved)) for x in program.conditions]
    others = [x for x in others if type(x.holds) is Expr]

    def blockers(pins: Mapping[str, int]) -> list[Condition]:
        return [x for x in others if _fails(x.holds, _following(program, hints, pins))]

    def is_telling(condition: Condition, name: str, size: int) -> bool:
        """An empty input is worth a trace only if the user's code asks about just that."""
        return not condition.is_about_emptiness and (
            size == 1 or condition not in blockers({name: 1})
        )

    def case_at(pins: Mapping[str, int]) -> list[Any] | None:
        """What else the program needs to hold at these sizes, if it does."""
        sizes = {name: substitute(x, pins) for name, x in solved.items()} | dict(pins)
        shapes = [tuple(substitute(n, sizes) for n in x.shape) for x in program.inputs]
        table: dict[Any, int] = {}
        try:
            small = trace(
                subject, shapes, Decisions(program.ranges, _following(program, hints, pins), ())
            )
            if _numbered(small, {}, table) != _numbered(program, sizes, table):
                return None
        except Exception:  # The model does not take these sizes.
            return None
        return [x.holds for x in small.conditions]

    candidates = [
        {name: size}
        for size, (name, (low, _)) in itertools.product((1, 0), program.ranges.items())
        if name not in solved and low <= size
        if any(examples[name] == 0 or is_telling(x, name, size) for x in blockers({name: size}))
    ]
    cases: list[tuple[dict[str, int], list[Any]]] = []
    for count, pins in enumerate(candidates):  # It grows by each combination of what has held.
        if count < _MOST_TRACES and (needs := case_at(pins)) is not None:
            singles = [x for x, _ in cases if len(x) == 1 and x.keys().isdisjoint(pins)]
            candidates += [x | pins for x in singles if x | pins not in candidates]
            cases.append((pins, needs))
    if not cases:
        return
    lifted = {x.holds for pins, _ in cases for x in blockers(pins)}
    standing = {x.holds for x in others} - lifted
    program.conditions, ranges = equations, dict(program.ranges)
    for holds, _, is_about_emptiness in others:
        if is_about_emptiness and holds in standing and holds.args[0].op == "size":
            name = str(holds.args[0])
            ranges[name] = ranges[name]._replace(low=max(ranges[name].low, 1))
    for condition in others:
        ways = [condition.holds]
        for pins, needs in cases:
            if condition in blockers(pins):
                known = {substitute(x, pins) for x in standing}
                fixed = (build("eq", Expr("size", name), n) for name, n in pins.items())
                ways.append(build("and", *fixed, *(x for x in needs if x not in known)))
        if not ways[1:]:
            program.conditions.append(condition)
        elif not _holds_always(holds := build("or", *ways), ranges):
            program.conditions.append(condition._replace(holds=holds))
