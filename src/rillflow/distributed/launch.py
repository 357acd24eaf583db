"""Start a script on several ranks, on this host or on several.

On several hosts, run the same command on each, with its own --node_rank.
"""

import argparse
import asyncio
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from rillflow._comm import world
from rillflow._comm.launcher.commands import Command
from rillflow._comm.launcher.node import Node
from rillflow._comm.launcher.settings import (
    MOST_RANKS_ON_A_HOST,
    STDERR,
    STDOUT,
    Settings,
    Streams,
    ranks_for,
)
from rillflow._core import dialect

__all__ = ["main"]

_PROGRAM = "rillflow.distributed.launch"


def _within(kind: type, low: float, high: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}, got {text}")
        return kind(text)

    return number


def _ranks_on_a_host(text: str) -> float:
    try:
        if count := ranks_for(text):
            return count
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return _within(int, 1, MOST_RANKS_ON_A_HOST)(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(_PROGRAM, description=__doc__)

    def option(name: str, help: str, *short: str, **details: object) -> None:
        spellings = dict.fromkeys([*short, f"--{name}", f"--{name.replace('_', '-')}"])
        parser.add_argument(*spellings, help=help, **details)  # type: ignore[arg-type]

    option("nnodes", "the number of hosts", type=_within(int, 1, 2**16), default=1)
    option("node_rank", "this host's number", type=_within(int, 0, 2**16), default=0)
    option(
        "nproc_per_node",
        "the ranks on each host, or cpu, gpu or auto",
        type=_ranks_on_a_host,
        default=1,
    )
    option("master_addr", "host 0's address, as the others reach it", default="127.0.0.1")
    option("master_port", "a free port on host 0", type=_within(int, 1, 65535), default=29500)
    option("rdzv_id", "the job's name, which all its hosts give; by default the script's")
    option("standalone", "the job has one host", action="store_true")
    option("timeout", "seconds to wait for a host or a rank", type=_within(float, 0.01, 10**9))
    option("module", "the script is a module's name", "-m", action="store_true")
    option("no_python", "the script is a program of its own", action="store_true")
    option("use_env", "pass no --local-rank to a PyTorch script", action="store_true")
    option("redirect_stdout_and_stderr", "write output to files in --logdir", action="store_true")
    option("logdir", "gets local_rank_N/stdout and stderr", default="log")
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")
    return parser


def _is_pytorchs() -> bool:
    """Whether it was started under PyTorch's name, or is called by a PyTorch program."""
    started_as = __spec__.name.partition(".")[0] if __spec__ else "rillflow"
    return (dialect.current().package if started_as == "rillflow" else started_as) == "torch"


def main(argv: Sequence[str] | None = None) -> int:
    """Run a job, and return the exit status."""
    parser = _parser()
    options = parser.parse_args(argv)
    if options.node_rank >= options.nnodes:
        parser.error(f"--node_rank must be below --nnodes, {options.nnodes}")
    if options.no_python and options.module:
        parser.error("--module needs Python, so it cannot go with --no_python")
    if options.no_python and not options.use_env and _is_pytorchs():
        parser.error("--no_python needs --use_env, since only a Python script gets --local-rank")
    if options.standalone and options.nnodes > 1:
        parser.error(f"--standalone needs --nnodes 1, got {options.nnodes}")

    def streams(local_rank: int) -> Streams:
        if not options.redirect_stdout_and_stderr:
            return Streams()
        folder = Path(options.logdir, f"local_rank_{local_rank}")
        return Streams((), {STDOUT: folder / "stdout", STDERR: folder / "stderr"})

    command = Command(options, _is_pytorchs())
    settings = Settings(
        program=_PROGRAM,
        job=options.rdzv_id or command.name,
        command=command.for_rank,
        streams=streams,
        nnodes=options.nnodes,
        node_rank=options.node_rank,
        nproc_per_node=options.nproc_per_node,
        master_addr=options.master_addr,
        master_port=options.master_port,
        timeout=options.timeout or world.timeout(),
    )
    return 0 if asyncio.run(Node(settings).run()) else 1


if __name__ == "__main__":
    sys.exit(main())
