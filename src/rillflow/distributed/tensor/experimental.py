"""Mixing plain tensors with DTensors."""

from rillflow.distributed.tensor._api import implicit_replication

__all__ = ["implicit_replication"]
