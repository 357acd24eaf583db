"""OneFlow's warm-up, alone or before another schedule."""

from __future__ import annotations

from typing import Any

from rillflow._core.checks import as_int, check_choice, check_not_negative, check_probability
from rillflow.optim.lr_scheduler._base import LRScheduler, set_rate
from rillflow.optim.optimizer import Optimizer


class WarmupLR(LRScheduler):
    """Starts at `warmup_factor` times the rate, and after `warmup_iters` steps follows a schedule.

    A "constant" warm-up holds that rate, and a "linear" one rises to meet the schedule. With
    `warmup_prefix`, the schedule starts when the warm-up ends; otherwise both start together.

    >>> optimizer = flow.optim.SGD([flow.zeros(1, requires_grad=True)], lr=1.0)
    >>> schedule = flow.optim.lr_scheduler.WarmupLR(optimizer, warmup_factor=0, warmup_iters=4)
    >>> schedule.step()
    >>> schedule.get_last_lr()
    [0.25]
    """

    def __init__(
        self,
        scheduler_or_optimizer: LRScheduler | Optimizer,
        warmup_factor: float = 1 / 3,
        warmup_iters: int = 5,
        warmup_method: str = "linear",
        warmup_prefix: bool = False,
        last_step: int = -1,
        verbose: bool = False,
    ) -> None:
        check_choice("WarmupLR: warmup_method", warmup_method, ("linear", "constant"))
        check_probability("WarmupLR: warmup_factor", warmup_factor, ValueError)
        name, given = "WarmupLR: warmup_iters", scheduler_or_optimizer
        check_not_negative(name, as_int(name, warmup_iters), ValueError)
        self.warmup_factor, self.warmup_iters = warmup_factor, warmup_iters
        self.warmup_method, self.warmup_prefix = warmup_method, warmup_prefix
        self._after = given if isinstance(given, LRScheduler) else None
        if self._after:  # It waits where it takes over, so its last rates are the warm-up's goal.
            for _ in range(0 if warmup_prefix else warmup_iters - self._after.last_epoch):
                self._after.step()
        optimizer = given.optimizer if isinstance(given, LRScheduler) else given
        self._goals = self._after and list(self._after.get_last_lr())
        super().__init__(optimizer, last_step=last_step, verbose=verbose)

    def get_lr(self) -> list[Any]:
        if self.last_epoch >= self.warmup_iters:
            return self._after.get_last_lr() if self._after else self.base_lrs
        starts = [lr * self.warmup_factor for lr in self.base_lrs]
        goals = self._goals if self._goals and not self.warmup_prefix else self.base_lrs
        done = self.last_epoch / self.warmup_iters if self.warmup_method == "linear" else 0
        return [start + (goal - start) * done for start, goal in zip(starts, goals, strict=False)]

    def _update_lr(self, epoch: int | None = None) -> None:
        now = self.last_epoch + 1 if epoch is None else epoch
        if after := self._after:
            wanted = max(now, self.warmup_iters) - self.warmup_iters * self.warmup_prefix
            for group, rate in zip(self.optimizer.param_groups, after.get_last_lr(), strict=False):
                set_rate(group, rate)  # A schedule may scale the present rate.
            if wanted == after.last_epoch + 1:
                after.step()
            elif wanted != after.last_epoch:
                after._update_lr(wanted)
        super()._update_lr(now)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_after": self._after and self._after.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if (state_dict["_after"] is None) != (self._after is None):
            raise ValueError(
                "load_state_dict: only one of the two warm-ups has a schedule after it"
            )
        if self._after:
            self._after.load_state_dict(state_dict["_after"])
        super().load_state_dict(state_dict | {"_after": self._after})
