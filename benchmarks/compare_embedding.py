"""Time DLRM on `one_embedding` beside PyTorch's sparse embeddings, on an idle machine.

Then train a table of 4 GiB in 1 GB of memory. That part needs Linux, and 5 GiB free under `build`.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from races import FLOORS, held_to, main, race, verdict
from sides import Setup

BATCH = 2048
TABLE_BYTES, CAP_BYTES = 4 * 2**30, 10**9
PEERS = {"PyTorch, 26 bags": "bags", "PyTorch, one table": "table"}
OURS = {"rillflow, eager": "eager", "rillflow, nn.Graph": "graph"}
SHAPES = {"kaggle": "Kaggle's layers, width 16", "terabyte": "Terabyte's layers, width 64"}


def dlrm(arguments):
    for shape, title in SHAPES.items():
        sides = {
            name: Setup(framework, f"dlrm-{shape}-{side}", batch=BATCH)
            for framework, some in (("torch", PEERS), ("rillflow", OURS))
            for name, side in some.items()
        }
        result = race(f"A step of DLRM, batch {BATCH}: {title}", sides)
        yield held_to(FLOORS["embedding"], result, "rillflow, nn.Graph", PEERS)


def trained(*options):
    """The folder is under `build`, since that for temporary files may be in memory."""
    with tempfile.TemporaryDirectory(dir="build") as folder:
        program = Path(__file__).with_name("large_table.py")
        command = [sys.executable, program, folder, str(TABLE_BYTES), *options]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def large(arguments):
    Path("build").mkdir(exist_ok=True)
    if (free := shutil.disk_usage("build").free) < 1.25 * TABLE_BYTES:
        sys.exit(f"the large table needs 5 GiB of disk under build, which has {free >> 20} MiB")
    title = f"A table of {TABLE_BYTES >> 30} GiB under Adagrad, and its snapshot"
    print(f"\n{title}", flush=True)
    sides = {"in memory": trained(), "on disk": trained(f"--cap={CAP_BYTES}")}
    for name, side in sides.items():
        sizes = f"{side['peak_bytes'] >> 20:7} MiB, files {side['file_bytes'] >> 20} MiB"
        print(f"  {name:<26}{side['seconds']:10.1f} s  {side['rows']} rows{sizes}")
    whole, capped = sides.values()
    ok = whole["digest"] == capped["digest"] and capped["peak_bytes"] < CAP_BYTES
    yield verdict({"title": title, "sides": sides}, "the same bits, in under 1 GB", ok)


if __name__ == "__main__":
    sys.exit(main(__doc__, {"dlrm": dlrm, "large": large}, "build/embedding.json"))
