"""Hooks for `DistributedDataParallel.register_comm_hook`."""

from rillflow import _lazy

__getattr__ = _lazy.submodules(__name__)
