"""A graph's schedules. OneFlow's graphs leave the caller's alone, so programs step those too."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

from rillflow.optim.lr_scheduler import LRScheduler
from rillflow.optim.lr_scheduler._base import set_rate, snapshot
from rillflow.optim.optimizer import Group, Optimizer

_SCHEDULED = ("lr", "momentum", "betas")
_STATE_KEY = "_graph_settings"


def _copied(schedule: Any, optimizer: Optimizer) -> Any:
    """A copy for another optimizer. Unlike `deepcopy`, it shares the user's functions."""

    def part(x: Any) -> Any:
        if type(x) in (list, tuple):
            return type(x)(map(part, x))
        return _copied(x, optimizer) if isinstance(x, LRScheduler) else x

    twin = copy.copy(schedule)
    vars(twin).update({name: part(x) for name, x in vars(schedule).items()}, optimizer=optimizer)
    return twin


def _settings(group: Group) -> Group:
    return {key: snapshot(group[key]) for key in _SCHEDULED if key in group}


def _assign(group: Group, settings: Group) -> None:
    group.update({key: value for key, value in settings.items() if key != "lr"})
    set_rate(group, settings["lr"])


class OwnSchedule:
    """Goes on from where a schedule is at the graph's first call, and leaves that one unchanged."""

    def __init__(self, given: Any) -> None:
        self._given, self._own = given, None

    def _started(self) -> Any:
        if self._own is None:
            shadow = copy.copy(self._given.optimizer)
            shadow.param_groups = [group | _settings(group) for group in shadow.param_groups]
            self._own = _copied(self._given, shadow)
        return self._own

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """In the block, the optimizer has this schedule's rates."""
        groups, own = self._given.optimizer.param_groups, self._started().optimizer.param_groups
        before = list(map(_settings, groups))
        try:
            for group, scheduled in zip(groups, own, strict=False):
                _assign(group, _settings(scheduled))
            yield
        finally:
            for group, settings in zip(groups, before, strict=True):
                _assign(group, settings)

    def step(self) -> None:
        self._started().step()

    def state_dict(self) -> dict[str, Any]:
        schedule = self._own or self._given
        settings = list(map(_settings, schedule.optimizer.param_groups))
        return schedule.state_dict() | {_STATE_KEY: settings}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._own, state = None, dict(state_dict)
        own, stored = self._started(), state.pop(_STATE_KEY, ())
        own.load_state_dict(state)
        for group, settings in zip(own.optimizer.param_groups, stored, strict=False):
            _assign(group, settings)
