"""Schedules made of others."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import Any

from rillflow._core import dialect
from rillflow._core.checks import describe
from rillflow._core.oneflow_forms import oneflow_form
from rillflow.optim.lr_scheduler._base import LRScheduler, set_rate
from rillflow.optim.lr_scheduler._plateau import ReduceLROnPlateau
from rillflow.optim.optimizer import Optimizer


class _Combined(LRScheduler):
    last_epoch, _step_count = 0, 1  # PyTorch's pickles may have neither.

    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None) -> None:
        name, self._schedulers = type(self).__name__, list(schedulers)
        if not self._schedulers:
            raise ValueError(f"{name}: schedulers is empty")
        for part in self._schedulers:
            if not hasattr(part, "optimizer"):
                raise TypeError(f"{name}: schedulers must hold schedules, not {describe(part)}")
            if isinstance(part, ReduceLROnPlateau):
                raise ValueError(f"{name}: ReduceLROnPlateau needs a metric, so step it apart")
        self.optimizer = optimizer or self._schedulers[0].optimizer
        if any(part.optimizer is not self.optimizer for part in self._schedulers):
            raise ValueError(f"{name}: all schedules must have the same optimizer")
        self.last_epoch, self._step_count = 0, 1

    def _rewind(self) -> None:
        super()._rewind()
        for part in self._schedulers:
            part._rewind()

    def _count_as_started(self) -> None:
        """PyTorch rewinds only the innermost schedules, so the next step here is a plain one."""
        self.last_epoch = 0
        for part in self._schedulers:
            if isinstance(part, _Combined):
                part._count_as_started()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_schedulers": [s.state_dict() for s in self._schedulers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if len(states := state_dict["_schedulers"]) != len(self._schedulers):
            raise ValueError(
                f"load_state_dict: there are {len(self._schedulers)} schedules, but the state has"
                f" {len(states)}"
            )
        for part, state in zip(self._schedulers, states, strict=True):
            part.load_state_dict(state)
        super().load_state_dict(state_dict | {"_schedulers": self._schedulers})


class ChainedScheduler(_Combined):
    """Steps several schedules at once, each on the rates that the one before has left."""

    def __init__(
        self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None
    ) -> None:
        super().__init__(schedulers, optimizer)
        self._set_rates()

    def _update_lr(self, epoch: int | None = None) -> None:
        if epoch not in (None, 0):
            raise ValueError(f"ChainedScheduler: it cannot jump, but was sent to epoch {epoch}")
        self.last_epoch = self.last_epoch + 1 if epoch is None else 0
        for group in self.optimizer.param_groups if self.last_epoch == 0 else ():
            set_rate(group, group["initial_lr"])
        for part in self._schedulers:
            if self.last_epoch:
                part.step()
            else:
                part._initial_step()
        self._set_rates()


class SequentialLR(_Combined):
    """Runs schedules in turn, changing to the next at each epoch in `milestones`.

    Each starts from its own epoch 0, unless `interval_rescaling`, which may be given for each
    milestone, is False. Then it joins in at the epoch of the whole.
    """

    def __setstate__(self, state: dict[str, Any]) -> None:
        usual = [True] * len(state["_milestones"])  # For PyTorch's pickles.
        vars(self).update({"interval_rescaling": usual} | state)

    @oneflow_form("milestones", "interval_rescaling last_step verbose", interval_rescaling=False)
    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[LRScheduler],
        milestones: Sequence[int],
        last_epoch: int = -1,
        *,
        interval_rescaling: bool | Sequence[bool] = True,
        last_step: int = -1,
        verbose: bool = False,
    ) -> None:
        super().__init__(schedulers, optimizer)
        self._milestones, changes = list(milestones), len(self._schedulers) - 1
        rescaling = interval_rescaling
        self.interval_rescaling = (
            list(rescaling) if isinstance(rescaling, Sequence) else [rescaling] * changes
        )
        for name, values in (
            ("milestones", self._milestones),
            ("interval_rescaling", self.interval_rescaling),
        ):
            if len(values) != changes:
                raise ValueError(
                    f"SequentialLR: {name} must have {changes} values, one for each change of"
                    f" schedule; got {len(values)}"
                )
        # Every part's constructor has changed the rates already.
        self._rewind()
        self.verbose = verbose is True
        self._initial_step()
        self.last_epoch = last_epoch + 1
        for _ in range(last_step + 1):
            self.step()

    def _update_lr(self, epoch: int | None = None) -> None:
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        turn = bisect.bisect_right(self._milestones, self.last_epoch)
        part, start = self._schedulers[turn], self._milestones[turn - 1] if turn else 0
        if self._is_initial:
            for group in self.optimizer.param_groups:
                set_rate(group, group["initial_lr"])
            if isinstance(part, _Combined) and dialect.current().steps_nested_schedules:
                part._count_as_started()
                part.step()
            else:
                part._initial_step()
        elif epoch is not None or (turn and self.last_epoch == start):
            rescaled = not turn or self.interval_rescaling[turn - 1]
            part._update_lr(self.last_epoch - start if rescaled else self.last_epoch)
        else:
            part.step()
        self._set_rates()
