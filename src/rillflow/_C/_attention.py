"""OneFlow's fused kernels for attention, as composites."""

from __future__ import annotations

import math
from typing import Any

from rillflow import _operators as flow
from rillflow._C._registry import low_level
from rillflow._core.annotations import Number, Tensor
from rillflow._core.checks import check_choice, check_min_rank, check_positive, check_rank
from rillflow._core.dtype import bool_
from rillflow._ops.random.generator import Generator
from rillflow.nn import functional as F


@low_level
def fused_self_attention(
    hidden_states: Tensor, head_size: int = 8, alpha: float = 1.0
) -> tuple[Tensor, Tensor]:
    """`alpha * query @ key.mT` and the values, each (batch, heads, length, ...).

    The input is (length, batch, features), with each head's query, key and value side by side.
    """
    check_rank("hidden_states", hidden_states, 3)
    check_positive("head_size", head_size)
    heads = hidden_states.unflatten(2, (-1, 3 * head_size)).permute(1, 2, 0, 3)
    query, key, value = heads.chunk(3, -1)
    return flow.matmul(query, key, transpose_b=True, alpha=alpha), value.contiguous()


@low_level
def fused_scale_tril(
    x: Tensor, diagonal: int = 0, fill_value: Number = 0, scale: Number = 1
) -> Tensor:
    """`scale * x` up to a diagonal of its matrices, and `fill_value` above."""
    check_min_rank("x", x, 2)
    kept = x.new_ones((), dtype=bool_).expand(x.shape[-2:]).tril(diagonal)
    return (x * scale).to(x.dtype).masked_fill(~kept, fill_value)


@low_level
def fused_scale_mask_softmax(
    x: Tensor, mask: Tensor, *, fill_value: float = 0.0, scale: float = 1.0
) -> Tensor:
    """The softmax of `scale * x`, with `fill_value` where the mask is zero."""
    return (x._upcast() * scale).masked_fill(mask == 0, fill_value).softmax(-1).to(x.dtype)


