"""Streams, events, copies that do not wait, and memory that runs out."""

import collections
import gc
import threading

import pytest

import rillflow as flow
from rillflow import cuda

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.fixture
def delay(request):
    """Keeps the current stream of a real GPU busy for some milliseconds."""
    x = flow.ones([4096 if request.config.option.cuda else 1] * 2, device="cuda")
    x @ x
    cuda.synchronize()
    return lambda: [(x @ x).shape for _ in range(10)]


def test_the_current_stream_belongs_to_its_block_and_thread():
    side, seen = cuda.Stream(), []
    with cuda.stream(side), cuda.stream(None):
        thread = threading.Thread(target=lambda: seen.append(cuda.current_stream()))
        thread.start()
        thread.join()
        assert cuda.current_stream() == side == cuda.ExternalStream(side.cuda_stream)
    assert seen == [cuda.current_stream()] == [cuda.default_stream()] != [side]
    assert side.device == flow.device("cuda:0") and cuda.default_stream().cuda_stream == 0
    with pytest.raises(TypeError, match=r"stream must be a cuda\.Stream"):
        cuda.stream(0)


def test_a_stream_waits_for_another(delay):
    x, side = flow.zeros(1000, device="cuda"), cuda.Stream(priority=-1)
    side.wait_stream(cuda.current_stream())
    with side:
        delay()
        x += 1
    cuda.current_stream().wait_stream(side)
    assert x.sum().item() == 1000 and side.query()


def test_events_time_work(delay):
    start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
    assert start.query() and start.device is None
    with pytest.raises(ValueError, match="must have been recorded"):
        start.elapsed_time(end)
    start.record()
    delay()
    cuda.current_stream().record_event(end).synchronize()
    assert 0 < start.elapsed_time(end) < 60_000
    with pytest.raises(ValueError, match="enable_timing"):
        start.elapsed_time(cuda.current_stream().record_event())


def test_recorded_memory_is_not_reused_until_the_other_stream_is_done(delay):
    side, x = cuda.Stream(), flow.ones(12345, device="cuda")
    side.wait_stream(cuda.current_stream())
    with side:
        delay()
        y = x * 2
    x.record_stream(side)
    address = x.data_ptr()
    del x
    assert flow.zeros(12345, device="cuda").data_ptr() != address
    held = cuda.memory_allocated()
    cuda.synchronize()
    assert cuda.memory_allocated() < held and y.sum().item() == 2 * 12345


def test_backward_follows_a_forward_pass_on_another_stream(delay):
    x, side = flow.ones(1000, device="cuda", requires_grad=True), cuda.Stream()
    side.wait_stream(cuda.current_stream())
    with side:
        delay()
        loss = (x * 3).square().sum()
    loss.backward()
    assert x.grad.tolist() == [18] * 1000


def test_pinned_memory_outlives_its_copy(delay):
    delay()
    copies = [flow.full((999,), float(i)).pin_memory().cuda(non_blocking=True) for i in range(9)]
    target = flow.empty(999, device="cuda").copy_(flow.ones(999).pin_memory(), non_blocking=True)
    assert [x.sum().item() for x in [*copies, target]] == [999 * i for i in [*range(9), 1]]


def test_a_blocking_copy_has_read_its_source(delay):
    for source in flow.ones(999), flow.ones(999).pin_memory(), flow.ones(2**21):
        delay()
        copy = source.cuda()
        source.zero_()
        assert copy.sum().item() == source.numel()


def test_a_loader_pins_its_batches():
    Pair = collections.namedtuple("Pair", "x name")
    data = [{"pair": Pair(flow.ones(2), "a"), "labels": [1, 2]}] * 2
    (batch,) = flow.utils.data.DataLoader(data, batch_size=2, pin_memory=True)
    assert batch["pair"].x.is_pinned() and batch["labels"][1].is_pinned()
    assert list(batch["pair"].name) == ["a", "a"]


def test_the_process_goes_on_after_memory_ran_out():
    gc.collect()
    before, total = cuda.memory_allocated(), cuda.mem_get_info()[1]
    with pytest.raises(flow.OutOfMemoryError, match=r"cuda:0 is out of memory: .* GiB were asked"):
        flow.ones(1, device="cuda").expand(total).exp()
    assert flow.ones(3, device="cuda").sum().item() == 3
    gc.collect()
    assert cuda.memory_stats()["allocated_bytes.all.current"] == before
    assert "reserved" in cuda.memory_summary()


def test_idle_memory_of_sizes_that_keep_changing_is_reused():
    cuda.empty_cache()
    cuda.reset_peak_memory_stats()
    before = cuda.memory_reserved()
    for i in range(60):
        flow.empty(2**20 - 1000 * i, device="cuda")
    assert cuda.max_memory_reserved() - before < 100 << 20


@pytest.mark.parametrize("uploads_aside", [False, True])
def test_any_stream_may_read_what_a_blocking_copy_wrote(delay, uploads_aside):
    side = cuda.Stream()
    for i in range(2):
        source = flow.full((999,), float(i))
        with cuda.stream(side if uploads_aside else None):
            delay()
            x = source.cuda()
        with cuda.stream(None if uploads_aside else side):
            assert x.sum().item() == 999 * i


def test_a_change_of_layout_leaves_a_tensor_in_its_own_streams_pool(delay):
    side, shape = cuda.Stream(), (2, 5, 7, 11)
    other = flow.zeros(shape, device="cuda").contiguous(memory_format=flow.channels_last)
    x = flow.ones(shape, device="cuda") + other
    assert x._storage.is_private
    side.wait_stream(cuda.current_stream())
    with side:
        x.view(-1)
    cuda.synchronize()
    delay()
    y = x * 2
    del x
    with side:
        assert not flow.zeros(shape, device="cuda").any()
    assert y.sum().item() == 2 * y.numel()


def test_recorded_memory_is_waited_for_before_memory_runs_out():
    side, x = cuda.Stream(), flow.ones(1024, device="cuda")
    side.wait_stream(cuda.current_stream())
    with side:
        y = x * 2
    x.record_stream(side)
    del x
    held = cuda.memory_allocated()
    with pytest.raises(flow.OutOfMemoryError):
        flow.empty(cuda.mem_get_info()[1], device="cuda")
    assert cuda.memory_allocated() < held and y.sum().item() == 2048


@pytest.fixture
def two_gpus(gpu):
    if cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")


@pytest.mark.usefixtures("two_gpus")
def test_an_event_is_waited_for_while_another_gpu_is_in_use():
    side, x = cuda.Stream(), flow.ones(3, device="cuda")
    x.record_stream(side)
    event = side.record_event()
    del x
    y = flow.ones(3, device="cuda:1")
    event.synchronize()
    assert y.tolist() == [1] * 3


@pytest.mark.usefixtures("two_gpus")
def test_a_graph_goes_on_after_a_visit_to_another_gpu():
    def there_and_back(x):
        there = (x + 1).to("cuda:1")
        return x.flip(0) + (there * 2).to("cuda:0")

    graph = flow.nn.Graph.trace(there_and_back)
    assert graph(flow.arange(3.0, device="cuda")).tolist() == [4, 5, 6]
