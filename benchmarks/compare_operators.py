"""Time common operators on large tensors; fail if one takes over twice PyTorch's time.

The frameworks take turns at each row of `operator_rows.py`. Needs an idle machine.
"""

import argparse
import ctypes
import json
import statistics
import sys
import time
from pathlib import Path

import torch
from operator_rows import ROWS, names

import rillflow

FRAMEWORKS = torch, rillflow
LIMIT = 2.0
SETTLE_SECONDS = 0.02  # Lets the other side's threads stop spinning.
TURN_SECONDS = 0.02
HEAP_BYTES = 3 * 2**29


def keep_freed_memory():
    """Stop glibc from unmapping large blocks, or page faults would swamp many of PyTorch's rows."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        trim_threshold, most_mappings = -1, -4
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(most_mappings, 0)
        bytes([1]) * HEAP_BYTES  # The heap grows now, and not during a row.


def turn(code, namespace, clock):
    """The least time of as many calls as fit in a turn."""
    time.sleep(SETTLE_SECONDS)
    times = []
    while sum(times) < TURN_SECONDS:
        start = clock()
        eval(code, namespace)
        times.append(clock() - start)
    return min(times)


def measure(row, namespaces, rounds, clock):
    """Each side's median over its turns, after a call that compiles and allocates."""
    code, turns = compile(row, row, "eval"), {name: [] for name in namespaces}
    for namespace in namespaces.values():
        eval(code, namespace)
    for number in range(rounds):
        for name in list(namespaces)[:: -1 if number % 2 else 1]:
            turns[name].append(turn(code, namespaces[name], clock))
    seconds = {name: statistics.median(times) for name, times in turns.items()}
    return {"row": row, "seconds": seconds, "ratio": seconds["rillflow"] / seconds["torch"]}


def report(results):
    print(f"{'Time ratio':>10}{'PyTorch, ms':>13}{'rillflow, ms':>14}")
    for result in results:
        theirs, ours = (1e3 * seconds for seconds in result["seconds"].values())
        verdict = "  FAILED" * (result["ratio"] > LIMIT)
        print(f"{result['ratio']:10.2f}{theirs:13.2f}{ours:14.2f}  {result['row']}{verdict}")
    mean = statistics.geometric_mean(result["ratio"] for result in results)
    print(f"{mean:10.2f}  is the geometric mean of {len(results)} rows")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="time only the rows that contain one of these")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--cpu-time",
        action="store_true",
        help="read the process's clock, which with OMP_NUM_THREADS=1 suits a busy machine",
    )
    parser.add_argument("--json", type=Path, default=Path("build/operators.json"))
    arguments = parser.parse_args()
    rows = [row for row in ROWS if any(word in row for word in arguments.words or [""])]
    if not rows:
        parser.error(f"no row contains any of {arguments.words}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    keep_freed_memory()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    namespaces = {framework.__name__: names(framework) for framework in FRAMEWORKS}
    results = [measure(row, namespaces, arguments.rounds, clock) for row in rows]
    results.sort(key=lambda result: -result["ratio"])
    report(results)
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    arguments.json.write_text(json.dumps(results, indent=2) + "\n")
    return int(results[0]["ratio"] > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