@low_level
def fused_scale_mask_softmax_dropout(
    x: Tensor,
    mask: Tensor,
    *,
    fill_value: float = 0.0,
    scale: float = 1.0,
    p: float = 0.5,
    training: bool = True,
    generator: Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """`fused_scale_mask_softmax`, after dropout and before it."""
    weights = fused_scale_mask_softmax(x, mask, fill_value=fill_value, scale=scale)
    return F.dropout(weights, p, training, generator=generator), weights


@low_level
def fused_bias_add_scale_mask_softmax_dropout(
    x: Tensor, bias: Tensor, mask: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    """`fused_scale_mask_softmax_dropout` of `x + bias`."""
    return fused_scale_mask_softmax_dropout(x + bias, mask, **options)


@low_level
def fused_scale_tril_softmax_mask_scale(
    a: Tensor,
    *,
    p: float = 0.5,
    diagonal: int,
    tril_scale_value: float,
    tril_fill_value: float = 0.0,
    generator: Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """The softmax of `fused_scale_tril`, after dropout and before it."""
    scores = fused_scale_tril(a._upcast(), diagonal, tril_fill_value, tril_scale_value)
    weights = scores.softmax(-1).to(a.dtype)
    return F.dropout(weights, p, generator=generator), weights


@low_level
def fused_scale_mask_bias_softmax(
    x: Tensor,
    mask: Tensor,
    bias: Tensor | None = None,
    scale: float = 0.35355,
    inplace: bool = False,
) -> Tensor:
    """The softmax of `scale * x + mask + bias`."""
    scores = x * scale + mask
    weights = (scores if bias is None else scores + bias).softmax(-1)
    return x.copy_(weights) if inplace else weights


# B is the batch, M the position, H the head and K a head's feature. Brackets join dimensions, and
# a digit counts the operands that one tensor holds for each head.
_LAYOUTS = "BHMK", "BMHK", "MBHK", "BM(HK)", "MB(HK)", "BM(H2K)", "MB(H2K)", "BM(H3K)", "MB(H3K)"
_MASKS = "none", "causal_from_top_left", "causal_from_bottom_right"


def _heads(name: str, x: Tensor, layout: str | None, size: int | None, part: int) -> Tensor:
    """An operand in the layout BHMK. `part` counts from the last of those that `x` holds."""
    check_choice(f"{name}_layout", layout, _LAYOUTS)
    assert layout is not None
    check_rank(name, x, 3 if "(" in layout else 4)
    if "(" in layout:
        if size is None:
            raise RuntimeError(f"the layout {layout} needs query_head_size")
        parts = int(layout[4]) if layout[4].isdigit() else 1
        x, layout = x.unflatten(2, (-1, parts, size))[..., max(part, -parts), :], f"{layout[:2]}HK"
    return x.permute([layout.index(letter) for letter in "BHMK"])


@low_level
def fused_multi_head_attention_inference_v2(
    *,
    query: Tensor,
    query_layout: str,
    query_head_size: int | None = None,
    key: Tensor | None = None,
    key_layout: str | None = None,
    value: Tensor | None = None,
    value_layout: str | None = None,
    attn_bias: Tensor | None = None,
    output_layout: str = "BM(HK)",
    scale: float | None = None,
    causal: bool | None = None,
    attn_mask_type: str | None = None,
    causal_diagonal_offset: int = 0,
) -> Tensor:
    """Attention, in named layouts. A missing key or value is in the tensor before it.

    OneFlow's layouts for sequences of different lengths are refused.
    """
    if causal is not None and attn_mask_type is not None:
        raise RuntimeError("give causal or attn_mask_type, not both")
    check_choice("attn_mask_type", mask := attn_mask_type or _MASKS[bool(causal)], _MASKS)
    check_choice("output_layout", output_layout, ("BM(HK)", "MB(HK)"))
    key, key_layout = (query, query_layout) if key is None else (key, key_layout)
    value, value_layout = (key, key_layout) if value is None else (value, value_layout)
    q = _heads("query", query, query_layout, query_head_size, -3)
    k = _heads("key", key, key_layout, q.shape[3], -2)
    size = value.shape[-1] // q.shape[1] if value_layout in ("BM(HK)", "MB(HK)") else q.shape[3]
    v = _heads("value", value, value_layout, size, -1)
    if mask != "none":
        lengths = q.shape[2], k.shape[2]
        diagonal = causal_diagonal_offset + (lengths[1] - lengths[0]) * (mask == _MASKS[2])
        seen = q.new_ones((), dtype=bool_).expand(lengths).tril(diagonal)
        attn_bias = seen if attn_bias is None else attn_bias.where(seen, -math.inf)
    result = F.scaled_dot_product_attention(q, k, v, attn_bias, scale=scale)
    return result.permute(["BHMK".index(letter) for letter in f"{output_layout[:2]}HK"]).flatten(2)


@low_level
def fused_multi_head_attention_inference(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    num_heads: int,
    causal: bool = False,
    query_hidden_slice_start: int = 0,
    query_hidden_slice_end: int = -1,
    key_hidden_slice_start: int = 0,
    key_hidden_slice_end: int = -1,
    value_hidden_slice_start: int = 0,
    value_hidden_slice_end: int = -1,
    attn_bias: Tensor | None = None,
    causal_diagonal_offset: int = 0,
) -> Tensor:
    """Attention of (batch, length, features) operands, in a slice of their features."""

    def heads(x: Tensor, start: int, end: int) -> Tensor:
        return x[..., start : None if end == -1 else end].unflatten(-1, (num_heads, -1))

    return fused_multi_head_attention_inference_v2(
        query=heads(query, query_hidden_slice_start, query_hidden_slice_end),
        key=heads(key, key_hidden_slice_start, key_hidden_slice_end),
        value=heads(value, value_hidden_slice_start, value_hidden_slice_end),
        query_layout="BMHK",
        key_layout="BMHK",
        value_layout="BMHK",
        attn_bias=attn_bias,
        causal=causal,
        causal_diagonal_offset=causal_diagonal_offset,
    )
