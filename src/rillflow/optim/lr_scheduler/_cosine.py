"""Schedules that follow a cosine down (Loshchilov and Hutter, 2017)."""

from __future__ import annotations

import math
from typing import Any, Unpack

from rillflow._core.checks import check_not_negative, check_positive
from rillflow._core.oneflow_forms import oneflow_form
from rillflow.optim.lr_scheduler._base import LRScheduler, Options
from rillflow.optim.optimizer import Optimizer


def _height(done: float) -> float:
    return (1 + math.cos(math.pi * done)) / 2


class CosineAnnealingLR(LRScheduler):
    """Takes the rate down to `eta_min` in `T_max` epochs, and in as many more up again."""

    @oneflow_form("eta_min", "last_step verbose")
    def __init__(
        self,
        optimizer: Optimizer,
        T_max: int,
        eta_min: float = 0.0,
        last_epoch: int = -1,
        **options: Unpack[Options],
    ) -> None:
        check_positive("CosineAnnealingLR: T_max", T_max, ValueError)
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch, **options)

    def get_lr(self) -> list[Any]:
        rates, floor = [group["lr"] for group in self.optimizer.param_groups], self.eta_min
        if self._is_initial:
            return rates
        now, before = (_height((self.last_epoch - back) / self.T_max) for back in (0, 1))
        if before:  # Scaling the present rate keeps other schedules' changes to it.
            return [floor + (lr - floor) * (now / before) for lr in rates]
        return [lr + (base - floor) * now for lr, base in zip(rates, self.base_lrs, strict=False)]

    def _get_closed_form_lr(self) -> list[Any]:
        height = _height(self.last_epoch / self.T_max)
        return [self.eta_min + (lr - self.eta_min) * height for lr in self.base_lrs]


class CosineDecayLR(LRScheduler):
    """Takes the rate down to `alpha` times its own in `decay_steps` steps, and holds it there."""

    def __init__(
        self,
        optimizer: Optimizer,
        decay_steps: int,
        alpha: float = 0.0,
        last_step: int = -1,
        verbose: bool = False,
    ) -> None:
        check_positive("CosineDecayLR: decay_steps", decay_steps, ValueError)
        self.decay_steps, self.alpha = decay_steps, alpha
        super().__init__(optimizer, last_step=last_step, verbose=verbose)

    def get_lr(self) -> list[Any]:
        height = _height(min(self.last_epoch / self.decay_steps, 1))
        return [lr * (self.alpha + (1 - self.alpha) * height) for lr in self.base_lrs]


class CosineAnnealingWarmRestarts(LRScheduler):
    """Takes the rate down to `eta_min` in `T_0` epochs, and starts again `T_mult` times slower.

    Each start is `decay_rate` times as high as the last. If `restart_limit` is not 0, the rate
    stays down after that many descents. `step` also takes a fractional epoch.
    """

    decay_rate, restart_limit = 1.0, 0  # PyTorch's pickles have neither.

    @oneflow_form("eta_min", "decay_rate restart_limit last_step verbose")
    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        last_epoch: int = -1,
        *,
        decay_rate: float = 1.0,
        restart_limit: int = 0,
        **options: Unpack[Options],
    ) -> None:
        for name, value in ("T_0", T_0), ("T_mult", T_mult):
            if not isinstance(value, int) or value < 1:
                raise ValueError(
                    f"CosineAnnealingWarmRestarts: {name} must be a positive integer, got {value!r}"
                )
        self.T_0, self.T_i, self.T_mult, self.eta_min = T_0, T_0, T_mult, eta_min
        self.T_cur: float = last_epoch
        self.decay_rate, self.restart_limit = decay_rate, restart_limit
        super().__init__(optimizer, last_epoch, **options)

    def _locate(self, epoch: float) -> tuple[int, float, int]:
        """The number of restarts until an epoch, the time since the last, and its period."""
        if self.T_mult == 1:
            return int(epoch // self.T_0), epoch % self.T_0, self.T_0
        restarts, period = 0, self.T_0
        while epoch >= period:
            restarts, epoch, period = restarts + 1, epoch - period, period * self.T_mult
        return restarts, epoch, period

    def get_lr(self) -> list[Any]:
        restarts, floor = self._locate(self.last_epoch)[0], self.eta_min
        height = 0 if 0 < self.restart_limit <= restarts else _height(self.T_cur / self.T_i)
        return [floor + (lr * self.decay_rate**restarts - floor) * height for lr in self.base_lrs]

    def _update_lr(self, epoch: float | None = None) -> None:
        if epoch is None and self.last_epoch >= 0:
            self.last_epoch, self.T_cur = self.last_epoch + 1, self.T_cur + 1
            if self.T_cur >= self.T_i:
                self.T_cur, self.T_i = self.T_cur % self.T_i, self.T_i * self.T_mult
        else:
            check_not_negative("CosineAnnealingWarmRestarts: epoch", epoch or 0, ValueError)
            self.last_epoch = math.floor(epoch or 0)
            _, self.T_cur, self.T_i = self._locate(epoch or 0)
        self._follow(self.get_lr)
