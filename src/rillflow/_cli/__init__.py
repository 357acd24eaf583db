"""The `rillflow` command."""

import _thread
import argparse
import contextlib
import io
import os
import pickle
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import rillflow
from rillflow._cli import export, info, install, predict, run, train
from rillflow._cli.messages import complain

_INTERRUPTED, _PIPE_CLOSED = 130, 141  # As a shell reports SIGINT and SIGPIPE.
_REPEAT_SECONDS = 0.05


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("rillflow", description="Run and train deep-learning models.")
    parser.add_argument("--version", action="version", version=f"rillflow {rillflow.__version__}")
    commands = parser.add_subparsers(dest="name", required=True, metavar="COMMAND")
    modules = run, install, train, predict, export, info
    for name, module in ((x.__name__.rpartition(".")[2], x) for x in modules):
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(main=module.main)
    return parser


@contextlib.contextmanager
def _repeating_dropped_ctrl_c() -> Iterator[None]:
    """Python drops a Ctrl-C that comes while a destructor runs. Send such a one again."""

    def hook(dropped: Any) -> None:
        if dropped.exc_type is KeyboardInterrupt:
            threading.Timer(_REPEAT_SECONDS, _thread.interrupt_main).start()
        else:
            usual(dropped)

    usual, sys.unraisablehook = sys.unraisablehook, hook
    try:
        yield
    finally:
        sys.unraisablehook = usual


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    if argv[:1] == ["install"]:
        return install.main(_parser().parse_args(install.own_arguments(argv)), argv)
    arguments = _parser().parse_args(run.own_arguments(argv))
    if arguments.name == "run":  # The script's failures are its own, and keep their tracebacks.
        return run.main(arguments, argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A file's name may not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _repeating_dropped_ctrl_c():
            return int(arguments.main(arguments))
    except KeyboardInterrupt as interruption:
        complain(arguments.name, "; ".join(["interrupted", *interruption.args]))
        return _INTERRUPTED
    except BrokenPipeError:  # As under `| head`. Python would flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except MemoryError:
        complain(arguments.name, "out of memory; smaller pictures or batches need less")
        return 1
    except (OSError, ValueError, RuntimeError, pickle.UnpicklingError) as error:
        complain(arguments.name, error)
        return 1
