"""OneFlow's `data_format`: whether the channels are an image's second dimension or its last."""

from __future__ import annotations

from typing import Any

from rillflow._core.checks import check_choice
from rillflow._core.tensor import Tensor


def _is_last(data_format: str) -> bool:
    check_choice("data_format", data_format, ("channels_first", "channels_last"))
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
