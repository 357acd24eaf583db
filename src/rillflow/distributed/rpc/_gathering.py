"""An all-gather of objects among RPC's workers, which libraries use to meet."""

from __future__ import annotations

import collections
import itertools
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from rillflow.distributed.rpc import _agent
from rillflow.distributed.rpc.constants import UNSET_RPC_TIMEOUT

Group = tuple[str, ...]


class _Rounds:
    def __init__(self) -> None:
        self.numbers: dict[Group, Iterator[int]] = collections.defaultdict(itertools.count)
        self.arrived: dict[tuple[Group, int], dict[str, Any]] = collections.defaultdict(dict)


_changed = threading.Condition()
_rounds: weakref.WeakKeyDictionary[_agent.Agent, _Rounds] = weakref.WeakKeyDictionary()


def _deliver(key: tuple[Group, int], sender: str, value: Any) -> None:
    with _changed:
        _rounds.setdefault(_agent.current(), _Rounds()).arrived[key][sender] = value
        _changed.notify_all()


def all_gather(
    obj: Any, worker_names: Iterable[str] | None = None, timeout: float = UNSET_RPC_TIMEOUT
) -> dict[str, Any]:
    """Each worker's object, by its name. All of `worker_names`, by default everyone, call this."""
    agent = _agent.current()
    group = tuple(sorted(set(agent.workers.names if worker_names is None else worker_names)))
    if agent.info.name not in group:
        raise ValueError(f"this worker, {agent.info.name!r}, is not among {list(group)}")
    with _changed:
        rounds = _rounds.setdefault(agent, _Rounds())
        key = group, next(rounds.numbers[group])
    for call in [
        agent.call(to, _deliver, (key, agent.info.name, obj), {}, timeout) for to in group
    ]:
        call.wait()
    seconds = agent.timeout if timeout == UNSET_RPC_TIMEOUT else timeout
    with _changed:
        _changed.wait_for(lambda: len(rounds.arrived[key]) == len(group), seconds or None)
        values = rounds.arrived.pop(key)
    if absent := [name for name in group if name not in values]:
        raise RuntimeError(f"the workers {absent} did not join a gathering within {seconds} s")
    return {name: values[name] for name in group}
