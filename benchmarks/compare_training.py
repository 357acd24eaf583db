"""Time eager training under PyTorch and under rillflow, and hold the results to their floors.

Each framework runs `steps.py` in processes of its own. Run it on an idle machine.
"""

import compileall
import functools
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import peak
from races import FLOORS, held_to, main, race, verdict
from sides import Setup, Side

import rillflow

GFLOP_PER_IMAGE = 24.3  # The multiply-adds of direct convolutions, forward and backward.
NETWORKS = {
    "swin_t": ("Swin-T", 8),
    "gpt2": ("GPT-2's blocks on 256 tokens", 4),
    "mobilenet_v2": ("MobileNetV2", 16),
    "lstm": ("An LSTM tagger", 32),
    "mlp": ("Three layers of width 64", 64),
}


def both(**setup):
    return {"PyTorch": Setup("torch", **setup), "rillflow": Setup("rillflow", **setup)}


def agreement(sides):
    """Float32 gradients of ResNet-50 are noisy, so both sides are held against float64."""
    losses, gradients = [], []
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "gradients.npy"))
        for setup in replace(sides["PyTorch"], dtype="float64"), *sides.values():
            with Side(setup) as side:
                losses.append(statistics.mean(side.ask("gradients", path)))
            gradients.append(np.load(path).astype(np.float64))
    exact = gradients.pop(0)
    theirs, ours = (np.linalg.norm(x - exact) / np.linalg.norm(exact) for x in gradients)
    gap = abs(losses[1] - losses[2])
    print(
        f"\nLosses differ by {gap:.1e}. Gradients are off float64 by {theirs:.2%} in PyTorch and"
        f" {ours:.2%} in rillflow."
    )
    result = {"loss_gap": gap, "gradient_errors": [theirs, ours]}
    return verdict(result, "within 1e-4, and twice PyTorch's", gap <= 1e-4 and ours <= 2 * theirs)


def start_up(arguments):
    compileall.compile_dir(rillflow.__path__[0], quiet=1)  # As installing it does.
    timing = "import time; t = time.perf_counter(); import rillflow; print(time.perf_counter() - t)"
    imports = statistics.median(
        float(subprocess.check_output([sys.executable, "-c", timing])) for _ in range(5)
    )
    with (
        tempfile.TemporaryDirectory() as cache,
        Side(Setup("rillflow", environment={"RILLFLOW_CACHE_DIR": cache})) as side,
    ):
        first, *later = (side.step() for _ in range(4))
    extra = first - statistics.median(later)
    print(f"\n`import rillflow` takes {imports:.2f} s. An empty compile cache adds {extra:.1f} s.")
    for name, seconds in ("import_seconds", imports), ("cold_start_seconds", extra):
        yield verdict({name: seconds}, f"{name} under {FLOORS[name]}", seconds < FLOORS[name])


def resnet50(arguments, title, floors, ranks):
    """Wrong results are not timed."""
    sides = functools.partial(both, ranks=ranks, device=arguments.device)
    yield (checked := agreement(sides(batch=2)))
    speeds = []
    for batch in arguments.batches if checked["ok"] else ():
        result = held_to(floors["each"], race(f"{title}, batch {batch}", sides(batch=batch)))
        theirs, ours = result["sides"].values()
        speeds.append(result["relative_speed"])
        rate, most = GFLOP_PER_IMAGE * batch * ranks / ours["seconds"], peak.gflops()
        print(f"  {rate:.0f} GFLOP/s as direct convolutions count, of the processor's {most:.0f}")
        yield result | {"gflops": rate, "peak_gflops": most}
        yield verdict({}, "in less memory", ours["peak_bytes"] <= theirs["peak_bytes"])
    if speeds:
        print(f"\nThe geometric mean is {(mean := statistics.geometric_mean(speeds)):.2f}")
        result = {"title": "Geometric mean", "relative_speed": mean, "floor": floors["mean"]}
        yield verdict(result, f"at least {floors['mean']}", mean >= floors["mean"])


def networks(arguments):
    for network, (title, batch) in NETWORKS.items():
        sides = both(network=network, batch=batch, device=arguments.device)
        yield held_to(FLOORS[network], race(f"{title}, batch {batch}", sides))


def one_operator(arguments):
    result = race("One operator on four elements", both(mode="one-operator"))
    yield held_to(FLOORS["one_operator"], result)


def growth(arguments):
    """Ten times the size. Attention is quadratic, so longer sequences need 14.4 times the work."""
    ours = functools.partial(Setup, "rillflow")
    for title, work, small, large in [
        ("the batch", 10, ours(batch=8), ours(batch=80)),
        ("the sequence", 14.4, ours(network="gpt2"), ours(network="gpt2_long")),
        ("a graph's depth", 10, ours("graph", "mlp_100", 64), ours("graph", "mlp_1000", 64)),
    ]:
        sides = {"once": small, "ten times": large}
        result = race(f"Ten times {title}", sides, agree=False, fewest_rounds=3)
        once, tenfold = result["sides"].values()
        time, memory = (tenfold[key] / once[key] for key in ("seconds", "peak_bytes"))
        ok = time <= FLOORS["growth"] * work and memory <= 10
        requirement = f"{time:.1f} times the time and {memory:.1f} times the memory, in proportion"
        yield verdict(result, requirement, ok)


PARTS = {
    "start_up": start_up,
    "eager": functools.partial(resnet50, title="ResNet-50", floors=FLOORS["eager"], ranks=1),
    "ddp": functools.partial(resnet50, title="ResNet-50, DDP", floors=FLOORS["ddp"], ranks=2),
    "networks": networks,
    "one_operator": one_operator,
    "growth": growth,
}

if __name__ == "__main__":
    sys.exit(main(__doc__, PARTS, "build/training.json"))
