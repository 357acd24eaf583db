"""Scaled dot-product attention, in memory linear in the lengths of its sequences.

The matrix of weights is never whole. The forward pass keeps each query's log-sum-exp, from which
the backward pass gets any block of weights back. It is kept as two terms, the largest score and
the rest: with a mask of -1e30, one float would have no digits left for the rest.

Dropout's mask is never whole either. Each query draws one random seed, and a hash of that seed and
a key's position decides that weight, alike in both passes.

In half precision on a GPU, a call is `fused` unless the program's switches forbid that. Its result
is then in half precision too, and cuDNN may compute it. cuDNN makes another mask of the seeds,
which only a call of the same shapes can repeat. So fused dropout is neither sharded nor batched,
and has no second derivative.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rillflow._core import folds, sbp
from rillflow._core.annotations import Device, Shape, Spec, Tensor
from rillflow._core.batching import writable_with
from rillflow._core.checks import (
    FLOATING,
    OutOfRange,
    as_number,
    check_dtype,
    check_kind,
    check_min_rank,
    check_probability,
    check_same_dtype,
)
from rillflow._core.dispatch.operator import NN, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.dtype import bool_, computing_dtype, float32, int32, int64
from rillflow._core.gpu_switches import gpu_switches
from rillflow._core.modes import modes
from rillflow._core.spec import MemoryFormat, broadcast_shapes, stride_order
from rillflow._ops.creation.factories import arange
from rillflow._ops.nn.dropout import dropout, masked_scale_p
from rillflow._ops.random.draws import philox_draw, twisted
from rillflow._ops.random.generator import twisting
from rillflow._ops.shape.shaping import cat
from rillflow._ops.shape.views import detached_view

_QUERIES_PER_MASK_BLOCK = 128

# As int32: the golden ratio, and the multipliers of MurmurHash3's finalizer.
_SPREAD, _FIRST_MIX, _SECOND_MIX = (n - 2**32 for n in (0x9E3779B9, 0x85EBCA6B, 0xC2B2AE35))


def dropout_terms(p: float) -> tuple[int, float]:
    """The lowest hash that survives, and the factor for the weights that do."""
    return min(round(p * 2**32), 2**32 - 1) - 2**31, 1 / (1 - p) if p < 1 else 0.0


def survives(seed: Any, key: Any, lowest: Any) -> Any:
    """Whether dropout keeps a weight, for int32 tensors, arrays or a kernel's vectors."""
    x = seed ^ key * _SPREAD
    x = (x ^ x >> 16 & 0xFFFF) * _FIRST_MIX
    return (x ^ x >> 13 & 0x7FFFF) * _SECOND_MIX >= lowest


def _dropper(seeds: Tensor | None, k: Tensor, p: float) -> Callable[[Tensor], Tensor]:
    """Dropout for matrices of the weights' shape."""
    if seeds is None:
        return lambda x: x
    lowest, factor = dropout_terms(p)
    kept = survives(seeds, arange(k.shape[-2], dtype=int32, device=k.device), lowest)
    return lambda x: masked_scale_p(kept, x, factor)


def additive_mask(hidden: Tensor, like: Tensor) -> Tensor:
    """Minus infinity where a boolean mask is true and zero elsewhere, in another tensor's dtype."""
    return hidden.new_zeros(hidden.shape, dtype=like.dtype).masked_fill_(hidden, -math.inf)


def _bias(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, first: int = 0) -> Tensor | None:
    """What is added to the scores of the queries `q`, the first of which has position `first`."""
    if mask is not None and mask.dtype is bool_:
        mask = additive_mask(~mask, q)
    if not causal:
        return mask
    positions = arange(first, first + q.shape[-2], device=q.device).unsqueeze(1)
    future = arange(k.shape[-2], device=q.device) > positions
    return additive_mask(future, q) if mask is None else mask.masked_fill(future, -math.inf)


def _weights(
    q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float, first: int = 0
) -> Tensor:
    """The whole matrix of weights. A query that may see no key has only zeros."""
    scores, bias = (q * scale) @ k.mT, _bias(q, k, mask, causal, first)
    if bias is None:
        return scores.softmax(-1)
    scores = writable_with(scores, bias)
    if mask is None:  # Causality alone leaves every query the first key.
        return scores.add_(bias).softmax(-1)
    blind = (bias == -math.inf).all(-1, keepdim=True)
    return scores.add_(bias.masked_fill(blind, 0.0)).softmax(-1).masked_fill(blind, 0.0)


