"""A schedule that watches a metric."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import SupportsFloat

from rillflow._core.checks import check_choice
from rillflow._core.tensor import Tensor
from rillflow.optim.lr_scheduler._base import LRScheduler, groups_of, per_group, set_rate
from rillflow.optim.optimizer import Optimizer


class ReduceLROnPlateau(LRScheduler):
    """Multiplies the rate by `factor` once a metric has stalled for more than `patience` epochs.

    To count, a gain must exceed `threshold`: a share of the best value ("rel"), or an amount
    ("abs"). The `cooldown` epochs after a cut do not count. Cuts of `eps` or less are left out.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
        verbose: bool = False,
    ) -> None:
        check_choice("ReduceLROnPlateau: mode", mode, ("min", "max"))
        check_choice("ReduceLROnPlateau: threshold_mode", threshold_mode, ("rel", "abs"))
        if not factor < 1:
            raise ValueError(f"ReduceLROnPlateau: factor must be below 1, got {factor}")
        self.min_lrs = per_group(groups_of(self, optimizer), "ReduceLROnPlateau: min_lr", min_lr)
        self.default_min_lr = None if isinstance(min_lr, Sequence) else min_lr
        self.optimizer, self.mode, self.factor, self.patience = optimizer, mode, factor, patience
        self.threshold, self.threshold_mode = threshold, threshold_mode
        self.cooldown, self.eps, self.last_epoch = cooldown, eps, 0
        self.mode_worse = math.inf if mode == "min" else -math.inf
        self._reset()
        self._set_rates()
        self.verbose = verbose is True

    def _reset(self) -> None:
        self.best, self.cooldown_counter, self.num_bad_epochs = self.mode_worse, 0, 0

    @property
    def in_cooldown(self) -> bool:
        """Whether the latest cut is too recent for this epoch to count."""
        return self.cooldown_counter > 0

    def _is_better(self, value: float, best: float) -> bool:
        margin = -self.threshold if self.mode == "min" else self.threshold
        bar = best * (1 + margin) if self.threshold_mode == "rel" else best + margin
        return value < bar if self.mode == "min" else value > bar

    def step(self, metrics: SupportsFloat, epoch: int | None = None) -> None:  # type: ignore[override]
        """Take note of an epoch's metric."""
        value = float(metrics.detach() if isinstance(metrics, Tensor) else metrics)
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self.num_bad_epochs += 1
        if self._is_better(value, self.best):
            self.best, self.num_bad_epochs = value, 0
        if self.in_cooldown:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            self._reduce_lr(self.last_epoch)
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
        self._set_rates()

    def _reduce_lr(self, epoch: int) -> None:
        """Cut the rates. Subclasses override it to act on a plateau."""
        groups = self.optimizer.param_groups
        rates = [float(group["lr"]) for group in groups]
        if len(rates) != len(self.min_lrs):
            if self.default_min_lr is None:
                raise RuntimeError(
                    f"ReduceLROnPlateau: min_lrs must have {len(rates)} values, one for each group;"
                    f" got {len(self.min_lrs)}"
                )
            self.min_lrs = [self.default_min_lr] * len(rates)
        for group, lr, floor in zip(groups, rates, self.min_lrs, strict=True):
            if lr - (cut := max(lr * self.factor, floor)) > self.eps:
                set_rate(group, cut)
