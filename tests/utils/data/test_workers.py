"""Batches in shared memory, and what becomes of workers when things go wrong."""

import contextlib
import errno
import gc
import multiprocessing
import os
import select
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import rillflow as flow
from rillflow.utils import data
from rillflow.utils.data import _ipc, _shared_memory, _stacking
from rillflow.vision import transforms as T
from tests.utils.data.test_dataloader import Calls

SIZE = 10_000  # Floats enough for a segment.
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def filled(index):
    return flow.full((SIZE,), float(index))


def mapped_segments():
    gc.collect()
    return Path("/proc/self/maps").read_text().count("/dev/shm/#")


def in_a_segment(tensor):
    array = tensor.numpy()
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, _shared_memory._Lease)


def test_segments_are_reused():
    loader = data.DataLoader(Calls(filled, 60), 2, num_workers=1)
    facts = [(batch.data_ptr(), in_a_segment(batch), batch[1, -1].item()) for batch in loader]
    addresses, shared, values = zip(*facts, strict=True)
    assert len(set(addresses)) <= 4 and all(shared) and values == tuple(range(1, 60, 2))


@pytest.mark.parametrize("keep", [lambda x: x, lambda x: x[1, 5:], lambda x: x.numpy()])
def test_whatever_is_kept_of_a_batch_is_never_overwritten(keep):
    loader = data.DataLoader(Calls(filled, 200), 2, num_workers=2, persistent_workers=True)
    kept = [keep(batch) for number, batch in enumerate(loader) if number % 2 == 0]
    for batch in loader:
        batch.zero_()
    del loader
    assert [x.max().item() for x in kept] == [*range(1, 200, 4)]


def test_a_buffer_that_the_worker_reuses_is_copied():
    buffers = []

    def collate(samples):
        buffers.append(data.default_collate(samples))
        return buffers[0].copy_(buffers[-1])

    batches = list(data.DataLoader(Calls(filled, 6), 1, num_workers=1, collate_fn=collate))
    assert [batch[0, 0].item() for batch in batches] == [*range(6)]


def test_all_kinds_of_arrays_cross_unchanged():
    grid = flow.arange(3.0 * SIZE).view(3, 100, 100)
    frozen = np.frombuffer(bytes(8 * SIZE))
    sample = [
        grid.permute(1, 2, 0),
        grid[:, ::2],
        grid.bfloat16(),
        grid > 5,
        grid[:0],
        grid[0, 0, 1],
    ]
    sample += [grid[:1].expand(2, -1, -1), flow.nn.Parameter(grid), flow.from_numpy(frozen)]
    arrays = [np.asfortranarray(grid), frozen, np.array(["a"] * SIZE)]
    loader = data.DataLoader([(sample, arrays)], None, num_workers=1, collate_fn=tuple)
    ((tensors, found),) = loader
    for ours, theirs in zip(tensors, sample, strict=True):
        assert (type(ours), ours.dtype) == (type(theirs), theirs.dtype) and flow.equal(ours, theirs)
        ours.detach().zero_()
    assert all(map(np.array_equal, found, arrays))


def test_a_pictures_tensor_is_made_in_its_batch(monkeypatch):
    pictures = [Image.new("RGB", (64, 64), (level, 0, 0)) for level in range(4)]
    monkeypatch.setattr(np, "stack", None)
    with _stacking.making_batch(cache := _shared_memory.SegmentCache(), 4):
        batch = data.default_collate(list(map(T.ToTensor(), pictures)))
    assert in_a_segment(batch) and cache.used_here == {0}
    np.testing.assert_allclose(batch[:, 0, 9, 9] * 255, range(4), atol=1e-5)
    os.close(cache.lend(0))


def test_samples_that_the_dataset_keeps_are_safe_from_the_user():
    cache = {}

    def sample(index):
        return cache.setdefault(index, T.ToTensor()(Image.new("RGB", (64, 64), "white")))

    loader = data.DataLoader(Calls(sample), 2, num_workers=1, persistent_workers=True)
    assert [batch.sub_(1).abs().max().item() for _ in range(3) for batch in loader] == [0] * 6


