"""Graph breaks under `compile`: what a report lists, and `fullgraph=True` refuses.

They are what the program itself asks for. A value that a layer or an optimizer reads, to check an
argument or to count steps, may end a stretch but is no break.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rillflow._core.callers import called_by_user, user_line
from rillflow._core.modes import modes, switched
from rillflow._transforms.tracing import GraphBreak
from rillflow.compiler import _report

_READERS = """
    item tolist numpy equal allclose is_nonzero __array__ __bool__ __complex__ __contains__
    __float__ __index__ __int__
"""
_SHAPERS = "argwhere bincount masked_select nonzero repeat_interleave unique unique_consecutive"
_REASONS = (
    dict.fromkeys(_READERS.split(), "a value is read")
    | dict.fromkeys(_SHAPERS.split(), "a shape depends on data")
    | dict.fromkeys(("__format__", "__repr__", "__str__"), "a tensor is printed")
)


def _reason() -> str | None:
    module, names = called_by_user()
    if module.startswith(("rillflow.distributed", "rillflow.comm")):
        return "a collective runs"
    if names and names[0] in ("__getitem__", "where"):
        is_index = "__index__" in names  # One integer in a subscript fixes no shape.
        return None if is_index else _REASONS["nonzero"]
    return _REASONS.get(names[0]) if names else None


def _report_break(reason: str | None = None) -> None:
    if reason := reason or _reason():
        _report.note_break(reason)


def _refuse_break(reason: str | None = None) -> None:
    if reason := reason or _reason():
        raise GraphBreak(f"{reason} at {user_line()}, a graph break that fullgraph=True forbids")


def watching(function: Callable[..., Any], fullgraph: bool) -> Callable[..., Any]:
    """The function, with its breaks refused or reported if need be."""
    if not (fullgraph or _report.reports) or modes.on_graph_break is _refuse_break:
        return function

    def watched(*args: Any, **kwargs: Any) -> Any:
        with switched(on_graph_break=_refuse_break if fullgraph else _report_break):
            return function(*args, **kwargs)

    return watched
