"""The networks that the benchmarks train, as plain PyTorch code.

None has dropout, which would flatter rillflow and keep the two sides from agreeing.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

CLASSES = 1000


def conv_norm(inputs, outputs, size, stride=1, groups=1):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


def classifier(channels):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, CLASSES)


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.narrow = conv_norm(inputs, width, 1)
        self.mix = conv_norm(width, width, 3, stride)
        self.widen = conv_norm(width, 4 * width, 1)
        self.shortcut = (
            nn.Identity() if inputs == 4 * width else conv_norm(inputs, 4 * width, 1, stride)
        )

    def forward(self, x):
        y = F.relu(self.narrow(x), inplace=True)
        y = self.widen(F.relu(self.mix(y), inplace=True))
        y += self.shortcut(x)
        return F.relu(y, inplace=True)


def resnet50():
    layers, channels = [conv_norm(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for width, depth in (64, 3), (128, 4), (256, 6), (512, 3):
        for block in range(depth):
            layers.append(Bottleneck(channels, width, 2 if block == 0 and width > 64 else 1))
            channels = 4 * width
    return nn.Sequential(*layers, *classifier(channels))


class InvertedResidual(nn.Sequential):
    def __init__(self, inputs, outputs, stride, growth):
        wide = inputs * growth
        widen = [conv_norm(inputs, wide, 1), nn.ReLU6(inplace=True)] if growth > 1 else []
        mix = conv_norm(wide, wide, 3, stride, groups=wide), nn.ReLU6(inplace=True)
        super().__init__(*widen, *mix, conv_norm(wide, outputs, 1))
        self.adds_input = stride == 1 and inputs == outputs

    def forward(self, x):
        return x + super().forward(x) if self.adds_input else super().forward(x)


def mobilenet_v2():
    layers, channels = [conv_norm(3, 32, 3, 2), nn.ReLU6(inplace=True)], 32
    stages = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for width, depth, stride in stages:
        for block in range(depth):
            growth = 1 if width == 16 else 6
            layers.append(InvertedResidual(channels, width, 1 if block else stride, growth))
            channels = width
    last = conv_norm(channels, 1280, 1), nn.ReLU6(inplace=True)
    return nn.Sequential(*layers, *last, *classifier(1280))


class Block(nn.Module):
    """A transformer's layer, with the norms first. Subclasses `attend`."""

    def __init__(self, width, heads, gelu="none"):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.qkv, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        widen, narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), widen, nn.GELU(gelu), narrow)

    def by_head(self, tokens):
        return self.qkv(tokens).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)

    def forward(self, x):
        x = x + self.attend(self.norm(x))
        return x + self.mlp(x)


class CausalBlock(Block):
    def attend(self, x):
        mixed = F.scaled_dot_product_attention(*self.by_head(x), is_causal=True)
        return self.project(mixed.transpose(1, 2).flatten(2))


def gpt2_blocks():
    blocks = (CausalBlock(768, 12, gelu="tanh") for _ in range(12))
    return nn.Sequential(*blocks, nn.LayerNorm(768), nn.Flatten(0, 1))


