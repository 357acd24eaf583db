"""The `tensorboard` library, which is imported at its first use, and the arrays that it takes."""

from __future__ import annotations

from typing import Any

import numpy as np

from rillflow import _extras, _lazy
from rillflow._core.checks import describe
from rillflow._core.tensor import Tensor


def module(name: str) -> Any:
    try:
        return _lazy.module(f"tensorboard.{name}")
    except ImportError as error:
        advice = _extras.advice("tensorboard")
        raise ImportError(f"TensorBoard's logs need its library; {advice}") from error


def messages(name: str) -> Any:
    """The classes of one of its protobuf files."""
    return module(f"compat.proto.{name}_pb2")


def as_array(name: str, value: Any) -> np.ndarray:
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        value = (value if value.dtype._in_numpy else value.float()).numpy()
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"{name} must be a tensor, an array or a number, not {describe(value)}")
    return array
