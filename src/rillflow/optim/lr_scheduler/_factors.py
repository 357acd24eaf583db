"""Schedules that multiply the rate by a factor."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Unpack

from rillflow._core import dialect
from rillflow._core.checks import check_not_negative, check_positive, check_probability
from rillflow._core.oneflow_forms import oneflow_form
from rillflow.optim.lr_scheduler._base import (
    LRScheduler,
    Options,
    groups_of,
    per_group,
    restore,
    state_of,
)
from rillflow.optim.optimizer import Optimizer


class _Chainable(LRScheduler):
    """A step scales the present rate, so that other schedules' changes to it are kept."""

    def _factor(self, epoch: int) -> float:
        """An epoch's rate over the initial one."""
        raise NotImplementedError

    def _ratio(self, epoch: int) -> float:
        """An epoch's rate over the one before."""
        if epoch == 0:
            return self._factor(0)
        before = self._factor(epoch - 1)
        return self._factor(epoch) / before if before and not self._is_initial else 1.0

    def get_lr(self) -> list[Any]:
        ratio = self._ratio(self.last_epoch)
        return [group["lr"] * ratio for group in self.optimizer.param_groups]

    def _get_closed_form_lr(self) -> list[Any]:
        return [lr * self._factor(self.last_epoch) for lr in self.base_lrs]


class StepLR(_Chainable):
    """Multiplies the rate by `gamma` every `step_size` epochs."""

    @oneflow_form("gamma", "last_step verbose")
    def __init__(
        self,
        optimizer: Optimizer,
        step_size: int,
        gamma: float = 0.1,
        last_epoch: int = -1,
        **options: Unpack[Options],
    ) -> None:
        check_positive("StepLR: step_size", step_size, ValueError)
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch, **options)

    def _factor(self, epoch: int) -> float:
        return self.gamma ** (epoch // self.step_size)

    def _ratio(self, epoch: int) -> float:
        return self.gamma if epoch and not epoch % self.step_size else 1


class MultiStepLR(_Chainable):
    """Multiplies the rate by `gamma` at each of the epochs in `milestones`."""

    @oneflow_form("gamma", "last_step verbose")
    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
        **options: Unpack[Options],
    ) -> None:
        self.milestones, self.gamma = Counter(milestones), gamma
        super().__init__(optimizer, last_epoch, **options)

    def _factor(self, epoch: int) -> float:
        return self.gamma ** sum(count for at, count in self.milestones.items() if at <= epoch)

    def _ratio(self, epoch: int) -> float:
        return self.gamma ** self.milestones.get(epoch, 0)


class ExponentialLR(_Chainable):
    """Multiplies the rate by `gamma` every epoch."""

    @oneflow_form("gamma", "last_step verbose")
    def __init__(
        self, optimizer: Optimizer, gamma: float, last_epoch: int = -1, **options: Unpack[Options]
    ) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch, **options)

    def _factor(self, epoch: int) -> float:
        return self.gamma**epoch

    def _ratio(self, epoch: int) -> float:
        return 1 if self._is_initial else self.gamma


class ConstantLR(_Chainable):
    """Holds the rate at `factor` times its own for the first `total_iters` epochs."""

    @oneflow_form("total_iters", "last_step verbose")
    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1 / 3,
        total_iters: int = 5,
        last_epoch: int = -1,
        **options: Unpack[Options],
    ) -> None:
        check_probability("ConstantLR: factor", factor, ValueError)
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch, **options)

    def _factor(self, epoch: int) -> float:
        return self.factor if epoch < self.total_iters else 1.0

    def get_lr(self) -> list[Any]:
        if self.last_epoch == self.total_iters and not self.factor:  # No ratio leads back from 0.
            return self._get_closed_form_lr()
        return super().get_lr()

    def _ratio(self, epoch: int) -> float:
        return self.factor if epoch == 0 else 1 / self.factor if epoch == self.total_iters else 1


