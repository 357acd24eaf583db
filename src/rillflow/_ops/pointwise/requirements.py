"""Checks on data that run in a kernel, so that a composite need not read values in Python."""

from __future__ import annotations

from rillflow._core import folds, sbp
from rillflow._core.annotations import Spec, Tensor
from rillflow._core.dispatch.primitive import primitive


def _signatures(x: Spec, holds: Spec, *, message: str) -> list[sbp.Signature]:
    labels = sbp.labels(x.ndim)
    return sbp.signatures([labels, labels], labels)


@primitive(grad=(lambda g: g, None), sbp=_signatures, batch=folds.leading, jvp=lambda t: t[0])
def required_p(x: Spec, holds: Spec, *, message: str) -> Spec:
    return x.new()


def required(x: Tensor, holds: Tensor, message: str) -> Tensor:
    """A copy of `x`, or a RuntimeError unless all of `holds`, a mask of the same shape, is true.

    The first offending element goes in the message's `{}`. Go on with the copy, so that a graph
    keeps the check.
    """
    return required_p(x, holds, message=message)
