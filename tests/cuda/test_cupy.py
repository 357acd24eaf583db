"""The real CuPy, which imports with no driver: what it offers, and why it cannot run."""

import functools
import re
import subprocess
import sys
from pathlib import Path

import pytest
import scipy.special

import rillflow as flow
from rillflow._backends.array.elementwise import ArrayMath
from rillflow._backends.cuda import runtime
from rillflow._backends.cuda.namespace import GpuNamespace

cupy = pytest.importorskip("cupy", reason="CuPy has wheels only for Linux and Windows")
special = pytest.importorskip("cupyx.scipy.special")

SOURCE = Path(flow.__path__[0])


def has(owner, path):
    return (
        functools.reduce(lambda x, name: getattr(x, name, None), path.split("."), owner) is not None
    )


@functools.cache
def code_for_gpus(path):
    """A file without its kernels for the host, or nothing if it has only those."""
    text = path.read_text()
    if "host_kernel" in text and "array_kernel" not in text:
        return ""
    return "".join(x for x in text.split("\n\n\n") if "@host_kernel" not in x)


def names(pattern, *folders):
    files = (path for folder in folders for path in (SOURCE / folder).rglob("*.py"))
    return {name for path in files for name in re.findall(pattern, code_for_gpus(path))}


@pytest.mark.usefixtures("looking_anew")
def test_cupy_has_each_function_of_the_array_kernels():
    used = names(r"\b_?xp\.([\w.]*\w)", "_backends/array", "_ops")
    assert {"matmul", "add.at", "linalg.norm"} <= used
    assert [name for name in used if not has(GpuNamespace(0), name)] == []


def test_cupy_has_each_function_of_the_formulas_but_one():
    used = names(r"\bm\.(\w+)", "_ops") | names(r"\bself\.(gamma|zeta)\b", "_backends/array")
    lacking = {x for x in used if not any(has(owner, x) for owner in (ArrayMath, cupy, special))}
    assert lacking == {"airy"} and has(scipy.special, "airy")  # It runs on the host.


def test_cupy_has_each_function_of_the_runtime():
    used = names(r"\bcupy\(\)\.([\w.]*\w)", "_backends/cuda", "cuda")
    assert "cuda.alloc_pinned_memory" in used
    assert [name for name in used if not has(cupy, name)] == []


@pytest.mark.usefixtures("looking_anew")
@pytest.mark.parametrize(
    ("has_driver", "module", "reason"),
    [
        (False, cupy, "NVIDIA's driver, .* is not installed"),
        (True, None, "CuPy cannot be imported .* `pip install"),
        (True, cupy, "CUDA reports cudaError"),
    ],
)
def test_without_a_gpu_the_error_says_why(request, monkeypatch, has_driver, module, reason):
    if request.config.option.cuda and has_driver and module:
        pytest.skip("this GPU works")
    monkeypatch.setattr(runtime, "_has_driver", lambda: has_driver)
    monkeypatch.setitem(sys.modules, "cupy", module)
    assert not flow.cuda.is_available() and flow.cuda.device_count() == 0
    for use in flow.ones(1).cuda, flow.nn.Linear(1, 1).cuda, flow.cuda.get_device_name:
        with pytest.raises(RuntimeError, match=reason):
            use()
    assert not flow.ones(1).pin_memory().is_pinned()


def test_importing_rillflow_leaves_cupy_alone():
    program = "import sys, rillflow; rillflow.ones(2).sum(); assert 'cupy' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
