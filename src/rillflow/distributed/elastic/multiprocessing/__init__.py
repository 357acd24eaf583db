"""The processes that `torchrun` starts."""

from rillflow import _lazy

__getattr__ = _lazy.submodules(__name__)
