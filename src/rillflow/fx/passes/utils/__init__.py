"""What passes share."""

from rillflow import _lazy

__getattr__ = _lazy.submodules(__name__)
