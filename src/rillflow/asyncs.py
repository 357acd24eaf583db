"""OneFlow's hints on which thread runs operators. Here the calling one always does."""

import contextlib

from rillflow._core.checks import describe

__all__ = ["Thread", "thread"]


class Thread:
    """Stands for a worker, to be given to `thread`."""


def thread(worker_thread: Thread) -> contextlib.AbstractContextManager[None]:
    """A block whose operators may overlap with others. It is a hint that does nothing."""
    if not isinstance(worker_thread, Thread):
        raise TypeError(f"thread: worker_thread must be a Thread, not {describe(worker_thread)}")
    return contextlib.nullcontext()
