"""`optim.swa_utils`, where OneFlow defines it."""

from rillflow import _lazy

__getattr__ = _lazy.names(
    __name__, **dict.fromkeys(["AveragedModel", "SWALR", "update_bn"], "rillflow.optim.swa_utils")
)
