"""Time training on a GPU beside PyTorch, which must be a build for CUDA.

A part's sides start and warm up all at once, since that takes most of the time. Then they take
turns. A side that fails is reported and left out.
"""

import argparse
import concurrent.futures
import contextlib
import json
import sys
from pathlib import Path

from races import FLOORS, held_to, take_turns, verdict
from sides import Setup, Side

import rillflow as flow

ROUNDS, WARM_UP_TURNS = 7, 2
TOLERANCE = 0.02
"""Of the first loss. TF32 and bfloat16 round the two frameworks' sums differently."""

SIDES = {
    "PyTorch": ("torch", "gpu-eager"),
    "PyTorch compiled": ("torch", "gpu-compiled"),
    "rillflow": ("rillflow", "gpu-eager"),
    "rillflow graph": ("rillflow", "gpu-graph"),
    "rillflow compiled": ("rillflow", "gpu-compiled"),
}


def resnet(floors):
    for batch in 1, 4, 16:
        goals = {"rillflow": floors["eager"], "rillflow graph": floors["graph"].get(str(batch))}
        yield f"ResNet-50, batch {batch}", ("resnet50", batch, "float32"), "PyTorch", goals


def gpt2(floors):
    batch = max(1, min(8, flow.cuda.get_device_properties(0).total_memory // (9 << 30)))
    goals = {"rillflow": floors["eager"], "rillflow graph": floors["gpt2_graph"]}
    title = f"GPT-2 small under bfloat16 autocast, {batch} × 1,024 tokens"
    yield title, ("gpt2_small", batch, "bfloat16"), "PyTorch", goals


def compiled(floors):
    for batch in 1, 16:
        goals = {"rillflow graph": floors["compiled"], "rillflow compiled": None}
        title = f"ResNet-50 beside torch.compile, batch {batch}"
        yield title, ("resnet50", batch, "float32"), "PyTorch compiled", goals


PARTS = {"resnet": resnet, "gpt2": gpt2, "compiled": compiled}


def warmed(stack, name, work):
    """A running side and its first loss, or None."""
    try:
        side = stack.enter_context(Side(Setup(*SIDES[name], *work, device="cuda")))
        (loss,) = side.ask("result")
        for _ in range(WARM_UP_TURNS):
            side.step()
    except (SystemExit, OSError, ValueError) as error:
        print(f"{name} failed on {work}: {error}", flush=True)
        return None
    return side, loss


def judged(title, started, peer, goals):
    running = {name: x for name, x in started.items() if x is not None}
    sides = {name: side for name, (side, _) in running.items()}
    result = take_turns(title, sides, ROUNDS) if sides else {}
    if peer not in running:
        yield verdict(result, f"{title}: {peer} runs", False)
        return
    for name, floor in goals.items():
        loss, expected = running.get(name, (None, float("nan")))[1], running[peer][1]
        agrees = abs(loss - expected) <= TOLERANCE * expected
        yield verdict({}, f"{name} has the first loss {loss:.4f}, beside {expected:.4f}", agrees)
        if agrees and floor is not None:
            yield held_to(floor, result, name, [peer])


def run(races, warms_only):
    with contextlib.ExitStack() as stack, concurrent.futures.ThreadPoolExecutor(32) as threads:
        starting = [
            {
                name: threads.submit(warmed, stack, name, work)
                for name in [peer, *(() if warms_only else goals)]
            }
            for _, work, peer, goals in races
        ]
        started = [{name: x.result() for name, x in sides.items()} for sides in starting]
        for (title, _, peer, goals), sides in zip(races, started, strict=True):
            yield from () if warms_only else judged(title, sides, peer, goals)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--warm", action="store_true", help="only fill the peer's compile cache")
    parser.add_argument("--json", type=Path, default=Path("build/cuda.json"))
    arguments = parser.parse_args()
    print(f"{flow.cuda.get_device_name()}. Times are medians, with the interquartile range.")
    parts = {name: [*PARTS[name](FLOORS["cuda"])] for name in arguments.only}
    results = {name: [*run(races, arguments.warm)] for name, races in parts.items()}
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    arguments.json.write_text(json.dumps(results, indent=2) + "\n")
    return int(not all(row["ok"] for rows in results.values() for row in rows))


if __name__ == "__main__":
    sys.exit(main())
