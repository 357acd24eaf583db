"""The fallback for half precision: upcast the operands, run the float32 kernel, and round once.

It is the kernel set "upcast". A back end lists it after its own kernels, which may take half
precision as it is, and before the array kernels. Both the conversions and the float32 kernel are
that back end's choice.
"""

from __future__ import annotations

from typing import Any

from rillflow._backends.array.registry import Array
from rillflow._core.dispatch.call import Call, Kernel
from rillflow._core.dispatch.primitive import Primitive
from rillflow._core.dtype import DType, float32
from rillflow._core.spec import Spec
from rillflow._ops.index import ranking, searching, sorting, unique
from rillflow._ops.linalg import matmul, powers
from rillflow._ops.nn import (
    attention,
    convolution,
    normalization,
    patches,
    pooling,
    resampling,
    row_norms,
    softmax,
)
from rillflow._ops.reduce import cumulative, extremes, norms, reduction
from rillflow._ops.shape.conversion import copy_p
from rillflow._ops.sparse import products

_PRIMITIVES: tuple[Primitive[Any], ...] = (
    matmul.matmul_p, matmul.linear_p, matmul.linear_weight_grad_p, powers.matrix_exp_p,
    convolution.conv_p, convolution.conv_input_grad_p, convolution.conv_weight_grad_p,
    *convolution.BIASED.values(),
    patches.fold_p, pooling.max_pool_p, pooling.unpool_p, resampling.resample_p,
    attention.attention_p, attention.attention_backward_p,
    softmax.softmax_p, softmax.softmax_backward_p,
    row_norms.row_norm_p, row_norms.row_norm_backward_p,
    row_norms.group_norm_p, row_norms.group_norm_backward_p,
    normalization.batch_norm_p, normalization.batch_norm_input_grad_p,
    reduction.extreme_p, extremes.arg_extreme_p, cumulative.running_arg_extreme_p,
    norms.sum_of_squares_p, ranking.nms_p, searching.searchsorted_p, unique.lexsort_p,
    products.spmm_p, products.sddmm_p,
    sorting.argsort_p, sorting.topk_indices_p, sorting.kthvalue_index_p,
)  # fmt: skip
"""Those whose array kernels need float32. The others move elements, or accumulate in float64."""


def is_half(spec: Spec | None) -> bool:
    return spec is not None and spec.dtype._is_half and not spec.is_number


class _Cast:
    """Converts arrays of one spec. A broadcast dimension stays so, and costs nothing."""

    def __init__(self, spec: Spec, dtype: DType) -> None:
        shape = [n if step else min(n, 1) for n, step in zip(spec.shape, spec.strides, strict=True)]
        call = Call(copy_p, [spec.restrided(shape, spec.strides)], {"dtype": dtype, "order": None})
        self.kernel: Any = call.kernel
        self._spec = spec
        self._distinct = None if call.out.shape == spec.shape else (..., *map(slice, shape))

    def __call__(self, x: Array) -> Array:
        spec, backend = self._spec, self._spec.device._backend
        if self._distinct is None:
            return self.kernel(backend.asarray(x, spec.dtype._numpy))
        return backend.namespace.broadcast_to(self.kernel(x[self._distinct]), spec.shape)


class Upcasting:
    """A kernel for half precision, made of the one for float32."""

    def __init__(self, call: Call) -> None:
        specs = [_upcast_spec(x) if is_half(x) else x for x in call.operands]
        self._wide = Call(call.primitive, specs, call.attrs)
        self._upcasts = [_Cast(x, float32) if is_half(x) else None for x in call.operands]
        self._roundings = [
            _Cast(wide, spec.dtype) if is_half(spec) else None
            for wide, spec in zip(self._wide.results, call.results, strict=True)
        ]

    @property
    def kernels(self) -> list[Any]:
        """Those that it calls. Beyond that it only takes views."""
        casts = filter(None, (*self._upcasts, *self._roundings))
        return [self._wide.kernel, *(cast.kernel for cast in casts)]

    def __call__(self, *operands: Any) -> Any:
        kernel: Any = self._wide.kernel
        results = kernel(*map(_applied, self._upcasts, operands))
        if self._wide.single:
            return _applied(self._roundings[0], results)
        return tuple(map(_applied, self._roundings, results))


def _upcast_spec(spec: Spec) -> Spec:
    dense = spec.preserved(float32)
    pairs = zip(spec.strides, dense.strides, strict=True)
    return dense.restrided(spec.shape, [old and new for old, new in pairs])


def _applied(cast: _Cast | None, x: Any) -> Any:
    return x if cast is None else cast(x)


def _bind(call: Call) -> Kernel | None:
    return Upcasting(call) if any(map(is_half, call.operands)) else None


for _primitive in _PRIMITIVES:
    _primitive.register("upcast", _bind)
