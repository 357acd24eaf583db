"""The Transformer of "Attention Is All You Need", and its parts.

Masks are as for `MultiheadAttention`. An `is_causal` argument is a speed hint: it promises that
the mask beside it is the causal one.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any, ClassVar

from rillflow._core.annotations import DeviceLike, DType, Tensor
from rillflow._core.checks import check_choice, describe
from rillflow._core.dtype import bool_
from rillflow._core.modes import is_grad_enabled
from rillflow._ops.creation.factories import full
from rillflow.nn import functional as F
from rillflow.nn import init
from rillflow.nn.modules._layer import checked_depth
from rillflow.nn.modules.activation import GELU, ReLU
from rillflow.nn.modules.container import ModuleList
from rillflow.nn.modules.dropout import Dropout
from rillflow.nn.modules.linear import Linear
from rillflow.nn.modules.module import Module
from rillflow.nn.modules.multihead import MultiheadAttention
from rillflow.nn.modules.normalization import LayerNorm

__all__ = [
    "Transformer", "TransformerDecoder", "TransformerDecoderLayer", "TransformerEncoder",
    "TransformerEncoderLayer",
]  # fmt: skip

_Activation = str | Callable[[Tensor], Tensor]
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": F.relu, "gelu": F.gelu}


class _TransformerLayer(Module):
    """Attention blocks and then a feed-forward block, each with a residual path and a norm."""

    _attentions: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: _Activation = F.relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        if isinstance(activation, str):
            check_choice(f"{self._get_name()}: activation", activation, _ACTIVATIONS, RuntimeError)
            activation = _ACTIVATIONS[activation]
        shared: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        for name in self._attentions:
            layer = MultiheadAttention(d_model, nhead, dropout, batch_first=batch_first, **shared)
            self.add_module(name, layer)
        self.linear1 = Linear(d_model, dim_feedforward, **shared)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, **shared)
        blocks = range(1, len(self._attentions) + 2)
        for block in blocks:
            self.add_module(f"norm{block}", LayerNorm(d_model, layer_norm_eps, **shared))
        for block in blocks:
            self.add_module(f"dropout{block}", Dropout(dropout))
        self.norm_first, self.activation = norm_first, activation

    def _residual(
        self, x: Tensor, norm: Module, block: Callable[..., Tensor], *rest: Any
    ) -> Tensor:
        return x + block(norm(x), *rest) if self.norm_first else norm(x + block(x, *rest))

    # Programs override `_sa_block`, `_mha_block` and `_ff_block`, so these have PyTorch's names.

    def _sa_block(
        self,
        x: Tensor,
        attn_mask: Tensor | None,
        key_padding_mask: Tensor | None,
        is_causal: bool = False,
    ) -> Tensor:
        return self.dropout1(_attend(self.self_attn, x, x, attn_mask, key_padding_mask, is_causal))

    def _ff_block(self, x: Tensor) -> Tensor:
        dropout = getattr(self, f"dropout{len(self._attentions) + 1}")
        return dropout(self.linear2(self.dropout(self.activation(self.linear1(x)))))


def _attend(
    layer: Module,
    x: Tensor,
    source: Tensor,
    mask: Tensor | None,
    padding: Tensor | None,
    hint: bool,
) -> Tensor:
    masks = {"attn_mask": mask, "key_padding_mask": padding, "is_causal": hint}
    return layer(x, source, source, need_weights=False, **masks)[0]


class TransformerEncoderLayer(_TransformerLayer):
    """Self-attention, then a feed-forward network of width `dim_feedforward`.

    Each is normalised after its residual sum, or with `norm_first` at its input.

    >>> nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)(flow.randn(3, 5, 8)).shape
    rillflow.Size([3, 5, 8])
    """

    _attentions = ("self_attn",)

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        masks = src_mask, src_key_padding_mask, is_causal
        x = self._residual(src, self.norm1, self._sa_block, *masks)
        return self._residual(x, self.norm2, self._ff_block)


class TransformerDecoderLayer(_TransformerLayer):
    """Self-attention, attention to an encoder's `memory`, then a feed-forward network."""

    _attentions = ("self_attn", "multihead_attn")

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        tgt_masks = tgt_mask, tgt_key_padding_mask, tgt_is_causal
        memory_masks = memory_mask, memory_key_padding_mask, memory_is_causal
        x = self._residual(tgt, self.norm1, self._sa_block, *tgt_masks)
        x = self._residual(x, self.norm2, self._mha_block, memory, *memory_masks)
        return self._residual(x, self.norm3, self._ff_block)

    def _mha_block(
        self,
        x: Tensor,
        mem: Tensor,
        attn_mask: Tensor | None,
        key_padding_mask: Tensor | None,
        is_causal: bool = False,
    ) -> Tensor:
        mixed = _attend(self.multihead_attn, x, mem, attn_mask, key_padding_mask, is_causal)
        return self.dropout2(mixed)


def _get_clones(module: Module, N: int) -> ModuleList:
    """Deep copies of a module, in a `ModuleList`. Programs import this by PyTorch's name."""
    return ModuleList(copy.deepcopy(module) for _ in range(N))