def _scores_grad(weights_grad: Tensor, weights: Tensor) -> Tensor:
    weighted = weights * weights_grad
    return weighted - weights * weighted.sum(-1, keepdim=True)


def _decomposed_backward(
    g: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    seeds: Tensor | None,
    *saved: Tensor,
    causal: bool,
    scale: float,
    p: float,
    fused: bool,
) -> tuple[Tensor, ...]:
    if fused and p:
        raise RuntimeError(
            "scaled_dot_product_attention: the gradient of fused dropout cannot be differentiated"
            " or batched; call it under sdpa_kernel(SDPBackend.MATH)"
        )
    dtype, (g, q, k, v) = q.dtype, (x._upcast() for x in (g, q, k, v))
    weights, drop = _weights(q, k, mask, causal, scale), _dropper(seeds, k, p)
    scores_grad = _scores_grad(drop(g @ v.mT), weights) * scale
    return tuple(x.to(dtype) for x in (scores_grad @ k, scores_grad.mT @ q, drop(weights).mT @ g))


def _labels(
    q: Spec, k: Spec, v: Spec, mask: Spec | None, seeds: Spec | None, *, causal: bool, **attrs: Any
) -> list[sbp.Labels]:
    """The dimension labels of the forward pass's operands, for its signatures."""
    queries = sbp.labels(q.ndim - 1, [q.ndim - 2] if causal else [])
    sizes = () if mask is None else zip(queries, mask.shape, q.shape, strict=False)
    masks = [label if n == size else None for label, n, size in sizes]
    return [queries, queries[:-1], queries[:-1], masks, queries if seeds else ()]


def _has_opaque_mask(attrs: dict[str, Any]) -> bool:
    return bool(attrs["fused"] and attrs["p"])


def _fold(call: folds.Examples) -> folds.Fold | None:
    return None if _has_opaque_mask(call.attrs) else folds.leading(call)


def _backward_signatures(g: Spec, *operands: Spec, **attrs: Any) -> list[sbp.Signature]:
    if _has_opaque_mask(attrs):
        return []
    queries, keys, *_ = labels = _labels(*operands[:-2], **attrs)
    return sbp.signatures([queries, *labels, queries, queries], queries, keys, keys, linear=[(0,)])


def _laid_like(q: Spec, features: int) -> Spec:
    """A row for each query, in the queries' order, so that heads join up again with no copy."""
    order = range(q.ndim - 1) if q.is_expanded else stride_order(q.strides[:-1])
    return q.new((*q.shape[:-1], features), order=(*order, q.ndim - 1))


@primitive(decompose=_decomposed_backward, sbp=_backward_signatures, batch=_fold)
def attention_backward_p(
    g: Spec,
    q: Spec,
    k: Spec,
    v: Spec,
    mask: Spec | None,
    seeds: Spec | None,
    result: Spec,
    log_sum_exp: Spec,
    *,
    causal: bool,
    scale: float,
    p: float,
    fused: bool,
) -> tuple[Spec, ...]:
    """The gradients for `q`, `k` and `v`."""
    if fused:
        return tuple(_laid_like(x, x.shape[-1]) for x in (q, k, v))
    return _laid_like(q, q.shape[-1]), k.new(), v.new()


def _mask_grad(
    g: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    seeds: Tensor | None,
    *,
    causal: bool,
    scale: float,
    p: float,
) -> Tensor:
    """The mask's gradient, by blocks of queries, since it may be far smaller than the scores."""
    g, q, k, v = (x._upcast() for x in (g, q, k, v))
    shared_by_queries = mask.shape[-2] == 1

    def blocks() -> Iterator[Tensor]:
        for first in range(0, q.shape[-2], _QUERIES_PER_MASK_BLOCK):
            rows = ..., slice(first, first + _QUERIES_PER_MASK_BLOCK), slice(None)
            part = mask if shared_by_queries else mask[rows]
            weights = _weights(q[rows], k, part, causal, scale, first)
            drop = _dropper(None if seeds is None else seeds[rows], k, p)
            yield _scores_grad(drop(g[rows] @ v.mT), weights).sum_to_size(part.shape)

    return functools.reduce(Tensor.add, blocks()) if shared_by_queries else cat([*blocks()], -2)


