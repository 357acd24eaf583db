"""Softmax and its logarithm."""

from __future__ import annotations

from collections.abc import Sequence

from rillflow._core.annotations import DType, Spec, Tensor
from rillflow._core.batching import writable_with_draws
from rillflow._core.callers import warn
from rillflow._core.checks import FLOATING, as_int, canonical_dim, check_kind
from rillflow._core.dispatch import autocast
from rillflow._core.dispatch.operator import FLOW, METHOD, NN, SPECIAL, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.dtype import as_dtype, float32
from rillflow._core.oneflow_forms import oneflow_form
from rillflow._ops.nn.retyping import Retyped
from rillflow._ops.pointwise.definition import as_real
from rillflow._ops.random.generator import twisting
from rillflow._ops.reduce.cumulative import along_signatures
from rillflow._ops.shape.views import detached_view


def _decomposed_backward(g: Tensor, y: Tensor, *, dim: int, log: bool) -> Tensor:
    return (
        g - y.exp() * g.sum(dim, keepdim=True) if log else y * (g - (g * y).sum(dim, keepdim=True))
    )


@primitive(decompose=_decomposed_backward, sbp=along_signatures)
def softmax_backward_p(g: Spec, y: Spec, *, dim: int, log: bool) -> Spec:
    return y.new()


def _decomposed(x: Tensor, *, dim: int, log: bool) -> Tensor:
    logarithms = x - x.logsumexp(dim, keepdim=True)
    return logarithms if log else logarithms.exp()


def _jvp(t: Sequence[Tensor], out: Tensor, dim: int, log: bool) -> Tensor:
    if log:
        return t[0] - (t[0] * out.exp()).sum(dim, keepdim=True)
    return softmax_backward_p(t[0], out, dim=dim, log=False)  # The Jacobian is symmetric.


@primitive(
    grad=(lambda g, out, dim, log: softmax_backward_p(g, out, dim=dim, log=log),),
    decompose=_decomposed,
    sbp=along_signatures,
    jvp=_jvp,
)
def softmax_p(x: Spec, *, dim: int, log: bool) -> Spec:
    check_kind("input", x.dtype, FLOATING)
    return x.new()


softmax_backward_as = Retyped(softmax_backward_p)
softmax_as = Retyped(
    softmax_p,
    (
        lambda g, out, x_spec, dim, log: softmax_backward_as(
            g, out, dtype=x_spec.dtype, dim=dim, log=log
        ),
    ),
)


def _softmax(
    input: Tensor, dim: int | None, dtype: DType | None, log: bool, negated: bool = False
) -> Tensor:
    x, own = autocast.unwrapped(input)
    x, goal = -x if negated else x, own if dtype is None else as_dtype(dtype)
    if dtype is not None and not (goal is float32 and x.dtype._is_half):
        x = x.to(goal)
    dim = int(x.ndim not in (0, 1, 3)) if dim is None else canonical_dim(dim, x.ndim)
    if x.ndim:
        return softmax_as(x, dtype=goal, dim=dim, log=log)
    return detached_view(softmax_as(x.unsqueeze(0), dtype=goal, dim=0, log=log).squeeze(0))


@operator(FLOW | METHOD | SPECIAL)
@autocast.widens
def softmax(input: Tensor, dim: int | None = None, dtype: DType | None = None) -> Tensor:
    """Exponentials, scaled to sum to one along a dimension.

    >>> flow.zeros(4).softmax(0)
    tensor([0.2500, 0.2500, 0.2500, 0.2500])
    """
    return _softmax(input, dim, dtype, log=False)


@operator(FLOW | METHOD | SPECIAL)
@autocast.widens
def log_softmax(input: Tensor, dim: int | None = None, dtype: DType | None = None) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    return _softmax(input, dim, dtype, log=True)


def _functional(name: str, summary: str, *, log: bool = False, negated: bool = False) -> None:
    def function(
        input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None
    ) -> Tensor:
        as_int("_stacklevel", _stacklevel)  # A dtype in this position must not pass unnoticed.
        return _softmax(input, dim, dtype, log, negated)

    function.__doc__ = f"""{summary}

    Without `dim`, it is 0 for inputs of 1 or 3 dimensions, and else 1. PyTorch warns of that at
    `_stacklevel`; here there is no warning.
    """
    operator(NN, name=name)(autocast.widens(function))


_functional("softmax", "Exponentials, scaled to sum to one along a dimension.")
_functional("log_softmax", "The logarithm of `softmax`, without its underflow.", log=True)
_functional("softmin", "`softmax` of the negated input.", negated=True)


@operator(NN)
@oneflow_form("tau", "dim hard", {"x": "logits"})
def gumbel_softmax(
    logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1
) -> Tensor:
    """A differentiable sample of a category: `softmax` of noisy logits at the temperature `tau`.

    With `hard`, the result is one-hot but has the soft sample's gradient. The noise is always
    finite, so `eps` has nothing to do, and other values than its default give a warning.
    """
    check_kind("logits", logits.dtype, FLOATING)
    if eps != 1e-10:
        warn("gumbel_softmax: eps has no effect")
    x = logits._upcast()
    waits = writable_with_draws(x.new_empty(x.shape))
    if twisting(None, x.device):
        waits = waits.exponential_().clamp_min(2.0**-64)
    else:
        waits = -waits.uniform_().clamp_min(2.0**-64).log()
    soft = _softmax((x - waits.log()) / as_real("tau", tau), dim, None, log=False)
    if not hard:
        return soft.to(logits.dtype)
    one_hot = soft.new_zeros(soft.shape).scatter(dim, soft.argmax(dim, keepdim=True), 1.0)
    return (one_hot + (soft - soft.detach())).to(logits.dtype)
