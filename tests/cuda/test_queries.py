"""What training scripts and their libraries ask about a GPU."""

import pytest

import rillflow as flow
from rillflow import accelerator, cuda

pytestmark = pytest.mark.usefixtures("gpu")


def test_a_gpu_describes_itself(monkeypatch):
    cuda.init()
    facts = cuda.get_device_properties()
    assert facts.warp_size == 32 and facts.L2_cache_size > 0
    assert cuda.is_tf32_supported() == (facts.major >= 8)
    assert 0 < accelerator.get_memory_info()[1] <= facts.total_memory
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert flow.version.cuda == "13.0"


def test_a_tensor_names_the_current_gpu():
    last = cuda.device_count() - 1
    with cuda.device_of(flow.ones(1, device=last)), cuda.device_of(flow.ones(1)):
        assert accelerator.current_device_index() == last
    assert cuda.current_device() == 0


def test_the_default_generator_is_the_one_that_gpus_draw_from():
    cuda.default_generators[0].manual_seed(5)
    first = flow.rand(3, device="cuda").tolist()
    assert cuda.initial_seed() == 5 and len(cuda.default_generators) == cuda.device_count()
    cuda.manual_seed(5)
    assert flow.rand(3, device="cuda").tolist() == first
    cuda.seed_all()
    assert cuda.initial_seed() != 5


def test_failed_allocations_are_counted():
    cuda.init()
    cuda.reset_accumulated_memory_stats()
    with pytest.raises(cuda.OutOfMemoryError):
        flow.empty(cuda.mem_get_info()[1], device="cuda")
    assert cuda.memory_stats()["num_ooms"] == cuda.memory_stats()["num_alloc_retries"] == 1


def test_ranges_nest():
    push, pop = cuda.nvtx.range_push, cuda.nvtx.range_pop
    assert [push("a"), push("b"), pop(), pop(), pop()] == [0, 1, 1, 0, -1]
