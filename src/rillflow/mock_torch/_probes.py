"""Tells a program's test for a feature from its use of a name.

`hasattr(torch, "x")` and `torch.x` reach a module in the same way, so the difference is read from
the code that asks. A test is told that a placeholder is absent, and takes its other path.
"""

from __future__ import annotations

import ast
import bisect
import dis
import linecache
import re
import sys
import warnings
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType

_PASSED_THROUGH = "rillflow.mock_torch.", "importlib._bootstrap", "_frozen_importlib"
_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError"}
_ANY_ERROR = {"Exception", "BaseException"}
_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda


def _asker() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_PASSED_THROUGH):
        frame = frame.f_back
    return frame


@lru_cache(maxsize=64)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _executed(frame: FrameType) -> list[dis.Instruction]:
    """The instructions up to the one that is running."""
    listing = _instructions(frame.f_code)
    return listing[: bisect.bisect_right(listing, frame.f_lasti, key=lambda x: x.offset)]


def _callee(executed: list[dis.Instruction]) -> str | None:
    """The name that the running call starts with."""

    def start(instruction: dis.Instruction) -> tuple[object, object]:
        place = instruction.positions or dis.Positions()
        return place.lineno, place.col_offset

    loads = (x for x in reversed(executed) if x.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    return next((x.argval for x in loads if start(x) == start(executed[-1])), None)


@lru_cache(maxsize=8)
def _parse(source: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python has given them already.
            return ast.parse(source)
    except (SyntaxError, ValueError):
        return None


def _enclosing(frame: FrameType) -> Iterator[tuple[ast.AST, ast.stmt]]:
    """The running statement and those around it, from the outside in, each after its parent."""
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    node: ast.AST | None = _parse(source)
    while node is not None:
        children = ast.iter_child_nodes(node)
        spans = (x for x in children if isinstance(x, ast.stmt | ast.ExceptHandler))
        inner = next((x for x in spans if x.lineno <= frame.f_lineno <= (x.end_lineno or 0)), None)
        if isinstance(inner, ast.stmt):
            yield node, inner
        node = inner


def _names(node: ast.AST | None) -> set[str]:
    return {x.id for x in ast.walk(node) if isinstance(x, ast.Name)} if node else {"BaseException"}


def _handlers(block: ast.AST) -> Iterator[tuple[set[str], bool]]:
    """The errors that a `try` or a `suppress` catches, and whether it then goes on."""
    if isinstance(block, ast.Try):
        for handler in block.handlers:
            yield _names(handler.type), not isinstance(handler.body[-1], ast.Raise)
    elif isinstance(block, ast.With):
        for call in (item.context_expr for item in block.items):
            if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("suppress"):
                yield _names(call), True


def _only_looks(statement: ast.stmt) -> bool:
    return not any(isinstance(x, ast.Call) for x in ast.walk(statement))


def _imports_torch(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Import) and any(x.name == "torch" for x in statement.names)


def _has_fallback(frame: FrameType, errors: set[str], only_looking: bool = False) -> bool:
    """Whether the running statement is tried, with another path to take after one of `errors`."""
    entries = dis.Bytecode(frame.f_code).exception_entries  # type: ignore[attr-defined]
    if not any(entry.start <= frame.f_lasti < entry.end for entry in entries):
        return False  # Most statements end here, and their source is not parsed.
    steps = list(_enclosing(frame))[::-1]
    if only_looking and not (steps and _only_looks(steps[0][1])):
        return False
    for block, statement in steps:
        if isinstance(block, _SCOPES):
            break
        if not isinstance(block, ast.Try | ast.With) or statement not in block.body:
            continue
        for caught, goes_on in _handlers(block):
            if caught & errors:  # A block that imports `torch` tests for that, which is there.
                return goes_on and not any(map(_imports_torch, block.body))
            if caught & _ANY_ERROR:  # Around real work, it is there for that work's failures.
                is_test = all(_only_looks(x) and not _imports_torch(x) for x in block.body)
                return goes_on and is_test
    return False


def tests_attribute(is_listed: bool = True) -> bool:
    """Whether the attribute that is being looked up is only tested for.

    One that is not listed in the index is given only to code that plainly asks for it.
    """
    frame = _asker()
    if str(frame.f_globals.get("__name__")).startswith("rillflow."):
        return True
    executed = _executed(frame)
    running = executed[-1]
    if running.opname in ("IMPORT_NAME", "IMPORT_FROM"):
        return _has_fallback(frame, _IMPORT_ERRORS)
    if running.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return _has_fallback(frame, {"AttributeError"}, only_looking=True)
    callee = _callee(executed) if running.opname in ("CALL", "PRECALL") else None
    if callee == "getattr":
        return running.arg != 2
    return callee == "hasattr" or not is_listed


def tests_submodule() -> bool:
    """As `tests_attribute`, but `torch.a.b` only passes through `a`."""
    return not _executed(_asker())[-1].opname.startswith("LOAD_") and tests_attribute()


def tests_import(module: str) -> bool:
    """Whether the module that is being searched for is only tested for."""
    frame = _asker()
    if frame.f_globals.get("__name__") == "importlib.util":  # `find_spec` imports the parents.
        return frame.f_locals.get("fullname") == module
    *before, running = _executed(frame)
    if running.opname != "IMPORT_NAME":
        return False
    takes_names = next(x for x in reversed(before) if x.opname != "EXTENDED_ARG").argval
    if takes_names and f"{running.argval}.".startswith(f"{module}."):
        return False  # Each name is judged by itself.
    return _has_fallback(frame, _IMPORT_ERRORS)


def expects_attribute_error() -> bool:
    """Whether the running call has another path to take, for a PyTorch without the function."""
    return _has_fallback(_asker(), {"AttributeError"})


def is_decorating() -> bool:
    """Whether the running call applies a decorator, or makes one."""
    frame = _asker()
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno, frame.f_globals)
    place = _executed(frame)[-1].positions
    sign = re.match(r"\s*@", line)
    return bool(sign and place and place.col_offset == sign.end())
