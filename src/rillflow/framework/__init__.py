"""The modules in which OneFlow defines what its programs also import from there."""

from rillflow import _lazy

__getattr__ = _lazy.submodules(__name__)
