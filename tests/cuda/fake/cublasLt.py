"""A fake of cuBLASLt's products. It counts by columns, and TF32 rounds as it does there."""

import ctypes
import itertools
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from rillflow._backends.cuda.bindings import _TYPES
from rillflow._backends.cuda.cublas import SIGNATURES, HeuristicResult
from tests.cuda.fake import driver

_DTYPES = {0: "f4", 1: "f8", 2: "f2", 14: ml_dtypes.bfloat16}
_SIZES = {
    "MatmulDesc": {3: 4, 4: 4, 7: 4, 8: 8},
    "MatrixLayout": {5: 4, 6: 8},
    "MatmulPreference": {1: 8, 3: 4, 5: 4, 6: 4, 7: 4, 8: 4},
}
_objects, _handles = {}, itertools.count(1)


def _create(target, *arguments):
    _objects[handle := next(_handles)] = {"arguments": arguments}
    ctypes.c_void_p.from_address(target).value = handle


def _setter(sizes):
    def set_attribute(handle, attribute, value, size):
        assert size == sizes[attribute]
        _objects[handle][attribute] = int.from_bytes(ctypes.string_at(value, size), "little")

    return set_attribute


def _shape(layout, is_transposed):
    _, rows, columns, leading = layout["arguments"]
    assert leading >= rows
    return (layout.get(5, 1), *((columns, rows) if is_transposed else (rows, columns)))


def _heuristic(handle, operation, a, b, c, d, preference, wanted, result, count):
    """Some geometries get no bias, and some a workspace, so that both ways are tested."""
    operation, wishes = _objects[operation], _objects[preference]
    (batch, m, k), n = _shape(_objects[a], operation[3]), _objects[d]["arguments"][2]
    assert _shape(_objects[b], operation[4]) == (batch, k, n)
    assert _shape(_objects[c], False) == _shape(_objects[d], False) == (batch, m, n)
    choice = HeuristicResult.from_address(result)
    choice.algo[:3], choice.workspaceSize = (wishes[5], wishes[6], wishes[8]), 64 * (k % 2)
    ctypes.c_int.from_address(count).value = not (7 in operation and m == 1)


def _matrices(address, layout):
    kind, rows, columns, leading = layout["arguments"]
    strides = layout.get(6, 0), 1, leading
    return driver.array_at(address, (layout.get(5, 1), rows, columns), strides, _DTYPES[kind])


def tf32(x):
    return ((np.ascontiguousarray(x).view("u4") + 0x1000) & 0xFFFFE000).view("f4")


def _matmul(
    handle, operation, alpha, a, at, b, bt, beta, c, ct, d, dt, choice, space, size, stream
):
    operation, choice = dict(_objects[operation]), HeuristicResult.from_address(choice)
    assert not any(x % n for x, n in zip((a, b, d), choice.algo, strict=False))
    assert size >= choice.workspaceSize and not (space or 0) % 256
    compute, scale = operation["arguments"]
    number = ctypes.c_double if scale == 1 else ctypes.c_float
    alpha, beta = (number.from_address(x).value for x in (alpha, beta))
    layouts = [_objects[x] for x in (at, bt, ct, dt)]
    assert (compute == 70) == (scale == 1) == (layouts[0]["arguments"][0] == 1)

    def work():
        x, y, addend, result = map(_matrices, (a, b, c, d), layouts)
        x, y = (tf32(x), tf32(y)) if compute == 77 else (x, y)
        x, y = (z.astype("f8").mT if operation[i] else z.astype("f8") for i, z in [(3, x), (4, y)])
        if size:
            driver.array_at(space, [size], [1], "u1")[:] = 255
        with np.errstate(all="ignore"):
            total = alpha * (x @ y) + (beta * addend.astype("f8") if beta else 0)
            if 7 in operation:
                assert operation[7] == 4 and not operation[8] % 16
                bias = driver.array_at(operation[8], (x.shape[1], 1), (1, 0), result.dtype)
                total += bias.astype("f8")
            result[...] = total

    driver.enqueue(stream or 0, work)


_FUNCTIONS = {"Create": _create, "Matmul": _matmul, "MatmulAlgoGetHeuristic": _heuristic}
for _kind, _sizes in _SIZES.items():
    _FUNCTIONS[f"{_kind}Create"], _FUNCTIONS[f"{_kind}SetAttribute"] = _create, _setter(_sizes)
    _FUNCTIONS[f"{_kind}Destroy"] = _objects.pop

LIBRARY = SimpleNamespace(
    **{
        name: driver.c_function(_FUNCTIONS[name[8:]], *map(_TYPES.get, letters))
        for name, letters in SIGNATURES.items()
    }
)
