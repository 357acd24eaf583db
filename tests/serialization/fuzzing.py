"""Damage checkpoints at random, and load them with little memory: `fuzzing FOLDER COUNT [SEED]`.

A load may succeed, or fail with one of `load`'s own errors. Running out of memory means that a size
was believed.
"""

import pickle
import random
import re
import resource
import sys
import zipfile
from pathlib import Path

import rillflow as flow
from rillflow._core.pytree import tree_leaves
from tests.serialization import files

SPARE_MEMORY = 128 * 2**20
NUMBERS = 0, 1, 255, 2**30, 2**31 - 1, 2**32 - 1, 2**40, 2**63 - 1, 2**64 - 1
OPCODES = [bytes([code]) for code in pickle._Unpickler.dispatch]


def damaged(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 1, 2, 4])):
        at, other = (chance.randrange(len(data) or 1) for _ in range(2))
        number, width = chance.choice(NUMBERS), chance.choice([2, 4, 8])
        packed = number.to_bytes(8, "little")
        removed, added = chance.choice([
            (1, chance.randbytes(1)),
            (1, bytes(byte ^ 1 << chance.randrange(8) for byte in data[at : at + 1])),
            (1, chance.choice(OPCODES)),
            (0, chance.choice(OPCODES) + packed),
            (width, packed[:width]),
            (1, str(number).encode()),
            (2, pickle.LONG1 + b"\x08" + packed),  # In the place of a small number.
            (chance.randrange(20), b""),
            (0, data[other : other + chance.randrange(40)]),
        ])  # fmt: skip
        data[at : at + removed] = added
    return bytes(data)


def in_pickle(data, chance):
    """Damage that the checksum does not catch."""
    return files.rewritten(data, "data.pkl", lambda entry: damaged(entry, chance))


def compressed(data, chance):
    return damaged(files.rewritten(data, "data.pkl", bytes, zipfile.ZIP_DEFLATED), chance)


def replace(path, data):
    path.unlink()  # Some file systems sync a file that is overwritten.
    path.write_bytes(data)


def check(path, options, checksummed):
    try:
        state = flow.load(path, **options)
    except (RuntimeError, pickle.UnpicklingError) as error:
        assert str(error).startswith("load: ")
        return
    if checksummed and not options:
        assert files.holds(state, files.example())
    for x in tree_leaves(state):
        if isinstance(x, flow.Tensor) and not x.is_meta and x.numel():
            x[(-1,) * x.ndim].item()  # The last element is in memory that exists.


def main(folder, count, seed=0):
    used = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    resource.setrlimit(resource.RLIMIT_DATA, (used + SPARE_MEMORY,) * 2)
    plans = [(name, damaged) for name in files.WRITERS] + [("zip", in_pickle), ("zip", compressed)]
    for name, damage in plans:
        files.WRITERS[name](files.example(), path := Path(folder, f"{name}-{damage.__name__}"))
        originals = [(part, part.read_bytes()) for part in files.parts(path)]
        for number in range(int(count)):
            chance = random.Random(f"{seed} {path.name} {number}")
            part, whole = chance.choice(originals)
            replace(part, damage(whole, chance))
            options = chance.choice([{}, {}, {}, {"mmap": True}, {"map_location": "meta"}])
            try:
                check(path, options, checksummed=name == "zip" and damage is not in_pickle)
            except BaseException:
                print(f"Case {number} is left in {part}; it was loaded with {options}")
                raise
            replace(part, whole)


if __name__ == "__main__":
    main(*sys.argv[1:])
