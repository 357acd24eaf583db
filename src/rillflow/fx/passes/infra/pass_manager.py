"""Runs passes in turn, until they change nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from rillflow.fx.graph_module import GraphModule
from rillflow.fx.passes.infra.pass_base import PassResult
from rillflow.nn.modules.module import Module

__all__ = ["PassManager", "pass_result_wrapper", "this_before_that_pass_constraint"]

_Pass = Callable[..., Any]
_Constraint = Callable[[_Pass, _Pass], bool]


def pass_result_wrapper(fn: _Pass) -> _Pass:
    """Make a pass of a function that returns a module, or changes its argument and returns None."""

    @functools.wraps(fn)
    def wrapped(module: Module) -> PassResult:
        result = fn(module)
        if isinstance(result, PassResult):
            return result
        return PassResult(module if result is None else result, True)

    return wrapped


def this_before_that_pass_constraint(this: _Pass, that: _Pass) -> _Constraint:
    """A constraint, which says of two passes whether the first may run before the second."""
    return lambda first, second: not (first == that and second == this)


class PassManager:
    """Runs passes, which return a `PassResult`, for up to `steps` rounds."""

    def __init__(
        self,
        passes: list[_Pass] | None = None,
        constraints: list[_Constraint] | None = None,
        steps: int | None = None,
        run_checks_after_each_pass: bool = False,
        suppress_check_failures: bool = False,
    ) -> None:
        self.passes, self.constraints, self.steps = passes or [], constraints or [], steps or 1
        self.run_checks_after_each_pass = run_checks_after_each_pass
        self.suppress_check_failures = suppress_check_failures
        self._checks: list[Callable[[Module], None]] = []

    def add_pass(self, _pass: _Pass) -> None:
        """Add a pass at the end."""
        self.passes.append(_pass)

    def add_constraint(self, constraint: _Constraint) -> None:
        """Add a constraint on the passes' order."""
        self.constraints.append(constraint)

    def add_checks(self, check: Callable[[Module], None]) -> None:
        """Add a check of the module, which runs at the start and optionally after each pass."""
        self._checks.append(check)

    def check(self, module: Module) -> None:
        """Run the checks."""
        for check in self._checks:
            try:
                check(module)
            except Exception:
                if not self.suppress_check_failures:
                    raise

    def solve_constraints(self) -> None:
        """Put the passes in an order that the constraints allow."""
        waiting, ordered = list(self.passes), []
        while waiting:
            for first in waiting:
                others = [x for x in waiting if x is not first]
                if all(allows(first, x) for x in others for allows in self.constraints):
                    break
            else:
                raise RuntimeError(f"PassManager: no order of {waiting} meets the constraints")
            waiting.remove(first)
            ordered.append(first)
        self.passes = ordered

    def __call__(self, module: Module) -> PassResult:
        self.solve_constraints()
        self.check(module)
        modified = False
        for _ in range(self.steps):
            changes = []
            for run in self.passes:
                if not hasattr(result := run(module), "graph_module"):
                    raise TypeError(f"PassManager: {run!r} must return a PassResult")
                module = result.graph_module
                changes.append(result.modified)
                if isinstance(module, GraphModule):
                    module.recompile()
                if self.run_checks_after_each_pass:
                    self.check(module)
            if not any(changes):
                break
            modified = True
        return PassResult(module, modified)
