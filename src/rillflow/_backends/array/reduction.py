"""Reductions and softmax."""

import math

import numpy as np

from rillflow._backends.array.registry import Array, Namespace, array_kernel
from rillflow._core.dtype import computing_dtype
from rillflow._core.spec import Shape, Spec
from rillflow._ops.nn.softmax import softmax_backward_p, softmax_p
from rillflow._ops.reduce.extremes import arg_extreme_p
from rillflow._ops.reduce.reduction import any_p, extreme_p, mean_p, sum_p


def accumulator(x: Array) -> str:
    """The widest dtype of an array's kind."""
    return {"b": "int64", "i": "int64", "u": "int64", "c": "complex128"}.get(
        x.dtype.kind, "float64"
    )


def total(x: Array, dims: Shape | int, keepdim: bool = False) -> Array:
    """A sum in the widest dtype of its kind, since NumPy sums pairwise along one axis only."""
    return x.sum(dims, accumulator(x), keepdims=keepdim)


def highest(xp: Namespace, x: Array, dim: int, floor: float) -> Array:
    """The maximum along a dimension, which is kept, or `floor` if that is more."""
    if xp is np:  # CuPy lacks `initial`, and never meets an empty array.
        return x.max(dim, keepdims=True, initial=floor)
    return xp.maximum(x.max(dim, keepdims=True), floor)


@array_kernel(sum_p)
def _sum(xp: Namespace, out: Spec, x: Array, *, dims: Shape, keepdim: bool) -> Array:
    return total(x, dims, keepdim)


@array_kernel(mean_p)
def _mean(xp: Namespace, out: Spec, x: Array, *, dims: Shape, keepdim: bool) -> Array:
    sums = total(x, dims, keepdim).astype(computing_dtype(out.dtype)._numpy)
    return sums / math.prod(x.shape[dim] for dim in dims)


@array_kernel(extreme_p)
def _extreme(
    xp: Namespace, out: Spec, x: Array, *, dims: Shape, keepdim: bool, largest: bool
) -> Array:
    return (xp.max if largest else xp.min)(x, dims, keepdims=keepdim)


@array_kernel(arg_extreme_p)
def _arg_extreme(
    xp: Namespace, out: Spec, x: Array, *, dims: Shape, keepdim: bool, largest: bool
) -> Array:
    return (xp.argmax if largest else xp.argmin)(x, dims[0], keepdims=keepdim)


@array_kernel(any_p)
def _any(xp: Namespace, out: Spec, x: Array, *, dims: Shape, keepdim: bool) -> Array:
    return x.any(dims, keepdims=keepdim)


@array_kernel(softmax_p)
def _softmax(xp: Namespace, out: Spec, x: Array, *, dim: int, log: bool) -> Array:
    shifted = x - highest(xp, x, dim, -xp.inf)
    powers = xp.exp(shifted)
    sums = total(powers, dim, keepdim=True).astype(x.dtype)
    return shifted - xp.log(sums) if log else powers / sums


@array_kernel(softmax_backward_p)
def _softmax_backward(
    xp: Namespace, out: Spec, g: Array, y: Array, *, dim: int, log: bool
) -> Array:
    sums = total(g if log else g * y, dim, keepdim=True).astype(g.dtype)
    return g - xp.exp(y) * sums if log else y * (g - sums)
