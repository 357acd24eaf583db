"""The precision of matrix products on a GPU."""

from typing import Any

from rillflow._core.checks import check_choice
from rillflow._core.dtype import DType, bfloat16, float16
from rillflow._core.modes import configure, settings


def _rounds_partial_sums(dtype: DType) -> Any:
    def allow(self: object, allowed: bool) -> None:
        others = settings.full_precision_sums - {dtype}
        configure(full_precision_sums=others if allowed else others | {dtype})

    return property(lambda self: dtype not in settings.full_precision_sums, allow)


class Matmul:
    """`backends.cuda.matmul`. `allow_fp16_accumulation` is a hint: sums are in float32."""

    __slots__ = ("allow_fp16_accumulation",)

    allow_fp16_reduced_precision_reduction = _rounds_partial_sums(float16)
    allow_bf16_reduced_precision_reduction = _rounds_partial_sums(bfloat16)

    def __init__(self) -> None:
        self.allow_fp16_accumulation = False

    @property
    def allow_tf32(self) -> bool:
        """Whether float32 products may round their operands to 10 bits of mantissa."""
        return settings.matmul_precision != "highest"

    @allow_tf32.setter
    def allow_tf32(self, allowed: bool) -> None:
        if bool(allowed) != self.allow_tf32:
            configure(matmul_precision="high" if allowed else "highest")

    @property
    def fp32_precision(self) -> str:
        """`allow_tf32`, as "tf32" or "ieee"."""
        return "tf32" if self.allow_tf32 else "ieee"

    @fp32_precision.setter
    def fp32_precision(self, precision: str) -> None:
        check_choice("fp32_precision", precision, ("none", "ieee", "tf32"))
        self.allow_tf32 = precision == "tf32"
