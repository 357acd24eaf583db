"""The caching allocator."""

import subprocess
import sys

import numpy as np
import pytest

import rillflow as flow
from rillflow._backends.cpu.runtime import allocator

BYTE = np.dtype(np.uint8)
MIB = 2**20


@pytest.fixture(autouse=True)
def no_idle_blocks():
    allocator.release_idle()


def test_a_block_is_aligned_and_comes_back():
    address = allocator.empty((MIB,), BYTE).ctypes.data
    assert address % allocator.ALIGNMENT == 0
    assert allocator.empty((MIB - 5,), BYTE).ctypes.data == address


def test_a_block_stays_out_while_any_view_lives():
    view = flow.full((MIB,), 7.0).numpy()[5:][::2]
    other = flow.zeros(MIB)
    assert (view == 7).all() and not np.shares_memory(view, other.numpy())
    in_use = allocator.usage()[0]
    del view
    assert allocator.usage()[0] == in_use - 4 * MIB


def test_idle_blocks_stay_within_a_bound():
    base = sum(allocator.usage())
    for size in range(8, 128):
        allocator.empty((size * MIB,), BYTE)
    assert sum(allocator.usage()) <= 1.25 * (base + 128 * MIB) + 64 * MIB
    allocator.release_idle()
    assert allocator.usage()[1] == 0


def test_an_impossible_size_leaves_the_books_right():
    in_use = allocator.usage()[0]
    with pytest.raises(MemoryError):
        allocator.empty((2**60,), BYTE)
    assert allocator.usage() == (in_use, 0)


def test_a_block_goes_back_only_after_a_whole_idle_period():
    with allocator._blocks.lock:  # Or the real periods would count too.
        used, unused = (allocator.empty((n * MIB,), BYTE) for n in (1, 2))
        address = used.ctypes.data
        del used, unused
        allocator._blocks.end_period()
        assert allocator.usage()[1] == 3 * MIB
        assert allocator.empty((MIB,), BYTE).ctypes.data == address
        allocator._blocks.end_period()
        assert allocator.usage()[1] == MIB


@pytest.mark.slow
def test_a_sleeping_process_gives_its_memory_back():
    program = """
import time, rillflow as flow
from rillflow._backends.cpu.runtime import allocator
allocator._PERIOD = 0.05
resident = lambda: int(open("/proc/self/statm").read().split()[1]) >> 8
for _ in range(2):
    flow.ones(2**22).sum()
    before, tensors = resident(), [flow.ones(2**n) for n in (18, 22) * 20]
    assert resident() > before + 300
    del tensors
    while resident() > before + 64:
        time.sleep(0.05)
    time.sleep(0.2)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
