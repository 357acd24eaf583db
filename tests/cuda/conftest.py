"""With `--cuda` these tests use a real GPU, and otherwise the fake in `double`."""

import contextlib
import sys

import pytest

from rillflow._backends.cuda import gpus, runtime
from rillflow._backends.cuda.kernel import GpuKernel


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


@pytest.fixture
def gpu(request, monkeypatch, used_gpus):
    if request.config.option.cuda:
        yield
        return
    pytest.importorskip("cupy", reason="CuPy has wheels only for Linux and Windows")
    from tests.cuda import double

    for name, module in double.MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(runtime, "_has_driver", lambda: True)
    monkeypatch.setattr(gpus, "used", used_gpus)
    monkeypatch.setattr(GpuKernel, "ptx", GpuKernel.source)
    with _looking_anew():
        yield
    double.launches.clear()
