"""OneFlow's `data_format`: whether the channels are an image's second dimension or its last."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from rillflow._core import dialect
from rillflow._core.checks import check_choice, check_rank
from rillflow._core.tensor import Tensor
from rillflow._ops.nn.sliding import with_batch

FORMATS = "channels_first", "channels_last"


def _is_last(data_format: str) -> bool:
    check_choice("data_format", data_format, FORMATS)
    return data_format == "channels_last"


def channels_first(x: Any, data_format: str) -> Any:
    """A batch or a convolution's weight, as the operators take it."""
    return x.movedim(-1, 1) if _is_last(data_format) and isinstance(x, Tensor) else x


def in_format(result: Any, data_format: str) -> Any:
    """An operator's result or results, with the channels where the caller has them."""
    if not _is_last(data_format):
        return result
    if isinstance(result, tuple):
        return tuple(in_format(part, data_format) for part in result)
    return result.movedim(1, -1).contiguous()


def with_batch_first(
    input: Tensor, rank: int, data_format: str
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """`with_batch`, which also moves the channels to their usual place, and back."""
    if not _is_last(data_format):
        return with_batch(input, rank)
    check_rank("an input with its channels last", input, rank + 2)
    return channels_first(input, data_format), lambda result: in_format(result, data_format)


def default_format() -> str:
    """What a new layer for 2-d images takes."""
    is_last = os.environ.get("ONEFLOW_ENABLE_NHWC") == "1" and dialect.current().has_oneflow_forms
    return "channels_last" if is_last else "channels_first"
