"""The primitives that only passes make, each of which is one generated kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rillflow._backends import cuda
from rillflow._backends.cpu import reduction
from rillflow._backends.cpu.contraction import Epilogue, contract, product_equation
from rillflow._backends.cpu.convolution import convolve, for_rank, input_windows, spread
from rillflow._backends.cpu.elementwise import evaluate
from rillflow._backends.cpu.images import channels_first, channels_last, empty_images
from rillflow._backends.cpu.registry import FLOAT32
from rillflow._backends.cpu.runtime import replay
from rillflow._codegen import vector_math
from rillflow._codegen.language import F32, F64, Value, constant, rounded
from rillflow._core.dispatch.call import Call
from rillflow._core.dispatch.primitive import Primitive, primitive
from rillflow._core.spec import Shape, Spec, stride_order
from rillflow._ops.nn.sliding import Sliding


class Instruction(NamedTuple):
    name: str
    formula: Callable[..., Any]
    attrs: tuple[tuple[str, Any], ...]
    arguments: tuple[int, ...]


@dataclass(frozen=True)
class Recipe:
    """A formula made of formulas. Operands fill the first registers, and results the next.

    Each result is rounded, as in eager mode. Otherwise `a * a - a * a` would not be zero.
    """

    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]

    def __call__(self, m: Any, *operands: Any) -> Any:
        registers = list(operands)
        for _, formula, attrs, arguments in self.instructions:
            results = formula(m, *(registers[i] for i in arguments), **dict(attrs))
            registers += map(rounded, results if isinstance(results, tuple) else [results])
        results = tuple(registers[i] for i in self.outputs)
        return results if len(results) > 1 else results[0]

    def __str__(self) -> str:
        parts = (x.formula if isinstance(x.formula, Recipe) else x.name for x in self.instructions)
        return " > ".join(map(str, parts))


def _native(primitive: Primitive[Any]) -> Callable[[Callable[..., Any]], None]:
    def register(kernel: Callable[..., Any]) -> None:
        def bind(call: Call) -> replay.Replayed:
            return replay.Replayed(functools.partial(kernel, **call.attrs))

        primitive.register("cpu", bind)

    return register


def _no_signatures(*operands: Any, **attrs: Any) -> list[Any]:
    return []


@primitive(sbp=_no_signatures, writes_in_place=True)
def fused_p(*operands: Spec, recipe: Recipe, results: tuple[Spec, ...]) -> Any:
    """A chain of pointwise primitives, as one pass over memory."""
    return results if len(results) > 1 else results[0]


def _bind_fused(call: Call) -> replay.Replayed:
    recipe, out, count = call.attrs["recipe"], call.out, len(call.operands)
    dtypes, order = tuple(spec.dtype._numpy for spec in call.results), stride_order(out.strides)

    def kernel(*arrays: Any) -> Sequence[np.ndarray]:
        operands, targets = arrays[:count], arrays[count:] or None
        return evaluate(recipe, operands, out.shape, order, dtypes=dtypes, into=targets)

    return replay.Replayed(kernel)


fused_p.register("cpu", _bind_fused)
fused_p.register("cuda", lambda call: cuda.elementwise.bind(call, call.attrs["recipe"]))


@primitive(sbp=_no_signatures)
def fused_sum_p(
    *operands: Spec, recipe: Recipe, numbers: tuple[Any, ...], dims: Shape, result: Spec
) -> Spec:
    """The sum of a recipe's one result. `numbers` has None where the recipe takes an operand."""
    return result


@functools.cache
def _terms(recipe: Recipe, numbers: tuple[Any, ...]) -> reduction.Terms:
    def terms(*values: Value) -> list[Value]:
        supply, lanes = iter(values), values[0].type.lanes
        vector = F32 * lanes
        operands = [next(supply).to(F32) if x is None else constant(x, vector) for x in numbers]
        return [recipe(vector_math, *operands).to(F64)]

    return terms


@_native(fused_sum_p)
def _fused_sum(*arrays: np.ndarray, recipe: Recipe, numbers: Any, dims: Shape, result: Spec) -> Any:
    return reduction.total(_terms(recipe, numbers), arrays, dims, result.shape)


# A packed weight is (panels, *taps, channels, a tile's width of filters): the order in which the
# product kernel reads it, so that it packs nothing at run time.


@primitive(sbp=_no_signatures)
def fused_matmul_p(
    a: Spec, b: Spec, *others: Spec, recipe: Recipe | None, packed: bool, result: Spec
) -> Spec:
    """A matrix product in any shape, and then a recipe of it and the other operands."""
    return result


@_native(fused_matmul_p)
def _fused_matmul(
    a: np.ndarray, b: np.ndarray, *others: Any, recipe: Recipe | None, packed: bool, result: Spec
) -> np.ndarray:
    out = replay.empty(result.shape, FLOAT32)
    target = out.reshape(*a.shape[:-1], *((len(b), -1) if packed else (-1,)))
    equation = "mk,pkn->mpn" if packed else product_equation(a.ndim)
    contract(equation, a, b, target, Epilogue(recipe, out, others) if recipe else None)
    return out


@primitive(sbp=_no_signatures)
def fused_conv_p(
    x: Spec,
    weight: Spec,
    *others: Spec,
    recipe: Recipe | None,
    packed: bool,
    transposed: bool,
    sliding: Sliding,
    groups: int,
    result: Spec,
) -> Spec:
    """A convolution or its transpose, and then a recipe of it and the other operands."""
    return result


@_native(fused_conv_p)
def _fused_conv(
    x: np.ndarray,
    weight: np.ndarray,
    *others: Any,
    recipe: Recipe | None,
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
    epilogue = Epilogue(recipe, out, aligned) if recipe else None
    if packed:
        sources = input_windows(x, result.shape[2:], sliding, 1)[..., 0, :]
        equation = for_rank("nxyzuvwc,puvwcf->nxyzpf", result.ndim - 2)
        contract(equation, sources, weight, out.reshape(*out.shape[:-1], len(weight), -1), epilogue)
    else:
        (spread if transposed else convolve)(x, weight, out, sliding, groups, epilogue)
    return channels_first(out)
