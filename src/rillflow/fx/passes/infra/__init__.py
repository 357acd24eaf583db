"""Passes as objects, and running several in turn."""

from rillflow import _lazy

__getattr__ = _lazy.submodules(__name__)
