"""Run our ONNX exports of pretrained models beside PyTorch's, in ONNX Runtime.

Ours must agree with PyTorch's eager results to 1e-4 of the largest, at other sizes than it was
exported with, and take at most 5% longer than PyTorch's export. Run it on an idle machine.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

NAMES = "resnet-50", "vit", "bert", "distilgpt2", "whisper"
TOLERANCE, SLOWEST = 1e-4, 1.05


def export(folder, name, launcher, exporter, libraries):
    folder.mkdir(parents=True, exist_ok=True)
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), libraries]))
    script = Path(__file__).with_name("onnx_models.py")
    command = [sys.executable, *launcher, script, folder, name, exporter]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True)
    if done.returncode:
        sys.exit(f"exporting {name} to {folder} failed:\n{done.stderr.decode()[-3000:]}")


def start(folder, threads):
    """A session, and the number of nodes that are left once the runtime has optimised them."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Sessions take turns.
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    return session, len(onnx.load(folder / "optimised.onnx", load_external_data=False).graph.node)


def cases(folder):
    arrays = np.load(folder / "cases.npz")
    for case in sorted({key.split()[0] for key in arrays}):
        own = {key.split()[1]: arrays[key] for key in arrays if key.split()[0] == case}
        yield (
            {k: x for k, x in own.items() if k[0] == "x"},
            [y for k, y in own.items() if k[0] == "y"],
        )


def medians(sessions, feed, seconds):
    times, end = [[] for _ in sessions], time.perf_counter() + seconds
    while time.perf_counter() < end or len(times[0]) < 6:
        for session, own in zip(sessions, times, strict=True):
            before = time.perf_counter()
            session.run(None, feed)
            own.append(time.perf_counter() - before)
    return [statistics.median(own[1:]) for own in times]


def compare(name, folder, libraries, arguments):
    ours, theirs = folder / "rillflow", folder / "torch"
    export(ours, name, ["-m", "rillflow", "run"], "dynamo", libraries)
    export(theirs, name, [], arguments.exporter, libraries)
    sessions, counts = zip(*(start(x, arguments.threads) for x in (ours, theirs)), strict=True)
    error = max(
        np.abs(result - y).max() / np.abs(y).max()
        for feed, expected in cases(theirs)
        for result, y in zip(sessions[0].run(None, feed), expected, strict=True)
    )
    line, passes = f"{name}: error {error:.1e}, nodes {counts[0]} against {counts[1]}", True
    if arguments.seconds:
        own, peer = medians(sessions, next(cases(theirs))[0], arguments.seconds)
        line += f", {own * 1e3:.1f} ms against {peer * 1e3:.1f} ms ({own / peer:.2f})"
        passes = own <= SLOWEST * peer
    passes = passes and error <= TOLERANCE
    print(line, "ok" if passes else "FAILED", flush=True)
    return passes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter whose environment has transformers")
    parser.add_argument("--models", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--exporter", choices=["dynamo", "legacy"], default="dynamo")
    parser.add_argument("--threads", type=int, default=0, help="by default, one for each core")
    parser.add_argument("--seconds", type=float, default=10, help="0 only counts the nodes")
    parser.add_argument("--keep", type=Path, help="a folder for the models")
    arguments = parser.parse_args()
    where = "import sysconfig; print(sysconfig.get_path('purelib'))"
    libraries = subprocess.check_output([arguments.python, "-c", where], text=True).strip()
    verdicts = []
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            verdicts.append(
                compare(name, Path(arguments.keep or folder, name), libraries, arguments)
            )
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