class _Stack(Module):
    """Copies of one layer, which all start with its parameters, and a last norm."""

    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        super().__init__()
        name = self._get_name()
        if not isinstance(layer, Module):
            raise TypeError(f"{name}: the layer must be a Module, not {describe(layer)}")
        self.num_layers = checked_depth(name, num_layers, fewest=0)
        self.layers = _get_clones(layer, num_layers)
        self.norm = norm

    def _through_layers(self, x: Tensor, *memory: Tensor, **masks: Any) -> Tensor:
        if not self.layers:
            raise IndexError(f"{self._get_name()}: there must be a layer to run, but there is none")
        for layer in self.layers:
            x = layer(x, *memory, **masks)
        return x


def _is_plain(layer: Module) -> bool:
    """Whether this is the kind of layer for which PyTorch skips padding."""
    return (
        isinstance(layer, TransformerEncoderLayer)
        and not layer.norm_first
        and (layer.activation in _ACTIVATIONS.values() or isinstance(layer.activation, ReLU | GELU))
        and layer.self_attn.batch_first
        and layer.self_attn.in_proj_bias is not None
        and layer.self_attn.num_heads % 2 == 0
    )


class TransformerEncoder(_Stack):
    """`num_layers` copies of an encoder layer, and then `norm`.

    With `enable_nested_tensor`, inference gives zeros (before `norm`) at padded positions in the
    cases where PyTorch does. `mask_check` limits that to batches padded only at their ends.
    """

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)
        self.enable_nested_tensor, self.mask_check = enable_nested_tensor, mask_check
        self.use_nested_tensor = enable_nested_tensor and _is_plain(encoder_layer)

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        x = self._through_layers(
            src, src_mask=mask, is_causal=bool(is_causal), src_key_padding_mask=src_key_padding_mask
        )
        if mask is None and src_key_padding_mask is not None and self._zeroes_padding(src):
            x = x.masked_fill(self._padded(src_key_padding_mask).unsqueeze(-1), 0.0)
        return x if self.norm is None else self.norm(x)

    def _zeroes_padding(self, src: Tensor) -> bool:
        first = self.layers[0]
        if not self.use_nested_tensor or first.training or src.ndim != 3:
            return False
        return not (is_grad_enabled() and any(x.requires_grad for x in (src, *first.parameters())))

    def _padded(self, mask: Tensor) -> Tensor:
        padded = mask if mask.dtype is bool_ else mask == -math.inf
        return padded & (padded[:, 1:] >= padded[:, :-1]).all() if self.mask_check else padded


class TransformerDecoder(_Stack):
    """`num_layers` copies of a decoder layer, and then `norm`."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        x = self._through_layers(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=bool(tgt_is_causal),
            memory_is_causal=memory_is_causal,
        )
        return x if self.norm is None else self.norm(x)


class Transformer(Module):
    """An encoder for a source sequence, and a decoder that attends to it from a target sequence.

    >>> model = nn.Transformer(8, 2, 1, 1, dim_feedforward=16)
    >>> causal = model.generate_square_subsequent_mask(4)
    >>> model(flow.randn(6, 3, 8), flow.randn(4, 3, 8), tgt_mask=causal).shape
    rillflow.Size([4, 3, 8])
    """

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: _Activation = F.relu,
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()

        def build(
            stack: Callable[..., Module], kind: type[_TransformerLayer], depth: int
        ) -> Module:
            layer = kind(
                d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps, batch_first,
                norm_first, bias, device, dtype,
            )  # fmt: skip
            return stack(
                layer, depth, LayerNorm(d_model, layer_norm_eps, True, bias, device, dtype)
            )

        if custom_encoder is None:
            custom_encoder = build(TransformerEncoder, TransformerEncoderLayer, num_encoder_layers)
        if custom_decoder is None:
            custom_decoder = build(TransformerDecoder, TransformerDecoderLayer, num_decoder_layers)
        self.encoder, self.decoder = custom_encoder, custom_decoder
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for parameter in self.parameters():
            if parameter.ndim > 1:
                init.xavier_uniform_(parameter)

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Tensor | None = None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        self._check_inputs(src, tgt)
        memory = self.encoder(
            src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal
        )
        return self.decoder(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal,
        )

    def _check_inputs(self, src: Tensor, tgt: Tensor) -> None:
        name, batch = self._get_name(), 0 if self.batch_first else 1
        for key, x in ("src", src), ("tgt", tgt):
            if not isinstance(x, Tensor):
                raise TypeError(f"{name}: {key} must be a tensor, not {describe(x)}")
            if x.shape[-1:] != (self.d_model,):
                raise RuntimeError(
                    f"{name}: {key} must end in {self.d_model} features, got shape {tuple(x.shape)}"
                )
        if src.ndim == tgt.ndim == 3 and src.shape[batch] != tgt.shape[batch]:
            raise RuntimeError(
                f"{name}: src and tgt must have one batch size, got {src.shape[batch]} and"
                f" {tgt.shape[batch]}"
            )

    @staticmethod
    def generate_square_subsequent_mask(
        sz: int, device: DeviceLike | None = None, dtype: DType | None = None
    ) -> Tensor:
        """The causal mask: zeros, with minus infinity above the diagonal."""
        return full((sz, sz), -math.inf, device=device, dtype=dtype).triu(1)
