"""Reductions of integers, and running sums and products, which have only one order."""

import functools
import operator

import numpy as np

from rillflow._backends.cpu import scans
from rillflow._backends.cpu.exact.registry import exact
from rillflow._backends.cpu.reduction import MAX, MIN, PRODUCT, SUM, Monoid
from rillflow._backends.cpu.small_reductions import reduce_small
from rillflow._core.dispatch.call import Call
from rillflow._core.dtype import bool_
from rillflow._core.spec import Shape, Spec
from rillflow._ops.reduce.cumulative import cumprod_p, cumsum_p
from rillflow._ops.reduce.reduction import any_p, extreme_p, sum_p


def _integer_work(call: Call) -> int:
    x = call.operands[0]
    return x.numel * (not x.dtype.is_floating_point)


@exact(sum_p, _integer_work)
def _sum(out: Spec, x: np.ndarray, *, dims: Shape, keepdim: bool) -> np.ndarray:
    return reduce_small(SUM, out, x, dims)


@exact(extreme_p, _integer_work)
def _extreme(out: Spec, x: np.ndarray, *, dims: Shape, keepdim: bool, largest: bool) -> np.ndarray:
    return reduce_small(MAX if largest else MIN, out, x, dims)


@exact(any_p, lambda call: call.operands[0].numel * (call.operands[0].dtype is bool_))
def _any(out: Spec, x: np.ndarray, *, dims: Shape, keepdim: bool) -> np.ndarray:
    return reduce_small(MAX, out, x, dims)


# Keeps the sign of a first zero. With `Value.__add__` it would equal `SUM`, and share its kernels.
_SUM_FROM_FIRST = Monoid(operator.add, np.add, -0.0)
exact(cumsum_p)(functools.partial(scans.scan, _SUM_FROM_FIRST))
exact(cumprod_p)(functools.partial(scans.scan, PRODUCT))
