"""Moving tensors, mixing devices, and getting values in and out."""

import copy
import io
import pickle
import threading

import numpy as np
import pytest
import torch

import rillflow as flow
from rillflow._core import dialect
from tests.table.running import assert_close

pytestmark = pytest.mark.usefixtures("gpu")

GPU = flow.device("cuda:0")


def test_tensors_move_and_keep_their_values_and_strides():
    x = flow.randn(2, 3, 4, 5).contiguous(memory_format=flow.channels_last)
    for y in x.cuda(), x.cuda(0), x.to("cuda"), x.to(0), x.to(GPU), x.to(x.cuda()):
        assert (y.device, y.is_cuda, y.is_cpu, y.get_device()) == (GPU, True, False, 0)
        assert y.cuda() is y.to("cuda:0") is y
        assert y.stride() == y.cpu().stride() == x.stride()
        assert y.cpu().is_cpu and flow.equal(y.cpu(), x)
    assert x.cuda().to("meta").is_meta
    assert x.to("cuda", flow.float64).dtype is flow.float64


def test_copies_cross_devices_in_place():
    there, here = flow.zeros(2, 3, device="cuda"), flow.zeros(2, 3, dtype=flow.int64)
    there[:, 1:].copy_(flow.tensor([1, 2]))
    assert here.copy_(there).tolist() == [[0, 1, 2]] * 2
    assert there.is_cuda and here.is_cpu


def test_a_view_that_the_private_layout_lacks_rewrites_the_storage():
    def program(x):
        y = x.permute(1, 0, 2).index_select(2, flow.tensor([2, 0], device=x.device)).flip(0)
        z = x.transpose(0, 2).softmax(1)
        return y.flatten()[1:], z.view(-1)[::2].add_(1), z

    x = flow.randn(2, 3, 4)
    assert_close(program(x.cuda()), program(x))


def test_gradients_return_to_the_device_of_their_tensor():
    x, scale = flow.ones(2, requires_grad=True), flow.tensor(3.0, requires_grad=True)
    (x.cuda() ** 2 * scale).cpu().sum().backward()
    assert x.grad.is_cpu and scale.grad.is_cpu
    assert (x.grad.tolist(), scale.grad.item()) == ([6, 6], 2)


@pytest.mark.parametrize(
    "mix",
    [
        lambda here, there: here + there,
        lambda here, there: there @ here,
        lambda here, there: here * there[0],
        lambda here, there: flow.cat([there, here]),
        lambda here, there: there.add_(here),
        lambda here, there: here[0].add_(there[0]),
        lambda here, there: here[there.long()],
        lambda here, there: flow.add(here, here, out=there),
        lambda here, there: flow.add(there, there, out=here),
        lambda here, there: setattr(there, "grad", here),
    ],
)
def test_mixing_devices_is_an_error_that_names_both(mix):
    with pytest.raises(RuntimeError, match=r"cpu.*cuda:0|cuda:0.*cpu"):
        mix(flow.ones(2), flow.ones(2, device="cuda"))


def test_0d_tensors_indices_and_masks_come_along_from_the_cpu():
    x = flow.arange(4.0, device="cuda")
    x[flow.tensor([0])] = 5
    x[flow.tensor([False, True, False, False])] = flow.tensor(7.0)
    results = flow.tensor(2.0) * x, x[flow.tensor([3, 0])], x[x.cpu() > 4], x[[1]]
    assert all(y.is_cuda for y in results)
    assert [y.tolist() for y in results] == [[10, 14, 4, 6], [3, 5], [5, 7], [7]]


def test_each_gpu_computes_on_its_own_tensors():
    if flow.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with flow.cuda.device(1):
        second, first = flow.ones(2, 3, device="cuda"), flow.ones(2, 3, device=0)
        assert (first * 2).device == GPU
    assert (second.device.index, flow.cuda.current_device()) == (1, 0)
    result = copy.deepcopy((second.t().exp().sum(1) + first[0].to(1)).view(3, 1))
    assert result.device.index == 1
    assert_close(result, flow.full((3, 1), 2 * np.e + 1))
    with pytest.raises(RuntimeError, match="got cuda:0 and cuda:1"):
        first + second


def test_the_current_gpu_belongs_to_the_thread():
    thread = threading.Thread(target=flow.cuda.set_device, args=[flow.cuda.device_count() - 1])
    thread.start()
    thread.join()
    assert flow.cuda.current_device() == 0


def test_devices_that_are_no_gpu_are_refused():
    with pytest.raises(RuntimeError, match="'cuda:99' is not available: the GPUs are numbered"):
        flow.ones(1).cuda(99)
    with pytest.raises(RuntimeError, match="cuda: device must be a GPU, got 'cpu'"):
        flow.ones(1).cuda("cpu")
    with pytest.raises(ValueError, match="set_device: device must be a GPU"):
        flow.cuda.set_device("cpu")


def test_float8_is_refused():
    with pytest.raises(NotImplementedError, match="float8 tensors cannot be on cuda:0"):
        flow.ones(2, device="cuda").to(flow.float8_e5m2)


def test_values_are_read_but_not_shared():
    x = flow.tensor([[1.5, 2.0]], device="cuda", requires_grad=True)
    assert (x[0, 0].item(), float(x[0, 1]), f"{x.sum():.1f}") == (1.5, 2, "3.5")
    assert repr(x) == "tensor([[1.5000, 2.0000]], device='cuda:0', requires_grad=True)"
    assert x.numpy(force=True).tolist() == x.tolist() == [[1.5, 2]]
    assert x[0, 1].data_ptr() == x.data_ptr() + 4
    for share in flow.Tensor.numpy, np.asarray:
        with pytest.raises(TypeError, match=r"memory of cuda:0; use \.cpu\(\)"):
            share(x)


