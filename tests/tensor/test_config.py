"""Process-wide switches, the limits of dtypes, and what programs ask before choosing a device."""

import pytest

import rillflow as flow
from rillflow._core.dtype import BY_NAME
from rillflow._core.modes import caches
from tests.settings import threads
from tests.twins import agree, both, evaluated


@pytest.fixture(autouse=True)
def usual_switches():
    yield
    both(lambda fw: fw.use_deterministic_algorithms(False))
    both(lambda fw: fw.set_float32_matmul_precision("highest"))
    both(lambda fw: fw.set_warn_always(False))


def readings(fw):
    return (
        fw.are_deterministic_algorithms_enabled(),
        fw.is_deterministic_algorithms_warn_only_enabled(),
        fw.get_deterministic_debug_mode(),
        fw.get_float32_matmul_precision(),
        fw.is_warn_always_enabled(),
    )


@pytest.mark.parametrize(
    "change",
    [
        "use_deterministic_algorithms(True)",
        "use_deterministic_algorithms(True, warn_only=True)",
        "use_deterministic_algorithms(1)",
        "set_deterministic_debug_mode('warn')",
        "set_deterministic_debug_mode(2)",
        "set_deterministic_debug_mode('loud')",
        "set_deterministic_debug_mode(3)",
        "set_float32_matmul_precision('high')",
        "set_warn_always(True)",
        "set_num_threads(0)",
        "set_num_threads(1.5)",
        "set_num_interop_threads(0)",
    ],
)
@pytest.mark.slow  # PyTorch imports its compiler to set some of them.
def test_switches_read_back(change):
    agree(lambda fw: (evaluated(fw, f"fw.{change}"), readings(fw)), kind=False)


def test_thread_counts_read_back():
    with threads(3):
        assert flow.get_num_threads() == 3
    flow.set_num_interop_threads(2)
    assert flow.get_num_interop_threads() == 2
    flow.set_num_interop_threads(1)


def test_subnormals_are_kept_and_that_is_said():
    assert flow.set_flush_denormal(True) is False
    assert (flow.tensor([1e-40]) * 1).item() > 0


@pytest.mark.parametrize("dtype", BY_NAME)
def test_limits(dtype):
    def limits(fw, kind, names):
        info = getattr(fw, kind)(getattr(fw, dtype))
        return [getattr(info, name) for name in ("bits", "min", "max", "dtype", *names)]

    agree(limits, "iinfo", [])
    agree(limits, "finfo", ["eps", "tiny", "smallest_normal", "resolution"])


def test_programs_find_no_accelerator():
    for module in flow.cuda, flow.accelerator, flow.xpu, flow.mps, flow.backends.cudnn:
        assert not module.is_available()
    assert flow.accelerator.current_accelerator() is flow.version.cuda is None
    assert (flow.cuda.device_count(), flow.cpu.device_count()) == (0, 1)
    flow.cpu.set_device(flow.device("cpu", 1))
    assert flow.cpu.current_device() == "cpu"
    with pytest.raises(RuntimeError, match="current_device: there is no GPU"):
        flow.cuda.current_device()
    with pytest.raises(RuntimeError, match="device 'cuda' is not available"):
        flow.ones(1).cuda()


def test_running_out_of_gpu_memory_can_be_caught():
    assert issubclass(flow.OutOfMemoryError, RuntimeError)
    assert flow.cuda.OutOfMemoryError is flow.OutOfMemoryError


def test_cudnn_flags_last_for_a_block():
    cudnn = flow.backends.cudnn
    with cudnn.flags(benchmark=True):
        assert (cudnn.enabled, cudnn.benchmark) == (False, True)
    assert (cudnn.enabled, cudnn.benchmark) == (True, False)


def test_cudnn_precisions_inherit():
    backends, cudnn = flow.backends, flow.backends.cudnn
    assert cudnn.allow_tf32 and cudnn.conv.fp32_precision == "tf32"
    with cudnn.flags(allow_tf32=None):
        backends.fp32_precision = "ieee"
        inherited = cudnn.allow_tf32, cudnn.conv.fp32_precision
        cudnn.conv.fp32_precision = "tf32"
        own = cudnn.allow_tf32, cudnn.rnn.fp32_precision
        backends.fp32_precision = "none"
        with pytest.raises(RuntimeError, match="fp32_precision"):
            cudnn.fp32_precision = "bf16"
    assert (inherited, own) == ((False, "ieee"), (True, "ieee"))
    assert cudnn.allow_tf32 and cudnn.fp32_precision == "none"


def test_cudnn_flags_keep_the_cpus_plans():
    with flow.backends.cudnn.flags():  # Drops any that a GPU has made.
        era = caches.era
    assert caches.era == era


@pytest.mark.parametrize("kernel", ["flash", "mem_efficient", "math", "cudnn"])
def test_attention_switches_read_back(kernel):
    for enabled in False, True:
        getattr(flow.backends.cuda, f"enable_{kernel}_sdp")(enabled)
        assert getattr(flow.backends.cuda, f"{kernel}_sdp_enabled")() is enabled
