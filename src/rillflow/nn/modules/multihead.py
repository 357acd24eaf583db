"""Multi-head attention."""

from __future__ import annotations

from rillflow._core.annotations import DeviceLike, DType, Tensor
from rillflow._core.checks import as_int, check_positive
from rillflow._ops.nn.multihead import Mismatch
from rillflow.nn import functional as F
from rillflow.nn import init
from rillflow.nn.modules._layer import Layer
from rillflow.nn.modules.linear import Linear

__all__ = ["MultiheadAttention"]


class MultiheadAttention(Layer):
    """Attention in `num_heads` learned subspaces, whose results are joined and projected back.

    Inputs are (length, batch, features), or (batch, length, features) with `batch_first`, or have
    no batch. Keys and values have `kdim` and `vdim` features, by default `embed_dim`. `add_bias_kv`
    appends a learned key and value, and `add_zero_attn` a pair of zeros.

    >>> x = flow.randn(5, 2, 8)
    >>> result, weights = nn.MultiheadAttention(8, 4)(x, x, x)
    >>> result.shape, weights.shape
    (rillflow.Size([5, 2, 8]), rillflow.Size([2, 5, 5]))
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        for key, size in ("embed_dim", embed_dim), ("num_heads", num_heads):
            check_positive(f"{name}: {key}", as_int(f"{name}: {key}", size), ValueError)
        if embed_dim % num_heads:
            raise Mismatch(f"{name}: num_heads must divide embed_dim, {embed_dim}, got {num_heads}")
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = (embed_dim if size is None else size for size in (kdim, vdim))
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first
        self._qkv_same_embed_dim = packed = self.kdim == self.vdim == embed_dim
        for key, wanted, shape in [
            ("in_proj_weight", packed, (3 * embed_dim, embed_dim)),
            ("q_proj_weight", not packed, (embed_dim, embed_dim)),
            ("k_proj_weight", not packed, (embed_dim, self.kdim)),
            ("v_proj_weight", not packed, (embed_dim, self.vdim)),
            ("in_proj_bias", bias, (3 * embed_dim,)),
            ("bias_k", add_bias_kv, (1, 1, embed_dim)),
            ("bias_v", add_bias_kv, (1, 1, embed_dim)),
        ]:
            self._optional_parameter(key, wanted, shape, device, dtype)
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        weights = self.in_proj_weight, self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        for initialize, tensors in [
            (init.xavier_uniform_, weights),
            (init.zeros_, (self.in_proj_bias, self.out_proj.bias)),
            (init.xavier_normal_, (self.bias_k, self.bias_v)),
        ]:
            for tensor in tensors:
                if tensor is not None:
                    initialize(tensor)

    def extra_repr(self) -> str:
        return ""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The result, and with `need_weights` the weights: (batch, [head,] query, key).

        A boolean mask is true where attention is forbidden; a float one is added to the scores.
        `key_padding_mask` is (batch, key), and `attn_mask` ([batch * heads,] query, key).
        `is_causal` promises that `attn_mask` is the causal mask. Memory is linear in the lengths
        only without `need_weights`.
        """
        inputs = query, key, value
        swapped = self.batch_first and all(getattr(x, "ndim", 0) == 3 for x in inputs)
        is_self_attention = query is key is value
        if swapped:
            query, key, value = (x.transpose(0, 1) for x in inputs)
        result, weights = F.multi_head_attention_forward(
            query,
            None if is_self_attention else key,
            None if is_self_attention else value,
            self.embed_dim,
            self.num_heads,
            self.in_proj_weight,
            self.in_proj_bias,
            self.bias_k,
            self.bias_v,
            self.add_zero_attn,
            self.dropout,
            self.out_proj.weight,
            self.out_proj.bias,
            training=self.training,
            key_padding_mask=key_padding_mask,
            need_weights=need_weights,
            attn_mask=attn_mask,
            use_separate_proj_weight=not self._qkv_same_embed_dim,
            q_proj_weight=self.q_proj_weight,
            k_proj_weight=self.k_proj_weight,
            v_proj_weight=self.v_proj_weight,
            average_attn_weights=average_attn_weights,
            is_causal=is_causal,
        )
        if not swapped:
            return result, weights
        # Programs call `view` on the result of inference, which PyTorch makes contiguous.
        is_inference = is_self_attention and not (self.training or result.requires_grad)
        result = result.transpose(0, 1)
        return result.contiguous() if is_inference else result, weights
