"""Holding a tuned kernel against its array kernel, with a fault for any access out of bounds."""

import contextlib
import ctypes
import math
import mmap

import numpy as np
import pytest

import rillflow as flow
from rillflow._backends.cpu.axes import tables
from rillflow._backends.cpu.runtime import allocator, pool, replay
from rillflow._core.dtype import from_numpy_dtype
from rillflow._core.spec import dense_strides, make_spec
from rillflow._core.tensor import adopt
from tests.settings import configured, threads
from tests.table.running import assert_close, leaves, to_numpy

AWKWARD = (1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 23, 31, 33, 48, 65)
"""Sizes around the vector widths and the register tiles."""

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def awkward(rng, count=None, most=AWKWARD[-1]):
    """One awkward size, or a tuple of them."""
    sizes = rng.choice([size for size in AWKWARD if size <= most], count or 1).tolist()
    return tuple(sizes) if count else sizes[0]


def between_guards(shape, dtype, strides=None, *, at_end):
    """An array of NaN that touches an inaccessible page at one of its ends."""
    size, page = math.prod(shape) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    inner = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    memory.fill(0xFF)
    for guard in (0, page + inner):
        assert _protect(memory.ctypes.data + guard, page, 0) == 0
    start = page + (inner - size) * at_end
    return np.ndarray(shape, dtype, memory[start : start + size], 0, strides if size else None)


@contextlib.contextmanager
def guarded_memory(at_end):
    """Guard results, temporaries, tables of offsets and scratch areas. Yields the launches."""
    launches, run, run_all = [], pool.run, pool.run_all

    def forget_memory():
        tables.clear()
        replay._programs.clear()
        vars(pool._caller).clear()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(allocator, "empty", lambda *a: between_guards(*a, at_end=at_end))
        patch.setattr(allocator, "maker", lambda *a: lambda: between_guards(*a, at_end=at_end))
        patch.setattr(allocator, "aligned", lambda n, t: between_guards((n,), t, at_end=at_end))
        patch.setattr(pool, "run", lambda *a: (launches.append(a), run(*a)))
        patch.setattr(pool, "run_all", lambda *a, **k: (launches.append(a), run_all(*a, **k)))
        forget_memory()
        yield launches
        forget_memory()


def _tensor(values, order):
    """A contiguous tensor whose memory, from the allocator, lies privately in `order`."""
    strides = dense_strides(values.shape, order or range(values.ndim))
    array = allocator.empty(values.shape, values.dtype, tuple(n * values.itemsize for n in strides))
    array[...] = values
    return adopt(array, make_spec(values.shape, from_numpy_dtype(values.dtype)))


def _results(function, arrays, order, grads):
    def place(values):
        return _tensor(values, order if order and len(order) == values.ndim else None)

    tensors = [place(x).requires_grad_(grads and x.dtype.kind == "f") for x in arrays]
    flow.manual_seed(0)
    results = leaves(function(*tensors))
    if outputs := [y for y in results if y.requires_grad]:
        rng = np.random.default_rng(0)
        seeds = [place(rng.standard_normal(y.shape, np.float32)) for y in outputs]
        inputs = [x for x in tensors if x.requires_grad]
        results += flow.autograd.grad(outputs, inputs, seeds, materialize_grads=True)
    return results


def check_kernels(function, *arrays, order=None, grads=True, tolerance=1e-4, tune_small=True):
    """`function(*tensors)` and its gradients: tuned equals array, and is the same on any threads.

    Those of `arrays` that get gradients are float32. `order` lays out those of its length
    privately, as `(0, 2, 3, 1)` does for channels-last.
    """
    with configured(jit=False):
        expected = _results(function, arrays, order, grads)
    runs = []
    for count, at_end in (1, False), (1, True), (3, True), (4, False):
        with configured(jit=True, tune_small=tune_small), guarded_memory(at_end) as launches:
            with threads(count):
                results = _results(function, arrays, order, grads)
            assert launches, "no tuned kernel ran"
        assert_close(results, expected, tolerance=tolerance)
        runs.append([to_numpy(x) for x in results])
    for other in runs[1:]:
        for a, b in zip(runs[0], other, strict=True):
            np.testing.assert_array_equal(a, b, "the result depends on the number of threads")


def seeds(count):
    """Give a test an `rng` for each seed: two in the quick subset, half in the usual one."""
    marks = [[pytest.mark.slow] * (seed >= 2) for seed in range(count)]
    for later in marks[max(2, count // 2) :]:
        later.append(pytest.mark.repetition)
    cases = [pytest.param(seed, marks=marks[seed]) for seed in range(count)]
    return pytest.mark.parametrize("rng", cases, indirect=True)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)
