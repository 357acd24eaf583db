"""A fake of NCCL between the processes of one host, which exchange files in a private folder.

It refuses two ranks on one GPU, memory that is freed or on another GPU, buffers that overlap, and
calls that differ between the ranks, on which the real one would hang or go wrong. A send ends only
with its receive. Calls wait on the host, until the communicator is aborted.
"""

import collections
import ctypes
import functools
import itertools
import os
import pickle
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from tests.cuda.fake import driver

_TYPES = ["i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8", ml_dtypes.bfloat16]
_OPS = [np.add, np.multiply, np.fmax, np.fmin, np.add]  # The extremes drop NaN.

calls = collections.Counter()
streams = []
"""The stream of each operation."""
faults = SimpleNamespace(asynchronous=0)

_communicators, _handles, _folders = {}, itertools.count(1), []


class _Group(threading.local):
    operations = None


_group = _Group()


class _Communicator:
    def __init__(self, folder, size, rank):
        self.folder, self.size, self.rank, self.gpu = folder, size, rank, driver.state.gpu
        self.is_aborted, self._counts = False, collections.Counter()

    def _path(self, side, *route):
        self._counts[side, *route] += 1
        return self.folder / "-".join(map(str, (*route, self._counts[side, *route])))

    def put(self, channel, peer, value):
        path = self._path("put", channel, self.rank, peer)
        path.with_suffix(".part").write_bytes(pickle.dumps(value))
        os.rename(path.with_suffix(".part"), path)

    def take(self, channel, peer):
        path = self._path("take", channel, peer, self.rank)
        while not path.exists():
            assert not self.is_aborted, "aborted"
            time.sleep(0.0005)
        value = pickle.loads(path.read_bytes())
        path.unlink()
        return value

    def gather(self, call, value):
        for peer in range(self.size):
            self.put("all", peer, (call, value))
        found, values = zip(*(self.take("all", peer) for peer in range(self.size)), strict=True)
        assert set(found) == {call}, f"the ranks' calls differ: {found}"
        return values

    def array(self, address, count, code):
        # The fake of CuPy computes in NumPy's memory, which is on no GPU.
        assert driver.gpu_of(address) in (self.gpu, None), "the memory is on another GPU"
        assert address % np.dtype(_TYPES[code]).itemsize == 0 and count > 0
        return driver.array_at(address, [count], [1], _TYPES[code])


def _set(address, kind, value):
    kind.from_address(address).value = value


def _unique_id(address):
    _folders.append(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
    ctypes.memmove(address, os.fsencode(_folders[-1].name).ljust(128, b"\0"), 128)


def _init_rank(result, size, unique_id, rank):
    assert driver.state.has_context and 0 <= rank < size
    made = _Communicator(Path(os.fsdecode(bytes(unique_id).rstrip(b"\0"))), size, rank)
    assert len(set(made.gather(("init", size), made.gpu))) == size, "two ranks have one GPU"
    _communicators[handle := next(_handles)] = made
    _set(result, ctypes.c_void_p, handle)


def _destroy(handle):
    _communicators.pop(handle).is_aborted = True


def _start():
    assert _group.operations is None
    _group.operations = []


def _end():
    """Each operation is a generator. All take their first steps before any takes its next."""
    operations, _group.operations = _group.operations, None

    def run():
        for _ in itertools.zip_longest(*(steps for steps, *_ in operations)):
            pass

    spans = [span for _, _, *span in operations]
    for (a, writes), (b, also) in itertools.combinations(spans, 2):
        assert not ((writes or also) and np.may_share_memory(a, b)), "buffers overlap"
    if operations:
        (stream,) = {stream for _, stream, *_ in operations}
        streams.append(stream)
        driver.enqueue(stream, run)


def _operation(function):
    """It takes the communicator for its last two arguments, and gives steps, an array, a flag."""

    def queue(*arguments):
        *own, handle, stream = arguments
        communicator = _communicators[handle]
        assert communicator.gpu == driver.state.gpu and _group.operations is not None
        steps, array, writes = function(communicator, *own)
        _group.operations.append((steps, stream or 0, array, writes))

    return queue


def _collective(ranks, source, target, count, code, op, root):
    """Without `op` it broadcasts, and without `root` every rank gets the result."""
    assert root is None or 0 <= root < ranks.size
    source, target = (ranks.array(x, count, code) for x in (source, target))

    def steps():
        terms = ranks.gather((count, code, op, root), source.copy())
        if op is None:
            target[...] = terms[root]
        elif root in (None, ranks.rank):
            assert 0 <= op < len(_OPS)
            scaled = [(x / ranks.size).astype(x.dtype) for x in terms] if op == 4 else terms
            target[...] = functools.reduce(_OPS[op], scaled)
        yield

    return steps(), target, True


def _send(ranks, address, count, code, peer):
    assert 0 <= peer < ranks.size
    source = ranks.array(address, count, code)

    def steps():
        yield ranks.put("data", peer, source.copy())
        yield
        yield ranks.take("receipt", peer)

    return steps(), source, False


def _receive(ranks, address, count, code, peer):
    assert 0 <= peer < ranks.size
    target = ranks.array(address, count, code)

    def steps():
        yield
        sent = ranks.take("data", peer)
        assert (sent.shape, sent.dtype) == (target.shape, target.dtype), "the messages differ"
        target[...] = sent
        yield ranks.put("receipt", peer, None)

    return steps(), target, True


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


_P, _I, _N = ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t
_FUNCTIONS = {
    "ncclGetVersion": (lambda result: _set(result, _I, 22809), _P),
    "ncclGetUniqueId": (_unique_id, _P),
    "ncclCommInitRank": (_init_rank, _P, _I, _UniqueId, _I),
    "ncclCommGetAsyncError": (lambda _, result: _set(result, _I, faults.asynchronous), _P, _P),
    "ncclCommDestroy": (_destroy, _P),
    "ncclCommAbort": (_destroy, _P),
    "ncclGroupStart": (_start,),
    "ncclGroupEnd": (_end,),
    "ncclAllReduce": (_operation(lambda *x: _collective(*x, None)), _P, _P, _N, _I, _I, _P, _P),
    "ncclReduce": (_operation(_collective), _P, _P, _N, _I, _I, _I, _P, _P),
    "ncclBroadcast": (
        _operation(lambda *x: _collective(*x[:-1], None, x[-1])), _P, _P, _N, _I, _I, _P, _P,
    ),
    "ncclSend": (_operation(_send), _P, _N, _I, _I, _P, _P),
    "ncclRecv": (_operation(_receive), _P, _N, _I, _I, _P, _P),
}  # fmt: skip


def _counted(name, function, *arguments):
    calls[name] += 1
    function(*arguments)


LIBRARY = SimpleNamespace(
    **{
        name: driver.c_function(functools.partial(_counted, name, function), *types)
        for name, (function, *types) in _FUNCTIONS.items()
    }
)
