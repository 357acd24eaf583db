"""What only some operating systems offer, with an answer for those that do not."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import mmap
import os
import re
import signal
import socket
import stat
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self

_THREAD_CALLS = """pthread_create pthread_join pthread_mutex_init pthread_mutex_lock
    pthread_mutex_unlock pthread_cond_init pthread_cond_wait pthread_cond_broadcast sched_yield
    clock_gettime"""
_POPULATE_WRITE = 23  # Linux before 5.14 refuses this advice, which does no harm.
_GUARD = "trap '' INT TERM HUP; read _; kill -s KILL 0"
"""Leads a process group, and ends it when its input closes."""


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def cgroup_quota(
    root: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")
) -> float:
    """The cores' worth of time that the tightest enclosing control group allows."""
    groups = [Path(line[3:].lstrip("/")) for line in _words(own) if line.startswith("0::")]
    folders = [root, *(root / level for group in groups for level in (group, *group.parents))]
    limits = [_words(folder / "cpu.max") for folder in folders]
    limits.append(_words(root / "cpu/cpu.cfs_quota_us") + _words(root / "cpu/cpu.cfs_period_us"))
    quotas = [
        int(limit[0]) / int(limit[1])
        for limit in limits
        if len(limit) == 2 and all(word.isdigit() and int(word) for word in limit)
    ]
    return min(quotas, default=math.inf)


def usable_cores() -> int:
    """The cores that this process may run on; where there is no affinity, all of them."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def physical_memory() -> float:
    """The machine's bytes, or infinity where the system does not say."""
    if not hasattr(os, "sysconf"):
        return float("inf")
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def yield_core() -> None:
    """Let another process have this core."""
    if hasattr(os, "sched_yield"):
        os.sched_yield()
    else:
        time.sleep(0)


def c_library() -> ctypes.CDLL | None:
    """The C functions that this process has loaded, where they can be looked up as one library."""
    try:
        return ctypes.CDLL(None, use_errno=True)
    except (OSError, TypeError):
        return None


def has_native_threads() -> bool:
    """Whether generated code can start threads, put them to sleep and read a clock."""
    library = c_library()
    calls = _THREAD_CALLS.split()
    return hasattr(time, "CLOCK_MONOTONIC") and all(hasattr(library, name) for name in calls)


class NativeThreads:
    """Threads that run generated code, and the mutex and condition that they sleep on.

    The caller gives the addresses of those two, and has asked `has_native_threads`.
    """

    def __init__(self, mutex: int, condition: int) -> None:
        self._library = ctypes.CDLL(None)
        self._mutex, self._condition = ctypes.c_void_p(mutex), ctypes.c_void_p(condition)
        self._threads: list[ctypes.c_void_p] = []
        self._library.pthread_mutex_init(self._mutex, None)
        self._library.pthread_cond_init(self._condition, None)

    def start(self, function: int, argument: int) -> bool:
        """Call a function in a new thread. False if the system allows no more."""
        thread, job = ctypes.c_void_p(), map(ctypes.c_void_p, (function, argument))
        if self._library.pthread_create(ctypes.byref(thread), None, *job):
            return False
        self._threads.append(thread)
        return True

    def join(self) -> None:
        """Wake the threads, which must have been told to end, and wait for them."""
        self._library.pthread_mutex_lock(self._mutex)  # One may be about to sleep.
        self._library.pthread_mutex_unlock(self._mutex)
        self._library.pthread_cond_broadcast(self._condition)
        while self._threads:
            self._library.pthread_join(self._threads.pop(), None)


@functools.cache
def _linux_madvise() -> Any:
    advise: Any = getattr(c_library(), "madvise", None) if sys.platform == "linux" else None
    if advise is not None:
        advise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return advise


def populate(memory: memoryview) -> None:
    """A hint that all of these bytes are about to be written.

    Otherwise a read into fresh memory stops for a fault at each page.
    """
    if len(memory) >= 8 * mmap.PAGESIZE and (advise := _linux_madvise()):
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        before = address % mmap.PAGESIZE
        advise(address - before, before + len(memory), _POPULATE_WRITE)


