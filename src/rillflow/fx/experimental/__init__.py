"""Transformations of whole models, at the paths where PyTorch has them."""

from rillflow import _lazy

__getattr__ = _lazy.submodules(__name__)
