"""The feed-forward network (MLP) of a transformer's block."""

from rillflow import nn


def perceptron(width: int, hidden: int, dropout: float) -> nn.Sequential:
    widen, narrow = nn.Linear(width, hidden), nn.Linear(hidden, width)
    return nn.Sequential(widen, nn.GELU(), nn.Dropout(dropout), narrow, nn.Dropout(dropout))
