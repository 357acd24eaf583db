"""Costs of dispatch that are compared between two checkouts. Prints the named one as JSON.

`compare_small_calls.py` runs this with `python -m rillflow run`.
"""

import gc
import json
import random
import sys
import time
from pathlib import Path

import networks
import torch
from torch.nn import functional as F

CALLS_PER_ROUND, PARTS = 10, 10


def meta(clock, steps):
    """The quickest training step of ResNet-50, on tensors that have no values."""
    with torch.device("meta"):
        model, images = networks.resnet50(), torch.empty(8, 3, 224, 224)
        labels = torch.zeros(8, dtype=torch.int64)
    optimizer, times = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
    for _ in range(steps):
        start = clock()
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        times.append(clock() - start)
    return {"seconds": min(times)}


def _resident_bytes():
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(fields["VmRSS"].split()[0])


def _changing_round(rng):
    """`CALLS_PER_ROUND` calls, on one of 64,000 shapes."""
    x = torch.full([rng.randint(1, 40) for _ in range(3)], rng.random())
    y = (x * rng.random() + x).relu()
    z = torch.cat([x, y], 1)[:, rng.randrange(x.shape[1]) :]
    (z.softmax(-1) @ x.transpose(1, 2)).sum(-1)


def changing(clock, calls):
    """Calls whose shapes and numbers keep changing. Memory is read after each tenth of them."""
    rng, marks, resident = random.Random(0), [], []
    for _ in range(200):  # Compiles the kernels.
        _changing_round(rng)
    pauses = [0.0]

    def time_collector(phase, info):
        if phase == "start":
            marks.append(clock())
        else:
            pauses[0] = max(pauses[0], clock() - marks.pop())

    gc.callbacks.append(time_collector)
    rounds, start = max(calls // CALLS_PER_ROUND // PARTS, 1), clock()
    for _ in range(PARTS):
        for _ in range(rounds):
            _changing_round(rng)
        resident.append(_resident_bytes())
    seconds = (clock() - start) / (PARTS * rounds * CALLS_PER_ROUND)
    return {"seconds": seconds, "resident_bytes": resident, "longest_pause": pauses[0]}


if __name__ == "__main__":
    name, clock, count = sys.argv[1:]
    print(json.dumps({"meta": meta, "changing": changing}[name](getattr(time, clock), int(count))))
