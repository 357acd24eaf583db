import collections
import contextlib
import copy
import multiprocessing
import os
import random
import signal
import socket
import threading
import time
import types
from multiprocessing.process import BaseProcess

import numpy as np
import pytest
import torch

import rillflow as flow
from rillflow.utils import data
from tests.interrupts import ctrl_c_enabled

Point = collections.namedtuple("Point", "x y")
with_and_without_workers = pytest.mark.parametrize("workers", [0, 2])


class Calls(data.Dataset):
    def __init__(self, function, length=4):
        self.function, self.length = function, length

    def __getitem__(self, index):
        return self.function(index)

    def __len__(self):
        return self.length


class Stream(data.IterableDataset):
    """The numbers below 7, shared among the workers."""

    def __iter__(self):
        info = data.get_worker_info()
        return iter(range(7) if info is None else range(info.id, 7, info.num_workers))

    def __len__(self):
        return 7


def plain(batch):
    """A batch of either framework, in a form that `==` compares."""
    if isinstance(batch, flow.Tensor | torch.Tensor):
        return str(batch.dtype).partition(".")[2], batch.tolist()
    if isinstance(batch, dict):
        return type(batch), {key: plain(value) for key, value in batch.items()}
    return (type(batch), list(map(plain, batch))) if isinstance(batch, list | tuple) else batch


def lists(loader):
    return [batch.tolist() for batch in loader]


@with_and_without_workers
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": 2},
        {"batch_size": 2, "drop_last": True},
        {"batch_size": None},
        {"batch_size": 2, "sampler": [4, 0, 0]},
        {"batch_sampler": [[1, 2], [0]]},
        {"batch_size": 2, "collate_fn": len},
    ],
    ids=str,
)
def test_batches_match_pytorch(options, workers):
    def sample(fw, i):
        nested = {"point": Point(i, [i, i]), "name": str(i)}
        return fw.full((2,), i), i, i / 2, i > 1, str(i), np.float32(i), np.ones(2, "i2"), nested

    def samples(fw):
        return [sample(fw, i) for i in range(5)]

    ours = data.DataLoader(samples(flow), num_workers=workers, **options)
    theirs = torch.utils.data.DataLoader(samples(torch), **options)
    assert len(ours) == len(iter(ours)) == len(theirs)
    assert plain(list(ours)) == plain(list(theirs))


def test_shuffling_is_seeded_and_does_not_depend_on_workers():
    def two_passes(workers):
        generator = flow.Generator().manual_seed(1)
        loader = data.DataLoader(range(20), 20, True, num_workers=workers, generator=generator)
        return lists(loader) + lists(loader)

    first, second = two_passes(0)
    assert first != second and sorted(first) == list(range(20))
    assert two_passes(2) == [first, second]


def test_streams():
    assert lists(data.DataLoader(Stream(), 3)) == [[0, 1, 2], [3, 4, 5], [6]]
    assert lists(data.DataLoader(Stream(), 3, num_workers=2)) == [[0, 2, 4], [1, 3, 5], [6]]
    assert lists(data.DataLoader(Stream(), 2, num_workers=2, drop_last=True)) == [
        [0, 2],
        [1, 3],
        [4, 6],
    ]
    assert len(data.DataLoader(Stream(), 3)) == 3
    assert list(data.DataLoader(Stream() + Stream(), None)) == [*range(7)] * 2


def test_workers_draw_their_own_repeatable_numbers():
    draws = Calls(lambda _: flow.tensor([random.random(), np.random.rand(), flow.rand(()).item()]))
    loader = data.DataLoader(draws, None, num_workers=2)
    flow.manual_seed(1)
    first, second = lists(loader), lists(loader)
    assert np.unique(first + second).size == 24
    flow.manual_seed(1)
    assert lists(loader) == first


def test_worker_init_fn_runs_in_each_worker():
    def initialise(number):
        data.get_worker_info().dataset.function = lambda _: number

    loader = data.DataLoader(Calls(None), None, num_workers=2, worker_init_fn=initialise)
    assert list(loader) == [0, 1, 0, 1]


def test_persistent_workers_stay_and_forget_an_abandoned_pass():
    dataset = Calls(lambda index: (index, os.getpid()), 6)
    loader = data.DataLoader(dataset, None, num_workers=2, persistent_workers=True)
    first = list(loader)
    next(iter(loader))
    assert list(loader) == first


def test_leaving_a_loop_ends_the_workers():
    before = set(multiprocessing.active_children())
    for _ in data.DataLoader(range(100), num_workers=2):
        assert len(set(multiprocessing.active_children()) - before) == 2
        break
    assert set(multiprocessing.active_children()) <= before


def test_a_workers_exception_arrives_with_its_traceback():
    batches = iter(data.DataLoader(Calls(lambda index: 1 / (1 - index)), None, num_workers=2))
    assert next(batches) == 1
    with pytest.raises(ZeroDivisionError, match=r"(?s)worker 1.*1 / \(1 - index\)"):
        next(batches)


