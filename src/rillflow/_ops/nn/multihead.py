"""Multi-head attention: the projections and masks around `scaled_dot_product_attention`."""

from __future__ import annotations

from collections.abc import Sequence

from rillflow._core.annotations import Shape, Tensor
from rillflow._core.batching import writable_with
from rillflow._core.checks import as_int, as_number, check_probability, check_rank, either
from rillflow._core.dispatch.operator import NN, operator
from rillflow._core.dtype import bool_, float32
from rillflow._ops.nn.attention import additive_mask, scaled_dot_product_attention
from rillflow._ops.nn.dropout import dropout
from rillflow._ops.nn.linear import linear
from rillflow._ops.shape.padding import pad
from rillflow._ops.shape.shaping import cat


class Mismatch(AssertionError, RuntimeError):
    """Arguments of attention that do not go together. Programs catch it as either type."""


def _check_shape(name: str, x: Tensor, *shapes: Shape) -> None:
    if x.shape not in shapes:
        raise Mismatch(f"{name} must have shape {either(shapes)}, got {x._spec.shape}")


def _check_inputs(query: Tensor, key: Tensor, value: Tensor, features: int, heads: int) -> None:
    if query.ndim not in (2, 3):
        raise Mismatch(f"query must have 2 or 3 dimensions, got shape {query._spec.shape}")
    _check_shape("query", query, (*query.shape[:-1], features))
    if heads <= 0 or features % heads:
        raise Mismatch(f"num_heads must be a positive divisor of {features}, got {heads}")
    if key.ndim != query.ndim or key.shape[1:-1] != query.shape[1:-1]:
        raise Mismatch(
            f"key must have the rank and batch size of query, whose shape is {query._spec.shape};"
            f" got shape {key._spec.shape}"
        )
    _check_shape("value", value, (*key.shape[:-1], *value.shape[-1:]))


def _projected(
    inputs: Sequence[Tensor],
    weights: Tensor | Sequence[Tensor | None],
    bias: Tensor | None,
    is_self_attention: bool,
) -> Sequence[Tensor]:
    """The queries, keys and values. A single weight holds those of all three."""
    features = inputs[0].shape[-1]
    if bias is not None:
        _check_shape("in_proj_bias", bias, (3 * features,))
    if isinstance(weights, Tensor):
        _check_shape("in_proj_weight", weights, (3 * features, features))
        if is_self_attention:
            return linear(inputs[0], weights, bias).chunk(3, -1)
        weights = weights.chunk(3)
    results, biases = [], [None] * 3 if bias is None else bias.chunk(3)
    for name, x, weight, part in zip("qkv", inputs, weights, biases, strict=True):
        if weight is None:
            raise Mismatch(f"the weight that projects {name} must be a tensor, got None")
        if weight.shape != (features, x.shape[-1]):
            raise Mismatch(
                f"a weight of shape {weight._spec.shape} cannot project {name} from"
                f" {x.shape[-1]} features to {features}"
            )
        results.append(linear(x, weight, part))
    return results


def _check_mask(name: str, mask: Tensor, like: Tensor, *shapes: Shape) -> None:
    _check_shape(name, mask, *shapes)
    if mask.dtype not in (bool_, float32, like.dtype):
        raise Mismatch(f"{name} must be boolean or {like.dtype}, got {mask.dtype}")


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    return additive_mask(mask, like) if mask.dtype is bool_ else mask


def _merged_mask(
    attn_mask: Tensor | None,
    padding: Tensor | None,
    q: Tensor,
    keys: int,
    batched: bool,
    causal: bool,
) -> Tensor | None:
    """Both masks as one that is added to scores of shape (batch, head, query, key).

    The kernel applies a `causal` mask by itself, so that may be a matrix made for any length.
    """
    batch, heads, queries, _ = q.shape
    if attn_mask is not None:
        matrix = attn_mask._spec.shape if causal and attn_mask.ndim == 2 else (queries, keys)
        _check_mask("attn_mask", attn_mask, q, matrix, (batch * heads, queries, keys))
        if causal:
            return None
        attn_mask = _additive(attn_mask, q)
        if attn_mask.ndim == 3:
            attn_mask = attn_mask.reshape(batch, heads, queries, keys)
    if padding is None:
        return attn_mask
    _check_mask("key_padding_mask", padding, q, (batch, keys) if batched else (keys,))
    padding = _additive(padding, q).reshape(batch, 1, 1, keys)
    return padding if attn_mask is None else attn_mask + padding