def test_typed_constructors():
    x = flow.cuda.LongTensor([1, 2])
    assert (x.device, x.dtype, x.type()) == (GPU, flow.int64, "rillflow.cuda.LongTensor")
    kinds = flow.cuda.LongTensor, flow.cuda.FloatTensor, flow.LongTensor
    assert [isinstance(x, kind) for kind in kinds] == [True, False, False]
    assert x.type(flow.FloatTensor).type() == "rillflow.FloatTensor"
    assert x.cpu().type("torch.cuda.HalfTensor").type() == "rillflow.cuda.HalfTensor"


def test_copies_and_pickles_stay_on_the_gpu():
    x = flow.nn.Parameter(flow.randn(3, 2, device="cuda").t())
    for y in copy.deepcopy(x), pickle.loads(pickle.dumps(x)):
        assert (type(y), y.device, y.is_leaf, y.requires_grad) == (type(x), GPU, True, True)
        assert flow.equal(x, y) and y.data_ptr() != x.data_ptr()


@pytest.mark.parametrize(
    ("where", "device"),
    [
        (None, "cuda:0"),
        ("cpu", "cpu"),
        ({"cuda:0": "meta"}, "meta"),
        (lambda storage, location: storage, "cpu"),
    ],
)
def test_checkpoints_remember_the_device(where, device):
    x = flow.randn(3, 4, device="cuda").t().softmax(0)
    flow.save([x, x[1]], file := io.BytesIO())
    whole, row = flow.load(io.BytesIO(file.getvalue()), map_location=where)
    assert whole.device == row.device == flow.device(device)
    assert whole._storage is row._storage
    if device != "meta":
        assert_close([whole, row], [x, x[1]])
    assert_close(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"), [x, x[1]])


def test_a_cpu_checkpoint_loads_onto_the_gpu():
    flow.save(flow.arange(3), file := io.BytesIO())
    x = flow.load(io.BytesIO(file.getvalue()), map_location="cuda")
    assert (x.device, x.tolist()) == (GPU, [0, 1, 2])


def test_pinned_memory():
    x = flow.randn(3, 4).t()
    pinned = x.pin_memory()
    assert pinned.is_pinned() and pinned[1].is_pinned() and pinned.pin_memory() is pinned
    assert not (x.is_pinned() or pinned.clone().is_pinned() or x.cuda().is_pinned())
    assert flow.zeros(2, pin_memory=True, requires_grad=True).is_pinned()
    there = pinned.cuda(non_blocking=True)
    flow.cuda.synchronize()
    pinned.zero_()
    assert flow.equal(there.cpu(), x)
    with pytest.raises(RuntimeError, match="only main memory can be pinned"):
        there.pin_memory()


def test_memory_figures():
    cuda = flow.cuda
    flow.empty(1, device="cuda")
    cuda.reset_peak_memory_stats()
    before, x = cuda.memory_allocated(), flow.empty(2**20, device="cuda")
    assert cuda.memory_allocated() == before + 2**22 <= cuda.memory_reserved()
    del x
    reserved = cuda.memory_reserved()
    cuda.empty_cache()
    assert (cuda.memory_allocated(), cuda.max_memory_allocated()) == (before, before + 2**22)
    assert cuda.memory_reserved() < reserved == cuda.max_memory_reserved()
    with pytest.raises(flow.OutOfMemoryError, match="empty: cuda:0 is out of memory"):
        flow.empty(2**45, device="cuda")


def test_facts_about_the_gpu():
    cuda, facts = flow.cuda, flow.cuda.get_device_properties(0)
    cuda.synchronize()
    assert cuda.is_available() and cuda.is_initialized()
    assert flow.accelerator.current_accelerator() == flow.device("cuda")
    assert cuda.get_device_name() == facts.name != ""
    assert cuda.get_device_capability("cuda") == (facts.major, facts.minor) >= (7, 5)
    assert 0 < cuda.mem_get_info()[0] <= facts.total_memory


def test_gpus_leave_the_cpus_stream_alone_in_pytorchs_dialect():
    with dialect.selected("torch"):
        flow.manual_seed(3)
        state, first = flow.get_rng_state(), flow.rand(4, device="cuda")
        flow.cuda.manual_seed(3)
        saved = flow.cuda.get_rng_state()
        with flow.random.fork_rng():
            assert flow.equal(flow.rand(4, device="cuda"), first)
        assert flow.equal(flow.rand(4, device="cuda"), first)
        flow.cuda.set_rng_state(saved)
        assert flow.equal(flow.rand(4, device="cuda"), first)
        flow.cuda.manual_seed(4)
        assert not flow.equal(flow.rand(4, device="cuda"), first)
        assert flow.equal(flow.get_rng_state(), state)


def test_random_state():
    flow.cuda.manual_seed_all(3)
    state, states = flow.cuda.get_rng_state(), flow.cuda.get_rng_state_all()
    first = flow.rand(4, device="cuda")
    for restore in (
        lambda: flow.cuda.set_rng_state(state),
        lambda: flow.cuda.set_rng_state_all(states),
        lambda: flow.manual_seed(3),
    ):
        restore()
        assert flow.equal(flow.rand(4, device="cuda"), first)
