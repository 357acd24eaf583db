"""The Swin Transformer (Liu et al., 2021). Between its layers, channels come last."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rillflow import _operators as flow
from rillflow import fx, nn
from rillflow._core import dialect
from rillflow._core.tensor import Tensor
from rillflow.nn import functional as F
from rillflow.vision.models._builders import Builder, builder
from rillflow.vision.models._perceptron import perceptron
from rillflow.vision.models._weights import Weights, WeightsEnum

__all__ = [
    "SwinTransformer", "Swin_B_Weights", "Swin_S_Weights", "Swin_T_Weights", "swin_b", "swin_s",
    "swin_t",
]  # fmt: skip

Norm = Callable[[int], nn.Module]

_APART = -100.0  # The score that keeps two tokens from attending to each other.


class _Permute(nn.Module):
    def __init__(self, *dims: int) -> None:
        super().__init__()
        self.dims = dims

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(self.dims)


class _StochasticDepth(nn.Module):
    """Dropout of whole samples."""

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or not self.p:
            return x
        return x * F.dropout(flow.ones_like(x[:, :1, :1, :1]), self.p)


@fx.wrap
def _padded(x: Tensor, height: int, width: int) -> Tensor:
    """Pad to multiples of a height and a width."""
    below, beside = -x.shape[1] % height, -x.shape[2] % width
    return F.pad(x, (0, 0, 0, beside, 0, below)) if below or beside else x


def _shift_mask(size: Sequence[int], window: Sequence[int], shift: Sequence[int]) -> np.ndarray:
    """Each window's attention mask, which separates tokens that only the cyclic shift joined."""
    down, across = (np.arange(n) >= n - step for n, step in zip(size, shift, strict=True))
    grid = (2 * down[:, None] + across).reshape(-1, window[0], size[1] // window[1], window[1])
    regions = grid.swapaxes(1, 2).reshape(-1, 1, window[0] * window[1])
    return np.where(regions[..., None] == regions[..., None, :], 0, _APART)


class ShiftedWindowAttention(nn.Module):
    """Attention within windows, with a learnt bias for each offset between two tokens."""

    def __init__(
        self,
        dim: int,
        window_size: Sequence[int],
        shift_size: Sequence[int],
        num_heads: int,
        qkv_bias: bool = True,
        proj_bias: bool = True,
        attention_dropout: float = 0.0,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if len(window_size) != 2 or len(shift_size) != 2 or dim % num_heads:
            raise ValueError(
                "ShiftedWindowAttention: window_size and shift_size must be pairs, and num_heads"
                f" must divide {dim}; got {window_size}, {shift_size} and {num_heads}"
            )
        self.window_size, self.shift_size, self.num_heads = window_size, shift_size, num_heads
        self.attention_dropout, self.dropout = attention_dropout, dropout
        self.qkv, self.proj = nn.Linear(dim, 3 * dim, qkv_bias), nn.Linear(dim, dim, proj_bias)
        tall, wide = (2 * side - 1 for side in window_size)
        table = nn.init.trunc_normal_(flow.empty(tall * wide, num_heads), std=0.02)
        self.relative_position_bias_table = nn.Parameter(table)
        rows, columns = np.indices(window_size).reshape(2, -1)
        places = rows * wide + columns
        offsets = places[:, None] - places + places[-1]
        self.register_buffer("relative_position_index", flow.tensor(offsets.ravel()))

    def _attend(self, windows: Tensor, seams: np.ndarray | None) -> Any:
        """(batch, windows, tokens, channels), to the same shape."""
        tokens = windows.shape[2]
        bias = self.relative_position_bias_table[self.relative_position_index]
        bias = bias.view(tokens, tokens, -1).permute(2, 0, 1)
        bias = bias if seams is None else bias + bias.new_tensor(seams)
        heads = self.qkv(windows).unflatten(3, (3, self.num_heads, -1)).permute(3, 0, 1, 4, 2, 5)
        queries, keys, values = heads.unbind()
        scores = (queries * queries.shape[-1] ** -0.5) @ keys.transpose(-2, -1) + bias
        mixed = F.dropout(scores.softmax(-1), self.attention_dropout, self.training) @ values
        return F.dropout(self.proj(mixed.transpose(2, 3).flatten(3)), self.dropout, self.training)

    def forward(self, x: Tensor) -> Tensor:
        return shifted_window_attention(self, x)

    def _in_windows(self, x: Tensor) -> Tensor:
        (_, height, width, _), (tall, wide) = x.shape, self.window_size
        x = _padded(x, tall, wide)
        size, seams = x.shape[1:3], None
        shift = [self.shift_size[i] * (self.window_size[i] < size[i]) for i in (0, 1)]
        if any(shift):
            x, seams = (
                x.roll((-shift[0], -shift[1]), (1, 2)),
                _shift_mask(size, self.window_size, shift),
            )
        grid = x.unflatten(2, (-1, wide)).unflatten(1, (-1, tall)).transpose(2, 3)
        mixed = self._attend(grid.flatten(3, 4).flatten(1, 2), seams)
        x = mixed.reshape(grid.shape).transpose(2, 3).reshape(x.shape)
        return (x.roll(shift, (1, 2)) if any(shift) else x)[:, :height, :width]


@fx.wrap
def shifted_window_attention(layer: ShiftedWindowAttention, x: Tensor) -> Tensor:
    """The layer's result. Its steps depend on the size, so a trace has them as one node."""
    return layer._in_windows(x)


class SwinTransformerBlock(nn.Module):
    """Attention in windows and then a perceptron, each after a norm and added to its input."""

    def __init__(
        self,
        dim: int,
        num_heads: int,
        window_size: Sequence[int],
        shift_size: Sequence[int],
        mlp_ratio: float = 4.0,
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        stochastic_depth_prob: float = 0.0,
        norm_layer: Norm = nn.LayerNorm,
    ) -> None:
        super().__init__()
        self.norm1 = norm_layer(dim)
        self.attn = ShiftedWindowAttention(
            dim, window_size, shift_size, num_heads, True, True, attention_dropout, dropout
        )
        self.stochastic_depth, self.norm2 = _StochasticDepth(stochastic_depth_prob), norm_layer(dim)
        self.mlp = perceptron(dim, int(dim * mlp_ratio), dropout)
        if dialect.current().draws_as_pytorch:  # The model draws these again, as torchvision's.
            for layer in self.mlp[::3]:
                nn.init.xavier_uniform_(layer.weight)
                nn.init.normal_(layer.bias, std=1e-6)

    def forward(self, x: Tensor) -> Any:
        x = x + self.stochastic_depth(self.attn(self.norm1(x)))
        return x + self.stochastic_depth(self.mlp(self.norm2(x)))


class PatchMerging(nn.Module):
    """Makes one token, with twice the channels, of each square of four."""

    def __init__(self, dim: int, norm_layer: Norm = nn.LayerNorm) -> None:
        super().__init__()
        self.reduction, self.norm = nn.Linear(4 * dim, 2 * dim, bias=False), norm_layer(4 * dim)

    def forward(self, x: Tensor) -> Any:
        squares = _padded(x, 2, 2).unflatten(2, (-1, 2)).unflatten(1, (-1, 2))
        return self.reduction(self.norm(squares.permute(0, 1, 3, 4, 2, 5).flatten(3)))


class SwinTransformer(nn.Module):
    """Stages of `depths` blocks, in which every other block shifts its windows by half."""

    def __init__(
        self,
        patch_size: Sequence[int],
        embed_dim: int,
        depths: Sequence[int],
        num_heads: Sequence[int],
        window_size: Sequence[int],
        mlp_ratio: float = 4.0,
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        stochastic_depth_prob: float = 0.1,
        num_classes: int = 1000,
        norm_layer: Norm | None = None,
    ) -> None:
        super().__init__()
        if not depths or len(depths) != len(num_heads):
            raise ValueError(
                f"SwinTransformer: each stage needs its depths and num_heads, got {depths} and"
                f" {num_heads}"
            )
        norm, patch, width = norm_layer or nn.LayerNorm, tuple(patch_size), embed_dim
        stem = nn.Conv2d(3, width, patch, patch), _Permute(0, 2, 3, 1), norm(width)
        self.features, self.num_classes = nn.Sequential(nn.Sequential(*stem)), num_classes
        drops = iter(np.linspace(0, stochastic_depth_prob, sum(depths)).tolist())
        for stage, (depth, heads) in enumerate(zip(depths, num_heads, strict=True)):
            if stage:
                self.features.append(PatchMerging(width, norm))
                width *= 2
            self.features.append(blocks := nn.Sequential())
            for number in range(depth):
                shift = [side // 2 * (number % 2) for side in window_size]
                rest = mlp_ratio, dropout, attention_dropout, next(drops), norm
                blocks.append(SwinTransformerBlock(width, heads, window_size, shift, *rest))
        self.norm, self.permute = norm(width), _Permute(0, 3, 1, 2)
        self.avgpool, self.flatten = nn.AdaptiveAvgPool2d(1), nn.Flatten()
        self.head = nn.Linear(width, num_classes)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.trunc_normal_(module.weight, std=0.02)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def forward(self, x: Tensor) -> Any:
        return self.head(self.flatten(self.avgpool(self.permute(self.norm(self.features(x))))))


class Swin_T_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("swin_t-704ceda3", 81.474, 95.776, resize=232, bicubic=True)
    DEFAULT = IMAGENET1K_V1


class Swin_S_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("swin_s-5e29d889", 83.196, 96.360, resize=246, bicubic=True)
    DEFAULT = IMAGENET1K_V1


class Swin_B_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("swin_b-68c6b09e", 83.582, 96.640, resize=238, bicubic=True)
    DEFAULT = IMAGENET1K_V1


def _builder(
    name: str, weights: type[WeightsEnum], width: int, depth: int, drop: float
) -> Builder[SwinTransformer]:
    sizes = (4, 4), width, (2, 2, depth, 2), [width // 32 << stage for stage in range(4)], (7, 7)
    return builder(name, weights, SwinTransformer, *sizes, stochastic_depth_prob=drop)


swin_t = _builder("swin_t", Swin_T_Weights, 96, 6, 0.2)
swin_s = _builder("swin_s", Swin_S_Weights, 96, 18, 0.3)
swin_b = _builder("swin_b", Swin_B_Weights, 128, 18, 0.5)
