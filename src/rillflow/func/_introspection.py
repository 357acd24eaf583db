"""What libraries ask about the running transformations, to choose steps that those can take.

Reverse mode is ordinary autograd here, so only `vmap` and forward mode count.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from rillflow._core.batching import out_of_batch
from rillflow._core.modes import modes
from rillflow._core.tensor import Tensor

TransformType = Enum("TransformType", "Torch Vmap Grad Jvp Functionalize")


@dataclass(frozen=True)
class _Running:
    kind: TransformType

    def key(self) -> TransformType:
        return self.kind


def are_transforms_active() -> bool:
    return bool(modes.batches or modes.levels)


def get_interpreter_stack() -> list[_Running] | None:
    """One entry for each running transformation, or None if there is none."""
    kinds = [TransformType.Vmap] * len(modes.batches) + [TransformType.Jvp] * len(modes.levels)
    return list(map(_Running, kinds)) or None


def is_batchedtensor(tensor: Tensor) -> bool:
    return bool(tensor._spec.axes)


def get_unwrapped(tensor: Tensor) -> Tensor:
    """The examples of the innermost `vmap` that a tensor varies in, along a new first dimension."""
    for batch in reversed(modes.batches):
        if batch.axis in tensor._spec.axes:
            return out_of_batch(tensor, batch)
    raise RuntimeError("get_unwrapped: the tensor must be batched by a vmap that is running")
