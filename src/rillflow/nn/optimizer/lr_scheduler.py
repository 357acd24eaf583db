"""The base class of schedules, where OneFlow defines it."""

from rillflow import _lazy

__getattr__ = _lazy.names(__name__, LRScheduler="rillflow.optim.lr_scheduler")
