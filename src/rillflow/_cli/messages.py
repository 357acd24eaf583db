"""The commands' messages, and the checks of their numeric arguments."""

import argparse
import math
import re
import sys
from collections.abc import Callable

_LONGEST = 600
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    """With the characters spelled out that a terminal would obey, as a file's name may hold."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def describe(problem: BaseException | str) -> str:
    if isinstance(problem, OSError) and problem.filename:
        return f"{problem.filename}: {problem.strerror}"
    return str(problem)


def complain(command: str, problem: BaseException | str) -> None:
    """Say what went wrong, in one line."""
    text = harmless(" ".join(line.strip() for line in describe(problem).splitlines()))
    print(f"rillflow {command}: {text[:_LONGEST]}{'...' * (len(text) > _LONGEST)}", file=sys.stderr)


def at_least(least: float, kind: type = int) -> Callable[[str], float]:
    """An argument type for a finite number with a lower bound."""

    def number(text: str) -> float:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {least}, got {text}")
        return value

    number.__name__ = kind.__name__
    return number
