"""Linear algebra on batches of matrices."""

# `make stubs` writes their types.

from rillflow import _operators  # noqa: F401
from rillflow._core.dispatch import operator as _operator
from rillflow._ops.linalg.matrices import LinAlgError as LinAlgError

globals().update(_operator.NAMESPACES[_operator.LINALG])
__all__ = ["LinAlgError"]
__all__ += sorted(_operator.NAMESPACES[_operator.LINALG])
