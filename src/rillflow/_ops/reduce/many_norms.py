"""The norms of many tensors as one call, which a GPU makes in a few launches."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rillflow._core.annotations import Spec, Tensor
from rillflow._core.dispatch.foreach import share_a_gpu
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.dtype import computing_dtype
from rillflow._ops.shape.shaping import stack


@primitive(
    decompose=lambda *tensors, order: stack([x._upcast().norm(order) for x in tensors]),
    sbp=lambda *tensors, order: [],
)
def norms_p(*tensors: Spec, order: float) -> Spec:
    """Each one's norm of order 1, 2 or infinity. Only a GPU has a kernel."""
    return tensors[0].new((len(tensors),), computing_dtype(tensors[0].dtype))


def norms_at_once(tensors: Sequence[Tensor], order: object) -> Tensor | None:
    """A vector of the norms, in at least single precision, if `norms_p` serves the tensors."""
    if not (order in (1, 2, math.inf) and share_a_gpu(tensors) and norms_p.is_fused(tensors[0])):
        return None
    dtype = tensors[0]._spec.dtype
    is_alike = all(x.dtype is dtype and x.numel for x in {x._spec for x in tensors})
    return norms_p(*tensors, order=order) if is_alike and dtype.is_floating_point else None
