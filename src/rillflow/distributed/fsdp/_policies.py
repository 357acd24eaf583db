"""The settings of `fully_shard`."""

from __future__ import annotations

from dataclasses import dataclass

from rillflow._core.annotations import DType


@dataclass(frozen=True)
class MixedPrecisionPolicy:
    """The dtypes in which a sharded module works. The shards, and so the optimizer, keep theirs.

    Parameters are gathered and used in `param_dtype`, to which `cast_forward_inputs` converts the
    floating-point inputs too. Gradients are added up in `reduce_dtype`, by default `param_dtype`.
    Floating-point outputs become `output_dtype`.
    """

    param_dtype: DType | None = None
    reduce_dtype: DType | None = None
    output_dtype: DType | None = None
    cast_forward_inputs: bool = True


@dataclass
class OffloadPolicy:
    """Shards stay on the device that computes."""


@dataclass
class CPUOffloadPolicy(OffloadPolicy):
    """Shards and their gradients stay in main memory. `pin_memory` is only a hint."""

    pin_memory: bool = True
