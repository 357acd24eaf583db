"""`set_stance`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

from rillflow._core.checks import check_choice
from rillflow.compiler._budget import all_budgets

F = TypeVar("F", bound=Callable[..., Any])

_STANCES = (
    "default", "force_eager", "eager_on_recompile", "fail_on_recompile", "eager_then_compile",
    "aot_eager_then_compile",
)  # fmt: skip

_stance = "default"


def current_stance() -> str:
    return _stance


def _switch(stance: str) -> str:
    global _stance
    before, _stance = _stance, stance
    for budget in list(all_budgets) if stance == "fail_on_recompile" else ():
        budget.resume()
    return before


class set_stance(contextlib.ContextDecorator):
    """Say how all compiled functions run: from now on, in a `with` block, or as a decorator.

    "force_eager" defers nothing. "eager_on_recompile" uses the code that there is, and compiles no
    more. "fail_on_recompile" raises after a call that would have compiled. The two that end in
    "then_compile" leave a function's first call eager. The keywords are hints that do nothing.

    >>> with flow.compiler.set_stance("force_eager"):
    ...     flow.compile(flow.compiler.is_compiling)()
    False
    """

    def __init__(
        self,
        stance: str = "default",
        *,
        skip_guard_eval_unsafe: bool = False,
        force_backend: Any = None,
    ) -> None:
        check_choice("set_stance: stance", stance, _STANCES)
        self._stance, self._before = stance, _switch(stance)

    def __enter__(self) -> None:
        _switch(self._stance)

    def __exit__(self, *exception: object) -> None:
        _switch(self._before)

    def _recreate_cm(self) -> set_stance:
        return set_stance(self._stance)

    def __call__(self, function: F) -> F:
        _switch(self._before)
        return super().__call__(function)
