"""Install packages and their dependencies through pip, without PyTorch and its CUDA wheels."""

import argparse
import contextlib
import importlib.util
import subprocess
import sys
from pathlib import Path

from rillflow._cli.messages import complain
from rillflow.mock_torch._settings import VERSIONS

_PIP = Path(__file__).with_name("pip_without_pytorch.py")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "arguments",
        nargs="+",
        metavar="ARGUMENT",
        help="packages, and any options of `pip install`",
    )


def own_arguments(argv: list[str]) -> list[str]:
    """The command line, marked so that all of it is pip's, unless it only asks for help."""
    return argv if argv[1:] in ([], ["-h"], ["--help"]) else [argv[0], "--", "pip"]


def main(arguments: argparse.Namespace, argv: list[str]) -> int:
    if importlib.util.find_spec("pip") is None:
        complain("install", "this environment has no pip; `python -m ensurepip` adds it")
        return 1
    # In another process, since pip may replace libraries that this one has loaded.
    pip = subprocess.Popen([sys.executable, "-P", _PIP, VERSIONS["torchvision"], *argv[1:]])
    while pip.returncode is None:
        with contextlib.suppress(KeyboardInterrupt):  # pip gets it too, and must tidy up.
            pip.wait()
    return pip.returncode if pip.returncode >= 0 else 128 - pip.returncode
