"""Starting jobs from a test."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
LAUNCH = [sys.executable, "-m", "rillflow.distributed.launch"]
TURNS = (4, 2, 2, 2, 2)  # Jobs on more ranks take longer, so they get fewer turns.


@contextlib.contextmanager
def started(*command, env=None, **options):
    """A process with its output in pipes. A launcher that is killed takes its ranks along."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = {k: v for k, v in (os.environ | (env or {})).items() if v is not None}
    with subprocess.Popen(list(map(str, command)), env=environment, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def finished(process, timeout=300):
    out, err = process.communicate(timeout=timeout)
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def launch(*arguments, timeout=300, **options):
    with started(*LAUNCH, *arguments, **options) as process:
        return finished(process, timeout)
