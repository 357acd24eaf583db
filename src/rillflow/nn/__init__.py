"""Layers, and the `Module` that holds their state."""

from rillflow import _lazy
from rillflow.nn import attention, functional, init, utils
from rillflow.nn.modules import *
from rillflow.nn.modules import dataset as _dataset
from rillflow.nn.parameter import Buffer, Parameter

__getattr__ = _lazy.submodules(
    __name__,
    AllReduce="modules.all_reduce",
    DataParallel="parallel",
    Graph="graph",
    **dict.fromkeys(_dataset.__all__, "modules.dataset"),
)