@with_and_without_workers
def test_a_pass_goes_on_after_a_failed_batch(workers):
    batches = iter(
        data.DataLoader(Calls(lambda index: 2 // (1 - index)), None, num_workers=workers)
    )
    assert next(batches) == 2
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == [-2, -1]


def test_a_failed_loop_ends_the_workers():
    before = set(multiprocessing.active_children())
    with contextlib.suppress(ZeroDivisionError):
        list(data.DataLoader(Calls(lambda index: 1 / index), num_workers=2))
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize("moment", ["start", "kill"])
def test_a_ctrl_c_waits_for_workers_to_start_or_stop_and_is_not_lost(monkeypatch, moment):
    usual, finished = getattr(BaseProcess, moment), []

    def interrupted(process):
        signal.raise_signal(signal.SIGINT)
        finished.append(usual(process))

    monkeypatch.setattr(BaseProcess, moment, interrupted)
    with ctrl_c_enabled(), pytest.raises(KeyboardInterrupt):
        list(data.DataLoader(range(2), num_workers=2))
    assert len(finished) == 2


def test_a_dead_or_stuck_worker_is_an_error():
    with pytest.raises(RuntimeError, match="exit code 3"):
        list(data.DataLoader(Calls(lambda _: os._exit(3)), num_workers=1))
    with pytest.raises(RuntimeError, match="timeout"):
        list(data.DataLoader(Calls(lambda _: threading.Event().wait()), num_workers=1, timeout=0.1))


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"num_workers": -1},
        {"shuffle": True, "sampler": [0]},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"batch_size": None, "drop_last": True},
        {"prefetch_factor": 2},
        {"persistent_workers": True},
        {"dataset": [], "shuffle": True},
        {"dataset": Stream(), "shuffle": True},
    ],
    ids=lambda options: ",".join(options),
)
def test_wrong_options_are_refused(options):
    with pytest.raises(ValueError, match=r"(DataLoader|Sampler): "):
        data.DataLoader(**{"dataset": range(3), **options})


def test_samples_that_cannot_be_stacked_are_refused():
    with pytest.raises(RuntimeError, match="equally long"):
        data.default_collate([[1], [1, 2]])
    with pytest.raises(TypeError, match="NoneType; pass a collate_fn"):
        data.default_collate([None])


def test_a_worker_that_is_left_gives_back_its_lock():
    lock, holding = multiprocessing.Lock(), multiprocessing.Event()

    def sample(index):
        with lock:
            if index:
                holding.set()
                time.sleep(0.1)
        return index

    for _ in data.DataLoader(Calls(sample), num_workers=1):
        assert holding.wait(30)
        break
    assert lock.acquire(block=False)


def test_a_stream_that_is_left_closes_its_files(tmp_path):
    class Logged(data.IterableDataset):
        def __iter__(self):
            with open(tmp_path / "log", "w") as log:
                log.write("begun")
                yield from range(100)

    assert next(iter(data.DataLoader(Logged(), num_workers=1))) == 0
    assert (tmp_path / "log").read_text() == "begun"


def test_a_worker_that_does_not_end_is_killed(monkeypatch):
    monkeypatch.setattr("rillflow.utils.data._worker_pool._GRACE_SECONDS", 0.05)
    before, stuck = set(multiprocessing.active_children()), multiprocessing.Event()
    dataset = Calls(lambda index: index and (stuck.set(), time.sleep(600)))
    for _ in data.DataLoader(dataset, num_workers=1):
        assert stuck.wait(30)
        break
    assert set(multiprocessing.active_children()) <= before


def test_a_system_without_descriptors_loads_in_this_process(monkeypatch):
    monkeypatch.delattr(socket, "send_fds")
    with pytest.warns(UserWarning, match="num_workers=0"):
        batches = list(data.DataLoader(Calls(lambda _: os.getpid()), 4, num_workers=2))
    assert batches[0].tolist() == [os.getpid()] * 4


@pytest.mark.parametrize("change", [{"batch_size": 4}, {"drop_last": True}, {"sampler": [0]}])
def test_a_change_that_would_be_ignored_is_refused(change):
    ((name, value),) = change.items()
    for library in data, torch.utils.data:
        with pytest.raises(ValueError, match=name):
            setattr(library.DataLoader(range(4), 2), name, value)


def test_a_copy_of_a_loader_has_workers_of_its_own():
    loader = data.DataLoader(range(3), num_workers=1, persistent_workers=True)
    assert list(loader) == list(copy.deepcopy(loader)) == list(loader)


@pytest.mark.parametrize("name", ["default_collate", "default_convert"])
def test_containers_keep_their_types(name):
    sequences = collections.deque([1]), collections.UserList([1]), range(2), (1,), Point(1, 2)
    for sample in *sequences, types.MappingProxyType({"a": 1}), collections.OrderedDict(a=1):
        given = [sample] * 2 if name == "default_collate" else sample
        assert type(getattr(data, name)(given)) is type(getattr(torch.utils.data, name)(given))
