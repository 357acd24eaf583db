"""The Vision Transformer (Dosovitskiy et al., 2021)."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from rillflow import _operators as flow
from rillflow import fx, nn
from rillflow._core import dialect
from rillflow._core.tensor import Tensor
from rillflow.vision.models._builders import Builder, builder
from rillflow.vision.models._perceptron import perceptron
from rillflow.vision.models._weights import Weights, WeightsEnum

__all__ = [
    "ViT_B_16_Weights", "ViT_B_32_Weights", "ViT_L_16_Weights", "ViT_L_32_Weights",
    "VisionTransformer", "vit_b_16", "vit_b_32", "vit_l_16", "vit_l_32",
]  # fmt: skip

Norm = Callable[[int], nn.Module]

_NORM = functools.partial(nn.LayerNorm, eps=1e-6)
_OLD_NAMES = {"linear_1": "0", "linear_2": "3"}


class EncoderBlock(nn.Module):
    """Attention and then a perceptron, each after a norm and added to its input."""

    def __init__(
        self,
        num_heads: int,
        hidden_dim: int,
        mlp_dim: int,
        dropout: float,
        attention_dropout: float,
        norm_layer: Norm = _NORM,
    ) -> None:
        super().__init__()
        self.num_heads, self.ln_1 = num_heads, norm_layer(hidden_dim)
        self.self_attention = nn.MultiheadAttention(
            hidden_dim, num_heads, attention_dropout, batch_first=True
        )
        self.dropout, self.ln_2 = nn.Dropout(dropout), norm_layer(hidden_dim)
        self.mlp = perceptron(hidden_dim, mlp_dim, dropout)
        for layer in self.mlp[::3]:
            nn.init.xavier_uniform_(layer.weight)
            nn.init.normal_(layer.bias, std=1e-6)

    def forward(self, input: Tensor) -> Any:
        normed = self.ln_1(input)
        x = input + self.dropout(self.self_attention(normed, normed, normed, need_weights=False)[0])
        return x + self.mlp(self.ln_2(x))

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """torchvision's published files still have its older names for the perceptron's layers."""
        for old, new in _OLD_NAMES.items():
            for kind in "weight", "bias":
                if (key := f"{prefix}mlp.{old}.{kind}") in state_dict:
                    state_dict[f"{prefix}mlp.{new}.{kind}"] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class _Encoder(nn.Module):
    def __init__(
        self, length: int, width: int, dropout: float, blocks: Iterable[EncoderBlock], norm: Norm
    ) -> None:
        super().__init__()
        self.pos_embedding = nn.Parameter(nn.init.normal_(flow.empty(1, length, width), std=0.02))
        self.dropout, self.layers, self.ln = nn.Dropout(dropout), nn.Sequential(), norm(width)
        for number, block in enumerate(blocks):
            self.layers.add_module(f"encoder_layer_{number}", block)

    def forward(self, input: Tensor) -> Any:
        return self.ln(self.layers(self.dropout(input + self.pos_embedding)))


@fx.wrap
def _checked(x: Tensor, side: int) -> Tensor:
    if x.ndim != 4 or x.shape[2:] != (side, side):
        raise ValueError(
            f"VisionTransformer: input must be (batch, 3, {side}, {side}), got {tuple(x.shape)}"
        )
    return x


class VisionTransformer(nn.Module):
    """A transformer over a square picture's patches, and a token from which the class is read."""

    def __init__(
        self,
        image_size: int,
        patch_size: int,
        num_layers: int,
        num_heads: int,
        hidden_dim: int,
        mlp_dim: int,
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        num_classes: int = 1000,
        representation_size: int | None = None,
        norm_layer: Norm = _NORM,
    ) -> None:
        super().__init__()
        if patch_size < 1 or image_size % patch_size:
            raise ValueError(
                f"VisionTransformer: patch_size must divide {image_size}, got {patch_size}"
            )
        self.image_size, self.patch_size, self.hidden_dim = image_size, patch_size, hidden_dim
        self.num_classes, self.seq_length = num_classes, (image_size // patch_size) ** 2 + 1
        self.conv_proj = nn.Conv2d(3, hidden_dim, patch_size, patch_size)
        self.class_token = nn.Parameter(flow.zeros(1, 1, hidden_dim))
        blocks: Iterable[EncoderBlock] = (
            EncoderBlock(num_heads, hidden_dim, mlp_dim, dropout, attention_dropout, norm_layer)
            for _ in range(num_layers)
        )
        if not dialect.current().draws_as_pytorch:  # torchvision draws the positions first.
            blocks = list(blocks)
        self.encoder = _Encoder(self.seq_length, hidden_dim, dropout, blocks, norm_layer)
        self.heads, starts = nn.Sequential(), list[nn.Module]([self.conv_proj])
        if representation_size is not None:
            starts.append(nn.Linear(hidden_dim, representation_size))
            self.heads.add_module("pre_logits", starts[-1])
            self.heads.add_module("act", nn.Tanh())
        self.heads.add_module("head", nn.Linear(representation_size or hidden_dim, num_classes))
        for layer in starts:
            nn.init.trunc_normal_(layer.weight, std=layer.weight.shape[1:].numel() ** -0.5)
            nn.init.zeros_(layer.bias)
        for parameter in self.heads.head.parameters():
            nn.init.zeros_(parameter)

    def _process_input(self, x: Tensor) -> Any:
        return self.conv_proj(_checked(x, self.image_size)).flatten(2).transpose(1, 2)

    def forward(self, x: Tensor) -> Any:
        patches = self._process_input(x)
        tokens = flow.cat([self.class_token.expand(x.shape[0], -1, -1), patches], 1)
        return self.heads(self.encoder(tokens)[:, 0])


class ViT_B_16_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("vit_b_16-c867db91", 81.072, 95.318)
    IMAGENET1K_SWAG_E2E_V1 = Weights(
        "vit_b_16_swag-9ac1b537", 85.304, 97.650, resize=384, crop=384, bicubic=True
    )
    IMAGENET1K_SWAG_LINEAR_V1 = Weights(
        "vit_b_16_lc_swag-4e70ced5", 81.886, 96.180, resize=224, bicubic=True
    )
    DEFAULT = IMAGENET1K_V1


class ViT_B_32_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("vit_b_32-d86f8d99", 75.912, 92.466)
    DEFAULT = IMAGENET1K_V1


class ViT_L_16_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("vit_l_16-852ce7e3", 79.662, 94.638, resize=242)
    IMAGENET1K_SWAG_E2E_V1 = Weights(
        "vit_l_16_swag-4f3808c9", 88.064, 98.512, resize=512, crop=512, bicubic=True
    )
    IMAGENET1K_SWAG_LINEAR_V1 = Weights(
        "vit_l_16_lc_swag-4d563306", 85.146, 97.422, resize=224, bicubic=True
    )
    DEFAULT = IMAGENET1K_V1


class ViT_L_32_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("vit_l_32-c7638314", 76.972, 93.07)
    DEFAULT = IMAGENET1K_V1


def _builder(
    name: str, weights: type[WeightsEnum], patch: int, layers: int, heads: int
) -> Builder[VisionTransformer]:
    sizes: dict[str, Any] = {"num_layers": layers, "num_heads": heads, "hidden_dim": 64 * heads}
    return builder(
        name,
        weights,
        VisionTransformer,
        image_size=224,
        patch_size=patch,
        mlp_dim=256 * heads,
        **sizes,
    )


vit_b_16 = _builder("vit_b_16", ViT_B_16_Weights, 16, 12, 12)
vit_b_32 = _builder("vit_b_32", ViT_B_32_Weights, 32, 12, 12)
vit_l_16 = _builder("vit_l_16", ViT_L_16_Weights, 16, 24, 16)
vit_l_32 = _builder("vit_l_32", ViT_L_32_Weights, 32, 24, 16)
