"""The processes that run a program under one framework."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

PROGRAM = Path(__file__).with_name("steps.py")
SETTLE_SECONDS = 0.05  # Lets the other side's threads stop spinning.
LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


@dataclass(frozen=True)
class Setup:
    """A framework, and the arguments of `steps.py`."""

    framework: str
    mode: str = "eager"
    network: str = "resnet50"
    batch: int = 1
    dtype: str = "float32"
    device: str = "cpu"
    ranks: int = 1
    environment: dict[str, str] = field(default_factory=dict)


def _commands(framework, ranks):
    """Each process to start, with its environment. Gloo's ranks need no launcher."""
    shared = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": LOOPBACK} if ranks > 1 else {}
    if framework == "torch":
        places = [{"RANK": str(rank), "WORLD_SIZE": str(ranks)} for rank in range(ranks)]
        return [([sys.executable], shared | place) for place in places]
    launcher = ["-m", "rillflow.distributed.launch", f"--nproc_per_node={ranks}"] * (ranks > 1)
    return [([sys.executable, *launcher, "-m", "rillflow", "run"], shared)]


class Side(contextlib.ExitStack):
    """One framework's ranks. Between commands they sleep on a socket, and use no processor."""

    def __init__(self, setup):
        super().__init__()
        self.setup = setup

    def __enter__(self):
        setup = self.setup
        arguments = setup.mode, setup.network, str(setup.batch), setup.dtype, setup.device
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            server = stack.enter_context(socket.socket(socket.AF_UNIX))
            server.bind(f"{folder}/socket")
            server.listen()
            server.settimeout(1)
            self._processes = [
                stack.enter_context(
                    subprocess.Popen(
                        [*python, PROGRAM, folder, *arguments],
                        env=os.environ | settings | setup.environment,
                    )
                )
                for python, settings in _commands(setup.framework, setup.ranks)
            ]
            self._channels = [stack.enter_context(self._accept(server)) for _ in range(setup.ranks)]
            if (found := self.facts()["framework"]) != setup.framework:
                sys.exit(f"`import torch` gave {found}, not {setup.framework}")
            self.push(stack.pop_all())
        return self

    def _accept(self, server):
        while all(process.poll() is None for process in self._processes):
            with contextlib.suppress(TimeoutError), server.accept()[0] as connection:
                return connection.makefile("rw")
        for process in self._processes:
            process.terminate()
        sys.exit(f"{self.setup} failed to start")

    def ask(self, *command):
        """Every rank's answer, in no order."""
        time.sleep(SETTLE_SECONDS)
        for channel in self._channels:
            print(json.dumps(command), file=channel, flush=True)
        return [json.loads(channel.readline()) for channel in self._channels]

    def step(self):
        """The seconds that the slowest rank takes."""
        return max(self.ask("step"))

    def facts(self):
        """Those of the rank that has needed the most memory."""
        return max(self.ask("facts"), key=lambda facts: facts["peak_bytes"])
