"""Finding the uses of a proxy that Python does not tell it about, from the code that runs."""

from __future__ import annotations

import contextlib
import dis
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from rillflow._core import callers


class Test(NamedTuple):
    """An expression whose result would depend on the proxy itself, and not on its value."""

    operator: str
    """Either "is" or "type"."""
    lines: range
    variables: set[str]


def is_users(frame: FrameType) -> bool:
    return not frame.f_code.co_filename.startswith(callers._NOT_THE_USERS)


def _span(x: dis.Instruction) -> tuple[Any, Any] | None:
    if (p := x.positions) is None or p.lineno is None:
        return None
    return (p.lineno, p.col_offset or 0), (p.end_lineno, p.end_col_offset or 0)


def _contains(outer: dis.Instruction, inner: dis.Instruction) -> bool:
    a, b = _span(outer), _span(inner)
    return a is not None and b is not None and a[0] <= b[0] and b[1] <= a[1]


def _is_call(x: dis.Instruction) -> bool:
    return x.opname in ("CALL", "CALL_KW", "CALL_FUNCTION_EX")


def _is_discarded(every: list[dis.Instruction], part: dis.Instruction) -> bool:
    return any(
        _is_call(x) and after.opname == "POP_TOP" and _contains(x, part)
        for x, after in itertools.pairwise(every)
    )


def _variables(x: dis.Instruction) -> tuple[str, ...]:
    """One instruction may load two."""
    if "LOAD_FAST" not in x.opname and x.opname != "LOAD_DEREF":
        return ()
    return x.argval if isinstance(x.argval, tuple) else (x.argval,)


@functools.lru_cache(maxsize=256)
def _tests(code: CodeType) -> list[Test]:
    every, found = list(dis.get_instructions(code)), []
    for position, x in enumerate(every):
        if x.opname == "IS_OP" and every[position - 1].argrepr != "None":
            operator, whole = "is", x
        elif x.opname == "LOAD_GLOBAL" and x.argval == "type":
            calls = (y for y in every[position:] if _is_call(y) and _contains(y, x))
            operator, whole = "type", next(calls, x)
            if _is_discarded(every, whole):
                continue
        else:
            continue
        if span := _span(whole):
            names = {name for y in every if _contains(whole, y) for name in _variables(y)}
            found.append(Test(operator, range(span[0][0], span[1][0] + 1), names))
    return found


def is_discarded(frame: FrameType) -> bool:
    """Whether the frame is making an argument for a call that is a statement, such as `print`."""
    every = list(dis.get_instructions(frame.f_code))
    return _is_discarded(every, next(x for x in reversed(every) if x.offset <= frame.f_lasti))


@contextlib.contextmanager
def watching(meet: Callable[[str, list[Any], str], None]) -> Iterator[None]:
    """Before each `Test` in the user's code, `meet` gets its operator, variables and line."""

    def on_line(frame: FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        for operator, lines, names in _tests(code) if event == "line" else ():
            if frame.f_lineno in lines:
                values = [frame.f_locals.get(name) for name in names]
                meet(operator, values, f"{code.co_filename}:{frame.f_lineno}")
        return on_line

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        return on_line if is_users(frame) and package not in sys.stdlib_module_names else None

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(before)
