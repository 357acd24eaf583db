"""The limits of dtypes."""

from __future__ import annotations

import math

import numpy as np

from rillflow import _lazy
from rillflow._core.annotations import DType, Tensor
from rillflow._core.dispatch.operator import FLOW, METHOD, operator
from rillflow._core.dtype import Kind, as_dtype
from rillflow._core.modes import settings


class _Limits:
    def __repr__(self) -> str:
        shown = (
            f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}"
            for name, value in vars(self).items()
            if name != "bits"
        )
        return f"{type(self).__name__}({', '.join(shown)})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Limits) and vars(self) == vars(other)


class finfo(_Limits):
    """The limits of a floating-point dtype, by default the default one.

    >>> flow.finfo(flow.float16).max
    65504.0
    """

    def __init__(self, type: DType | None = None) -> None:
        dtype = as_dtype(settings.default_dtype if type is None else type).to_real()
        if not dtype.is_floating_point:
            raise TypeError(
                f"finfo: expected a floating-point dtype, got {dtype}; iinfo takes integers"
            )
        if dtype._in_numpy:
            limits = np.finfo(dtype._numpy)
        else:
            limits = _lazy.module("ml_dtypes").finfo(dtype._numpy)
        self.resolution = 10.0 ** -int(limits.nmant * math.log10(2))
        self.min, self.max, self.eps = float(limits.min), float(limits.max), float(limits.eps)
        self.smallest_normal = self.tiny = float(limits.smallest_normal)
        self.bits, self.dtype = limits.bits, dtype._name


class iinfo(_Limits):
    """The limits of an integer dtype.

    >>> flow.iinfo(flow.int8).min
    -128
    """

    def __init__(self, type: DType) -> None:
        dtype = as_dtype(type)
        if dtype._kind is not Kind.INTEGER:
            raise TypeError(f"iinfo: expected an integer dtype, got {dtype}; finfo takes floats")
        limits = np.iinfo(dtype._numpy)
        self.min, self.max, self.bits, self.dtype = limits.min, limits.max, limits.bits, dtype._name


@operator(FLOW | METHOD)
def is_signed(input: Tensor) -> bool:
    """Whether the elements can be negative."""
    return input._spec.dtype.is_signed
