"""How a global tensor lies along one axis of its placement."""

import warnings

from rillflow._core.checks import as_int
from rillflow._core.sbp import Sbp as sbp
from rillflow._core.sbp import Split, Unsplit, _rebuild_sbp  # noqa: F401

__all__ = ["broadcast", "partial_sum", "sbp", "split"]

broadcast: sbp = Unsplit.BROADCAST
"""Every rank holds all of the tensor."""

partial_sum: sbp = Unsplit.PARTIAL_SUM
"""Every rank holds a term of the global shape. The tensor is their sum."""


def split(dim: int | None = None, *, axis: int | None = None) -> sbp:
    """Every rank holds a slice along `dim`. The first ranks take what does not divide evenly.

    >>> flow.sbp.split(1)
    rillflow.sbp.split(dim=1)
    """
    if axis is not None and dim is None:
        warnings.warn("split: axis is the old name of dim", DeprecationWarning, stacklevel=2)
        dim = axis
    if (dim := as_int("split: dim", dim)) < 0:
        raise ValueError(f"split: dim must not be negative, got {dim}")
    return Split(dim)
