"""How tensors are pickled for other processes."""

from multiprocessing import reduction as _reduction
from typing import Any

from rillflow._core.tensor import Tensor
from rillflow._tensor import shared_memory
from rillflow.nn.parameter import Parameter

__all__ = ["init_reductions", "reduce_tensor"]


def reduce_tensor(tensor: Tensor) -> Any:
    """Make a tensor shared, and give a function and the arguments from which it rebuilds it.

    They serve once, in a process that `multiprocessing` relates to this one.
    """
    return _reduction.ForkingPickler.loads, (
        bytes(_reduction.ForkingPickler.dumps(tensor.share_memory_())),
    )


def init_reductions() -> None:
    """Register the reducers of tensors with `multiprocessing`. Sharing one does that too."""
    shared_memory.share_when_sent(Tensor, Parameter)


def __getattr__(name: str) -> Any:
    if name == "ForkingPickler":
        return _reduction.ForkingPickler
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
