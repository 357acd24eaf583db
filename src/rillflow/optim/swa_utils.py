"""Averages of a model's weights over training (Izmailov et al., 2018)."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from rillflow import _operators as flow
from rillflow._core.annotations import DeviceLike, Tensor
from rillflow._core.checks import check_choice, check_probability
from rillflow._core.modes import no_grad
from rillflow.nn.modules.batchnorm import _BatchNorm
from rillflow.nn.modules.module import Module
from rillflow.optim.lr_scheduler._base import EASINGS, LRScheduler, groups_of, per_group
from rillflow.optim.optimizer import Optimizer

__all__ = [
    "SWALR", "AveragedModel", "get_ema_avg_fn", "get_ema_multi_avg_fn", "get_swa_avg_fn",
    "get_swa_multi_avg_fn", "update_bn",
]  # fmt: skip

Average: TypeAlias = Callable[[Tensor, Tensor, Any], Tensor]
MultiAverage: TypeAlias = Callable[[Sequence[Tensor], Sequence[Tensor], Any], None]


def get_swa_avg_fn() -> Average:
    """An `avg_fn` that gives all updates the same weight."""
    return lambda average, current, count: average + (current - average) / (count + 1)


def get_ema_avg_fn(decay: float = 0.999) -> Average:
    """An `avg_fn` that keeps the share `decay` of the old average."""
    check_probability("get_ema_avg_fn: decay", decay, ValueError)
    return lambda average, current, count: decay * average + (1 - decay) * current


def _in_place(function: Average) -> MultiAverage:
    def update(averages: Sequence[Tensor], currents: Sequence[Tensor], count: Any) -> None:
        with no_grad():
            for average, current in zip(averages, currents, strict=True):
                average.copy_(function(average._upcast(), current._upcast(), count))

    return update


def get_swa_multi_avg_fn() -> MultiAverage:
    """`get_swa_avg_fn` as a `multi_avg_fn`."""
    return _in_place(get_swa_avg_fn())


def get_ema_multi_avg_fn(decay: float = 0.999) -> MultiAverage:
    """`get_ema_avg_fn` as a `multi_avg_fn`."""
    return _in_place(get_ema_avg_fn(decay))


class AveragedModel(Module):
    """A copy of a model, whose parameters are a running average of the original's.

    `avg_fn(average, current, count)` gives one new average, and `multi_avg_fn` updates a list of
    them in place; the default is the plain mean. Buffers are copied, unless `use_buffers`.

    >>> model = nn.PReLU(init=1.0)
    >>> averaged = flow.optim.swa_utils.AveragedModel(model)
    >>> for value in (2.0, 4.0):
    ...     _ = nn.init.constant_(model.weight, value)
    ...     averaged.update_parameters(model)
    >>> averaged.module.weight.item()
    3.0
    """

    n_averaged: Tensor

    def __init__(
        self,
        model: Module,
        device: DeviceLike | None = None,
        avg_fn: Average | None = None,
        multi_avg_fn: MultiAverage | None = None,
        use_buffers: bool = False,
    ) -> None:
        super().__init__()
        if avg_fn is not None and multi_avg_fn is not None:
            raise ValueError("AveragedModel: give avg_fn or multi_avg_fn, not both")
        self.module = copy.deepcopy(model) if device is None else copy.deepcopy(model).to(device)
        self.register_buffer("n_averaged", flow.tensor(0, device=device))
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def update_parameters(self, model: Module) -> None:
        """Take a model's present values into the average."""
        own, theirs = ([*m.parameters(), *m.buffers()] for m in (self.module, model))
        if [x.shape for x in own] != [x.shape for x in theirs]:
            raise ValueError(
                "update_parameters: the model's tensors must have the average's shapes"
            )
        averaged = len(own) if self.use_buffers else len(list(model.parameters()))
        averaged = averaged if self.n_averaged > 0 else 0
        with no_grad():
            own = [x.detach() for x in own]
            theirs = [x.detach().to(target.device) for x, target in zip(theirs, own, strict=True)]
            if averaged:
                update = self.multi_avg_fn or _in_place(self.avg_fn or get_swa_avg_fn())
                update(own[:averaged], theirs[:averaged], self.n_averaged)
            for target, source in zip(own[averaged:], theirs[averaged:], strict=True):
                target.copy_(source)
            self.n_averaged.add_(1)


def update_bn(loader: Iterable[Any], model: Module, device: DeviceLike | None = None) -> None:
    """Measure a model's batch-norm statistics afresh, as their mean over all batches.

    A batch is the model's input, or a list or tuple that starts with it.
    """
    momenta = {m: m.momentum for m in model.modules() if isinstance(m, _BatchNorm)}
    if not momenta:
        return
    was_training = model.training
    for layer in momenta:
        layer.reset_running_stats()
        layer.momentum = None
    try:
        model.train()
        with no_grad():
            for batch in loader:
                input = batch[0] if isinstance(batch, list | tuple) else batch
                model(input if device is None else input.to(device))
    finally:
        for layer, momentum in momenta.items():
            layer.momentum = momentum
        model.train(was_training)


class SWALR(LRScheduler):
    """Takes the rate to `swa_lr` in `anneal_epochs` steps, by "cos" or "linear", and holds it."""

    _cosine_anneal = _linear_anneal = None  # PyTorch's pickles look these up; we need neither.

    def __init__(
        self,
        optimizer: Optimizer,
        swa_lr: float | Sequence[float],
        anneal_epochs: int = 10,
        anneal_strategy: str = "cos",
        last_epoch: int = -1,
    ) -> None:
        check_choice("SWALR: anneal_strategy", anneal_strategy, EASINGS)
        if not isinstance(anneal_epochs, int) or anneal_epochs < 0:
            raise ValueError(f"SWALR: anneal_epochs must be a count, got {anneal_epochs!r}")
        groups = groups_of(self, optimizer)
        for group, lr in zip(groups, per_group(groups, "SWALR: swa_lr", swa_lr), strict=True):
            group["swa_lr"] = lr
        self.anneal_epochs, self._anneal_strategy = anneal_epochs, anneal_strategy
        super().__init__(optimizer, last_epoch)

    def _distance_left(self, step: int) -> float:
        done = min(max(step, 0) / self.anneal_epochs, 1) if self.anneal_epochs else 1
        return 1 - EASINGS[self._anneal_strategy](done)

    def get_lr(self) -> list[Any]:
        now, before = (self._distance_left(self._step_count - back) for back in (1, 2))
        kept = now / before if before else 0.0
        groups = self.optimizer.param_groups
        return [group["swa_lr"] + kept * (group["lr"] - group["swa_lr"]) for group in groups]