@on_linux
def test_shared_memory_is_bounded_and_given_back():
    before, most = mapped_segments(), 0
    growing = Calls(lambda index: flow.zeros(int(SIZE * 1.08**index)), 50)
    for _ in data.DataLoader(growing, 1, num_workers=1):
        most = max(most, Path("/proc/self/maps").read_text().count("/dev/shm/#") - before)
    hoard = list(data.DataLoader(Calls(filled, 60), 1, num_workers=1))
    assert 0 < most <= 24 and sum(map(in_a_segment, hoard)) == _ipc._MOST_HELD
    del hoard, _
    assert mapped_segments() == before


@pytest.mark.parametrize("room", [0, 1])
def test_a_small_dev_shm_is_a_warning(monkeypatch, room):
    usual, made = _shared_memory._new_file, []

    def scarce(size):
        if len(made) == room:
            raise OSError(errno.ENOSPC, "No space left on device")
        made.append(size)
        return usual(size)

    monkeypatch.setattr(_shared_memory, "_new_file", scarce)
    with pytest.warns(UserWarning, match="/dev/shm cannot give.*--shm-size") as caught:
        batches = list(data.DataLoader(Calls(filled, 12), 2, num_workers=2))
    assert len(caught) == 1 and [x.add_(1)[0, 0].item() for x in batches] == [*range(1, 12, 2)]


def test_large_requests_and_large_replies_do_not_block_each_other():
    loader = data.DataLoader(Calls(lambda key: key), None, sampler=["x" * 2**21] * 5, num_workers=1)
    assert list(map(len, loader)) == [2**21] * 5


def test_a_killed_worker_is_noticed_while_another_is_awaited():
    def sample(index):
        return os.kill(os.getpid(), signal.SIGKILL) if index else threading.Event().wait()

    with pytest.raises(RuntimeError, match=r"worker 1 \(pid \d+\) died, killed by SIGKILL"):
        list(data.DataLoader(Calls(sample), num_workers=2, timeout=5))


def test_out_of_order_batches_pass_a_slow_one():
    allowed = multiprocessing.Event()
    dataset = Calls(lambda index: index or allowed.wait() - 1, 2)
    batches = iter(data.DataLoader(dataset, None, num_workers=2, in_order=False, timeout=20))
    assert next(batches) == 1
    allowed.set()
    assert list(batches) == [0]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_other_ways_of_starting(method):
    values = flow.arange(4.0 * SIZE).view(4, SIZE)
    dataset = data.TensorDataset(values)
    loader = data.DataLoader(dataset, 2, num_workers=2, multiprocessing_context=method)
    assert flow.equal(flow.cat([batch for (batch,) in loader]), values)


_LOOP = """
import itertools, numpy, rillflow
samples = [numpy.zeros(100_000)] * 4
loader = rillflow.utils.data.DataLoader(samples, sampler=itertools.cycle(range(4)), num_workers=2)
for number, batch in enumerate(loader):
    if number == 8:
        print("running", flush=True)
"""


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_ending_of_the_parent_leaves_a_worker(ending):
    with subprocess.Popen(
        [sys.executable, "-c", _LOOP],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as parent:
        try:
            assert parent.stdout.readline() == b"running\n"
            maps = Path(f"/proc/{parent.pid}/maps").read_text().splitlines()
            segments = [line for line in maps if "/dev/shm" in line]
            assert segments and all(line.endswith("(deleted)") for line in segments)
            (os.killpg if ending == signal.SIGINT else os.kill)(parent.pid, ending)
            # The output ends only when every worker has closed it too.
            assert select.select([parent.stdout], [], [], 20)[0] and not parent.stdout.read()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(parent.pid, signal.SIGKILL)
