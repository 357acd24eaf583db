"""Primitives whose result has another dtype than their first operand, for back ends that fuse them.

They spare autocast a float32 copy of a tensor in half precision, and its gradient likewise.
"""

from __future__ import annotations

from typing import Any

from rillflow._core.annotations import DType, Spec, Tensor
from rillflow._core.autograd.vjp import GradRules
from rillflow._core.dispatch.primitive import Primitive


class Retyped:
    """Calls a primitive in at least single precision, and gives its result in some `dtype`."""

    def __init__(self, plain: Primitive[Tensor], grad: GradRules | None = None) -> None:
        def infer(*operands: Spec, dtype: DType, **attrs: Any) -> Spec:
            return plain.infer(*operands, **attrs).preserved(dtype)

        self._plain = plain
        self.primitive: Primitive[Tensor] = Primitive(
            f"{plain.name}_as",
            plain.operand_names,
            infer,
            lambda *operands, **attrs: [],
            grad,
            decompose=self._in_steps,
        )

    def _in_steps(self, first: Tensor, *others: Any, dtype: DType, **attrs: Any) -> Tensor:
        return self._plain(first._upcast(), *others, **attrs).to(dtype)

    def __call__(self, first: Tensor, *others: Any, dtype: DType, **attrs: Any) -> Tensor:
        if dtype is first._spec.dtype:
            return self._plain(first, *others, **attrs)
        is_fused = first._spec.numel and self.primitive.is_fused(first, *others)
        return (self.primitive if is_fused else self._in_steps)(
            first, *others, dtype=dtype, **attrs
        )