def trim_heap() -> None:
    """Have the C library give its free memory back to the system, where it can."""
    if trim := getattr(c_library(), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def can_send_descriptors() -> bool:
    """Whether one process can hand an open file to another, which then maps it."""
    return hasattr(socket, "send_fds") and hasattr(c_library(), "mmap")


@contextlib.contextmanager
def catching_stop_signals(handler: Callable[[signal.Signals], object]) -> Iterator[None]:
    """In the block, Ctrl-C, a request to end and, where there is one, a hang-up call `handler`.

    A hang-up that is ignored, as under `nohup`, stays so.
    """
    stops = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        stops.append(signal.SIGHUP)
    before = {x: signal.signal(x, lambda number, _: handler(signal.Signals(number))) for x in stops}
    try:
        yield
    finally:
        for stop, earlier in before.items():
            signal.signal(stop, signal.SIG_DFL if earlier is None else earlier)


class Children:
    """Child processes that end together, with their own children, even if this one is killed.

    Where there are no process groups, only the children themselves end, and only on `stop`.
    """

    def __init__(self) -> None:
        self._guard = None
        if hasattr(os, "killpg"):
            pipe = subprocess.PIPE
            self._guard = subprocess.Popen(_GUARD, shell=True, stdin=pipe, process_group=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._guard:
            self._guard.communicate()

    def options(self, channel: socket.socket) -> dict[str, Any]:
        """The arguments of `Popen` for a new member, which inherits a socket."""
        if self._guard:
            return {"process_group": self._guard.pid, "pass_fds": [channel.fileno()]}
        channel.set_inheritable(True)
        return {"close_fds": False}

    def stop(self, running: Iterable[int], request: signal.Signals | None) -> None:
        """Ask the members to end, or with no request kill them. `running` has their ids."""
        force = getattr(signal, "SIGKILL", signal.SIGTERM)  # Without it, any signal kills.
        send, targets = (os.killpg, [self._guard.pid]) if self._guard else (os.kill, running)
        for target in targets:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                send(target, request or force)


def around_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`. Where there is no `fork`, there is nothing to do."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


_locks: list[weakref.ref[threading.RLock]] = []


class _Forking(threading.local):
    held: list[threading.RLock]


_forking = _Forking()


def fork_safe_lock() -> threading.RLock:
    """A lock that `fork` waits for, so that a child finds it free and what it guards whole."""
    _locks.append(weakref.ref(lock := threading.RLock(), _locks.remove))
    return lock


def _take_locks() -> None:
    """Threads may nest them in any order, so it waits long for one only while it holds no other.

    Those that it missed are taken first in the next attempt, which is more patient.
    """
    held = _forking.held = []
    missed: list[threading.RLock] = []
    while True:
        for lock in filter(None, [*missed, *(reference() for reference in _locks.copy())]):
            if not lock.acquire(timeout=0.005 * 2 ** len(missed) if held else -1):
                break
            held.append(lock)
        else:
            return
        _release_locks()
        missed.insert(0, lock)


def _release_locks() -> None:
    while _forking.held:
        _forking.held.pop().release()


around_fork(before=_take_locks, after_in_parent=_release_locks, after_in_child=_release_locks)


def is_private(path: Path) -> bool:
    """Whether only this user can write to a path. Without POSIX's owners, it is taken to be so."""
    if not hasattr(os, "geteuid"):
        return True
    status = path.stat()
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def mapped_files(process: int, pattern: str) -> list[Path]:
    """The files that a process has mapped and whose paths match; none where there is no `/proc`."""
    try:
        maps = Path(f"/proc/{process}/maps").read_text(errors="replace")
    except OSError:
        return []
    return list(map(Path, re.findall(f"{pattern}$", maps, re.MULTILINE)))


_NOBODY = 65534  # The owner that NFS shows for root's files.
_INTERFACE_ADDRESS = 0x8915  # Linux's SIOCGIFADDR.


def is_anothers(descriptor: int) -> bool:
    """Whether an open file belongs to another user than this one and root."""
    return hasattr(os, "geteuid") and os.fstat(descriptor).st_uid not in (os.geteuid(), 0, _NOBODY)


def lock_until_closed(descriptor: int) -> None:
    """Wait until no other descriptor has locked this file, and lock it."""
    try:
        import fcntl
    except ImportError:
        raise RuntimeError("this system cannot lock a file that processes share") from None
    fcntl.flock(descriptor, fcntl.LOCK_EX)


def has_local_sockets() -> bool:
    """Whether there are sockets that need neither a port nor a file, and tell who is calling."""
    return sys.platform == "linux"


def is_anothers_socket(connection: socket.socket) -> bool:
    """Whether another user is at the other end of a local socket. A TCP socket cannot tell."""
    if not has_local_sockets() or connection.family != socket.AF_UNIX:
        return False
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return memoryview(credentials).cast("I")[1] != os.geteuid()


def host_identity() -> str:
    """A name that processes share if loopback and local sockets connect them."""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/net')}"
    return socket.gethostname()


def interface_address(name: str) -> str:
    """The IPv4 address of a network interface."""
    if sys.platform != "linux":
        raise OSError(f"this system cannot look up the interface {name!r}")
    import fcntl

    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            answer = fcntl.ioctl(probe, _INTERFACE_ADDRESS, name.encode()[:15].ljust(256, b"\0"))
        except OSError as error:
            raise OSError(f"the interface {name!r} has no IPv4 address: {error.strerror}") from None
    return socket.inet_ntoa(answer[20:24])
