"""MiniLM's encoder as transformers computes it, in plain PyTorch and with random weights."""

import warnings

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from transform_steps import filled

WORDS, WIDTH, HEADS, DEPTH, LENGTH = 30522, 384, 12, 6, 64


class EncoderLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.first_norm, self.second_norm = (nn.LayerNorm(WIDTH, 1e-12) for _ in range(2))

    def forward(self, x):
        layers = self.query, self.key, self.value
        heads = [one(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for one in layers]
        seen = F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        x = self.first_norm(x + self.mix(seen))
        return self.second_norm(x + self.down(F.gelu(self.up(x))))


class MiniLM(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.norm = nn.LayerNorm(WIDTH, 1e-12)
        self.layers = nn.Sequential(*(EncoderLayer() for _ in range(DEPTH)))

    def forward(self, ids):
        x = self.norm(self.words(ids) + self.places(torch.arange(ids.shape[1])))
        return F.normalize(self.layers(x).mean(1))


def dynamic(model):
    with warnings.catch_warnings(action="ignore"):
        return torch.ao.quantization.quantize_dynamic(model, {nn.Linear})


def embedding_step(convert):
    """Its result is each sentence's cosine with the float model's embedding."""

    def make(batch):
        rng = np.random.default_rng(0)
        model = filled(MiniLM(), rng).eval().requires_grad_(False)
        ids = torch.tensor(rng.integers(WORDS, size=(batch, LENGTH)))
        expected, model = model(ids), convert(model)
        step = torch.no_grad()(lambda: model(ids))
        return step, lambda: (step() * expected).sum(1).tolist()

    return make


INT8_STEPS = {
    "minilm-float": embedding_step(lambda model: model),
    "minilm-dynamic": embedding_step(dynamic),
    "minilm-grouped": embedding_step(lambda model: torch.quantize(model)),  # rillflow's own.
}
