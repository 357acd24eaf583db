"""Sharing a GPU's memory with other libraries, and what other processes get of it."""

import gc
import importlib
import multiprocessing
from types import SimpleNamespace

import pytest
import torch

import rillflow as flow
from rillflow._core import dialect
from rillflow._core.storage import Storage
from rillflow._core.tensor import assemble

pytestmark = pytest.mark.usefixtures("gpu")

DTYPES = ["float32", "float16", "bfloat16", "float64", "int64", "uint8", "bool", "complex64"]


@pytest.fixture
def real(request):
    if not request.config.option.cuda:
        pytest.skip("it needs a real GPU")


@pytest.fixture
def pytorch(real):
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")


@pytest.fixture
def waits(request, monkeypatch):
    """The streams that wait for each other, as (the earlier, the later)."""
    if request.config.option.cuda:
        pytest.skip("it looks into the fake")
    from tests.cuda.fake.cupy import Stream

    found, record = [], Stream.record

    def recording(stream, event):
        event.where = stream.ptr
        return record(stream, event)

    monkeypatch.setattr(Stream, "record", recording)
    monkeypatch.setattr(Stream, "wait_event", lambda x, event: found.append((event.where, x.ptr)))
    return found


def numbers(dtype="float32"):
    return (flow.arange(24) % 5).view(2, 3, 4).to(getattr(flow, dtype))


def described(x, **changes):
    return SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__ | changes, owner=x)


@pytest.mark.parametrize("dtype", DTYPES)
def test_dlpack_shares_memory(dtype):
    whole = numbers(dtype).cuda()
    for x in whole, whole.permute(2, 0, 1), whole[1, :, 1::2], whole[0, 0, 1], whole[:0]:
        assert x.__dlpack_device__() == (2, 0)
        for y in flow.from_dlpack(x), flow.from_dlpack(flow.to_dlpack(x)):
            assert (y.device, y.dtype, y.data_ptr()) == (x.device, x.dtype, x.data_ptr())
            assert flow.equal(y.cpu(), x.cpu()) and (y.stride() == x.stride() or not x.numel())
    flow.from_dlpack(whole[1]).zero_()
    assert whole.cpu()[0].any() and not whole.cpu()[1].any()


def test_a_private_layout_is_fixed_first():
    x = numbers().cuda()
    turned = x.permute(2, 1, 0).contiguous().permute(2, 1, 0)
    private = assemble(x._spec, Storage(turned._array(), x._spec), 0, [0])
    assert private._storage.is_private
    shared = flow.from_dlpack(private)
    private.view(-1)[1] = 7
    assert shared.stride() == x.stride() and shared.tolist() == private.tolist()
    assert shared[0, 0].tolist() == [0, 7, 2, 3]


def test_memory_lives_as_long_as_a_capsule_or_its_consumer():
    gc.collect()
    before = flow.cuda.memory_allocated()
    for share in flow.from_dlpack, flow.to_dlpack, lambda x: flow.as_tensor(described(x)):
        kept = share(flow.ones(1024, device="cuda"))
        assert flow.cuda.memory_allocated() == before + 4096
        del kept
        assert flow.cuda.memory_allocated() == before


def test_a_write_sees_an_overlap_through_another_library():
    x = flow.arange(5000.0).cuda()
    flow.from_dlpack(x[1:]).copy_(flow.from_dlpack(x[:-1]))
    assert x.tolist() == [0, *range(4999)]


def test_copies_and_refusals():
    x = numbers().cuda()
    assert flow.from_dlpack(x.__dlpack__(copy=True)).data_ptr() != x.data_ptr()
    assert flow.from_dlpack(x, copy=True).data_ptr() != x.data_ptr()
    assert flow.equal(flow.from_dlpack(x.__dlpack__(dl_device=(1, 0))), numbers())
    assert flow.from_dlpack(x, device="cpu").is_cpu
    with pytest.raises(BufferError, match="cannot be shared on device"):
        x.__dlpack__(dl_device=(1, 0), copy=False)
    with pytest.raises(ValueError, match="stream must be a handle"):
        x.__dlpack__(stream=0)
    with pytest.raises(BufferError, match="only a dense, local tensor"):
        x.to_global(flow.placement("cuda", [0]), flow.sbp.broadcast).__dlpack__()
    flow.from_dlpack(capsule := flow.to_dlpack(x))
    with pytest.raises(RuntimeError, match="was used already"):
        flow.from_dlpack(capsule)


