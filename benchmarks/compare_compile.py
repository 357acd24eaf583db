"""Time `compile` beside PyTorch's, beside `nn.Graph`, and beside eager mode on awkward programs.

PyTorch's sides need tcmalloc and a C++ compiler. Run it on an idle machine.
"""

import functools
import statistics
import sys
import timeit

from awkward_programs import PROGRAMS
from compare_graphs import compilation, with_tcmalloc
from races import FLOORS, held_to, main, race, verdict
from sides import Setup

import rillflow

LIMITS = FLOORS["compile"]
WARM_UP_STEPS = 30
TURN_SECONDS, ROUNDS = 0.04, 41


def resnet50(arguments):
    setup = functools.partial(Setup, batch=4, device=arguments.device)
    stock, tuned = "torch.compile", "torch.compile, tuned"
    peers = {
        stock: setup("torch", "compiled"),
        tuned: setup("torch", "tuned-compiled", environment=with_tcmalloc()),
    }
    result = race("ResNet-50, batch 4", peers | {"rillflow": setup("rillflow", "compiled")})
    yield held_to(LIMITS["stock"], result, peers=[stock])
    yield held_to(LIMITS["tuned"], result, peers=[tuned])


def graph(arguments):
    for batch in arguments.batches:
        setup = functools.partial(Setup, "rillflow", batch=batch, device=arguments.device)
        sides = {"nn.Graph": setup("graph"), "eager": setup(), "rillflow": setup("compiled")}
        result = race(f"ResNet-50 beside nn.Graph, batch {batch}", sides, fewest_rounds=21)
        yield held_to(LIMITS["graph"], result, peers=["nn.Graph"])


def against_pytorch(arguments, title, floor, **setup):
    setup["device"] = arguments.device
    sides = {"PyTorch": Setup("torch", **setup), "rillflow": Setup("rillflow", **setup)}
    yield held_to(floor, race(title, sides))


def inference(arguments):
    modes = {"eager": "inference", "nn.Graph": "inference-graph", "rillflow": "inference-compiled"}
    sides = {name: Setup("rillflow", mode) for name, mode in modes.items()}
    yield held_to(LIMITS["eager"], race("ResNet-50 inference, batch 1", sides), peers=["eager"])


def awkward(arguments):
    """The two forms take turns in this process. A speed is the median over pairs of turns."""
    print(f"\n{'':<28}{'eager, µs':>12}{'compiled, µs':>14}")
    for program in PROGRAMS:
        timers = []
        for wrap in lambda x: x, rillflow.compile:
            rillflow.manual_seed(0)  # Both sides must take the same branches.
            timers.append(timeit.Timer(program(wrap), "gc.enable()"))
        step = min(timer.timeit(WARM_UP_STEPS) for timer in timers) / WARM_UP_STEPS
        while True:
            number = max(1, round(TURN_SECONDS / step))
            step, spent = min(times := [x.timeit(number) for x in timers]) / number, sum(times)
            if spent > TURN_SECONDS:
                break
        turns = [[timer.timeit(number) / number for timer in timers] for _ in range(ROUNDS)]
        eager, compiled = map(statistics.median, zip(*turns, strict=True))
        speed = statistics.median(first / second for first, second in turns)
        print(f"{program.__name__:<28}{1e6 * eager:12.1f}{1e6 * compiled:14.1f}", end="")
        result = {"program": program.__name__, "seconds": [eager, compiled], "speed": speed}
        yield verdict(result, f"{speed:.2f}, at least {LIMITS['eager']}", speed >= LIMITS["eager"])


PARTS = {
    "compilation": functools.partial(compilation, mode="compiled", limit=LIMITS["seconds"]),
    "resnet50": resnet50,
    "graph": graph,
    "gpt2": functools.partial(
        against_pytorch, title="GPT-2's blocks, compiled, batch 4", floor=LIMITS["gpt2"],
        mode="compiled", network="gpt2", batch=4,
    ),
    "chain": functools.partial(
        against_pytorch, title="A pointwise chain on 16 Mi elements", floor=LIMITS["chain"],
        mode="chain", batch=16,
    ),
    "inference": inference,
    "awkward": awkward,
}  # fmt: skip

if __name__ == "__main__":
    sys.exit(main(__doc__, PARTS, "build/compile.json"))
