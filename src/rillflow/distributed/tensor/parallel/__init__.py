"""Tensor parallelism: layers whose weights are sharded. `docs/dtensor.md` is the guide."""

from rillflow.distributed.tensor.parallel.api import parallelize_module
from rillflow.distributed.tensor.parallel.loss import loss_parallel
from rillflow.distributed.tensor.parallel.style import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    PrepareModuleInputOutput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
)

__all__ = [
    "ColwiseParallel", "ParallelStyle", "PrepareModuleInput", "PrepareModuleInputOutput",
    "PrepareModuleOutput", "RowwiseParallel", "SequenceParallel", "loss_parallel",
    "parallelize_module",
]  # fmt: skip
