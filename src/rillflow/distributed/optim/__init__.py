"""An optimizer for parameters that lie on several workers."""

from rillflow.distributed.optim.optimizer import DistributedOptimizer

__all__ = ["DistributedOptimizer"]
