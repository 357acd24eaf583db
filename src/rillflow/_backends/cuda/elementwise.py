"""Pointwise kernels for float32, generated from the same formulas as on the CPU.

Dimensions are put in the order of memory and merged, so that neighbouring threads take
neighbouring elements. Sizes and strides are arguments; a kernel is specialised only to how many
dimensions remain.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rillflow._backends.array.registry import Array
from rillflow._backends.cuda.kernel import GpuKernel, load, store
from rillflow._backends.formulas import Attrs, Formula, has_vector_kernel
from rillflow._backends.loop_order import merged, physical_order
from rillflow._codegen import vector_math
from rillflow._codegen.language import ADDRESS, F32, I8, I64, Pointer, Value, constant
from rillflow._core.dispatch.call import Call, Kernel
from rillflow._core.dispatch.primitive import PRIMITIVES
from rillflow._core.dtype import DType, bool_, float32
from rillflow._core.modes import settings
from rillflow._core.spec import Shape, broadcast_strides, dense_strides, stride_order

_ELEMENTS = {float32: F32, bool_: I8}


@functools.cache
def kernel_for(
    formula: Formula, attrs: Attrs, dtypes: tuple[DType | None, ...], inputs: int, rank: int
) -> GpuKernel:
    """`dtypes` are the operands' and then the results'; a number has None.

    The kernel takes those, and then for each of `rank` axes its size and each array's stride.
    """
    elements = {i: _ELEMENTS[dtype] for i, dtype in enumerate(dtypes) if dtype}
    width = 1 + len(elements)

    def body(index: Value, *arguments: Value) -> None:
        values, geometry = list(arguments[: len(dtypes)]), arguments[len(dtypes) :]
        arrays = {i: Pointer(element, values[i].name) for i, element in elements.items()}
        offsets = dict.fromkeys(arrays, constant(0, I64))
        for depth in reversed(range(rank)):
            size, *strides = geometry[depth * width : (depth + 1) * width]
            position, index = (index % size, index // size) if depth else (index, index)
            for i, stride in zip(arrays, strides, strict=True):
                offsets[i] += position * stride
        for i in filter(arrays.__contains__, range(inputs)):
            value = load(arrays[i], offsets[i])
            values[i] = value != 0 if value.type == I8 else value
        results = formula(vector_math, *values[:inputs], **dict(attrs))
        for i, result in enumerate(results if isinstance(results, tuple) else [results], inputs):
            store(arrays[i], offsets[i], result.to(elements[i]))

    return GpuKernel(
        body, [*(ADDRESS if dtype else F32 for dtype in dtypes), *[I64] * width * rank]
    )


class _Plan(NamedTuple):
    kernel: GpuKernel
    geometry: Shape
    result_strides: Shape
    """In elements, for new results."""


def bind(call: Call, formula: Formula, attrs: Attrs = ()) -> Kernel:
    """A formula's kernel, for a call whose tensors are float32 or boolean, and not empty."""
    out, specs = call.out, (*call.operands, *call.results)
    dtypes = tuple(None if spec.is_number else spec.dtype for spec in specs)
    tensors = [spec for spec in specs if not spec.is_number]

    @functools.lru_cache(maxsize=16)
    def plan(layouts: tuple[Shape, ...], in_place: bool) -> _Plan:
        """`layouts` are the byte strides of the operands' arrays, and of the targets if given."""
        strides = [
            broadcast_strides(x.shape, tuple(n // x.dtype.itemsize for n in layout), out.shape)
            for x, layout in zip(tensors, layouts, strict=False)
        ]
        if in_place:
            order = stride_order(strides[-1])
        else:
            order = physical_order(out.shape, strides, stride_order(out.strides))
            strides += [dense_strides(out.shape, order)] * len(call.results)
        axes = merged((out.shape[dim], *(s[dim] for s in strides)) for dim in order)
        generated = kernel_for(formula, attrs, dtypes, len(call.operands), len(axes))
        return _Plan(generated, tuple(itertools.chain.from_iterable(axes)), strides[-1])

    def fresh(dtype: np.dtype, strides: Shape) -> Array:
        return out.device._backend.empty(
            out.shape, dtype, tuple(n * dtype.itemsize for n in strides)
        )

    def kernel(*operands: Any, into: Sequence[Array] = ()) -> Any:
        given = zip((*operands, *into), dtypes, strict=False)
        launch, geometry, strides = plan(
            tuple(x.strides for x, dtype in given if dtype), bool(into)
        )
        results = into or [fresh(spec.dtype._numpy, strides) for spec in call.results]
        launch(out.numel, *operands, *results, *geometry)
        return results[0] if call.single else results

    return kernel


def _bind_formula(call: Call) -> Kernel | None:
    primitive = call.primitive
    assert primitive.formula is not None
    if settings.jit and call.out.numel and has_vector_kernel(primitive, call.operands, call.attrs):
        return bind(call, primitive.formula, tuple(call.attrs.items()))
    return None


for _primitive in PRIMITIVES.values():
    if _primitive.formula is not None:
        _primitive.register("cuda", _bind_formula)
