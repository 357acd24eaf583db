"""Hints for `functional.linear_cross_entropy`."""

from __future__ import annotations

import re
from dataclasses import dataclass

from rillflow._core.annotations import DType
from rillflow._core.checks import check_choice, check_positive
from rillflow._core.dtype import bfloat16, float16, float32, float64

__all__ = ["LinearCrossEntropyOptions"]


@dataclass(frozen=True)
class LinearCrossEntropyOptions:
    """How PyTorch may cut a batch into chunks, so that it never holds all the logits.

    They are checked, and are hints that do nothing: rillflow computes the logits whole.
    """

    allow_retain_graph: bool = False
    batch_chunk_size: int | None = None
    chunking_method: str | None = "auto"
    acc_policy: str = "auto"
    acc_dtype: DType | None = None

    def __post_init__(self) -> None:
        name, method = type(self).__name__, self.chunking_method
        if self.batch_chunk_size is not None:
            check_positive(f"{name}: batch_chunk_size", self.batch_chunk_size, ValueError)
        if method is not None and not re.fullmatch(r"auto|aspect_ratio(:[1-9]\d*)?", str(method)):
            raise ValueError(
                f"{name}: chunking_method must be None, 'auto', 'aspect_ratio' or"
                f" 'aspect_ratio:N' with a positive N, got {method!r}"
            )
        policies = "auto", "accurate", "balanced", "compact"
        check_choice(f"{name}: acc_policy", self.acc_policy, policies)
        check_choice(
            f"{name}: acc_dtype", self.acc_dtype, (None, float16, bfloat16, float32, float64)
        )
