"""Hooks that average the gradients, as they are or in half precision. Their state is a group."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rillflow._comm.futures import Future
from rillflow._comm.process_group import ProcessGroup, resolved
from rillflow._core.annotations import DType, Tensor
from rillflow._core.dtype import bfloat16, float16
from rillflow.distributed import GradBucket, all_reduce

__all__ = [
    "allreduce_hook", "bf16_compress_hook", "bf16_compress_wrapper", "fp16_compress_hook",
    "fp16_compress_wrapper",
]  # fmt: skip

_Hook = Callable[[Any, GradBucket], Future[Tensor]]


def _allreduce_fut(process_group: ProcessGroup | None, tensor: Tensor) -> Future[Tensor]:
    """Dividing first keeps a sum in half precision from overflowing."""
    group = resolved(process_group)
    if (work := all_reduce(tensor.div_(group.size()), group=group, async_op=True)) is None:
        raise ValueError(f"a hook's group must include this rank, got {group}")
    return work.get_future().then(lambda done: done.value()[0])


def allreduce_hook(process_group: ProcessGroup | None, bucket: GradBucket) -> Future[Tensor]:
    """Average the gradients over a group, or over all ranks, as is done without a hook."""
    return _allreduce_fut(process_group, bucket.buffer())


def _compressed(hook: _Hook, dtype: DType, state: Any, bucket: GradBucket) -> Future[Tensor]:
    def restore(done: Future[Any]) -> Tensor:
        value = done.value()
        return buffer.copy_(value[0] if isinstance(value, list) else value)

    bucket.set_buffer((buffer := bucket.buffer()).to(dtype))
    return hook(state, bucket).then(restore)


def fp16_compress_hook(process_group: ProcessGroup | None, bucket: GradBucket) -> Future[Tensor]:
    """Average the gradients, which travel as float16."""
    return _compressed(allreduce_hook, float16, process_group, bucket)


def bf16_compress_hook(process_group: ProcessGroup | None, bucket: GradBucket) -> Future[Tensor]:
    """Average the gradients, which travel as bfloat16."""
    return _compressed(allreduce_hook, bfloat16, process_group, bucket)


def fp16_compress_wrapper(hook: _Hook) -> _Hook:
    """A hook that runs another on the gradients as float16."""
    return lambda state, bucket: _compressed(hook, float16, state, bucket)


def bf16_compress_wrapper(hook: _Hook) -> _Hook:
    """A hook that runs another on the gradients as bfloat16."""
    return lambda state, bucket: _compressed(hook, bfloat16, state, bucket)
