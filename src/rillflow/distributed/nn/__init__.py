"""Collectives that record gradients."""

from rillflow.distributed.nn import functional
from rillflow.distributed.nn.functional import *
