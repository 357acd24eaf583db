"""Run the GPU's tests and benchmarks for five minutes at most, and write one report.

The most telling stages come first. One that fails, crashes or hangs is reported with what it had
printed, and the next one starts.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[1]
GRACE_SECONDS = 2  # For Python to say where an interrupt found it.
LEAST_SECONDS = 10
MOST_TELLING = "kernels", "programs", "graphs", "products", "convolution", "attention", "streams"
FAILURE_LINES = 40
WORKER_MEBIBYTES = 3072

PYTEST = [
    "-m", "pytest", "-q", "--tb=short", "--no-summary", "-p", "no:cacheprovider",
    "-p", "scripts.check_cuda", "-o", "faulthandler_timeout=40",
]  # fmt: skip

FACTS = """
import importlib.metadata, platform, re
import rillflow as flow
print("Python", platform.python_version(), "on", platform.platform())
for x in importlib.metadata.distributions():
    if re.match("cupy|llvmlite|numpy$|torch$|nvidia.(cublas|cudnn|nccl)", x.name or ""):
        print(x.name, x.version)
print(flow.cuda.get_device_properties(0), "is 1 of", flow.cuda.device_count())
assert (flow.ones(3, device="cuda") * 2).sum().item() == 6
"""


class Stage(NamedTuple):
    name: str
    seconds: float
    command: list[str]
    beside: list[str] | None = None
    """Starts with it, and may go on until a stage that `needs_idle`."""
    needs_idle: bool = False


def pytest_runtest_logreport(report: Any) -> None:
    """As pytest's plugin: print each failure at once, since a stopped run lists none."""
    if report.failed:
        lines = report.longreprtext.splitlines()[-FAILURE_LINES:]
        print("", f"FAILED {report.nodeid}", *lines, sep="\n", flush=True)


pytest_collectreport = pytest_runtest_logreport


def worker_count() -> int:
    """As many as the cores and the smallest GPU's memory allow."""
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        mebibytes = min(map(int, subprocess.check_output(query, timeout=10).split()))
    except (OSError, ValueError, subprocess.SubprocessError):
        mebibytes = 4 * WORKER_MEBIBYTES
    return max(1, min(12, os.cpu_count() or 1, mebibytes // WORKER_MEBIBYTES))


def stages() -> list[Stage]:
    python, workers = sys.executable, str(worker_count())
    pytest = [python, *PYTEST, "--cuda"]
    parallel = [*pytest, "-n", workers, "--maxschedchunk=2", "--max-worker-restart=50"]
    bench, table = [python, "benchmarks/compare_cuda.py", "--only"], "tests/cuda/test_table.py"
    others = sorted(str(x.relative_to(ROOT)) for x in ROOT.glob("tests/cuda/test_*.py"))
    first = [f"tests/cuda/test_{name}.py" for name in MOST_TELLING]
    tests = [x for x in dict.fromkeys([*first, *others]) if x != table]
    sanitizer = [shutil.which("compute-sanitizer") or "compute-sanitizer", "--error-exitcode=1"]
    sample = ["--report-api-errors=no", *pytest, "tests/cuda/test_programs.py", "-k", "training"]
    return [
        Stage("facts", 30, [python, "-c", FACTS]),
        Stage(
            "tests", 70, [*parallel, *tests],
            beside=[*bench, "compiled", "--warm", "--json", os.devnull],
        ),
        Stage("table", 60, [*parallel, table]),
        Stage("resnet", 60, [*bench, "resnet"], needs_idle=True),
        Stage("gpt2", 60, [*bench, "gpt2"], needs_idle=True),
        Stage("compiled", 60, [*bench, "compiled"], needs_idle=True),
        Stage("sanitizer", 60, [*sanitizer, *sample]),
    ]  # fmt: skip


class Process:
    """A command and all that it starts. Its output goes to a file, which a hang cannot hold up."""

    def __init__(self, command: list[str]) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=self._output,
            stderr=subprocess.STDOUT, start_new_session=True,
            env=os.environ | {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"},
        )  # fmt: skip

    def _wait(self, seconds: float) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(seconds)
        return None

    def finish(self, seconds: float) -> tuple[str, str]:
        """Its verdict and its output, within so many seconds."""
        try:
            if (status := self._wait(max(seconds - GRACE_SECONDS, 0))) is None:
                os.killpg(self._process.pid, signal.SIGINT)
                self._wait(min(seconds, GRACE_SECONDS))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._wait(1)
        with self._output:
            self._output.seek(0)
            output = self._output.read().decode(errors="replace")
        return {None: "OUT OF TIME", 0: "passed"}.get(status, f"FAILED ({status})"), output


def check(chosen: list[Stage], seconds: float, report: Path) -> bool:
    """The report is written anew after each stage, so that it survives the machine's failure."""
    deadline, background = time.monotonic() + seconds, list[Process]()
    verdicts, summary, details = [], [], []
    report.parent.mkdir(parents=True, exist_ok=True)
    try:
        for stage in chosen:
            while stage.needs_idle and background:
                background.pop().finish(0)
            start = time.monotonic()
            if (limit := min(stage.seconds, deadline - start)) < min(LEAST_SECONDS, stage.seconds):
                verdict, output = "NOT RUN", "No time was left; choose it with --only."
            elif not shutil.which(stage.command[0]):
                verdict, output = "NOT RUN", f"{stage.command[0]} is not installed."
            else:
                background += [Process(stage.beside)] if stage.beside else []
                verdict, output = Process(stage.command).finish(limit)
            verdicts.append(verdict)
            summary.append(f"{stage.name:<12}{verdict:<14}{time.monotonic() - start:4.0f} s")
            details.append(f"\n## {stage.name}\n{output}")
            print(summary[-1], flush=True)
            report.write_text("\n".join([*summary, *details]))
    finally:
        for process in background:
            process.finish(0)
    return set(verdicts) == {"passed"}


def main() -> int:
    known = {stage.name: stage for stage in stages()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=known, default=list(known))
    parser.add_argument("--seconds", type=float, default=290, help="the limit for all stages")
    parser.add_argument("--report", type=Path, default=ROOT / "build/cuda-report.txt")
    given = parser.parse_args()
    scale = max(1, given.seconds / parser.get_default("seconds"))
    chosen = [known[x]._replace(seconds=known[x].seconds * scale) for x in given.only]
    passed = check(chosen, given.seconds, given.report)
    print(f"The report is {given.report}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
