"""Start a script on several ranks, with the command line of `torchrun`.

On several hosts, run the same command on each. Give each its own --node-rank, or give all one
--rdzv-endpoint with --rdzv-backend c10d. A variable PET_NAME gives the default of a flag.
"""

import argparse
import asyncio
import os
import socket
import sys
import tempfile
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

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
from rillflow.distributed.elastic.multiprocessing.api import SignalException
from rillflow.distributed.elastic.multiprocessing.errors import ChildFailedError

__all__ = ["get_args_parser", "main", "parse_args", "run"]

_PROGRAM = "rillflow.distributed.run"
_STATIC_PORT, _DYNAMIC_PORT = 29500, 29400
_LOG_NAMES = {STDOUT: "stdout.log", STDERR: "stderr.log"}

# The name, the default and the help of each flag. A default of False makes a switch.
_FLAGS: tuple[tuple[str, Any, str], ...] = (
    ("nnodes", "1", "the number of hosts"),
    ("nproc_per_node", "1", "the ranks on each host; one for each cpu or gpu; auto prefers gpu"),
    ("node_rank", 0, "this host's number"),
    ("master_addr", "127.0.0.1", "host 0's address, as the others reach it"),
    ("master_port", None, "a free port on host 0"),
    ("rdzv_backend", "static", "static, or c10d to number the hosts as they arrive"),
    ("rdzv_endpoint", "", "HOST:PORT of host 0, in place of --master-addr and --master-port"),
    ("rdzv_id", "none", "the job's name, which all its hosts give"),
    ("rdzv_conf", "", "timeout=SECONDS or join_timeout=SECONDS, and is_host=0 or 1"),
    ("standalone", False, "one host, and a free port in MASTER_PORT"),
    ("max_restarts", 0, "how often all ranks are started again after a failure"),
    ("shutdown_timeout", None, "the seconds that ranks get to end after SIGTERM"),
    ("role", "default", "the value of ROLE_NAME"),
    ("module", False, "the script is a module's name"),
    ("no_python", False, "the script is a program of its own"),
    ("run_path", False, "the script is a Python file, as it is by default"),
    ("log_dir", None, "the folder for --redirects and --tee; by default a temporary one"),
    ("redirects", "0", "send stdout (1), stderr (2) or both (3) to files; or as in 0:1,1:3"),
    ("tee", "0", "the same, while still showing them"),
    ("local_ranks_filter", "", "show the output of these local ranks only, as in 0,2"),
    ("monitor_interval", 0.1, "a hint that does nothing: an exit is seen at once"),
    ("start_method", "spawn", "a hint that does nothing: a script gets a new process"),
)
_SHORT = {"module": ["-m"], "redirects": ["-r"], "tee": ["-t"]}


def get_args_parser() -> argparse.ArgumentParser:
    """The parser of the command line. `run` checks the values."""
    parser = argparse.ArgumentParser(_PROGRAM, description=__doc__)
    for name, default, help in _FLAGS:
        names = dict.fromkeys([*_SHORT.get(name, ()), f"--{name.replace('_', '-')}", f"--{name}"])
        given = os.environ.get(f"PET_{name.upper()}")
        if default is False:
            is_on = given not in (None, "", "0")
            parser.add_argument(*names, action="store_true", default=is_on, help=help)
        else:
            parser.add_argument(*names, default=default if given is None else given, help=help)
    parser.add_argument("training_script")
    parser.add_argument("training_script_args", nargs=argparse.REMAINDER, help="for the script")
    return parser


def parse_args(args: Sequence[str] | None) -> argparse.Namespace:
    """The arguments for `run`, from a command line or else from the program's own."""
    return get_args_parser().parse_args(args)


def _number(flag: str, text: object, low: int, high: int) -> int:
    if not (str(text).isdecimal() and low <= int(str(text)) <= high):
        raise ValueError(f"--{flag} must be a whole number from {low} to {high}, got {text}")
    return int(str(text))


def _hosts(text: object) -> int:
    if len(counts := {_number("nnodes", x, 1, 2**16) for x in str(text).split(":", 1)}) > 1:
        raise ValueError(f"--nnodes must be one number, since a job keeps its size; got {text}")
    return counts.pop()


def _descriptors(flag: str, text: object) -> Callable[[int], set[int]]:
    """The streams that a flag chooses for each local rank."""
    pairs = (entry.rpartition(":") for entry in str(text).split(","))
    masks = {
        _number(flag, rank, 0, MOST_RANKS_ON_A_HOST) if rank else None: _number(flag, mask, 0, 3)
        for rank, _, mask in pairs
    }
    return lambda rank: {x for x in _LOG_NAMES if x & masks.get(rank, masks.get(None, 0))}


