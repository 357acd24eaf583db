"""Collectives that record gradients, and modules on other workers."""

from rillflow import _lazy
from rillflow.distributed.nn import functional
from rillflow.distributed.nn.functional import *

__getattr__ = _lazy.submodules(__name__, RemoteModule="api.remote_module")
