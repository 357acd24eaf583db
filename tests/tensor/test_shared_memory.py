"""Shared tensors stay shared in other processes, and nowhere else."""

import copy
import gc
import io
import multiprocessing
import os
import pickle
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler

import pytest

import rillflow as flow
from rillflow import nn
from rillflow._tensor import shared_memory

# A program of its own, since processes that imported this file would each import PyTorch.
PROGRAM = """
import multiprocessing, os, resource, sys
import rillflow as flow
from rillflow import nn

class Epochs(flow.utils.data.Dataset):
    def __init__(self):
        self.epoch = flow.tensor(0).share_memory_()
    def __len__(self):
        return 1
    def __getitem__(self, index):
        return int(self.epoch)

def learn(model):
    model(flow.arange(4.0).view(2, 2)).square().sum().backward()
    flow.optim.SGD(model.parameters(), 0.1).step()

def increase(x):
    return x.add_(1)

def work(model, whole, view, own, many, queue, pipe):
    learn(model)
    assert view.is_shared() and view.untyped_storage().data_ptr() == whole.data_ptr()
    for x in view, own, *many, queue.get(), pipe.recv():
        x.add_(1)
    for number in range(1000):
        pipe.send(flow.full([3], number).share_memory_())
    pipe.recv()

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    context = multiprocessing.get_context(sys.argv[1])
    model, twin = (nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)) for _ in range(2))
    twin.load_state_dict(model.share_memory().state_dict())
    whole, own = flow.zeros(2, 3).share_memory_(), flow.zeros(1)
    many = [flow.zeros(n + 1).share_memory_() for n in range(3000)]
    queue, (pipe, other_end) = context.Queue(), context.Pipe()
    arguments = model, whole, whole.T[1:], own, many, queue, other_end
    (child := context.Process(target=work, args=arguments, daemon=True)).start()
    other_end.close()
    queue.put(late := flow.zeros(2, dtype=flow.bfloat16).share_memory_())
    pipe.send(late[1])
    received = [pipe.recv() for _ in range(1000)]
    pipe.send(None)
    child.join()
    learn(twin)
    flow.testing.assert_close(model.state_dict(), twin.state_dict())
    assert (whole.tolist(), own.item(), late.tolist()) == ([[0, 1, 1]] * 2, 0, [1, 2])
    assert all(x.min() == x.max() == 1 for x in many)
    assert [x.tolist() for x in received] == [[n] * 3 for n in range(1000)]

    with context.Pool(1) as pool:
        rows = pool.map(increase, list(whole))
    rows[0].add_(1)
    assert whole.tolist() == [[2, 3, 3], [1, 2, 2]]

    options = {"persistent_workers": True, "multiprocessing_context": context}
    loader = flow.utils.data.DataLoader(data := Epochs(), num_workers=1, **options)
    for epoch in range(3):
        data.epoch.fill_(epoch)
        assert list(loader) == [epoch]
"""


@pytest.mark.slow
@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_processes_queues_pipes_pools_and_loaders(tmp_path, method):
    (script := tmp_path / "program.py").write_text(PROGRAM)
    subprocess.run([sys.executable, script, method], check=True, timeout=600)


def sent(value):
    return pickle.loads(ForkingPickler.dumps(value))


def saved(value):
    flow.save(value, file := io.BytesIO())
    return flow.load(io.BytesIO(file.getvalue()))


def test_a_tensor_is_sent_with_its_class_flag_attributes_and_window():
    x = nn.Parameter(flow.arange(12.0).view(3, 4).T[1:, ::2]).share_memory_()
    x.note = "kept"
    y = sent(x)
    assert (type(y), y.requires_grad, y.note) == (nn.Parameter, True, "kept") and y.is_set_to(x)
    assert sent(x.untyped_storage()).data_ptr() == x.untyped_storage().data_ptr()
    with pytest.raises(RuntimeError, match=r"history.*detach"):
        sent(x[0])


def test_a_modules_gradients_are_shared_too():
    (layer := nn.Linear(1, 1))(flow.ones(1)).backward()
    assert sent(layer.share_memory().weight.grad).is_set_to(layer.weight.grad)


def test_an_array_of_a_part_is_not_taken_for_the_whole():
    x = flow.arange(4.0).share_memory_()
    assert sent(flow.from_numpy(x.numpy()[2:])).tolist() == [2, 3]


@pytest.mark.parametrize("copier", [lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy, saved])
def test_other_ways_copy(copier):
    x = flow.arange(6.0).view(2, 3).share_memory_().T[1:]
    y = copier(x).add_(1)
    assert not y.is_shared() and (x.tolist(), y.tolist()) == ([[1, 4], [2, 5]], [[2, 5], [3, 6]])


def test_a_shared_file_stays_behind_its_tensor(tmp_path):
    x = flow.from_file(tmp_path / "a", shared=True, size=2, dtype=flow.uint8)
    assert x.is_shared()
    sent(x.share_memory_()).fill_(7)
    assert (tmp_path / "a").read_bytes() == b"\7\7"


def test_the_memory_has_no_name_and_goes_with_its_last_tensor(monkeypatch):
    monkeypatch.setattr(shared_memory, "_SMALLEST_FILE", 64)
    monkeypatch.setattr(shared_memory, "_pools", {})
    gc.collect()
    before = set(shared_memory._files)
    tensors = [flow.zeros(100).share_memory_() for _ in range(1000)]
    descriptors = [x.descriptor for key, x in shared_memory._files.items() if key not in before]
    assert len(descriptors) < 20 and not any(os.fstat(x).st_nlink for x in descriptors)
    tensors.clear()
    assert set(shared_memory._files) == before
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(descriptors[-1])


def test_a_sender_that_has_ended_is_named():
    class Gone:
        def detach(self):
            raise ConnectionRefusedError

    with pytest.raises(RuntimeError, match="must live until it is received"):
        shared_memory._received_file(Gone(), 64, b"unknown")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_pytorchs_name_for_a_process():
    with flow.mock_torch.enable():
        x = flow.zeros(1).share_memory_()
        assert flow.multiprocessing.Process is multiprocessing.Process
        (child := flow.multiprocessing.get_context("fork").Process(target=x.add_, args=[1])).start()
        child.join()
    assert x.item() == 1


def test_pytorchs_programs_share_whatever_they_send():
    with flow.mock_torch.enable():
        torch = __import__("torch")
        x, weight = torch.zeros(2), torch.nn.Parameter(torch.ones(2))
        sent(x[1:]).add_(1)
        assert x.tolist() == [0, 1] and sent(weight).is_set_to(weight)
        assert sent(torch.ones(0)).shape == (0,) and sent(torch.ones(1, device="meta")).is_meta
    assert not sent(flow.zeros(1)).is_shared()
