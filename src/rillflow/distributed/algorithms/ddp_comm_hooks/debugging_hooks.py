"""A hook for measuring what communication costs."""

from rillflow._comm.futures import Future
from rillflow._core.annotations import Tensor
from rillflow.distributed import GradBucket

__all__ = ["noop_hook"]


def noop_hook(_: object, bucket: GradBucket) -> Future[Tensor]:
    """Leave each rank its own gradients."""
    future: Future[Tensor] = Future()
    future.set_result(bucket.buffer())
    return future
