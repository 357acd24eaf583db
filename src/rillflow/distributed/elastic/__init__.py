"""What scripts for `torchrun` import."""

from rillflow import _lazy

__getattr__ = _lazy.submodules(__name__)
