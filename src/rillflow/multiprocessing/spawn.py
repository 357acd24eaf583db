"""Run a function in several processes, which end together if one fails."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from rillflow import _cores
from rillflow._comm import job
from rillflow._comm.errors import PeerEndedError
from rillflow._core.checks import as_int, describe
from rillflow._core.dispatch.errors import reporting

__all__ = [
    "ProcessContext", "ProcessException", "ProcessExitedException", "ProcessRaisedException",
    "SpawnContext", "spawn", "start_processes",
]  # fmt: skip

_CAUSE_SECONDS, _ENDING_SECONDS, _ORPHAN_SECONDS = 3.0, 30.0, 2.0
_WATCH_SECONDS = 0.25


class ProcessException(Exception):
    """The failure of the process with the index `error_index` and the id `error_pid`."""

    def __init__(self, msg: str, error_index: int, error_pid: int) -> None:
        super().__init__(msg)
        self.msg, self.error_index = msg, error_index
        self.error_pid = self.pid = error_pid

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.msg, self.error_index, self.error_pid)


class ProcessRaisedException(ProcessException):
    """A process raised an exception. The message has its traceback."""


class ProcessExitedException(ProcessException):
    """A process exited with the status `exit_code`, or was killed by the signal `signal_name`."""

    def __init__(
        self,
        msg: str,
        error_index: int,
        error_pid: int,
        exit_code: int,
        signal_name: str | None = None,
    ) -> None:
        super().__init__(msg, error_index, error_pid)
        self.exit_code, self.signal_name = exit_code, signal_name

    def __reduce__(self) -> tuple[Any, ...]:
        kind, arguments = super().__reduce__()
        return kind, (*arguments, self.exit_code, self.signal_name)


class _Report(NamedTuple):
    """What a process says of its failure. The least one is taken for the cause of the others."""

    is_consequence: bool = False
    when: float = 0.0
    traceback: str = ""


def _end_with(parent: BaseProcess) -> None:
    """The sentinel alone will not do: what the parent forked later holds it open."""
    starter = os.getppid()
    while parent.is_alive() and os.getppid() == starter:
        parent.join(_WATCH_SECONDS)
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(_ORPHAN_SECONDS)
    os._exit(1)


def _run(
    function: Callable[..., object], index: int, args: Sequence[Any], count: int, reports: Any
) -> None:
    _cores.share_with(count)
    parent = multiprocessing.parent_process()
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    try:
        function(index, *args)
    except KeyboardInterrupt:  # The parent has it too, or is gone.
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        with contextlib.suppress(OSError):
            is_consequence = isinstance(error, PeerEndedError)
            reports.send(_Report(is_consequence, time.time(), traceback.format_exc()))
        sys.exit(1)
    finally:
        job.leave()  # A forked process runs no exit handlers.


class ProcessContext:
    """The processes that `spawn` started. Their parent must `join` them."""

    def __init__(self, processes: Sequence[BaseProcess], error_files: Sequence[Any]) -> None:
        self.processes = list(processes)
        self.sentinels = {process.sentinel: index for index, process in enumerate(processes)}
        self._pipes = {pipe: index for index, pipe in enumerate(error_files)}
        self._reports: dict[int, _Report] = {}

    def pids(self) -> list[int]:
        """The processes' ids."""
        return [int(process.pid or 0) for process in self.processes]

    def _watch(self, seconds: float) -> bool:
        """Wait until a process ends or reports, and tell whether one did."""
        before = len(self.sentinels), len(self._reports)
        # A process's own children hold its sentinel open, so exits are also polled for.
        connection.wait([*self.sentinels, *self._pipes], min(seconds, _WATCH_SECONDS))
        ended = [x for x, i in self.sentinels.items() if self.processes[i].exitcode is not None]
        ready: list[Any] = connection.wait(list(self._pipes), 0)
        for pipe in ready:
            with pipe, contextlib.suppress(EOFError, OSError):
                index = self._pipes.pop(pipe)
                self._reports[index] = pipe.recv()
        for index in map(self.sentinels.pop, ended):
            if self.processes[index].exitcode:
                self._reports.setdefault(index, _Report())
        return before != (len(self.sentinels), len(self._reports))

    def _watch_until(self, is_over: Callable[[], object], seconds: float | None) -> None:
        deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
        self._watch(0)
        while self.sentinels and not is_over() and (left := deadline - time.monotonic()) > 0:
            self._watch(left)

    def join(self, timeout: float | None = None, grace_period: float | None = None) -> bool:
        """Wait for a process to end, for at most `timeout` seconds, and tell whether all have.

        If one failed, the others are ended and its failure is raised. They get SIGTERM after
        `grace_period` seconds, and SIGKILL after as many again, or by default after 30.
        """
        running = len(self.sentinels)
        self._watch_until(lambda: self._reports or len(self.sentinels) < running, timeout)
        if not self._reports:
            return not self.sentinels
        reports = self._reports.values()
        self._watch_until(lambda: not all(x.is_consequence for x in reports), _CAUSE_SECONDS)
        index = min(self._reports, key=self._reports.__getitem__)
        self._watch_until(lambda: self.processes[index].exitcode is not None, _CAUSE_SECONDS)
        failure = self._failure(index)
        self._watch_until(lambda: False, grace_period or 0)
        self._stop(_ENDING_SECONDS if grace_period is None else grace_period)
        raise failure

    def _stop(self, seconds: float) -> None:
        for process in self.processes:
            process.terminate()
        self._watch_until(lambda: False, seconds)
        for process in self.processes:
            process.kill()
            process.join()
        self.sentinels.clear()
        self._reports.clear()

    def _failure(self, index: int) -> ProcessException:
        pid, status = self.pids()[index], self.processes[index].exitcode or 0
        if text := self._reports[index].traceback:
            return ProcessRaisedException(f"process {index} raised:\n\n{text}", index, pid)
        if status > 0:
            message = f"process {index} ended with exit code {status}"
            return ProcessExitedException(message, index, pid, status)
        name = {known.value: known.name for known in signal.Signals}.get(-status, str(-status))
        message = f"process {index} was killed by signal {name}"
        return ProcessExitedException(message, index, pid, status, name)


