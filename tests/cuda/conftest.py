"""With `--cuda` these tests use a real GPU, and otherwise the fakes in `fake`."""

import collections
import contextlib
import functools
import importlib
import importlib.metadata
import os
import re
import subprocess
import sys
import traceback

import pytest

import rillflow as flow
from rillflow._backends.cuda import cudnn, faults, gpus, launcher, memory, runtime
from rillflow._backends.cuda.backend import CudaBackend
from rillflow._backends.cuda.graph import executor
from rillflow._backends.cuda.kernel import GpuKernel, with_roundings
from rillflow._codegen import compiler
from rillflow._codegen.target import AMPERE, NVIDIA
from rillflow._core.autograd import engine
from rillflow._core.callers import running_operator
from rillflow._core.dispatch.call import Call
from rillflow._core.modes import caches
from tests.cuda.fake import queues


@contextlib.contextmanager
def _looking_anew():
    def forget():
        runtime.cupy.cache_clear()
        runtime.probe.cache_clear()

    forget()
    yield
    forget()


@pytest.fixture
def looking_anew():
    with _looking_anew():
        yield


@pytest.fixture(scope="session")
def used_gpus():
    """Cached specs keep their devices, so the fake's GPUs must stay the same objects."""
    return {}


_variants = collections.Counter()


def _is_due(source):
    """Without --full, a kernel's first, second, fourth, eighth variant and so on is assembled."""
    _variants[name := re.search(r"ptx_kernel void @(\w+)", source)[1]] += 1
    return _variants[name].bit_count() == 1


