"""Operators on sparse tensors, and their exchange with SciPy."""

# `make stubs` writes their types.

from rillflow import _operators  # noqa: F401
from rillflow._core.dispatch import operator as _operator
from rillflow._ops.sparse.construction import (
    check_sparse_tensor_invariants as check_sparse_tensor_invariants,
)
from rillflow._tensor.sparse import LEGACY_TYPES as _LEGACY_TYPES

globals().update(_operator.NAMESPACES[_operator.SPARSE] | _LEGACY_TYPES)
__all__ = ["check_sparse_tensor_invariants"]
__all__ += sorted(_operator.NAMESPACES[_operator.SPARSE])
