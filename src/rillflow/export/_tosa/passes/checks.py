"""Take the checks on values out of a function. TOSA cannot raise, but whoever calls it can."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rillflow._graph.ir import Origin
from rillflow.export._tosa.arithmetic import Term, reduce
from rillflow.export._tosa.ir import Value, rewritten
from rillflow.export._tosa.movement import reshape
from rillflow.export._tosa.refusals import origin_of


class Check(NamedTuple):
    """What to raise if a requirement fails."""

    error: type[Exception]
    requirement: str
    origin: Origin

    def failure(self) -> Exception:
        error = self.error(f"{self.origin.operator}: {self.requirement}")
        error.add_note(f"The call was traced at {self.origin.line}.")
        return error


def extract_checks(results: Sequence[Value]) -> tuple[list[Value], list[tuple[Check, Value]]]:
    """The results without "checked" operators, and the checks, each with a flag that it fails."""
    masks: dict[tuple[Check, int], Term] = {}

    def unchecked(value: Value, operands: tuple[Value, ...]) -> Value:
        if value.op != "checked":
            return value.but(operands=operands)
        holds = Term(reshape(operands[1], (-1,)))
        check = Check(value.attrs["error"], value.attrs["requirement"], origin_of(value))
        key = check, holds.value.numel
        masks[key] = masks[key] & holds if key in masks else holds
        return operands[0]

    results = rewritten(results, unchecked)
    return results, [(key[0], reduce("any", (~holds).value, [0])) for key, holds in masks.items()]
