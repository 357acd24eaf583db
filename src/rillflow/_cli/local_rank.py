"""`--local-rank` for the scripts that expect it from their launcher.

Without it they would train separate copies. Other scripts would refuse it, and only a script's own
parser can tell which kind it is.
"""

from __future__ import annotations

import argparse
import functools
import sys
from typing import Any

from rillflow._core import dialect

_FLAGS = "--local-rank", "--local_rank"


def offer(local_rank: int) -> None:
    """Put the flag first on the command line of each parser that declares it, wherever that is."""
    parse = argparse.ArgumentParser.parse_known_args

    @functools.wraps(parse)
    def offering(parser: argparse.ArgumentParser, args: Any = None, namespace: Any = None) -> Any:
        actions = parser._option_string_actions
        flags = [flag for flag in _FLAGS if flag in actions and actions[flag].nargs in (None, "?")]
        if flags and dialect.current().package != "oneflow":
            args = [f"{flags[0]}={local_rank}", *(sys.argv[1:] if args is None else args)]
        return parse(parser, args, namespace)

    argparse.ArgumentParser.parse_known_args = offering  # type: ignore[method-assign, assignment]