def _keys_or_values(
    name: str, x: Tensor, static: Tensor | None, learned: Tensor | None, add_zero: bool
) -> Tensor:
    """`x`, of shape (batch, head, position, feature), or else `static`, with positions added."""
    batch, heads, _, features = x.shape
    if static is not None:
        if learned is not None:
            raise Mismatch(f"static_{name} and bias_{name} cannot be given together")
        _check_shape(f"static_{name}", static, (batch * heads, *static.shape[1:2], features))
        x = static.reshape(batch, heads, static.shape[1], features)
    if learned is not None:
        _check_shape(f"bias_{name}", learned, (1, 1, heads * features)[-learned.ndim :])
        x = cat([x, learned.reshape(1, heads, 1, features).expand(batch, -1, -1, -1)], 2)
    return cat([x, x.new_zeros(batch, heads, 1, features)], 2) if add_zero else x


@operator(NN)
def multi_head_attention_forward(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """What `nn.MultiheadAttention` computes, on (length, batch, features) or unbatched inputs.

    `static_k` and `static_v`, of shape (batch * heads, length, features of a head), take the place
    of the projected keys and values. For self-attention, `key` and `value` may both be None, and
    then one product projects all three.
    """
    if is_self_attention := key is None and value is None:
        key = value = query
    if key is None or value is None:
        raise TypeError("key and value must both be tensors, or both be None")
    features = as_int("embed_dim_to_check", embed_dim_to_check)
    heads, batched = as_int("num_heads", num_heads), query.ndim == 3
    _check_inputs(query, key, value, features, heads)
    check_rank("out_proj_weight", out_proj_weight, 2)
    if (bias_k is None) != (bias_v is None):
        raise Mismatch("bias_k and bias_v must be given together")
    p = as_number("dropout_p", dropout_p) if training else 0.0
    check_probability("dropout_p", p)
    if is_causal and attn_mask is None:
        raise RuntimeError("is_causal only says that attn_mask is causal, so give that mask too")
    is_causal = is_causal and key_padding_mask is None and not need_weights

    separate = q_proj_weight, k_proj_weight, v_proj_weight
    weights = separate if use_separate_proj_weight or in_proj_weight is None else in_proj_weight
    batch, head_features = query.shape[1] if batched else 1, features // heads
    q, k, v = (
        x.view(x.shape[0], batch, heads, head_features).permute(1, 2, 0, 3)
        for x in _projected((query, key, value), weights, in_proj_bias, is_self_attention)
    )
    k = _keys_or_values("k", k, static_k, bias_k, add_zero_attn)
    v = _keys_or_values("v", v, static_v, bias_v, add_zero_attn)
    added = (bias_k is not None) + bool(add_zero_attn)
    mask = _merged_mask(attn_mask, key_padding_mask, q, k.shape[2] - added, batched, is_causal)
    if mask is not None and added:
        mask = pad(mask, (0, added))

    attention = None
    if need_weights:
        scores = (q * (head_features or 1) ** -0.5) @ k.mT
        attention = dropout(
            (scores if mask is None else writable_with(scores, mask).add_(mask)).softmax(-1), p
        )
        mixed = attention @ v
        attention = attention.mean(1) if average_attn_weights else attention
        attention = attention if batched else attention.squeeze(0)
    else:
        mixed = scaled_dot_product_attention(q, k, v, mask, p, is_causal)
    rows = mixed.permute(2, 0, 1, 3).reshape(query.shape)
    if out_proj_bias is not None:
        _check_shape("out_proj_bias", out_proj_bias, out_proj_weight._spec.shape[:1], (1,), ())
    return linear(rows, out_proj_weight, out_proj_bias), attention
