"""The older way into `rillflow.profiler`."""

from __future__ import annotations

from typing import Any

from rillflow import profiler
from rillflow.profiler import EventList, record_function

__all__ = ["profile", "record_function"]


class profile(profiler.profile):
    """Like `profiler.profile` with no schedule. Unless `enabled`, it records nothing."""

    def __init__(self, enabled: bool = True, **options: Any) -> None:
        super().__init__(**options)
        self.enabled = enabled

    def start(self) -> None:
        if self.enabled:
            super().start()

    @property
    def function_events(self) -> EventList:
        """What `events` gives."""
        return self.events()

    def table(self, sort_by: str | None = None, row_limit: int = 100) -> str:
        """The events as text, one call to a row."""
        return self.events().table(sort_by, row_limit)

    def __str__(self) -> str:
        return repr(self) if self._events is None else self.table()
