"""Objects that give and take their own state."""

from typing import Any, Protocol, runtime_checkable

__all__ = ["Stateful"]


@runtime_checkable
class Stateful(Protocol):
    """A checkpoint stores such an object as its state. Models, optimizers and schedules are such.

    >>> isinstance(flow.nn.Linear(1, 1), flow.distributed.checkpoint.stateful.Stateful)
    True
    """

    def state_dict(self) -> dict[str, Any]:
        """The state to store. `load` calls it too, for the tensors to fill."""
        ...

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from a stored state."""
        ...
