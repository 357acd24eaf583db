"""Run an unchanged PyTorch or OneFlow script, or a program that starts some, on rillflow."""

import argparse
import io
import os
import pkgutil
import runpy
import sys
import types
from importlib.machinery import SourceFileLoader

from rillflow import mock_torch
from rillflow._cli import local_rank, programs
from rillflow._cli.messages import complain
from rillflow.mock_torch._settings import is_disabled
from rillflow.mock_torch._switch import serve_script


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="the script is a module's name"
    )
    parser.add_argument(
        "--lazy", action="store_true", help="give placeholders even for names PyTorch lacks"
    )
    parser.add_argument("--verbose", action="store_true", help="report those placeholders")
    parser.add_argument("--oneflow-only", action="store_true", help="leave PyTorch the real one")
    parser.add_argument("--local-rank", type=int, help=argparse.SUPPRESS)  # From the launcher.
    parser.add_argument(
        "script", help="a script, or a program on PATH; all that follows it is passed on"
    )


def own_arguments(argv: list[str]) -> list[str]:
    """The command line up to a script's name. The rest is the script's, whatever it looks like."""
    if argv[:1] != ["run"]:
        return argv
    script = next((i for i in range(1, len(argv)) if not argv[i].startswith("-")), len(argv))
    return argv[: script + 1]


def _run_file(script: str) -> None:
    """Unlike `runpy`, leave the script as `__main__`, for its threads and its exit handlers."""
    module, path = types.ModuleType("__main__"), os.path.abspath(script)
    module.__file__, module.__loader__ = path, SourceFileLoader("__main__", path)
    with io.open_code(path) as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    sys.modules["__main__"] = module
    exec(code, vars(module))


def _report(error: Exception) -> None:
    """Show a failure as Python would, without the frames that started the script."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    sys.excepthook(type(error), error.with_traceback(frames), frames)


def main(arguments: argparse.Namespace, argv: list[str]) -> int:
    script, is_module = arguments.script, arguments.is_module
    if script == "torchrun" and not (is_module or os.path.isfile(script)):  # PyTorch installs it.
        script, is_module = "torch.distributed.run", True
    program = None if is_module else programs.find(script)
    if not (is_module or program or os.path.exists(script)):
        complain("run", f"the script {script} does not exist, and no program on PATH has its name")
        return 2
    if is_disabled():
        complain("run", "ONEFLOW_DISABLE_MOCK_TORCH is set, so the script gets no aliases")
    lazy, verbose = arguments.lazy or None, arguments.verbose or None
    mock_torch.enable(lazy, verbose, oneflow_only=arguments.oneflow_only)
    passed_on = argv[len(own_arguments(argv)) :]
    if program:
        try:
            return programs.start(program, passed_on)
        except OSError as error:
            complain("run", f"{program} cannot be started: {error.strerror}")
            return 126  # As a shell reports it.
    serve_script()
    if arguments.local_rank is not None:
        local_rank.offer(arguments.local_rank)
    sys.argv = [script, *passed_on]
    is_file = not (is_module or script.endswith(".pyc") or pkgutil.get_importer(script))
    if not sys.flags.safe_path:  # As Python would have it, in place of this command's own entry.
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(script))
    try:
        if is_file:
            _run_file(script)
        elif is_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:  # A folder or a zip file with a `__main__.py`, or compiled code.
            runpy.run_path(script, run_name="__main__")
    except Exception as error:
        _report(error)
        return 1
    return 0
