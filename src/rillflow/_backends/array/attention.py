"""Attention, for a block of queries at a time against all the keys that they can see."""

from collections.abc import Iterator
from typing import Any

from rillflow._backends.array.reduction import highest
from rillflow._backends.array.registry import Array, Namespace, array_kernel
from rillflow._core.spec import Spec
from rillflow._ops.nn.attention import attention_backward_p, attention_p, dropout_terms, survives

_BLOCK = 64


def _score_blocks(
    xp: Namespace, q: Array, k: Array, mask: Array, causal: bool, scale: float
) -> Iterator[tuple[Any, Any, Array]]:
    """The index of each block's queries, the index of its keys, and their masked scores."""
    if mask is not None:
        mask = xp.broadcast_to(mask, (*mask.shape[:-2], q.shape[-2], k.shape[-2]))
    for first in range(0, q.shape[-2], _BLOCK):
        rows, columns = slice(first, first + _BLOCK), slice(first + _BLOCK if causal else None)
        queries, keys = ((..., span, slice(None)) for span in (rows, columns))
        scores = (q[queries] * scale) @ k[keys].swapaxes(-1, -2)
        if mask is not None:
            part = mask[..., rows, columns]
            scores += xp.where(part, 0.0, -xp.inf) if part.dtype == bool else part
        if causal:
            scores[..., ~xp.tri(*scores.shape[-2:], first, bool)] = -xp.inf
        yield queries, keys, scores


def _dropout_factors(xp: Namespace, seeds: Array, queries: Any, scores: Array, p: float) -> Array:
    if seeds is None:
        return 1
    lowest, factor = dropout_terms(p)
    kept = survives(seeds[queries], xp.arange(scores.shape[-1], dtype=xp.int32), lowest)
    return kept * scores.dtype.type(factor)


@array_kernel(attention_p)
def _attention(
    xp: Namespace,
    out: tuple[Spec, ...],
    q: Array,
    k: Array,
    v: Array,
    mask: Array,
    seeds: Array,
    *,
    causal: bool,
    scale: float,
    p: float,
    fused: bool,
) -> tuple[Array, ...]:
    result, log_sum_exp = (xp.empty(spec.shape, q.dtype) for spec in out)
    for queries, keys, scores in _score_blocks(xp, q, k, mask, causal, scale):
        peak = highest(xp, scores, -1, xp.finfo(q.dtype).min)
        powers = xp.exp(scores - peak)
        total = xp.maximum(powers.sum(-1, keepdims=True), 1)  # It is less only if no key is seen.
        powers *= _dropout_factors(xp, seeds, queries, scores, p)
        result[queries] = powers @ v[keys] / total
        log_sum_exp[queries] = xp.concatenate([peak, xp.log(total)], -1)
    return result, log_sum_exp


@array_kernel(attention_backward_p)
def _attention_backward(
    xp: Namespace,
    out: tuple[Spec, ...],
    g: Array,
    q: Array,
    k: Array,
    v: Array,
    mask: Array,
    seeds: Array,
    result: Array,
    log_sum_exp: Array,
    *,
    causal: bool,
    scale: float,
    p: float,
    fused: bool,
) -> tuple[Array, ...]:
    q_grad, k_grad, v_grad = (xp.zeros(spec.shape, q.dtype) for spec in out)
    for queries, keys, scores in _score_blocks(xp, q, k, mask, causal, scale):
        peak, rest = xp.split(log_sum_exp[queries], 2, -1)
        weights = xp.exp(scores - peak - rest)
        factors = _dropout_factors(xp, seeds, queries, scores, p)
        average = (g[queries] * result[queries]).sum(-1, keepdims=True)
        scores_grad = weights * (g[queries] @ v[keys].swapaxes(-1, -2) * factors - average) * scale
        q_grad[queries] = scores_grad @ k[keys]
        k_grad[keys] += scores_grad.swapaxes(-1, -2) @ q[queries]
        v_grad[keys] += (weights * factors).swapaxes(-1, -2) @ g[queries]
    return q_grad, k_grad, v_grad
