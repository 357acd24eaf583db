"""Operands that OneFlow converts and PyTorch refuses. Other dialects get them back as they are."""

from __future__ import annotations

from typing import Any

import numpy as np

from rillflow._core import dialect
from rillflow._core.dtype import Kind, bool_, int64
from rillflow._core.promotion import NUMBER_TYPES
from rillflow._core.tensor import Tensor


def as_mask(mask: Tensor) -> Tensor:
    """Whatever is not zero counts as true."""
    return (
        mask.to(bool_) if mask.dtype is not bool_ and dialect.current().converts_operands else mask
    )


def as_classes(numbers: Tensor) -> Tensor:
    """Class numbers may be of any integer dtype."""
    is_narrow = numbers.dtype is not int64 and numbers.dtype._kind is Kind.INTEGER
    return numbers.to(int64) if is_narrow and dialect.current().converts_operands else numbers


def array_beside(tensor: Tensor, value: Any) -> Any:
    """A NumPy array, as a tensor of another's dtype and device."""
    is_array = isinstance(value, np.ndarray) and dialect.current().converts_operands
    return tensor.new_tensor(value) if is_array else value


def truth(value: Any) -> Any:
    """An operand of a logical operator, which may be a number."""
    is_number = type(value) in NUMBER_TYPES and dialect.current().converts_operands
    return bool(value) if is_number else value.to(bool_)
