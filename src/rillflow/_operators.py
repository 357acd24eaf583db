"""The operators that appear at the top level. `make stubs` writes their types."""

from rillflow import _backends, _distributed, _ops, _tensor, _transforms  # noqa: F401
from rillflow._core.dispatch.operator import FLOW, NAMESPACES, name_publicly

name_publicly()
globals().update(NAMESPACES[FLOW])
__all__ = sorted(NAMESPACES[FLOW])
