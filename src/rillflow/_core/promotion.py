"""The dtype that mixed operands compute in."""

import functools
from collections.abc import Iterable

from rillflow._core.device import CPU
from rillflow._core.dtype import DType, Kind, bool_, int64, promote_types
from rillflow._core.modes import settings
from rillflow._core.sizes import SymFloat, SymInt
from rillflow._core.spec import Spec
from rillflow._core.symbolic import SymbolicScalar

NUMBER_TYPES = (bool, int, float, complex, SymbolicScalar, SymInt, SymFloat)


def number_dtype(python_type: type) -> DType:
    """The dtype that a Python number takes when nothing else decides."""
    if issubclass(python_type, (int, SymInt)):
        return bool_ if python_type is bool else int64
    default = settings.default_dtype
    is_real = issubclass(python_type, (float, SymbolicScalar, SymFloat))
    return default if is_real else default.to_complex()


def number_spec(python_type: type) -> Spec:
    spec = Spec((), number_dtype(python_type), CPU, ())
    spec.is_number = True
    return spec


def common_dtype(operands: Iterable[Spec]) -> DType:
    """Promote in three tiers: tensors, 0-d tensors, Python numbers.

    A lower tier matters only where it brings a wider kind, so `half_tensor * 0.5` stays half.
    """
    tiers: list[list[DType]] = [[], [], []]
    for operand in operands:
        tiers[2 if operand.is_number else 0 if operand.ndim else 1].append(operand.dtype)
    strongest, *weaker = (functools.reduce(promote_types, tier) for tier in tiers if tier)
    for dtype in weaker:
        if dtype._kind > strongest._kind:
            strongest = strongest.to_complex() if strongest.is_floating_point else dtype
    return strongest


def inexact(dtype: DType) -> DType:
    """The dtype itself, or the default float for booleans and integers."""
    return dtype if dtype._kind >= Kind.FLOAT else settings.default_dtype
