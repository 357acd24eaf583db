"""The keywords that every operator takes: `out`, and NumPy's spellings of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from rillflow._core.checks import describe
from rillflow._core.dispatch import mutation
from rillflow._core.dispatch.errors import SYNONYMS, parameter_for
from rillflow._core.modes import modes
from rillflow._core.tensor import Tensor

SPECIAL_KEYWORDS = frozenset({"out", *SYNONYMS})


def call_with_special_keywords(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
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
    for source, target in zip(sources, targets, strict=True):
        target.resize_(source.shape).copy_(source)
    return type(results)(*targets) if hasattr(results, "_fields") else out
