"""What dispatch and the operators ask of the object in `modes.tracer`.

A tracer records primitive calls instead of running them: for a graph, or for a plan (`recorder`).
The few operators that have another effect (reading values, making constants, drawing random
numbers) tell it through these methods.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

if TYPE_CHECKING:
    import numpy as np

    from rillflow._core.device import Device
    from rillflow._core.dispatch.primitive import Primitive
    from rillflow._core.tensor import Tensor


class Tracer(Protocol):
    kind: str
    """For a plan, "recorded"; else the name in `call.HANDLERS` of this thread's handler."""
    tape: Any
    """A `symbolic.Tape`. Callers treat its symbolic scalars as numbers."""

    def dispatch(
        self, primitive: Primitive[Any], operands: Sequence[Any], out: Any, attrs: dict[str, Any]
    ) -> Any:
        """Make a primitive's call."""

    def meet(self, operands: Sequence[Any]) -> None:
        """Called before tensors are used or changed, so that their state can be saved."""

    def constant(self, tensor: Tensor) -> None:
        """Mark a tensor that was just made from Python data as the same in every run."""

    def elements(self, tensor: Tensor) -> np.ndarray:
        """A tensor's values. Raises if they may differ between runs."""

    def number(self, tensor: Tensor) -> Any:
        """The value of a one-element tensor, as a number or a symbolic scalar."""

    def state_of(self, generator: Any) -> Any:
        """A random generator's state at this point of the trace."""

    def set_state(self, generator: Any, state: Any) -> None:
        """Set a random generator's state for the rest of the trace."""

    def next_draw(self, generator: Any, device: Device) -> tuple[Any, ...]:
        """The seed and counter operands of a generator's next draw. This advances its state."""

    def seed_of_backward(self, gradient: Tensor) -> Tensor:
        """The gradient that a backward pass starts from, given the one that the caller passed."""

    def refuse(self, reason: str) -> NoReturn:
        """Raise, because the function does something that cannot be traced."""
