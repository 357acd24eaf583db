"""Time graphs beside PyTorch at its best and other runtimes, and hold them to their floors.

PyTorch's tuned sides need tcmalloc and a C++ compiler. Run it on an idle machine.
"""

import ctypes.util
import functools
import statistics
import sys
import tempfile

import numpy as np
from races import FLOORS, held_to, main, race, verdict
from sides import Setup, Side


def with_tcmalloc():
    if (tcmalloc := ctypes.util.find_library("tcmalloc_minimal")) is None:
        sys.exit("PyTorch at its best needs tcmalloc: install Debian's libtcmalloc-minimal4")
    return {"LD_PRELOAD": tcmalloc}


def training(arguments):
    for batch in arguments.batches:
        setup = functools.partial(Setup, batch=batch, device=arguments.device)
        tuned = functools.partial(setup, "torch", environment=with_tcmalloc())
        peers = {"PyTorch tuned": tuned("tuned"), "PyTorch compiled": tuned("tuned-compiled")}
        ours = {"rillflow eager": setup("rillflow"), "rillflow": setup("rillflow", "graph")}
        result = race(f"ResNet-50 as a graph, batch {batch}", peers | ours)
        yield held_to(FLOORS["graph"], result, peers=peers)
        eager, graph = (result["sides"][name] for name in ours)
        no_worse = all(graph[figure] <= eager[figure] for figure in ("seconds", "peak_bytes"))
        yield verdict({}, "neither slower nor larger than eager", no_worse)


def perceptron(arguments):
    setup = functools.partial(Setup, network="mlp", batch=64, device=arguments.device)
    sides = {"PyTorch": setup("torch"), "rillflow": setup("rillflow", "graph")}
    yield held_to(FLOORS["mlp_graph"], race("Three layers of width 64 as a graph", sides))


def inference(arguments):
    for batch in 1, 16:
        sides = {
            "PyTorch": Setup("torch", "inference", batch=batch),
            "ONNX Runtime": Setup("torch", "inference-onnxruntime", batch=batch),
            "rillflow": Setup("rillflow", "inference-graph", batch=batch),
        }
        if batch == 1:
            sides["IREE"] = Setup("rillflow", "inference-iree")
        result = race(f"ResNet-50 inference, batch {batch}", sides)
        yield held_to(FLOORS["inference"], result, peers=["ONNX Runtime"])


def compilation(arguments, mode="graph", limit=FLOORS["compile_seconds"]):
    """A graph's second step compiles too, since the first made the optimizer's state."""
    with (
        tempfile.TemporaryDirectory() as cache,
        Side(Setup("rillflow", mode, environment={"RILLFLOW_CACHE_DIR": cache})) as graph,
    ):
        times = [graph.step() for _ in range(5)]
    extra = sum(times[:2]) - 2 * statistics.median(times[2:])
    print(f"\nResNet-50's training step compiles in {extra:.1f} s from an empty cache")
    yield verdict({"seconds": extra}, f"under {limit} s", extra < limit)


def sharding(arguments):
    print("\nZeRO on two ranks, with 128 MiB of parameters under Adam: a step, and its peak memory")
    peaks, losses = [], []
    for stage in range(4):
        with Side(Setup("rillflow", f"zero-{stage}", batch=64, ranks=2)) as ranks:
            losses.append([ranks.ask("result")[0][0] for _ in range(3)])
            ranks.ask("forget_peak")
            seconds = ranks.step()
            peaks.append(ranks.facts()["peak_bytes"])
        name = f"stage {stage}" if stage else "off"
        print(f"  {name:<16}{seconds * 1e3:9.0f} ms{peaks[-1] >> 20:6} MiB")
    ok = np.allclose(losses, losses[0], rtol=1e-4) and max(peaks[1:]) < peaks[0]
    yield verdict({"peak_bytes": peaks}, "the same losses, in less memory", ok)


PARTS = {
    "compilation": compilation,
    "training": training,
    "mlp": perceptron,
    "inference": inference,
    "zero": sharding,
}

if __name__ == "__main__":
    sys.exit(main(__doc__, PARTS, "build/graphs.json"))
