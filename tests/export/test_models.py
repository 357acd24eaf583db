"""Whole networks, run in IREE and in the reference model."""

import numpy as np
import pytest
import skimage.data
from PIL import Image

import rillflow as flow
from rillflow import nn
from rillflow.vision import models
from rillflow.vision import transforms as T
from tests.export.tools import (
    QUICKLY,
    assert_exports,
    by_iree,
    by_reference,
    counted,
    in_reference_model,
)

F = nn.functional
pytestmark = pytest.mark.slow


@pytest.mark.hub
@flow.no_grad()
@pytest.mark.repetition
def test_pretrained_resnet50():
    normalize = T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    prepare = T.Compose([T.Resize(235), T.CenterCrop(224), T.ToTensor(), normalize])
    x = prepare(Image.fromarray(skimage.data.chelsea())).unsqueeze(0)
    model = models.resnet50(pretrained=True).eval()
    program = flow.export.tosa(model, flow.zeros_like(x))
    counts = counted(program)
    assert counts["transpose"] <= 2 and counts["reshape"] <= 3
    # Batch norm is folded away. The sums are the shortcuts, a bias, and two in the mean's division.
    assert (counts["conv2d"], counts["add"]) == (53, 16 + 1 + 2)
    np.testing.assert_allclose(program.compile(*QUICKLY)(x), model(x), rtol=0, atol=1e-3)


class SwinBlock(nn.Module):
    """Attention within shifted windows of 2 × 2, with a bias for each relative position."""

    def __init__(self, width=8, heads=2):
        super().__init__()
        self.norm, self.qkv, self.heads = nn.LayerNorm(width), nn.Linear(width, 3 * width), heads
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU())
        self.table = nn.Parameter(flow.randn(9, heads))
        self.register_buffer("relative", flow.randint(9, (4, 4)))
        self.register_buffer("hidden", flow.rand(4, 1, 4, 4).triu(1) > 0.5)

    def forward(self, x):
        batch, height, width, channels = x.shape
        grid = self.norm(x).roll((-1, -1), (1, 2)).view(batch, height // 2, 2, width // 2, 2, -1)
        windows = grid.transpose(2, 3).reshape(-1, 4, channels)
        q, k, v = self.qkv(windows).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT + self.table[self.relative].permute(2, 0, 1)
        scores = scores.unflatten(0, (batch, -1)).masked_fill(self.hidden, -100).flatten(0, 1)
        mixed = (
            (scores.softmax(-1) @ v).transpose(1, 2).reshape(batch, height // 2, -1, 2, 2, channels)
        )
        x = x + mixed.transpose(2, 3).reshape(x.shape).roll((1, 1), (1, 2))
        return x + self.mlp(x)


def test_swin_block(full):
    assert_exports(SwinBlock(), flow.randn(2, 4, 4, 8), runners=[by_reference] + [by_iree] * full)


def test_vit_block(full):
    patches, token = nn.Conv2d(3, 8, 4, 4), flow.randn(1, 1, 8)
    block = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True).eval()

    def vit(x):
        return block(flow.cat([token.expand(len(x), -1, -1), patches(x).flatten(2).mT], 1))[:, 0]

    assert_exports(vit, flow.randn(2, 3, 8, 8), runners=[by_reference] + [by_iree] * full)


class GPT(nn.Module):
    def __init__(self, words=11, width=8):
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(16, width)
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(nn.Linear(width, 16), nn.GELU("tanh"), nn.Linear(16, width))

    def forward(self, tokens):
        x = self.words(tokens) + self.places(flow.arange(tokens.shape[1]))
        q, k, v = (
            y.unflatten(2, (2, -1)).transpose(1, 2) for y in self.qkv(self.norm(x)).chunk(3, 2)
        )
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        logits = F.linear(x + self.mlp(self.norm(x)), self.words.weight)
        return {"logits": logits, "next": logits[:, -1].argmax(-1)}


def test_gpt_block():
    assert_exports(GPT(), flow.randint(11, (2, 5)))


def test_batch_statistics_without_state():
    norms = nn.Sequential(nn.InstanceNorm2d(3), nn.BatchNorm2d(3, track_running_stats=False))
    assert_exports(norms, flow.randn(2, 3, 4, 4) + 10, runners=[by_reference])


@flow.no_grad()
def test_a_small_resnet_is_strict_tosa_as_it_is():
    model = nn.Sequential(nn.Conv2d(3, 4, 3, 2), models.resnet.BasicBlock(4, 4), nn.MaxPool2d(2))
    model(x := flow.randn(2, 3, 10, 10))  # Moves the running statistics.
    (result,) = in_reference_model(flow.export.tosa(model.eval(), x), x)
    np.testing.assert_allclose(result, model(x), atol=1e-5)
