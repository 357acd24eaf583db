"""Sides that take turns, step by step, so that all meet the same noise; and their floors."""

import argparse
import contextlib
import json
import sys
from pathlib import Path

import numpy as np
from sides import Side

from rillflow._codegen.target import host

FLOORS = json.loads(Path(__file__).with_name("floors.json").read_text())
WARM_UP_STEPS = 2
FEWEST_ROUNDS, MOST_ROUNDS, SECONDS = 7, 41, 10


def is_close(actual, expected):
    bound = 1e-3 * abs(expected).max()
    return actual.shape == expected.shape and abs(actual - expected).max() <= bound < np.inf


def race(title, contestants, agree=True, fewest_rounds=FEWEST_ROUNDS):
    """For each contestant, its median time, its speed relative to the first, and its peak memory.

    Unless they do different work, their results must `agree` before they are timed.
    """
    with contextlib.ExitStack() as stack:
        sides = [stack.enter_context(Side(setup)) for setup in contestants.values()]
        expected, *results = (np.mean(side.ask("result"), axis=0) for side in sides)
        if agree and not all(is_close(x, expected) for x in results):
            sys.exit(f"{title}: the sides' results differ")
        turn = [sum(side.step() for side in sides) for _ in range(WARM_UP_STEPS)][-1]
        rounds = np.clip(int(SECONDS / turn), fewest_rounds, MOST_ROUNDS)
        return take_turns(title, dict(zip(contestants, sides, strict=True)), rounds)


def take_turns(title, contestants, rounds):
    """The timed part of a race, for sides that are running and warm."""
    times = [[side.step() for side in contestants.values()] for _ in range(rounds)]
    facts = [side.facts() for side in contestants.values()]
    if len({one["threads"] for one in facts}) > 1:
        sys.exit("the frameworks chose different numbers of threads; set OMP_NUM_THREADS")
    low, medians, high = np.quantile(times, [0.25, 0.5, 0.75], axis=0)
    print(f"\n{title}")
    rows = {}
    for i, name in enumerate(contestants):
        speed, spread = medians[0] / medians[i], (high[i] - low[i]) / medians[i]
        rows[name] = facts[i] | {"seconds": medians[i], "spread": spread, "relative_speed": speed}
        print(
            f"  {name:<26}{medians[i] * 1e3:10.4g} ms ({spread:4.0%})  Relative speed {speed:.2f}"
            f"{facts[i]['peak_bytes'] >> 20:7} MiB"
        )
    return {"title": title, "sides": rows}


def verdict(result, requirement, ok):
    print(f"  {requirement}: {'ok' if ok else 'FAILED'}", flush=True)
    return result | {"ok": bool(ok)}


def held_to(floor, result, ours="rillflow", peers=("PyTorch",)):
    """A race's result, with our speed relative to the quickest of some peers."""
    sides = result["sides"]
    speed = min(sides[peer]["seconds"] for peer in peers) / sides[ours]["seconds"]
    requirement = f"{speed:.2f} times {' or '.join(peers)}, at least {floor}"
    return verdict(result | {"relative_speed": speed, "floor": floor}, requirement, speed >= floor)


def main(description, parts, path):
    """Run the chosen parts. Each takes the command's arguments, and yields results."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--batches", type=int, nargs="+", default=[16, 8, 4, 2, 1])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--json", type=Path, default=Path(path))
    arguments = parser.parse_args()
    print("Times are medians, with the interquartile range. Memory is the process's peak.")
    results = {name: list(parts[name](arguments)) for name in arguments.only}
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    arguments.json.write_text(json.dumps({"cpu": host().cpu, **results}, indent=2) + "\n")
    return int(not all(row["ok"] for rows in results.values() for row in rows))
