"""The modules in which OneFlow defines the classes of `optim`."""

from rillflow import _lazy

__getattr__ = _lazy.submodules(__name__)
