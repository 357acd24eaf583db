"""Who is calling: the user's line and operator, for reports and errors. Most of it is slow."""

import itertools
import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from types import FrameType

from rillflow._core.modes import modes

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_NOT_THE_USERS = (_PACKAGE, os.path.dirname(traceback.__file__) + os.sep + "contextlib.py")


def _frames() -> Iterator[FrameType]:
    """From the innermost outwards."""
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def user_line() -> str:
    """`path:number` of the innermost line that is not ours."""
    for frame in _frames():
        if not frame.f_code.co_filename.startswith(_NOT_THE_USERS):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
    return "an unknown line"


def called_by_user() -> tuple[str, list[str]]:
    """The module of ours that the user's line called, and the functions that this led to."""
    module, names = "", list[str]()
    for frame in _frames():
        if not frame.f_code.co_filename.startswith(_NOT_THE_USERS):
            break
        if frame.f_code.co_qualname.startswith("reporting.<locals>."):
            continue
        is_entry = frame.f_code.co_qualname.startswith("entry.<locals>.")
        names.append(frame.f_locals["name"] if is_entry else frame.f_code.co_name)
        module = frame.f_globals["__name__"]
    return module, names[::-1]


def warn(message: str) -> None:
    """Warn at the user's line. The call gets no plan, which would leave the warning out."""
    if modes.tracer is not None and modes.tracer.kind == "recorded":
        modes.tracer.refuse(message)
    ours = itertools.takewhile(lambda x: x.f_code.co_filename.startswith(_NOT_THE_USERS), _frames())
    warnings.warn(message, stacklevel=1 + len(list(ours)))


def running_operator(otherwise: str) -> str:
    """The outermost operator that the user's line has led to."""
    name = otherwise
    for frame in _frames():
        if not frame.f_code.co_filename.startswith(_NOT_THE_USERS):
            break
        if frame.f_code.co_qualname == "entry.<locals>.composite":
            name = frame.f_locals["name"].strip("_")
        elif frame.f_code.co_qualname.startswith("BackwardPass.") and "node" in frame.f_locals:
            return frame.f_locals["node"].name()
    return name


_USER, _OURS, _ENTRY, _GRAPH = range(4)
_GRAPH_PARTS = ("/_graph/", "/compiler/", "/_transforms/deferral/", "/_backends/cuda/graph")
_roles: dict[str, int] = {}


def _role(file: str) -> int:
    if not file.startswith((_PACKAGE, "<rillflow")):
        return _USER
    own = file.removeprefix(_PACKAGE.rstrip(os.sep)).replace(os.sep, "/")
    if own == "/_core/dispatch/entry.py":
        return _roles.setdefault(file, _ENTRY)
    return _roles.setdefault(file, _GRAPH if own.startswith(_GRAPH_PARTS) else _OURS)


def calling_operator(otherwise: str) -> str:
    """Like `running_operator`, but quick, and also inside a plan or a graph's `node`."""
    frame: FrameType | None = sys._getframe(1)
    entry, is_in_graph = None, False
    while frame and (role := _roles.get(file := frame.f_code.co_filename) or _role(file)):
        if role == _ENTRY and not is_in_graph:
            entry = frame
        elif role == _GRAPH:  # An operator further out has only made the graph run.
            origin = getattr(frame.f_locals.get("node"), "origin", None)
            if origin is not None:
                return origin.operator
            is_in_graph = True
        frame = frame.f_back
    return otherwise if entry is None else entry.f_locals["name"]
