"""Time small calls and small training loops against PyTorch, and dispatch against a baseline.

The frameworks take turns in one process. Needs an idle machine.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
import timeit
from pathlib import Path

import torch
from races import FLOORS, verdict
from small_programs import PROGRAMS
from small_rows import ROWS, names

import rillflow

FRAMEWORKS = torch, rillflow
LIMITS = FLOORS["small"]
WARM_UP_CALLS = 100  # Enough to compile kernels and record plans.
META_STEPS = 100
HERE = Path(__file__).parent


def race(timers, turn_seconds, rounds):
    """Each side's least time per call, over turns of about `turn_seconds`."""
    for timer in timers:
        timer.timeit(WARM_UP_CALLS)
    number = max(1, round(turn_seconds / max(timer.timeit(3) / 3 for timer in timers)))
    turns = [[timer.timeit(number) / number for timer in timers] for _ in range(rounds)]
    return [min(times) for times in zip(*turns, strict=True)]


def calls(arguments):
    clock, results = getattr(time, arguments.clock), []
    spaces = {grad: [names(side, grad) for side in FRAMEWORKS] for grad in (False, True)}
    for row, grad in ROWS:
        if any(word in row for word in arguments.words or [""]):
            timers = [timeit.Timer(row, timer=clock, globals=space) for space in spaces[grad]]
            theirs, ours = race(timers, 0.002, arguments.rounds)
            results.append({"row": row, "gradients": grad, "seconds": [theirs, ours]})
            results[-1]["ratio"] = ours / theirs
    if not results:
        sys.exit(f"no row contains any of {arguments.words}")
    results.sort(key=lambda result: result["ratio"])
    print(f"{'Time ratio':>10}{'PyTorch, µs':>13}{'rillflow, µs':>14}  Gradients")
    for result in results:
        theirs, ours = (1e6 * seconds for seconds in result["seconds"])
        grad = "yes" if result["gradients"] else "no"
        print(f"{result['ratio']:10.2f}{theirs:13.2f}{ours:14.2f}  {grad:<11}{result['row']}")
    ratios = [result["ratio"] for result in results]
    for name, ratio in ("median", statistics.median(ratios)), ("worst", ratios[-1]):
        requirement = f"The {name} of {len(ratios)} is {ratio:.2f}, at most {LIMITS[name]}"
        rows = {"rows": results} if name == "median" else {}
        yield verdict({name: ratio} | rows, requirement, ratio <= LIMITS[name])


def programs(arguments):
    clock, floor = getattr(time, arguments.clock), LIMITS["programs"]
    for program in PROGRAMS:
        timers = [timeit.Timer(program(side), "gc.enable()", clock) for side in FRAMEWORKS]
        theirs, ours = race(timers, 0.05, arguments.rounds)
        print(f"\n{program.__name__}: {1e3 * ours:.3f} ms, and {1e3 * theirs:.3f} ms in PyTorch")
        result = {"program": program.__name__, "seconds": [theirs, ours]}
        requirement = f"{theirs / ours:.2f} times its speed, at least {floor}"
        yield verdict(result, requirement, theirs / ours >= floor)


def cost(name, count, clock, checkout):
    """A result of `dispatch_costs.py`, under the rillflow in `checkout`."""
    command = ["-m", "rillflow", "run", HERE / "dispatch_costs.py", name, clock]
    environment = os.environ | {"PYTHONPATH": str(checkout / "src")}
    output = subprocess.check_output([sys.executable, *command, str(count)], env=environment)
    return json.loads(output)


def quickest(name, count, arguments, rounds):
    """The quickest result of this checkout, and of the baseline if any. They take turns."""
    checkouts = [path for path in (HERE.parent, arguments.baseline) if path]
    turns = [[cost(name, count, arguments.clock, x) for x in checkouts] for _ in range(rounds)]
    return [min(results, key=lambda x: x["seconds"]) for results in zip(*turns, strict=True)]


def against_baseline(name, result, baseline=None):
    if baseline:
        ratio = result["seconds"] / baseline["seconds"]
        requirement = f"{ratio:.2f} times the baseline's time, at most {LIMITS[name]}"
        yield verdict({"baseline": baseline, "ratio": ratio}, requirement, ratio <= LIMITS[name])


def meta(arguments):
    result, *baseline = quickest("meta", META_STEPS, arguments, arguments.rounds)
    print(f"\nA ResNet-50 step on `meta` takes {1e3 * result['seconds']:.2f} ms")
    yield result | {"ok": True}
    yield from against_baseline("meta", result, *baseline)


def changing(arguments):
    result, *baseline = quickest("changing", arguments.calls, arguments, rounds=1)
    resident, pause = result["resident_bytes"], result["longest_pause"]
    print(f"\nWith changing shapes and numbers, a call takes {1e6 * result['seconds']:.1f} µs")
    print(f"  Resident MiB, after each tenth: {', '.join(str(x >> 20) for x in resident)}")
    half = len(resident) // 2
    growth = max(resident[half:]) / max(resident[:half])
    requirement = f"{growth:.2f} times the memory in the second half, at most {LIMITS['memory']}"
    yield verdict(result, requirement, growth <= LIMITS["memory"])
    requirement = f"the collector's longest pause is {pause:.3f} s, at most {LIMITS['pause']}"
    yield verdict({}, requirement, pause <= LIMITS["pause"])
    yield from against_baseline("changing", result, *baseline)


PARTS = {part.__name__: part for part in (calls, programs, meta, changing)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="time only the calls that contain one of these")
    parser.add_argument("--only", nargs="+", choices=PARTS)
    parser.add_argument("--baseline", type=Path, help="another checkout, for meta and changing")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--calls", type=int, default=100_000, help="how many changing calls")
    parser.add_argument(
        "--cpu-time",
        dest="clock",
        action="store_const",
        const="process_time",
        default="perf_counter",
        help="read the process's clock, which with OMP_NUM_THREADS=1 suits a busy machine",
    )
    parser.add_argument("--json", type=Path, default=Path("build/small_calls.json"))
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.baseline and not (arguments.baseline / "src/rillflow").is_dir():
        parser.error(f"{arguments.baseline} has no src/rillflow")

    chosen = arguments.only or (["calls"] if arguments.words else PARTS)
    results = {name: list(PARTS[name](arguments)) for name in chosen}
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    arguments.json.write_text(json.dumps(results, indent=2) + "\n")
    return int(not all(row["ok"] for rows in results.values() for row in rows))


if __name__ == "__main__":
    sys.exit(main())
