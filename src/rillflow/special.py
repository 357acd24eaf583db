"""Special functions."""

# `make stubs` writes their types.

from rillflow import _operators  # noqa: F401
from rillflow._core.dispatch import operator as _operator

globals().update(_operator.NAMESPACES[_operator.SPECIAL])
__all__ = sorted(_operator.NAMESPACES[_operator.SPECIAL])
