"""Ways to train on several ranks, beside the plain average of gradients."""

from rillflow import _lazy
from rillflow.distributed.algorithms.join import Join, Joinable, JoinHook

__all__ = ["Join", "JoinHook", "Joinable"]
__getattr__ = _lazy.submodules(__name__)
