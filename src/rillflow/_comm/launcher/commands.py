"""The command lines of a job's ranks."""

from __future__ import annotations

import sys
from argparse import Namespace
from pathlib import Path


class Command:
    """What the ranks run, and whether they are told their local rank in an argument.

    PyTorch's launcher tells the script. Ours tells `rillflow run`, which knows if a script asks.
    """

    def __init__(self, options: Namespace, as_pytorch: bool) -> None:
        python = [] if options.no_python else [sys.executable, "-u", *["-m"] * options.module]
        words, script = [options.script, *options.arguments], 0
        tells, place = as_pytorch, 1
        if Path(words[0]).name == "rillflow":
            names = (i for i in range(2, len(words)) if not words[i].startswith("-"))
            script = next(names, 0) if words[1:2] == ["run"] else 0
            tells, place = bool(script), script + 1 if as_pytorch else 2
        self._tells = tells and not options.use_env
        self._program, self._arguments = python + words[:place], words[place:]
        self.name = Path(words[script]).name
        """The script's name without its folder, which may differ from host to host."""

    def for_rank(self, local_rank: int) -> list[str]:
        return [*self._program, *[f"--local-rank={local_rank}"] * self._tells, *self._arguments]
