"""Global tensors: placements, shardings and resharding. Their handler is in `_transforms`."""

from rillflow._distributed import conversion

__all__ = ["conversion"]
