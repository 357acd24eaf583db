"""Schedules that raise the rate and lower it, with momentum going the other way.

They step after every batch (Smith, 2017; Smith and Topin, 2017).
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, Unpack

from rillflow._core.checks import (
    check_choice,
    check_not_negative,
    check_positive,
    check_probability,
)
from rillflow.optim.lr_scheduler._base import (
    EASINGS,
    LRScheduler,
    Options,
    groups_of,
    per_group,
    restore,
    set_rate,
    state_of,
)
from rillflow.optim.optimizer import Group, Optimizer

PerGroup: TypeAlias = float | Sequence[float]


class _Cycle(LRScheduler):
    def _columns(self, optimizer: Optimizer, **settings: PerGroup) -> list[list[Any]]:
        name, groups = type(self).__name__, groups_of(self, optimizer)
        return [per_group(groups, f"{name}: {key}", value) for key, value in settings.items()]

    def _take_momenta(
        self, optimizer: Optimizer, base: PerGroup, peak: PerGroup, resumed: bool
    ) -> list[list[Any]]:
        """Note each group's two momenta in it, and return them as two lists."""
        columns = self._columns(optimizer, base_momentum=base, max_momentum=peak)
        if not {"momentum", "betas"} & optimizer.defaults.keys():
            raise ValueError(
                f"{type(self).__name__}: cycle_momentum needs an optimizer with momentum or betas"
            )
        self.use_beta1 = "betas" in optimizer.defaults
        for group, low, high in zip(optimizer.param_groups, *columns, strict=True):
            if not resumed:
                group.update(max_momentum=high, base_momentum=low)
        return columns

    def _set_momentum(self, group: Group, momentum: float) -> None:
        if self.use_beta1:
            group["betas"] = (momentum, *group["betas"][1:])
        else:
            group["momentum"] = momentum


# For each mode: what the amplitude depends on, and how, given gamma.
_AMPLITUDES: dict[str, tuple[str, Callable[[float, int], float]]] = {
    "triangular": ("cycle", lambda gamma, cycle: 1.0),
    "triangular2": ("cycle", lambda gamma, cycle: 0.5 ** (cycle - 1)),
    "exp_range": ("iterations", lambda gamma, step: gamma**step),
}


class CyclicLR(_Cycle):
    """Takes the rate from `base_lr` to `max_lr` and back, in straight lines, again and again.

    The amplitude stays ("triangular"), halves each cycle ("triangular2") or shrinks by `gamma` each
    step ("exp_range"). Or `scale_fn` gives it, from the "cycle" or the "iterations": `scale_mode`.
    """

    # PyTorch's pickles look up a function here, and need only that it is one. `mode` tells it too.
    _triangular_scale_fn = _triangular2_scale_fn = _exp_range_scale_fn = staticmethod(abs)

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: PerGroup,
        max_lr: PerGroup,
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        cycle_momentum: bool = True,
        base_momentum: PerGroup = 0.8,
        max_momentum: PerGroup = 0.9,
        last_epoch: int = -1,
        **options: Unpack[Options],
    ) -> None:
        down = step_size_up if step_size_down is None else step_size_down
        check_positive("CyclicLR: step_size_up", step_size_up, ValueError)
        check_not_negative("CyclicLR: step_size_down", down, ValueError)
        if scale_fn is None:
            check_choice("CyclicLR: mode", mode, _AMPLITUDES)
            scale_mode = _AMPLITUDES[mode][0]
        check_choice("CyclicLR: scale_mode", scale_mode, ("cycle", "iterations"))
        base_lrs, self.max_lrs = self._columns(optimizer, base_lr=base_lr, max_lr=max_lr)
        self.total_size, self.step_ratio = (
            float(step_size_up + down),
            step_size_up / (step_size_up + down),
        )
        self.mode, self.gamma, self.cycle_momentum = mode, gamma, cycle_momentum
        self._scale_fn_custom, self.scale_mode = scale_fn, scale_mode
        if cycle_momentum:
            momenta = self._take_momenta(optimizer, base_momentum, max_momentum, last_epoch != -1)
            self.base_momentums, self.max_momentums = momenta
        for group, lr in zip(optimizer.param_groups, base_lrs, strict=True):
            if last_epoch == -1:
                set_rate(group, lr)
        super().__init__(optimizer, last_epoch, **options)
        self.base_lrs = base_lrs

    def scale_fn(self, x: Any) -> float:
        """The amplitude in a cycle, counted from 1, or at a step."""
        custom = self._scale_fn_custom
        return _AMPLITUDES[self.mode][1](self.gamma, x) if custom is None else custom(x)

    def get_lr(self) -> list[Any]:
        cycles, steps = divmod(self.last_epoch, self.total_size)
        done, turn = steps / self.total_size, self.step_ratio
        height = done / turn if done <= turn else (1 - done) / (1 - turn)
        height *= self.scale_fn(int(cycles) + 1 if self.scale_mode == "cycle" else self.last_epoch)
        if self.cycle_momentum:
            rows = zip(
                self.optimizer.param_groups, self.base_momentums, self.max_momentums, strict=False
            )
            for group, low, high in rows:
                self._set_momentum(group, high - (high - low) * height)
        return [
            low + (high - low) * height
            for low, high in zip(self.base_lrs, self.max_lrs, strict=True)
        ]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_scale_fn_custom": state_of(self._scale_fn_custom)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        restore(self._scale_fn_custom, state_dict.get("_scale_fn_custom"))
        super().load_state_dict(state_dict | {"_scale_fn_custom": self._scale_fn_custom})


