"""The keywords that every operator takes: `out`, and NumPy's spellings of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from rillflow._core.checks import describe
from rillflow._core.dispatch import mutation
from rillflow._core.dispatch.errors import SYNONYMS, parameter_for
from rillflow._core.modes import modes
from rillflow._core.pytree import tree_leaves
from rillflow._core.tensor import Tensor

SPECIAL_KEYWORDS = frozenset({"out", *SYNONYMS})

_KEEP_DTYPE = """
    amax amin aminmax argmax argmin bucketize complex cummax cummin gather histc histogram index_add
    index_copy index_reduce index_select kthvalue masked_select mode msort multinomial nonzero polar
    scatter scatter_add scatter_reduce searchsorted sort take take_along_dim topk tril triu
"""
"""The operators that pick, place or count elements. They do not convert their result for `out`."""
_KEEP_APART = """
    cat column_stack dstack gather hstack index_select kthvalue masked_select stack take
    take_along_dim vstack
"""
"""Those whose `out` must not overlap an argument."""


def _check_out(name: str, source: Tensor, target: Tensor, arguments: Any) -> None:
    if target.dtype is not source.dtype and name in _KEEP_DTYPE.split():
        raise RuntimeError(f"out must have the result's dtype, {source.dtype}, got {target.dtype}")
    if name in _KEEP_APART.split():
        for x in tree_leaves(arguments):
            is_dense = isinstance(x, Tensor) and x._spec.is_dense and target._spec.is_dense
            if x is target or (is_dense and mutation.shares_memory(x, target)):
                raise RuntimeError("out must not share memory with an argument; clone that first")


def call_with_special_keywords(
    name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    kwargs = {parameter_for(function, key): value for key, value in kwargs.items()}
    out = kwargs.pop("out", None)
    if out is None:
        return function(*args, **kwargs)
    results = function(*args, **kwargs)
    several = isinstance(results, tuple)
    sources, targets = (results, out) if several else ((results,), (out,))
    if not isinstance(targets, list | tuple) or len(targets) != len(sources):
        raise TypeError(f"out must be a tuple of {len(sources)} tensors")
    for source, target in zip(sources, targets, strict=True):
        if not (isinstance(source, Tensor) and isinstance(target, Tensor)):
            raise TypeError(
                f"out must be a tensor, for a result that is one; got {describe(target)}"
            )
        if modes.grad and (source.requires_grad or target.requires_grad):
            raise RuntimeError("out= cannot record gradients; drop it, or use no_grad()")
        mutation.check_writable(target, source._spec.new(target.shape), recording=False)
        _check_out(name, source, target, (args, kwargs))
    for source, target in zip(sources, targets, strict=True):
        _check_out(name, source, target.resize_(source.shape), (args, kwargs))  # It may have grown.
        target.copy_(source)
    return type(results)(*targets) if hasattr(results, "_fields") else out