def _grad(
    grads: Sequence[Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    seeds: Tensor | None,
    out: Sequence[Tensor],
    needs: Sequence[bool],
    causal: bool,
    scale: float,
    p: float,
    fused: bool,
) -> tuple[Tensor | None, ...]:
    # Only this rule reads the log-sum-exp, and never in a recorded computation.
    operands = grads[0], q, k, v, mask, seeds
    inputs = attention_backward_p(*operands, *out, causal=causal, scale=scale, p=p, fused=fused)
    mask_grad = _mask_grad(*operands, causal=causal, scale=scale, p=p) if needs[3] else None
    return *inputs, mask_grad, None


def _signatures(*operands: Spec, **attrs: Any) -> list[sbp.Signature]:
    if _has_opaque_mask(attrs):
        return []
    labels = _labels(*operands, **attrs)
    return sbp.signatures(labels, labels[0], labels[0])


@primitive(grad=_grad, sbp=_signatures, batch=_fold)
def attention_p(
    q: Spec,
    k: Spec,
    v: Spec,
    mask: Spec | None,
    seeds: Spec | None,
    *,
    causal: bool,
    scale: float,
    p: float,
    fused: bool,
) -> tuple[Spec, ...]:
    """The result, and the two terms of each query's log-sum-exp.

    Both are in at least single precision, but for a `fused` result. The gradient subtracts the
    result from the values, and loses digits to a rounded one where the values share an offset.

    The operands have one rank and are not empty. Only the mask's sizes may broadcast. If `p`
    is not zero, `seeds` has a row of one int32 for each query.
    """
    dtype, result = computing_dtype(q.dtype), _laid_like(q, v.shape[-1])
    return result if fused else result.preserved(dtype), q.new((*q.shape[:-1], 2), dtype)


def _heads_in_groups(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
    """Views with heads as (group, member), in which keys and values broadcast over the members."""
    heads = query.shape[-3]
    for name, x in ("key", key), ("value", value):
        if not x.shape[-3] or heads % x.shape[-3]:
            raise RuntimeError(f"{name}'s heads must divide query's {heads}, got {x.shape[-3]}")
    groups = math.lcm(key.shape[-3], value.shape[-3])
    key, value = (
        x if x.shape[-3] == groups else x.repeat_interleave(groups // x.shape[-3], -3)
        for x in (key, value)
    )
    return query.unflatten(-3, (groups, heads // groups)), key.unsqueeze(-3), value.unsqueeze(-3)


def _checked_mask(mask: Tensor, query: Tensor, scores: Shape) -> Tensor:
    """The mask with the scores' rank: boolean, or at least as precise as the query."""
    check_dtype("attn_mask", mask, *dict.fromkeys([bool_, float32, query.dtype]))
    shape = (1,) * (len(scores) - mask.ndim) + mask._spec.shape
    if len(shape) > len(scores) or any(n not in (1, m) for n, m in zip(shape, scores, strict=True)):
        raise RuntimeError(
            f"attn_mask must broadcast to the scores' shape, {scores}, got {mask._spec.shape}"
        )
    return (mask.to(computing_dtype(query.dtype)) if mask.dtype is float32 else mask).view(shape)


def _check_operands(query: Tensor, key: Tensor, value: Tensor, rank: int) -> None:
    for name, x in ("query", query), ("key", key), ("value", value):
        check_min_rank(name, x, rank)
    check_same_dtype(query=query, key=key, value=value)
    check_kind("query", query.dtype, FLOATING)
    if key.shape[-1] != query.shape[-1]:
        raise RuntimeError(f"key must have query's {query.shape[-1]} features, got {key.shape[-1]}")
    if value.shape[-2] != key.shape[-2]:
        raise RuntimeError(f"value must have key's length, {key.shape[-2]}, got {value.shape[-2]}")


@operator(NN)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`softmax(query @ key.mT * scale + attn_mask) @ value`, for (..., length, features) operands.

    A boolean mask is true where a query may see a key, and `is_causal` hides the keys past a
    query's own position. A query that sees no key gives zeros. `scale` defaults to one over the
    root of the features. With `enable_gqa`, several heads of queries (dimension -3) share each head
    of keys and values. Dropout applies to the weights whenever `dropout_p` is not zero.
    Memory is linear in the lengths, backward too. On a GPU, half precision takes fused kernels,
    which `nn.attention.sdpa_kernel` can forbid.

    >>> x, values = flow.ones(3, 4), flow.tensor([[2.0], [4.0], [9.0]])
    >>> F.scaled_dot_product_attention(x, x, values, is_causal=True).flatten()
    tensor([2., 3., 5.])
    """
    _check_operands(query, key, value, rank=3 if enable_gqa else 2)
    check_probability("dropout_p", p := as_number("dropout_p", dropout_p))
    scale = (query.shape[-1] or 1) ** -0.5 if scale is None else float(as_number("scale", scale))
    q, k, v, mask = query, key, value, attn_mask
    grouped = enable_gqa and not q.shape[-3] == k.shape[-3] == v.shape[-3]
    if grouped:
        q, k, v = _heads_in_groups(q, k, v)
    # Programs rely on PyTorch's treating this form apart: it takes both kinds of mask at once, and
    # its result lies like the query. Any other result is contiguous, and free to be written to.
    standard = query.ndim == key.ndim == value.ndim == 4 and query.shape[-1] == value.shape[-1]
    if mask is not None:
        if mask.ndim < 2 and query.ndim == key.ndim == value.ndim == 4:
            raise OutOfRange(
                "attn_mask must have 2 or more dimensions for operands of 4, got shape"
                f" {mask._spec.shape}"
            )
        if is_causal and not standard:
            raise RuntimeError(
                "attn_mask and is_causal go together only for operands of 4 dimensions and equally"
                " many features"
            )
        batch = broadcast_shapes(q._spec.shape[:-2], k._spec.shape[:-2])
        batch = (*batch[:-2], query.shape[-3]) if grouped else batch
        mask = _checked_mask(mask, query, (*batch, q.shape[-2], k.shape[-2]))
        if grouped:
            mask = mask.unflatten(-3, (1, 1) if mask.shape[-3] == 1 else q.shape[-4:-2])
    result = _attend(q, k, v, mask, float(p), bool(is_causal), scale)
    result = detached_view(result.flatten(-4, -3)) if grouped else result
    if standard and not (mask is not None and mask.requires_grad):
        return result.to(query.dtype)
    return result.to(query.dtype, copy=True, memory_format=MemoryFormat.contiguous_format)


def _dropout_seeds(shape: Shape, keys: int, p: float, device: Device) -> Tensor:
    """A seed for each query. A Mersenne Twister advances as in PyTorch: two words per weight."""
    if p == 1 or not (source := twisting(None, device)):
        return philox_draw(shape, int64, device, None).to(int32)
    return twisted(source, shape, int64, None, "seeds", keys).to(int32)


def _is_fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, seeds: Tensor | None) -> bool:
    if not (q.dtype._is_half and q.device.type == "cuda"):
        return False
    if seeds is not None:
        kinds = {x._spec.kind for x in (q, k, v, mask, seeds) if x is not None}
        if kinds & {"batched", "dual", "global"} or (mask is not None and mask.requires_grad):
            return False
    tracer: Any = modes.tracer
    if tracer is not None and tracer.kind == "recorded":
        return tracer.assume(gpu_switches.fuses_attention)
    return gpu_switches.fuses_attention()


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, p: float, causal: bool, scale: float
) -> Tensor:
    if not (q.numel() and k.numel() and v.numel()):
        return dropout(_weights(q, k, mask, causal, scale), p) @ v
    batch = broadcast_shapes(*(x._spec.shape[:-2] for x in (q, k, v)))
    q, k, v = (x if x.shape[:-2] == batch else x.expand(*batch, -1, -1) for x in (q, k, v))
    if mask is not None and mask.ndim < q.ndim:
        mask = mask.view(*[1] * (q.ndim - mask.ndim), *mask.shape)
    seeds = _dropout_seeds((*batch, q.shape[-2], 1), k.shape[-2], p, q.device) if p else None
    fused = _is_fused(q, k, v, mask, seeds)
    return attention_p(q, k, v, mask, seeds, causal=causal, scale=scale, p=p, fused=fused)[0]
