"""The main loop of a loader's worker process.

Its main thread makes batches. Two more threads receive requests and send replies, so that neither
process ever waits for the other to read.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import pickle
import queue
import random
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rillflow._core import dialect
from rillflow._ops.random.generator import manual_seed
from rillflow._tensor.threads import set_num_threads
from rillflow.utils.data._collate import default_collate
from rillflow.utils.data._fetcher import Fetcher
from rillflow.utils.data._ipc import pack
from rillflow.utils.data._shared_memory import SegmentCache
from rillflow.utils.data._stacking import making_batch

WATCH_SECONDS = 0.5
"""How often each side makes sure that the other is alive."""


@dataclass(frozen=True)
class WorkerInfo:
    """A worker's number, the count of workers, its seed, and its copy of the dataset."""

    id: int
    num_workers: int
    seed: int
    dataset: Any


_this_worker: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """The `WorkerInfo` of this process if it is a loader's worker, and otherwise None."""
    return _this_worker


def _failure(error: Exception, number: int) -> Exception:
    """An exception that can cross to the parent, with this process's traceback as a note."""
    note = f"In DataLoader worker {number}:\n{''.join(traceback.format_exception(error))}"
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(note)
    return error


def _receive(
    messages: Any,
    files: socket.socket,
    requests: queue.SimpleQueue[bytes],
    cache: SegmentCache,
    stopping: threading.Event,
) -> None:
    """Take requests and returned segments while the parent lives, and then end the process.

    The parent writes nothing to `files`. It shuts that socket to stop the worker.
    """
    import multiprocessing.connection

    watched = [messages, files]
    parent, parent_id = multiprocessing.parent_process(), os.getppid()
    with contextlib.suppress(EOFError, OSError):
        # Other forks of the parent may hold its ends of the pipes open.
        while parent is not None and parent.is_alive() and os.getppid() == parent_id:
            if not (ready := multiprocessing.connection.wait(watched, WATCH_SECONDS)):
                continue
            if files in ready:
                watched.clear()  # A request may be half written.
                stopping.set()
                requests.put(b"")
            elif isinstance(message := messages.recv(), bytes):
                requests.put(message)
            else:
                cache.lent.difference_update(message)
    os._exit(1)


def _send(messages: Any, files: socket.socket, replies: queue.SimpleQueue[Any]) -> None:
    files.setblocking(True)
    try:
        while True:
            reply, descriptors = replies.get()
            messages.send(reply)
            for descriptor in descriptors:
                socket.send_fds(files, [b"."], [descriptor])
                os.close(descriptor)
    finally:
        os._exit(1)  # The parent must not wait for a reply that will never come.


def _fetch(fetcher: Fetcher, indices: Any, cache: SegmentCache) -> Any:
    # Another collate_fn might write to its batch, and so to samples that the dataset has kept.
    plain = fetcher.collate is default_collate and fetcher.batched
    with making_batch(cache, len(indices) if plain and hasattr(indices, "__len__") else 0):
        return fetcher(indices)


def _seed_generators(info: WorkerInfo) -> None:
    random.seed(info.seed)
    manual_seed(info.seed)
    high, low = divmod(info.seed - info.id, 2**32)
    entropy = [info.id, low, high, 0] if dialect.current().draws_as_pytorch else info.seed
    np.random.seed(np.random.SeedSequence(entropy).generate_state(4))


def serve(
    info: WorkerInfo,
    fetcher: Fetcher,
    initialise: Callable[[int], None] | None,
    messages: Any,
    files: socket.socket,
) -> None:
    """Answer each request with a message or an exception, until the parent says to stop."""
    global _this_worker
    _this_worker = info
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides when to stop.
    gc.freeze()  # A collection would write to, and so copy, every page of the parent's objects.
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
    cache, epoch, stopping = SegmentCache(), None, threading.Event()
    receiving = messages, files, requests, cache, stopping
    threading.Thread(target=_receive, args=receiving, daemon=True).start()
    threading.Thread(target=_send, args=(messages, files, replies), daemon=True).start()
    set_num_threads(1)
    _seed_generators(info)
    while (request := requests.get()) and not stopping.is_set():
        asked_epoch, indices = pickle.loads(request)
        if asked_epoch != epoch:
            epoch, fetcher.stream = asked_epoch, None
        reply: tuple[Any, list[int]]
        try:
            if initialise is not None:
                initialise(info.id)
                initialise = None
            reply = pack(functools.partial(_fetch, fetcher, indices, cache), cache)
        except Exception as error:
            reply = _failure(error, info.id), []
        with contextlib.suppress(AttributeError, OSError, ValueError):
            sys.stdout.flush()  # A worker that is killed would lose what it has printed.
        replies.put(reply)
    fetcher.stream = None  # Its `finally` and `with` blocks end here.
