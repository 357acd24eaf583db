"""The command lines of a job's ranks."""

from __future__ import annotations

import ast
import sys
import warnings
from argparse import Namespace
from pathlib import Path

_LOCAL_RANK_FLAGS = "--local-rank", "--local_rank"


def _declared_flag(script: str) -> str | None:
    """The flag for its local rank that a PyTorch script is sure to take, and to need."""
    try:
        with warnings.catch_warnings(action="ignore"):  # The ranks will give them.
            nodes = list(ast.walk(ast.parse(Path(script).read_bytes())))
    except (OSError, SyntaxError, ValueError):
        return None
    modules = [x.name for node in nodes if isinstance(node, ast.Import) for x in node.names]
    modules += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    packages = {module.partition(".")[0] for module in modules}
    methods = [
        (node.func.attr, node)
        for node in nodes
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
    ]
    if "torch" not in packages or any(name == "add_subparsers" for name, _ in methods):
        return None
    declared = {
        argument.value
        for name, call in methods
        if name == "add_argument" and not {x.arg for x in call.keywords} & {"action", "nargs"}
        for argument in call.args
        if isinstance(argument, ast.Constant)
    }
    return next((flag for flag in _LOCAL_RANK_FLAGS if flag in declared), None)


class Command:
    """What the ranks run, and whether they are told their local rank in an argument."""

    def __init__(self, options: Namespace, as_pytorch: bool) -> None:
        python = [] if options.no_python else [sys.executable, "-u", *["-m"] * options.module]
        words, script = [options.script, *options.arguments], 0
        self._flag = _LOCAL_RANK_FLAGS[0] if as_pytorch else None
        if Path(words[0]).name == "rillflow":
            names = (i for i in range(2, len(words)) if not words[i].startswith("-"))
            script = next(names, 0) if words[1:2] == ["run"] else 0
            self._flag = (self._flag or _declared_flag(words[script])) if script else None
        if options.use_env:
            self._flag = None
        self._program, self._arguments = python + words[: script + 1], words[script + 1 :]
        self.name = Path(words[script]).name
        """The script's name without its folder, which may differ from host to host."""

    def for_rank(self, local_rank: int) -> list[str]:
        flags = [f"{self._flag}={local_rank}"] if self._flag else []
        return [*self._program, *flags, *self._arguments]