def assemble(sources, folder):
    """Have NVIDIA's assembler take kernels' IR."""
    tools = importlib.metadata.distribution("nvidia-cuda-nvcc-cu12")
    ptxas = tools.locate_file("nvidia/cuda_nvcc/bin/ptxas")
    twice = [(source, AMPERE) for source in sources if "bfloat" in source]
    for source, target in [*((source, NVIDIA) for source in sources), *twice]:
        ptx = with_roundings(compiler.assembly(source, target))
        assert not re.search(r"\bmul\.b?f\d", ptx), "the assembler may fuse a product"
        assert " frem " not in source, "a GPU's remainder is inexact, unlike the emulator's"
        (file := folder / "kernel.ptx").write_text(ptx)
        command = [ptxas, "-arch=sm_90", "-O0", "--warning-as-error", file, "-o", folder / "cubin"]
        run = subprocess.run(command, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr + source


def _poisoning(allocate, driver):
    def array(pool, nbytes, *layout):
        made, gpu = allocate(pool, nbytes, *layout), driver.state.gpu
        poison = functools.partial(driver.bytes_at(made.address, nbytes).fill, 255)
        queues.put(gpu, gpus.used[gpu]._backend.enter().handle, poison)
        return made

    return array


@pytest.fixture
def without_tf32():
    """So that float32 convolutions agree with the CPU's."""
    with flow.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def install_fakes(monkeypatch, used_gpus):
    from tests.cuda.fake import cudnn as front_end
    from tests.cuda.fake import cupy, driver

    def library(name):
        return importlib.import_module(f"tests.cuda.fake.{name.replace('cuda', 'driver')}").LIBRARY

    for name, module in cupy.MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(runtime, "_has_driver", lambda: True)
    monkeypatch.setattr(runtime, "library", library)
    monkeypatch.setattr(cudnn, "front_end", lambda: front_end)
    monkeypatch.setattr(gpus, "used", used_gpus)
    monkeypatch.setattr(GpuKernel, "ptx", GpuKernel.source)
    monkeypatch.setattr(memory.Pool, "array", _poisoning(memory.Pool.array, driver))
    return driver


def _raise_faults():
    """A bad value that a test never waited for is its own error, and not the next test's."""
    for backend in faults._records:
        backend.synchronize()


def _leave_broken_context(config, synchronize):
    """After a bad access every call fails, so the later tests need another process."""
    try:
        synchronize()
    except RuntimeError as error:
        if hasattr(config, "workerinput"):
            os._exit(1)  # xdist blames this test, and starts another worker.
        pytest.exit(f"the GPU's context is broken: {error}")


@pytest.fixture
def gpu(request, monkeypatch, used_gpus, tmp_path_factory, without_tf32):
    """After a test on the fakes, the kernels that it was the first to load are assembled."""
    if request.config.option.cuda:
        synchronize = runtime.cupy().cuda.runtime.deviceSynchronize
        yield
        _leave_broken_context(request.config, synchronize)
        _raise_faults()
        return
    pytest.importorskip("cupy", reason="CuPy has wheels only for Linux and Windows")
    driver = install_fakes(monkeypatch, used_gpus)
    driver.sources.clear()
    monkeypatch.setattr(queues, "is_lazy", True)
    with _looking_anew():
        yield
        queues.finish()
        _raise_faults()
    engine.guards.clear()  # Or a backward pass would still use the fake's streams.
    for used in used_gpus.values():
        used._backend._used = {used._backend.default_stream}
    caches.clear()  # Or a plan would still find a GPU.
    chosen = [x for x in sorted(driver.sources) if request.config.option.full or _is_due(x)]
    if chosen:
        assemble(chosen, tmp_path_factory.mktemp("ptx"))


@pytest.fixture
def launches(gpu, monkeypatch):
    """The names of the generated kernels that the test launches, outside CUDA graphs."""
    names, write = [], launcher._Writer.launch

    def counting(writer, command):
        name = command.kernel.name.removeprefix("flow_")
        writer.lines.append(f"{writer.constant(names.append)}({writer.constant(name)})")
        write(writer, command)

    monkeypatch.setattr(launcher._Writer, "launch", counting)
    caches.clear()
    yield names
    caches.clear()


@pytest.fixture
def replays(gpu, monkeypatch):
    """The CUDA graphs that programs launch in the test."""
    graphs, replay = [], executor._BoundProgram._replay

    def counting(program, captured, *arguments):
        graphs.extend(captured)
        replay(program, captured, *arguments)

    monkeypatch.setattr(executor._BoundProgram, "_replay", counting)
    return graphs


@pytest.fixture
def cudnn_runs(gpu, monkeypatch, caplog):
    """The plans of cuDNN that the test runs, outside CUDA graphs. A failure shows any refusals."""
    plans, run = [], cudnn.Plan.run

    def counting(plan, *arguments):
        plans.append(plan)
        run(plan, *arguments)

    monkeypatch.setattr(cudnn.Plan, "run", counting)
    caplog.set_level("INFO", "rillflow.cudnn")
    caches.clear()
    yield plans
    caches.clear()


@pytest.fixture
def thorough(request):
    """For a test that compiles too many kernels for the default run."""
    if not (request.config.option.cuda or request.config.option.full):
        pytest.skip("it runs with --full or --cuda")


class _Detours(list):
    """While it is entered, it lists each use of CuPy, of the host and of a wait. None may come."""

    is_entered = False

    def __enter__(self):
        self.is_entered = True

    def __exit__(self, kind, *error):
        self.is_entered = False
        assert kind or not self, sorted(set(self))

    def watching(self, method):
        def watched(backend, *arguments, **options):
            is_pinning = arguments and arguments[0] is runtime.cupy().cuda.alloc_pinned_memory
            if self.is_entered and not is_pinning:
                calls = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
                primitive = next((x.primitive.name for x in calls if isinstance(x, Call)), "")
                self.append(f"{running_operator('')}/{primitive}: {method.__name__}")
            return method(backend, *arguments, **options)

        return watched


@pytest.fixture
def gpu_only(gpu, monkeypatch):
    """A context that fails unless all its work is generated kernels and NVIDIA's libraries."""
    detours = _Detours()
    for name in "run", "to_host", "from_host", "waited":
        monkeypatch.setattr(CudaBackend, name, detours.watching(getattr(CudaBackend, name)))
    caches.clear()
    yield detours
    caches.clear()


@pytest.fixture
def is_real(request):
    return request.config.option.cuda
