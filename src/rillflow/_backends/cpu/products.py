"""`matmul`, `linear` and its weight gradient as one form, `a @ b + bias`, for special kernels."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rillflow._backends.cpu.elementwise import in_order
from rillflow._backends.cpu.registry import bound, largest_tensor
from rillflow._core.dispatch.call import Call, Kernel
from rillflow._core.spec import Spec
from rillflow._ops.linalg.matmul import linear_p, linear_weight_grad_p, matmul_p

Product = Callable[[np.ndarray, np.ndarray, np.ndarray | None], np.ndarray]


def _rows(x: np.ndarray) -> np.ndarray:
    return x if x.ndim == 2 else in_order(x, tuple(range(x.ndim))).reshape(-1, x.shape[-1])


def _rows_spec(x: Spec) -> Spec:
    return x if x.ndim == 2 else x.new((math.prod(x.shape[:-1]), x.shape[-1]))


def _transposed(x: Spec) -> Spec:
    return x.restrided(x.shape[::-1], x.strides[::-1])


def _factors(
    primitive: Any, first: Any, second: Any, rows: Any, transposed: Any
) -> tuple[Any, Any]:
    """`a` and `b`, as specs or as arrays."""
    if primitive is linear_p:
        return rows(first), transposed(second)
    if primitive is linear_weight_grad_p:
        return transposed(rows(first)), rows(second)
    return first, second


def register_product(product: Product, accepts: Callable[[Call, Spec, Spec], bool]) -> None:
    """Offer `product(a, b, bias)`, which can be replayed, where `accepts(call, a, b)`."""

    def kernel(primitive: Any, out: Spec, first: Any, second: Any, bias: Any = None) -> np.ndarray:
        return product(*_factors(primitive, first, second, _rows, np.transpose), bias).reshape(
            out.shape
        )

    def bind(call: Call) -> Kernel | None:
        first, second, *_ = call.operands
        if not accepts(call, *_factors(call.primitive, first, second, _rows_spec, _transposed)):
            return None
        return bound(
            functools.partial(kernel, call.primitive), call, largest_tensor(call), replay=True
        )

    for primitive in matmul_p, linear_p, linear_weight_grad_p:
        primitive.register("cpu.special", bind)