def _phases(total_steps: int, pct_start: float, three_phase: bool) -> list[dict[str, Any]]:
    """For each phase: its last step, and the entries of a group that it leads from and to."""
    rise = float(pct_start * total_steps) - 1
    turns = [
        (0.0, "initial_lr", "max_momentum"),
        (rise, "max_lr", "base_momentum"),
        *[(2 * rise, "initial_lr", "max_momentum")] * three_phase,
        (total_steps - 1, "min_lr", "max_momentum"),
    ]
    return [
        {
            "end_step": b[0],
            "start_lr": a[1],
            "end_lr": b[1],
            "start_momentum": a[2],
            "end_momentum": b[2],
        }
        for a, b in itertools.pairwise(turns)
    ]


class OneCycleLR(_Cycle):
    """Raises the rate from `max_lr / div_factor` to `max_lr`, and then lowers it far.

    The rise takes the share `pct_start` of the steps, and the end is `final_div_factor` times below
    the start. With `three_phase`, the rate first returns to the start as fast as it rose.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: PerGroup,
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: PerGroup = 0.85,
        max_momentum: PerGroup = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
        **options: Unpack[Options],
    ) -> None:
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise ValueError("OneCycleLR: give total_steps, or both epochs and steps_per_epoch")
            check_positive("OneCycleLR: epochs", epochs, ValueError)
            total_steps = epochs * steps_per_epoch
        check_positive("OneCycleLR: the number of steps", total_steps, ValueError)
        check_positive("OneCycleLR: div_factor", div_factor, ValueError)
        check_positive("OneCycleLR: final_div_factor", final_div_factor, ValueError)
        check_probability("OneCycleLR: pct_start", pct_start, ValueError)
        check_choice("OneCycleLR: anneal_strategy", anneal_strategy, EASINGS)
        (peaks,) = self._columns(optimizer, max_lr=max_lr)
        self.total_steps, self.cycle_momentum = total_steps, cycle_momentum
        self._schedule_phases = _phases(total_steps, pct_start, bool(three_phase))
        self._anneal_func_type = anneal_strategy
        if cycle_momentum:
            self._take_momenta(optimizer, base_momentum, max_momentum, last_epoch != -1)
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            if last_epoch == -1:
                start = peak / div_factor
                group.update(initial_lr=start, max_lr=peak, min_lr=start / final_div_factor)
        super().__init__(optimizer, last_epoch, **options)

    def get_lr(self) -> list[Any]:
        step, start = self.last_epoch, 0.0
        if step > self.total_steps:
            raise ValueError(
                f"OneCycleLR: step {step} is past the cycle's {self.total_steps} steps"
            )
        for phase in self._schedule_phases:
            if step <= (end := phase["end_step"]) or phase is self._schedule_phases[-1]:
                break
            start = end
        done = EASINGS[self._anneal_func_type](
            (step - start) / (end - start) if end != start else 1
        )

        def between(group: Group, what: str) -> Any:
            return (1 - done) * group[phase[f"start_{what}"]] + done * group[phase[f"end_{what}"]]

        for group in self.optimizer.param_groups if self.cycle_momentum else ():
            self._set_momentum(group, between(group, "momentum"))
        return [between(group, "lr") for group in self.optimizer.param_groups]
