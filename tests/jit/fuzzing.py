"""Loads and runs damaged and edited programs: `python -m tests.jit.fuzzing COUNT [SEED]`.

A load must succeed or raise `RuntimeError`, with little memory. A run may raise, but not crash.
"""

import collections
import io
import json
import random
import resource
import sys
import warnings
import zipfile

import rillflow as flow
from tests.jit.models import Branching, Mixed, Net, mixed_inputs, saved

NUMBERS = [-1, 0, 1, 2, 3, 5, 64, -(2**31), 2**31, 2**40, 2**63, 2**70, 0.5, 1.0, True, None]
OTHERS = ["", "x", [], {}, [[]], {"value": 0}, {"float": "nan"}, ["pow", 9, 2**60], "__class__"]


def edited(file, change):
    """The file with another description, and the right checksums."""
    with zipfile.ZipFile(io.BytesIO(file)) as old, zipfile.ZipFile(out := io.BytesIO(), "w") as new:
        for name in old.namelist():
            contents = old.read(name)
            if name.endswith("program.json"):
                change(description := json.loads(contents))
                contents = json.dumps(description)
            new.writestr(name, contents)
    return out.getvalue()


def places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        if key != "origin":
            yield tree, key
            if isinstance(tree[key], dict | list):
                yield from places(tree[key])


def mutate(description, rng):
    every = list(places(description))
    holder, key = rng.choice(every)
    old, (other, other_key) = holder[key], rng.choice(every)
    alike = [x[k] for x, k in every if (k == key or type(k) is int) and type(x[k]) is type(old)]
    match rng.randrange(8):
        case 0:
            del holder[key]
        case 1:
            holder[key] = rng.choice(OTHERS)
        case 2:
            holder[key] = json.loads(json.dumps(other[other_key]))
        case 3 | 4 if type(old) is int:
            holder[key] = old + rng.choice([-2, -1, 1, 2])
        case 3 | 4 | 5:
            holder[key] = (
                not old if type(old) is bool else json.loads(json.dumps(rng.choice(alike)))
            )
        case _:
            holder[key] = rng.choice(NUMBERS)


def damaged(file, rng):
    if rng.random() < 0.9:
        return edited(file, lambda description: mutate(description, rng))
    at = rng.randrange(len(file))
    return file[:at] + rng.choice([b"", rng.randbytes(4) + file[at + 4 :]])


def subjects():
    flow.manual_seed(0)
    inputs = mixed_inputs(3, 4, 6)
    yield saved(flow.jit.trace(Mixed().eval(), mixed_inputs())), inputs
    yield saved(flow.jit.trace(Net(), inputs[1])), inputs[1:]
    yield saved(flow.jit.script(Net())), inputs[1:]
    yield saved(flow.jit.script(Branching())), [flow.ones(2)]


def fuzz(count, seed=0, before=lambda: None):
    rng, outcomes, files = random.Random(seed), collections.Counter(), list(subjects())
    for file, inputs in files:
        flow.jit.load(io.BytesIO(file))(*inputs)
    before()
    for file, inputs in rng.choices(files, [5, 2, 2, 1], k=count):
        try:
            module = flow.jit.load(io.BytesIO(damaged(file, rng)))
        except RuntimeError as error:
            assert str(error).startswith("jit.load: the file "), error
            outcomes["refused"] += 1
            continue
        try:
            with warnings.catch_warnings(action="ignore"):
                module(*inputs)
            outcomes["ran"] += 1
        except Exception:
            outcomes["raised"] += 1
    return outcomes


def cap_memory():
    with open("/proc/self/statm") as status:
        limit = int(status.read().split()[0]) * resource.getpagesize() + 2**29
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


if __name__ == "__main__":
    print(dict(fuzz(*map(int, sys.argv[1:]), before=cap_memory)))