class Gpt2(nn.Module):
    """The small one, whose last layer shares the tokens' table."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(50257, 768), nn.Embedding(1024, 768)
        self.blocks = gpt2_blocks()

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions(
            torch.arange(tokens.shape[1], device=tokens.device)
        )
        return F.linear(self.blocks(x), self.tokens.weight)


def to_windows(x, n):
    """From (batch, height, width, channels) to (windows, n * n, channels)."""
    squares = x.unflatten(2, (-1, n)).unflatten(1, (-1, n)).transpose(2, 3)
    return squares.reshape(-1, n * n, x.shape[-1])


class WindowBlock(Block):
    WINDOW = 7

    def __init__(self, width, size, shift):
        super().__init__(width, width // 32)
        n, self.shift = self.WINDOW, shift
        self.offsets = nn.Parameter(torch.zeros((2 * n - 1) ** 2, self.heads))
        places = (torch.arange(n)[:, None] * (2 * n - 1) + torch.arange(n)).flatten()
        self.register_buffer("pairs", places[:, None] - places + 2 * n * (n - 1))
        wrapped = (torch.arange(size) >= size - shift).float()
        regions = to_windows((2 * wrapped[:, None] + wrapped)[None, :, :, None], n)
        self.register_buffer("mask", -100.0 * (regions != regions.transpose(1, 2))[:, None])

    def attend(self, x):
        n, shift = self.WINDOW, self.shift
        q, k, v = self.by_head(to_windows(x.roll((-shift, -shift), (1, 2)) if shift else x, n))
        scores = (q * 32**-0.5) @ k.transpose(-2, -1) + self.offsets[self.pairs].permute(2, 0, 1)
        if shift:
            scores = (scores.unflatten(0, (len(x), -1)) + self.mask).flatten(0, 1)
        mixed = self.project((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        y = mixed.view(len(x), x.shape[1] // n, -1, n, n, x.shape[-1]).transpose(2, 3)
        return y.reshape(x.shape).roll((shift, shift), (1, 2)) if shift else y.reshape(x.shape)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def merge_patches(x):
    return torch.cat([x[:, i::2, j::2] for j in (0, 1) for i in (0, 1)], -1)


def swin_t():
    layers = [nn.Conv2d(3, 96, 4, 4), Apply(lambda x: x.permute(0, 2, 3, 1)), nn.LayerNorm(96)]
    for width, size, depth in (96, 56, 2), (192, 28, 2), (384, 14, 6), (768, 7, 2):
        if size < 56:
            narrow = nn.Linear(2 * width, width, bias=False)
            layers += [Apply(merge_patches), nn.LayerNorm(2 * width), narrow]
        layers += [WindowBlock(width, size, 3 * (i % 2) * (size > 7)) for i in range(depth)]
    last = nn.LayerNorm(768), Apply(lambda x: x.permute(0, 3, 1, 2))
    return nn.Sequential(*layers, *last, *classifier(768))


def lstm_tagger():
    lstm = nn.LSTM(128, 128, num_layers=2, batch_first=True, bidirectional=True)
    states = Apply(lambda result: result[0].flatten(0, 1))
    return nn.Sequential(nn.Embedding(5000, 128), lstm, states, nn.Linear(256, 17))


def perceptron(depth=3):
    hidden = (layer for _ in range(depth - 1) for layer in (nn.Linear(64, 64), nn.ReLU()))
    return nn.Sequential(*hidden, nn.Linear(64, 10))


class Network(NamedTuple):
    """A model, and how it is trained. A timed step is the mean of `repeats`."""

    model: Callable
    sample: tuple[int, ...]
    optimizer: Callable = functools.partial(torch.optim.SGD, lr=1e-3, momentum=0.9)
    vocabulary: int = 0
    repeats: int = 1


IMAGE, ADAMW = (3, 224, 224), functools.partial(torch.optim.AdamW, lr=1e-4)
NETWORKS = {
    "resnet50": Network(resnet50, IMAGE),
    "mobilenet_v2": Network(mobilenet_v2, IMAGE),
    "swin_t": Network(swin_t, IMAGE, ADAMW),
    "gpt2": Network(gpt2_blocks, (256, 768), ADAMW),
    "gpt2_long": Network(gpt2_blocks, (2560, 768), ADAMW),
    "gpt2_small": Network(Gpt2, (1024,), ADAMW, vocabulary=50257),
    "lstm": Network(lstm_tagger, (40,), torch.optim.Adam, vocabulary=5000, repeats=5),
    "mlp": Network(perceptron, (64,), repeats=200),
    "mlp_100": Network(functools.partial(perceptron, 100), (64,), repeats=10),
    "mlp_1000": Network(functools.partial(perceptron, 1000), (64,)),
}
