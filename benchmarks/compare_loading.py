"""Time Swin Transformer's input pipeline under PyTorch and under rillflow, against its floors.

Each side runs `loading.py` in a process of its own, on the same 500×375 JPEG photographs. They take
turns, epoch by epoch, so that both meet the same noise. Run it on an idle machine.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image

from rillflow._codegen.target import host

HERE = Path(__file__).parent
SIZE, QUALITY, CLASSES = (500, 375), 90, 8


def write_photographs(folder, count):
    """Different parts of scikit-image's photographs, none of them enlarged by much."""
    scenes = [
        getattr(skimage.data, name)() for name in ("astronaut", "chelsea", "coffee", "rocket")
    ]
    random = np.random.default_rng(0)
    for number in range(count):
        scene = Image.fromarray(scenes[number % len(scenes)])
        part = np.multiply(SIZE, np.divide(scene.size, SIZE).min() * random.uniform(0.85, 1))
        corner = (scene.size - part) * random.random(2)
        path = folder / str(number % CLASSES) / f"{number}.jpg"
        path.parent.mkdir(exist_ok=True)
        scene.resize(SIZE, box=(*corner, *corner + part)).save(path, quality=QUALITY)
    return statistics.mean(path.stat().st_size for path in folder.glob("*/*"))


@contextlib.contextmanager
def side(python, framework, folder):
    """Yields a function that runs an epoch on some workers."""
    command = [python, "-W", "ignore", HERE / "loading.py", framework, folder]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:

        def epoch(workers):
            print(workers, file=child.stdin, flush=True)
            return json.loads(child.stdout.readline() or sys.exit(f"the {framework} side failed"))

        yield epoch


def measure(sides, workers, rounds, pictures):
    runs = {name: [] for name in sides}
    for _ in range(rounds):
        for name, epoch in sides.items():
            runs[name].append(epoch(workers))
    return {
        name: {
            clock: statistics.median(run[clock] for run in epochs) / pictures * 1e3
            for clock in ("wall", "processor")
        }
        for name, epochs in runs.items()
    }


def print_row(*cells):
    columns = zip(cells, (7, 20, 20, 16, 7, 8), strict=True)
    print("".join(f"{cell:>{width}}" for cell, width in columns), flush=True)


def main():
    floors = json.loads((HERE / "loading_floors.json").read_text())["relative_speed"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", help="a Python that has torch, torchvision and timm")
    parser.add_argument("--workers", nargs="+", choices=floors, default=list(floors))
    parser.add_argument("--pictures", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=3, help="timed epochs for each side")
    parser.add_argument(
        "--clock",
        choices=("wall", "processor"),
        default="wall",
        help="what the floors apply to; processor time is the steadier on a busy machine",
    )
    parser.add_argument("--json", type=Path, default=Path("build/loading.json"))
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        size = write_photographs(Path(folder), arguments.pictures)
        report = {"cpu": host().cpu, "clock": arguments.clock, "mean_bytes": size, "rows": []}
        print(f"{arguments.pictures} pictures, of {size / 1000:.0f} kB on average.")
        print("Times are medians for one picture: wall (processor).")
        print_row("Workers", "PyTorch, ms", "rillflow, ms", "Relative speed", "Floor", "")
        with (
            side(arguments.peer, "torch", folder) as theirs,
            side(sys.executable, "rillflow", folder) as ours,
        ):
            sides = {"torch": theirs, "rillflow": ours}
            measure(sides, max(map(int, arguments.workers)), 1, arguments.pictures)  # To warm up.
            for workers in arguments.workers:
                row = measure(sides, workers, arguments.rounds, arguments.pictures)
                speed = row["torch"][arguments.clock] / row["rillflow"][arguments.clock]
                ok = speed >= floors[workers]
                times = (f"{x['wall']:.2f} ({x['processor']:.2f})" for x in row.values())
                print_row(
                    workers, *times, f"{speed:.2f}", floors[workers], "ok" if ok else "FAILED"
                )
                verdict = {"relative_speed": speed, "floor": floors[workers], "ok": ok}
                report["rows"].append({"workers": int(workers), **row, **verdict})
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    arguments.json.write_text(json.dumps(report, indent=2) + "\n")
    return int(not all(row["ok"] for row in report["rows"]))


if __name__ == "__main__":
    sys.exit(main())
