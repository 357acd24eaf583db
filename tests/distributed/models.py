"""Networks and a training graph for the tests of automatic parallelism."""

import rillflow as flow
from rillflow import nn
from rillflow.nn import functional as F


def perceptron(width, hidden, layers=2):
    pairs = ((nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)) for _ in range(layers))
    return nn.Sequential(*(layer for pair in pairs for layer in pair))


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norms = heads, nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = perceptron(width, 4 * width, 1)

    def forward(self, x):
        qkv = self.qkv(self.norms[0](x)).unflatten(-1, (self.heads, 3, -1))
        mixed = F.scaled_dot_product_attention(*qkv.permute(3, 0, 2, 1, 4), is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


class GPT(nn.Module):
    def __init__(self, vocabulary, length, width, heads, layers):
        super().__init__()
        self.words, self.places = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens):
        places = self.places(flow.arange(tokens.shape[1], device=tokens.device))
        return self.head(self.norm(self.blocks(self.words(tokens) + places)))


class Train(nn.Graph):
    def __init__(self, model, optimizer=None):
        super().__init__()
        self.model = model
        self.add_optimizer(optimizer or flow.optim.SGD(model.parameters(), 0.1, momentum=0.5))

    def build(self, x, labels):
        loss = F.cross_entropy(self.model(x).flatten(0, -2), labels.flatten())
        loss.backward()
        return loss
