"""Half precision on the float32 kernels: operands are widened first, and results rounded once."""

from __future__ import annotations

from typing import Any

import numpy as np

from rillflow._backends.cpu.bfloat16_products import bind_bfloat16_product
from rillflow._backends.cpu.elements import is_supported
from rillflow._backends.cpu.elementwise import evaluate, identity
from rillflow._backends.cpu.registry import FLOAT32, largest_tensor, suits
from rillflow._core.dispatch.call import Call, Kernel
from rillflow._core.dtype import float32, from_numpy_dtype
from rillflow._ops.linalg import matmul
from rillflow._ops.nn import attention, convolution, pooling, resampling, row_norms

_PRIMITIVES = (
    attention.attention_p, attention.attention_backward_p,
    convolution.conv_p, convolution.conv_input_grad_p, convolution.conv_weight_grad_p,
    matmul.matmul_p, pooling.max_pool_p, pooling.unpool_p, resampling.resample_p,
    row_norms.group_norm_p, row_norms.group_norm_backward_p,
    row_norms.row_norm_backward_p,
)  # fmt: skip


def _as_dtype(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if x.dtype == dtype or not (is_supported(x.dtype) and is_supported(dtype)):
        return x.astype(dtype, copy=False)
    return evaluate(identity, [x], x.shape, tuple(range(x.ndim)), dtypes=(dtype,))[0]


def widened(x: Any) -> Any:
    """A half-precision array, which must not be empty, as float32. Anything else as it is."""
    is_half = isinstance(x, np.ndarray) and from_numpy_dtype(x.dtype)._is_half
    return _as_dtype(x, FLOAT32) if is_half else x


def _bind(call: Call) -> Kernel | None:
    if not (call.operands[0].dtype._is_half and suits(call, largest_tensor(call))):
        return None
    specs = [x.preserved(float32) if x and x.dtype._is_half else x for x in call.operands]
    in_float32 = Call(call.primitive, specs, call.attrs).kernel
    assert in_float32 is not None

    def kernel(*operands: Any) -> Any:
        results = in_float32(*map(widened, operands))
        pairs = zip([results] if call.single else results, call.results, strict=True)
        rounded = [_as_dtype(np.asarray(x), spec.dtype._numpy) for x, spec in pairs]
        return rounded[0] if call.single else rounded

    return kernel


for _primitive in _PRIMITIVES:
    _primitive.register("cpu", _bind)
matmul.matmul_p.register("cpu", bind_bfloat16_product)