class LinearLR(_Chainable):
    """Takes the rate's factor from `start_factor` to `end_factor` in `total_iters` equal steps."""

    @oneflow_form("total_iters", "last_step verbose")
    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
        **options: Unpack[Options],
    ) -> None:
        if not dialect.current().warms_up_from_zero:
            check_positive("LinearLR: start_factor", start_factor, ValueError)
        check_probability("LinearLR: start_factor", start_factor, ValueError)
        check_probability("LinearLR: end_factor", end_factor, ValueError)
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch, **options)

    def get_lr(self) -> list[Any]:
        if self.last_epoch == 1 and not self.start_factor:  # No ratio leads back from 0.
            return self._get_closed_form_lr()
        return super().get_lr()

    def _factor(self, epoch: int) -> float:
        done = min(epoch / self.total_iters, 1) if self.total_iters > 0 else 0
        return self.start_factor + (self.end_factor - self.start_factor) * done


class PolynomialLR(_Chainable):
    """Takes the rate to zero in `total_iters` epochs, as a power of the time that is left.

    In OneFlow's form, `decay_batch` replaces `total_iters`, and the rate ends at
    `end_learning_rate`, by default 1e-4. With `cycle`, the end moves on whenever it is passed.
    """

    end_learning_rate, cycle = 0.0, False  # PyTorch's pickles have neither.

    @oneflow_form("optimizer", "decay_batch end_learning_rate power cycle last_step verbose")
    def __init__(
        self,
        optimizer: Optimizer,
        total_iters: int = 5,
        power: float = 1.0,
        last_epoch: int = -1,
        *,
        decay_batch: int | None = None,
        end_learning_rate: float | None = None,
        cycle: bool = False,
        **options: Unpack[Options],
    ) -> None:
        if end_learning_rate is None:
            end_learning_rate = 0.0 if decay_batch is None else 1e-4
        self.total_iters = total_iters if decay_batch is None else decay_batch
        check_not_negative("PolynomialLR: the number of epochs", self.total_iters, ValueError)
        check_not_negative("PolynomialLR: power", power, ValueError)
        self.power, self.end_learning_rate, self.cycle = power, end_learning_rate, cycle
        super().__init__(optimizer, last_epoch, **options)

    def _factor(self, epoch: int) -> float:
        if not (end := self.total_iters):
            return 1.0
        if self.cycle:
            end *= max(1, math.ceil(epoch / end))
        return max(1 - epoch / end, 0.0) ** self.power

    def get_lr(self) -> list[Any]:
        is_chainable = not (self.cycle or self.end_learning_rate)
        return super().get_lr() if is_chainable else self._get_closed_form_lr()

    def _get_closed_form_lr(self) -> list[Any]:
        end, factor = self.end_learning_rate, self._factor(self.last_epoch)
        return [end + (lr - end) * factor for lr in self.base_lrs]


class _ByFunctions(LRScheduler):
    @oneflow_form("lr_lambda", "last_step verbose")
    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
        **options: Unpack[Options],
    ) -> None:
        name = f"{type(self).__name__}: lr_lambda"
        self.lr_lambdas = per_group(groups_of(self, optimizer), name, lr_lambda)
        if not all(map(callable, self.lr_lambdas)):
            raise TypeError(f"{name} must be a function of the epoch, got {lr_lambda!r}")
        super().__init__(optimizer, last_epoch, **options)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"lr_lambdas": list(map(state_of, self.lr_lambdas))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for function, state in zip(self.lr_lambdas, state_dict["lr_lambdas"], strict=False):
            restore(function, state)
        super().load_state_dict(state_dict | {"lr_lambdas": self.lr_lambdas})


class LambdaLR(_ByFunctions):
    """Sets the rate to the initial one times `lr_lambda(epoch)`. Each group may have its own."""

    def get_lr(self) -> list[Any]:
        pairs = zip(self.base_lrs, self.lr_lambdas, strict=False)
        return [lr * factor(self.last_epoch) for lr, factor in pairs]


class MultiplicativeLR(_ByFunctions):
    """Multiplies the rate by `lr_lambda(epoch)` every epoch. Each group may have its own."""

    def get_lr(self) -> list[Any]:
        pairs = zip(self.optimizer.param_groups, self.lr_lambdas, strict=False)
        return [g["lr"] * (1 if self._is_initial else ratio(self.last_epoch)) for g, ratio in pairs]
