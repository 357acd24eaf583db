"""Training does not leak."""

import gc
import os
from pathlib import Path

import pytest

import rillflow as flow
from rillflow._backends.cpu.runtime import allocator
from rillflow._cli.digits import SmallResNet

STATUS = Path("/proc/self/statm")


def resident_bytes():
    return int(STATUS.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.slow
@pytest.mark.skipif(not STATUS.exists(), reason="reads the resident size from /proc")
def test_memory_is_flat_over_200_steps():
    model = SmallResNet(10)
    optimizer = flow.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            logits = model(flow.randn(4, 3, 16, 16))  # The largest activations take 64 KiB.
            flow.nn.functional.cross_entropy(logits, flow.randint(10, (4,))).backward()
            optimizer.step()
        return allocator.usage(), len(gc.get_objects()), resident_bytes()

    gc.collect()
    gc.disable()  # So that reference cycles count as leaks.
    try:
        with allocator._blocks.lock:  # Or its thread would meanwhile sort out older tests' blocks.
            blocks, objects, resident = train(20)
            blocks_after, objects_after, resident_after = train(200)
    finally:
        gc.enable()
    assert blocks_after == blocks and sum(blocks) > 0
    assert objects_after - objects < 100  # Less than one a step.
    assert resident_after - resident < 4 * 2**20  # Less than a third of an activation a step.
