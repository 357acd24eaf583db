"""Running an optimised program, in the way that its back end prefers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from rillflow._core.backend import Array, Backend
from rillflow._core.modes import modes, settings
from rillflow._graph import interpreter
from rillflow._graph.ir import Program

Workspace: TypeAlias = dict[Backend, Any]
"""Each back end's memory for the intermediate values of programs that take turns."""


class Executable:
    """A program that is ready to run. A back end overrides `_run`, which here interprets it."""

    def __init__(self, program: Program) -> None:
        self.program = program

    def prepare(self, inputs: Sequence[Array], numbers: Sequence[Any]) -> int:
        """Compile what a run on such inputs needs. Gives the bytes of the copies that it adds."""
        return 0

    def __call__(self, inputs: Sequence[Array], numbers: Sequence[Any]) -> list[Array]:
        """Write the program's updates into `inputs`, and return its outputs in fresh memory.

        `numbers` are the values of its symbolic scalars.
        """
        if modes.observers:
            raise NotImplementedError(
                "the operators inside a graph cannot be counted or drawn; use its module instead"
            )
        if (profiler := settings.profiler) is not None:
            return profiler.timed("graph", (), lambda: self._run(inputs, numbers), allocates=True)
        return self._run(inputs, numbers)

    def _run(self, inputs: Sequence[Array], numbers: Sequence[Any]) -> list[Array]:
        return interpreter.run(self.program, inputs, numbers)


def executable_for(program: Program, workspace: Workspace | None) -> Executable:
    return program.device._backend.executable(program, workspace) or Executable(program)
