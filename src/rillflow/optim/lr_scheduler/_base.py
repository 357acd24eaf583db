"""What schedules share. Attributes have PyTorch's names, since they are the state dict's keys."""

from __future__ import annotations

import math
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypedDict

from rillflow._core.checks import describe
from rillflow._core.modes import no_grad
from rillflow._core.tensor import Tensor
from rillflow.optim.optimizer import Group, Optimizer

EASINGS: dict[str, Callable[[float], float]] = {
    "cos": lambda done: (1 - math.cos(math.pi * done)) / 2,
    "linear": lambda done: done,
}
"""Ways from 0 to 1."""


class Options(TypedDict, total=False):
    """OneFlow's keywords; see `LRScheduler`."""

    last_step: int
    verbose: bool


def groups_of(schedule: object, optimizer: Optimizer) -> list[Group]:
    if not isinstance(optimizer, Optimizer):
        name = type(schedule).__name__
        raise TypeError(f"{name}: optimizer must be an Optimizer, not {describe(optimizer)}")
    return optimizer.param_groups


def per_group(groups: Sequence[Group], name: str, value: Any) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value] * len(groups)
    if len(values) != len(groups):
        raise ValueError(
            f"{name} must be one value or {len(groups)}, one for each group; got {len(values)}"
        )
    return list(map(snapshot, values))


def snapshot(rate: Any) -> Any:
    """A rate that `set_rate` will not change."""
    return rate.detach().clone() if isinstance(rate, Tensor) else rate


def set_rate(group: Group, rate: Any) -> None:
    """A rate that is a tensor is overwritten, for the sake of whatever else refers to it."""
    if isinstance(group["lr"], Tensor):
        with no_grad():
            group["lr"].fill_(rate.reshape(()) if isinstance(rate, Tensor) else rate)
    else:
        group["lr"] = rate


def state_of(function: object) -> dict[str, Any] | None:
    """What is saved of a user's function: a callable object's attributes, but never code."""
    has_state = hasattr(function, "__dict__") and not isinstance(function, types.FunctionType)
    return dict(vars(function)) if has_state else None


def restore(function: object, state: dict[str, Any] | None) -> None:
    if state:
        vars(function).update(state)


def _takes_step(get_lr: Any) -> bool:
    """Whether it is OneFlow's `get_lr(base_lr, step)`."""
    code = getattr(get_lr, "__code__", None)
    return code is not None and code.co_argcount - len(get_lr.__defaults__ or ()) == 3


class _LastStep:
    """OneFlow's name for `last_epoch`. Unlike a property, it lets a subclass reuse the name."""

    def __get__(self, schedule: LRScheduler | None, owner: type) -> Any:
        return self if schedule is None else schedule.last_epoch


class LRScheduler:
    """The base class of schedules. A subclass defines `get_lr` from `last_epoch` and `base_lrs`.

    As in OneFlow, it may instead define `get_lr(base_lr, step)`, which gives one group's rate.

    With `last_epoch`, a schedule resumes from the rates that a loaded optimizer has. With
    `last_step`, it replays the steps from the initial ones. `verbose` prints each new rate.
    """

    optimizer: Optimizer
    last_epoch: int
    last_step = _LastStep()
    verbose = False
    _is_initial = False
    _get_lr_called_within_step = False

    def __init__(
        self,
        optimizer: Optimizer,
        last_epoch: int = -1,
        verbose: bool = False,
        *,
        last_step: int = -1,
    ) -> None:
        name, groups = type(self).__name__, groups_of(self, optimizer)
        if last_epoch != -1 and last_step != -1:
            raise ValueError(f"{name}: give last_epoch or last_step, not both")
        for group in groups:
            if last_epoch == -1:
                group.setdefault("initial_lr", snapshot(group["lr"]))
            elif "initial_lr" not in group:
                raise KeyError(
                    f"{name}: to resume at last_epoch {last_epoch}, each group needs an"
                    " 'initial_lr'; load the optimizer's state first"
                )
        self.optimizer, self.last_epoch = optimizer, last_epoch
        self.base_lrs: list[Any] = [snapshot(group["initial_lr"]) for group in groups]
        if verbose is True:  # Subclasses written for older PyTorch pass the word "deprecated".
            self.verbose = True
        for group, lr in zip(groups, self.base_lrs, strict=True) if last_step != -1 else ():
            set_rate(group, lr)
        self._initial_step()
        for _ in range(last_step + 1):
            self.step()

    def get_lr(self) -> list[Any]:
        """Each group's rate for `last_epoch`."""
        raise NotImplementedError(f"{type(self).__name__} defines no get_lr")

    def get_last_lr(self) -> list[Any]:
        """The rates that the latest step set."""
        return self._last_lr

    def step(self, epoch: int | None = None) -> None:
        """Move on by one epoch, or to the one given."""
        self._step_count += 1
        self._update_lr(epoch)

    def _initial_step(self) -> None:
        self._step_count, self._is_initial = 0, True
        self.step()
        self._is_initial = False

    def _rewind(self) -> None:
        """Take back the constructor's step."""
        self.last_epoch -= 1

    def _update_lr(self, epoch: int | None = None) -> None:
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        rates = self.get_lr if epoch is None else getattr(self, "_get_closed_form_lr", self.get_lr)
        get_lr: Any = self.get_lr
        if _takes_step(get_lr):
            self.update_lrs([get_lr(lr, self.last_epoch) for lr in self.base_lrs])
        else:
            self._follow(rates)

    def _follow(self, rates: Callable[[], Iterable[Any]]) -> None:
        self._get_lr_called_within_step = True
        try:
            values = rates()
        finally:
            self._get_lr_called_within_step = False
        self._set_rates(values)

    def update_lrs(self, lrs: Iterable[Any]) -> None:
        """Set the rates that `get_lr(base_lr, step)` gave. OneFlow's subclasses override this."""
        self._set_rates(lrs)

    def _set_rates(self, rates: Iterable[Any] = ()) -> None:
        """Groups past the last rate, such as those added since the start, keep their own."""
        groups = self.optimizer.param_groups
        for group, rate in zip(groups, rates, strict=False):
            set_rate(group, rate)
        self._last_lr: list[Any] = [snapshot(group["lr"]) for group in groups]
        if self.verbose:
            print(f"{type(self).__name__}: rates {self._last_lr} at step {self.last_epoch}")

    def state_dict(self) -> dict[str, Any]:
        """All of the schedule's state but its optimizer. PyTorch loads it."""
        return {key: value for key, value in vars(self).items() if key != "optimizer"}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from what `state_dict` gave. The rates come with the optimizer's state."""
        vars(self).update(state_dict)
