"""Small models for either framework, and a graph as plain data."""

import math

import torch

import rillflow as flow
from tests.twins import randomized


def signed(x):
    return x if x.sum() > 0 else -x


for _framework in flow, torch:
    _framework.fx.wrap("signed")
    _framework.fx.wrap("len")


def assert_matrix(x):
    """pytest would rewrite this statement in a test's own file."""
    assert x.ndim == 2


def network(fw):
    nn, F = fw.nn, fw.nn.functional

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.gain = nn.Linear(4, 4), nn.Parameter(fw.ones(4))
            self.register_buffer("shift", fw.arange(4.0))
            self.table = fw.full((4,), 0.5)

        def forward(self, x):
            x = self.linear(x) * self.gain + self.shift
            x += self.table * F.silu(x)
            return F.softmax(x, 1) + fw.ones(4) + self.linear(x)

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(Block(), nn.ReLU(), nn.Dropout(0.0), Block())
            self.normOut, self.unused = nn.LayerNorm(4), nn.Linear(1, 1)

        def forward(self, input, scale=2.0):
            rows, columns = input.shape
            x = self.normOut(signed(self.body(input))) / math.sqrt(columns)
            x = fw.cat([x[:, : columns // 2], -x.T.t()[..., 1:]], dim=1) * scale
            return {"x": x.view(len(x), -1), "rest": (fw.linalg.norm(x), [2 - x, rows])}

    return randomized(fw, Network())


def outline(graph):
    """Each node's op, name, target, arguments and users."""

    def row(node):
        target = node.target if isinstance(node.target, str) else None
        is_assertion = node.name.startswith("_assert")  # Its message is worded differently.
        arguments = f"{node.args[:1] if is_assertion else node.args} {node.kwargs}"
        return node.op, node.name, target, arguments, sorted(map(str, node.users))

    return [row(node) for node in graph.nodes]