def _streams(args: argparse.Namespace) -> Callable[[int, int], Streams]:
    """Where the output of a local rank goes, in each attempt."""
    redirected, teed = _descriptors("redirects", args.redirects), _descriptors("tee", args.tee)
    listed = filter(None, str(args.local_ranks_filter).split(","))
    watched = {_number("local-ranks-filter", x, 0, MOST_RANKS_ON_A_HOST) for x in listed}
    folders: list[str] = []

    def streams(attempt: int, rank: int) -> Streams:
        if (written := redirected(rank) | teed(rank)) and not folders:
            if args.log_dir:
                os.makedirs(args.log_dir, exist_ok=True)
            prefix = f"{urllib.parse.quote(str(args.rdzv_id), safe='')}_"
            folders.append(tempfile.mkdtemp(prefix=prefix, dir=args.log_dir))
            print(f"{_PROGRAM}: the logs are in {folders[0]}", file=sys.stderr)
        files = {x: Path(*folders, f"attempt_{attempt}", str(rank), _LOG_NAMES[x]) for x in written}
        shown = (_LOG_NAMES.keys() - redirected(rank)) | teed(rank)
        return Streams(shown if rank in watched or not watched else (), files)

    return streams


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rendezvous(args: argparse.Namespace) -> dict[str, Any]:
    """The settings that say where the hosts meet."""
    nnodes, is_dynamic = _hosts(args.nnodes), args.rdzv_backend == "c10d"
    if args.rdzv_backend not in ("static", "c10d"):
        raise ValueError(f"--rdzv-backend must be static or c10d, got {args.rdzv_backend}")
    if args.standalone and nnodes > 1:
        raise ValueError(f"--standalone needs --nnodes 1, got {nnodes}")
    options = dict(x.strip().partition("=")[::2] for x in (args.rdzv_conf or "").split(",") if x)
    if unknown := options.keys() - {"timeout", "join_timeout", "read_timeout", "is_host"}:
        raise ValueError(f"--rdzv-conf has no option {min(unknown)}")
    limits = {
        key: _number("rdzv-conf", x, 1, 10**9) for key, x in options.items() if key != "is_host"
    }
    limits.pop("read_timeout", None)  # A hint: a silent host is waited for as long as a late one.
    host, port = args.master_addr or "127.0.0.1", args.master_port
    if args.rdzv_endpoint:
        endpoint = urllib.parse.urlsplit(f"//{args.rdzv_endpoint}")
        host, port = endpoint.hostname or host, endpoint.port
    if port is None:
        port = _DYNAMIC_PORT if is_dynamic else _STATIC_PORT
    port = _number("master-port", port, int(nnodes > 1), 65535)
    node: int | None = _number("node-rank", args.node_rank or 0, 0, nnodes - 1)
    if is_dynamic and nnodes > 1:
        is_host = options.get("is_host", "").lower()
        node = None if not is_host else 0 if is_host in ("1", "true", "t", "yes", "y") else -1
    if args.standalone or not port or (is_dynamic and nnodes == 1):
        port = _free_port()
    timeout = max(limits.values(), default=world.timeout())
    return {
        "nnodes": nnodes,
        "node_rank": node,
        "master_addr": host,
        "master_port": port,
        "timeout": timeout,
    }


def _attempts(args: argparse.Namespace) -> Iterator[Settings]:
    if sum(map(bool, (args.module, args.no_python, args.run_path))) > 1:
        raise ValueError("only one of --module, --no-python and --run-path may be given")
    per_node = ranks_for(args.nproc_per_node) or args.nproc_per_node
    per_node = _number("nproc-per-node", per_node, 1, MOST_RANKS_ON_A_HOST)
    restarts = _number("max-restarts", args.max_restarts, 0, 10**6)
    saving = 30 if args.shutdown_timeout is None else args.shutdown_timeout
    saving = _number("shutdown-timeout", saving, 0, 10**6)
    words = {"script": args.training_script, "arguments": args.training_script_args}
    command = Command(argparse.Namespace(**vars(args) | words | {"use_env": True}), True)
    meeting, streams = _rendezvous(args), _streams(args)

    def settings(attempt: int) -> Settings:
        variables = {
            "ROLE_NAME": args.role, "ROLE_WORLD_SIZE": meeting["nnodes"] * per_node,
            "TORCHELASTIC_RUN_ID": args.rdzv_id, "TORCHELASTIC_MAX_RESTARTS": restarts,
            "TORCHELASTIC_RESTART_COUNT": attempt, "TORCHELASTIC_USE_AGENT_STORE": False,
            "RILLFLOW_TIMEOUT": world.timeout(),  # The hosts' limit for meeting is not the ranks'.
        }  # fmt: skip
        return Settings(
            program=_PROGRAM,
            job=command.name if args.rdzv_id == "none" else str(args.rdzv_id),
            command=command.for_rank,
            streams=lambda local_rank: streams(attempt, local_rank),
            nproc_per_node=per_node,
            variables=lambda rank: variables | {"ROLE_RANK": rank},
            saving_seconds=saving,
            **meeting,
        )

    return map(settings, range(restarts + 1))


def _first_success(attempts: Iterator[Settings]) -> None:
    for node in map(Node, attempts):
        if asyncio.run(node.run()):
            return
        if node.stopped_by:
            raise SignalException(node.failure, node.stopped_by)
    raise ChildFailedError(node.failure)


def run(args: argparse.Namespace) -> None:
    """Run a job. It raises a `ChildFailedError` if that fails, or a `SignalException`."""
    _first_success(_attempts(args))


def main(args: Sequence[str] | None = None) -> None:
    """Run the job of a command line. A failure exits with the status 1."""
    parser = get_args_parser()
    try:
        attempts = _attempts(parser.parse_args(args))
    except ValueError as error:
        parser.error(str(error))
    try:
        _first_success(attempts)
    except (ChildFailedError, SignalException):
        sys.exit(1)  # The launcher has said why.


if __name__ == "__main__":
    main()
