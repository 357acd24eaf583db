"""`MultiplicativeLR`, which OneFlow's programs import from here."""

from rillflow import _lazy

__getattr__ = _lazy.names(__name__, MultiplicativeLR="rillflow.optim.lr_scheduler")