class SpawnContext(ProcessContext):
    """An older name of `ProcessContext`."""


@reporting
def start_processes(
    fn: Callable[..., object],
    args: Sequence[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> ProcessContext | None:
    """Call `fn(index, *args)` in each of `nprocs` new processes, and wait for them.

    If one fails, the others are ended, and a `ProcessException` is raised. They also end if this
    process does. Without `join`, it returns their `ProcessContext` at once. Unless
    `OMP_NUM_THREADS` is set, they share the cores out.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {describe(fn)}")
    if as_int("nprocs", nprocs) < 0:
        raise ValueError(f"nprocs must not be negative, got {nprocs}")
    method: Any = multiprocessing.get_context(start_method)
    processes, pipes = [], []
    try:
        for index in range(nprocs):
            reader, writer = method.Pipe(duplex=False)
            with writer:
                arguments = fn, index, tuple(args), nprocs, writer
                (process := method.Process(target=_run, args=arguments, daemon=daemon)).start()
            processes.append(process)
            pipes.append(reader)
        context = ProcessContext(processes, pipes)
        while join and not context.join():
            pass
    except BaseException as error:
        alive = ProcessContext([x for x in processes if x.is_alive()], ())
        if isinstance(error, KeyboardInterrupt):  # They may have it too, and be saving their state.
            alive._watch_until(lambda: False, _CAUSE_SECONDS)
        alive._stop(_ENDING_SECONDS)
        raise
    return None if join else context


@reporting
def spawn(
    fn: Callable[..., object],
    args: Sequence[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> ProcessContext | None:
    """`start_processes`, under its usual name. Each process imports the main module again."""
    return start_processes(fn, args, nprocs, join, daemon, start_method)
