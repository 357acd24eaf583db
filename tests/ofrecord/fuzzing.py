"""Reads damaged parts: `python -m tests.ofrecord.fuzzing COUNT [SEED]`."""

import collections
import random
import re
import struct
import sys
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np

import rillflow as flow
from tests.ofrecord.datasets import write_part

RECORDS = [
    {"id": i, "text": ["a" * i, "b"], "floats": np.ones(i, np.float32), "wide": [-1, 2**40]}
    for i in range(5)
]


def offsets(data):
    found = [0]
    while found[-1] < len(data):
        found.append(found[-1] + 8 + struct.unpack_from("<q", data, found[-1])[0])
    return found


def damaged(data, stream):
    """The damaged bytes, and whether a reader must notice."""
    starts, data = offsets(data), bytearray(data)
    at, kind = stream.randrange(len(data)), stream.randrange(5)
    if kind == 0:
        return data[:at], at not in starts[1:]
    if kind == 1:
        start = stream.choice(starts[:-1])
        (old,) = struct.unpack_from("<q", data, start)
        new = stream.choice([0, -old, stream.getrandbits(stream.randint(1, 63))])
        struct.pack_into("<q", data, start, new)
        return data, new != old
    if kind == 2:
        data[at] ^= 1 << stream.randrange(8)
    elif kind == 3:
        data[at : at + 16] = stream.choice([bytes, stream.randbytes])(16)
    else:
        data[at : at + stream.randrange(4)] = stream.randbytes(stream.randrange(4))
    return data, False


def fuzz(folder, count, seed=0):
    """How many were refused and read. Any other outcome, or much memory, fails an assertion."""
    path, stream = write_part(Path(folder, "part-0"), RECORDS), random.Random(seed)
    whole, outcomes = path.read_bytes(), collections.Counter()
    tracemalloc.start()
    try:
        for _ in range(count):
            data, must_fail = damaged(whole, stream)
            path.write_bytes(data)
            try:
                list(flow.ofrecord.read(path))
            except RuntimeError as error:
                found = re.match(rf"{re.escape(str(path))} is .* at byte (\d+): ", str(error))
                assert found and int(found[1]) <= len(data), (error, data)
                outcomes["refused"] += 1
            else:
                assert not must_fail, data
                outcomes["read"] += 1
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
    return outcomes


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(dict(fuzz(scratch, *map(int, sys.argv[1:]))))
