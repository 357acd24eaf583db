"""Queues between processes. They are the standard ones, which send shared tensors' memory."""

import multiprocessing
from multiprocessing import queues
from typing import Any

__all__ = ["Queue", "SimpleQueue"]


class Queue(queues.Queue):
    """A queue with a feeding thread, for the context `ctx`."""

    def __init__(self, maxsize: int = 0, *, ctx: Any = None) -> None:
        super().__init__(maxsize, ctx=ctx or multiprocessing.get_context())


class SimpleQueue(queues.SimpleQueue):
    """A pipe with locks, for the context `ctx`."""

    def __init__(self, *, ctx: Any = None) -> None:
        super().__init__(ctx=ctx or multiprocessing.get_context())
