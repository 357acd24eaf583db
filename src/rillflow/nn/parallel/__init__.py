"""Training one model on several ranks' data."""

from rillflow.nn.parallel.data_parallel import DataParallel, data_parallel
from rillflow.nn.parallel.distributed import DistributedDataParallel

__all__ = ["DataParallel", "DistributedDataParallel", "data_parallel"]