def test_the_array_interface():
    x = numbers().cuda()[:, 1:]
    for y in flow.as_tensor(described(x)), flow.asarray(described(x)):
        assert (y.device, y.data_ptr(), y.stride()) == (x.device, x.data_ptr(), x.stride())
    copied = flow.tensor(described(x))
    assert copied.is_cuda and copied.data_ptr() != x.data_ptr() and copied.tolist() == x.tolist()
    for without in x.cpu(), x.bfloat16():
        assert not hasattr(without, "__cuda_array_interface__")
    with pytest.raises(ValueError, match="non-negative"):
        flow.as_tensor(described(x, strides=(48, 16, -4)))
    with pytest.raises(ValueError, match="on no GPU"):
        flow.as_tensor(described(x, data=((host := numbers()).data_ptr(), False)))
    with pytest.warns(UserWarning, match="read-only memory"):
        flow.as_tensor(described(x, data=(x.data_ptr(), True))).zero_()
    assert x.tolist() == host[:, 1:].tolist()


def test_the_consumers_stream_waits_for_the_producers(waits):
    x, side = numbers().cuda(), flow.cuda.Stream()
    for stream in None, 1, -1:
        x.__dlpack__(stream=stream)
    assert waits == []
    x.__dlpack__(stream=side.cuda_stream)
    flow.as_tensor(described(x, stream=side.cuda_stream))
    with side:
        x.__dlpack__()
        assert x.__cuda_array_interface__["stream"] == side.cuda_stream
    assert waits == [(0, side.cuda_stream), (side.cuda_stream, 0), (side.cuda_stream, 0)]


@pytest.mark.parametrize("dtype", [x for x in DTYPES if x != "bfloat16"])
def test_with_cupy(real, dtype):
    cupy = importlib.import_module("cupy")
    x = numbers(dtype).cuda().permute(2, 0, 1)[1:]
    for theirs in cupy.from_dlpack(x), cupy.asarray(x):
        assert theirs.data.ptr == x.data_ptr() and theirs.get().tolist() == x.tolist()
    theirs = cupy.asarray(numbers(dtype).numpy())[:, 1:]
    for ours in flow.from_dlpack(theirs), flow.as_tensor(theirs):
        assert ours.data_ptr() == theirs.data.ptr and ours.tolist() == theirs.get().tolist()
    assert flow.from_dlpack(cupy.empty((0, 3))).shape == cupy.from_dlpack(x[:0, 0, :3]).shape


@pytest.mark.parametrize("dtype", DTYPES)
def test_with_pytorch(pytorch, dtype):
    x = numbers(dtype).cuda().permute(2, 0, 1)[1:]
    theirs = torch.from_dlpack(x)
    assert (theirs.data_ptr(), theirs.dtype) == (x.data_ptr(), getattr(torch, dtype))
    back = flow.from_dlpack(theirs.clone())
    assert back.dtype is x.dtype and back.tolist() == theirs.tolist() == x.tolist()


def test_streams_are_ordered_with_pytorchs(pytorch):
    ours, theirs, size = flow.cuda.Stream(), torch.cuda.Stream(), 2**27
    with ours, torch.cuda.stream(theirs):
        x = flow.zeros(size, device="cuda")
        for _ in range(50):
            x.add_(1)
        y = torch.from_dlpack(x)
        for _ in range(50):
            y.mul_(1).add_(1)
        assert flow.from_dlpack(y)[-4:].tolist() == [100] * 4


def test_numpy_copies_under_oneflow():
    with dialect.selected("oneflow"):
        assert numbers().cuda().numpy().tolist() == numbers().tolist()


def test_a_queue_carries_a_copy():
    queue, x = flow.multiprocessing.SimpleQueue(), numbers().cuda()
    with dialect.selected("torch"):
        queue.put(x.share_memory_())
    y = queue.get()
    assert y.is_cuda and y.data_ptr() != x.data_ptr() and y.tolist() == x.tolist()


def _try_all(x, results):
    for use in x.tolist, lambda: x + 1, flow.ones(1).cuda, flow.cuda.synchronize:
        try:
            results.put(repr(use()))
        except RuntimeError as error:
            results.put(str(error))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_a_clear_error():
    x, context = numbers().cuda(), multiprocessing.get_context("fork")
    for _ in range(8):  # So that it has a plan.
        x + 1
    child = context.Process(target=_try_all, args=(x, results := context.SimpleQueue()))
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert all("use the 'spawn' start method" in results.get() for _ in range(4))
    assert (x + 1).tolist() == (numbers() + 1).tolist()
