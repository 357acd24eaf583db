"""The names of a job's workers."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from rillflow._core.checks import describe


@dataclasses.dataclass(frozen=True, repr=False)
class WorkerInfo:
    """A worker's name, and its rank as `id`."""

    name: str
    id: int

    def __repr__(self) -> str:
        return f"WorkerInfo(id={self.id}, name={self.name})"


class Workers:
    def __init__(self, names: Sequence[str]) -> None:
        self.names = tuple(names)
        self._by_rank = [WorkerInfo(name, rank) for rank, name in enumerate(names)]
        self._by_name = {worker.name: worker for worker in self._by_rank}
        for worker in self._by_rank:
            if (other := self._by_name[worker.name]) is not worker:
                raise RuntimeError(
                    f"each worker needs a name of its own, but the ranks {worker.id} and"
                    f" {other.id} are both {worker.name!r}"
                )

    def __getitem__(self, to: Any) -> WorkerInfo:
        """The worker with a name or a rank."""
        if isinstance(to, WorkerInfo):
            to = to.id
        if isinstance(to, str):
            if to in self._by_name:
                return self._by_name[to]
        elif not isinstance(to, int):
            raise ValueError(f"a worker is a name, a rank or a WorkerInfo, not {describe(to)}")
        elif 0 <= to < len(self._by_rank):
            return self._by_rank[to]
        raise RuntimeError(f"there is no worker {to!r}; by rank they are {list(self._by_name)}")
