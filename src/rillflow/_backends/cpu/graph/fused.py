"""The primitives that only the CPU's passes make. Each is one generated kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rillflow._backends.cpu import reduction
from rillflow._backends.cpu.contraction import Epilogue, contract, product_equation
from rillflow._backends.cpu.convolution import (
    convolve,
    convolve_transposed,
    for_rank,
    input_windows,
)
from rillflow._backends.cpu.elementwise import evaluate
from rillflow._backends.cpu.images import channels_first, channels_last, empty_images
from rillflow._backends.cpu.registry import FLOAT32
from rillflow._backends.cpu.runtime import replay
from rillflow._backends.fusion import Expression, fused_p, no_signatures
from rillflow._codegen import vector_math
from rillflow._codegen.language import F32, F64, Value, constant
from rillflow._core.dispatch.call import Call
from rillflow._core.dispatch.primitive import Primitive, primitive
from rillflow._core.spec import Shape, Spec, stride_order
from rillflow._ops.nn.sliding import Sliding


def _native(primitive: Primitive[Any]) -> Callable[[Callable[..., Any]], None]:
    def register(kernel: Callable[..., Any]) -> None:
        def bind(call: Call) -> replay.Replayed:
            return replay.Replayed(functools.partial(kernel, **call.attrs))

        primitive.register("cpu", bind)

    return register


def _bind_fused(call: Call) -> replay.Replayed:
    expression, out, count = call.attrs["expression"], call.out, len(call.operands)
    dtypes, order = tuple(spec.dtype._numpy for spec in call.results), stride_order(out.strides)

    def kernel(*arrays: Any) -> Sequence[np.ndarray]:
        operands, targets = arrays[:count], arrays[count:] or None
        return evaluate(expression, operands, out.shape, order, dtypes=dtypes, into=targets)

    return replay.Replayed(kernel)


fused_p.register("cpu", _bind_fused)


@primitive(sbp=no_signatures)
def fused_sum_p(
    *operands: Spec, expression: Expression, numbers: tuple[Any, ...], dims: Shape, result: Spec
) -> Spec:
    """The sum of an expression's one result. `numbers` has None for each tensor operand."""
    return result


@functools.cache
def _terms(expression: Expression, numbers: tuple[Any, ...]) -> reduction.Terms:
    def terms(*values: Value) -> list[Value]:
        supply, lanes = iter(values), values[0].type.lanes
        vector = F32 * lanes
        operands = [next(supply).to(F32) if x is None else constant(x, vector) for x in numbers]
        return [expression(vector_math, *operands).to(F64)]

    return terms


@_native(fused_sum_p)
def _fused_sum(
    *arrays: np.ndarray, expression: Expression, numbers: Any, dims: Shape, result: Spec
) -> Any:
    return reduction.total(_terms(expression, numbers), arrays, dims, result.shape)


# A packed weight is (panels, *taps, channels, a tile's width of filters): the order in which the
# product kernel reads it, so that it packs nothing at run time.


@primitive(sbp=no_signatures)
def fused_matmul_p(
    a: Spec, b: Spec, *others: Spec, expression: Expression | None, packed: bool, result: Spec
) -> Spec:
    """A matrix product in any shape, and then an expression of it and the other operands."""
    return result


@_native(fused_matmul_p)
def _fused_matmul(
    a: np.ndarray,
    b: np.ndarray,
    *others: Any,
    expression: Expression | None,
    packed: bool,
    result: Spec,
) -> np.ndarray:
    out = replay.empty(result.shape, FLOAT32)
    target = out.reshape(*a.shape[:-1], *((len(b), -1) if packed else (-1,)))
    equation = "mk,pkn->mpn" if packed else product_equation(a.ndim)
    contract(equation, a, b, target, Epilogue(expression, out, others) if expression else None)
    return out


@primitive(sbp=no_signatures)
def fused_conv_p(
    x: Spec,
    weight: Spec,
    *others: Spec,
    expression: Expression | None,
    packed: bool,
    transposed: bool,
    sliding: Sliding,
    groups: int,
    result: Spec,
) -> Spec:
    """A convolution or its transpose, and then an expression of it and the other operands."""
    return result


@_native(fused_conv_p)
def _fused_conv(
    x: np.ndarray,
    weight: np.ndarray,
    *others: Any,
    expression: Expression | None,
    packed: bool,
    transposed: bool,
    sliding: Sliding,
    groups: int,
    result: Spec,
) -> np.ndarray:
    out = empty_images(result.shape)
    aligned = [
        channels_last(np.broadcast_to(x, result.shape)) if isinstance(x, np.ndarray) else x
        for x in others
    ]
    epilogue = Epilogue(expression, out, aligned) if expression else None
    if packed:
        sources = input_windows(x, result.shape[2:], sliding, 1)[..., 0, :]
        equation = for_rank("nxyzuvwc,puvwcf->nxyzpf", result.ndim - 2)
        contract(equation, sources, weight, out.reshape(*out.shape[:-1], len(weight), -1), epilogue)
    else:
        (convolve_transposed if transposed else convolve)(x, weight, out, sliding, groups, epilogue)
    return channels_first(out)
