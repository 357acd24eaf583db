"""Spoiled samples, and a PyTorch in another process to say which of them must be refused."""

import contextlib
import faulthandler
import itertools
import multiprocessing
import resource
import signal
from pathlib import Path

import rillflow as flow
from tests.table.rows import T
from tests.table.running import mapped

HUGE = (2**40, 2**62, 2**63, 2**64, -(2**63) - 1)
SECONDS = 20
SPARE_BYTES = 2 * 2**30


def _tensor_changes(spec):
    shape, plain = spec.shape, spec.but(values=None, make=None)
    shapes = [(), shape[1:], shape[:-1], (2, *shape), (*shape, 2), (1, 1, 1, *shape)]
    for dim, size in itertools.product(range(len(shape)), (0, 1, 7)):
        shapes.append((*shape[:dim], size, *shape[dim + 1 :]))
    changes = [plain.but(shape=other) for other in dict.fromkeys(shapes) if other != shape]
    for dtype in ("bool", "int64", "float32", "float64", "complex64"):
        changes.append(spec.but(dtype=dtype))
    if spec.dtype == "int64":
        changes += [plain.but(low=low, high=low + 3) for low in (-50, 50, 2**40)]
    return changes


def changes_for(value):
    """What may stand in an argument's place: wrong ranks, dtypes, dimensions and sizes."""
    if isinstance(value, T):
        return _tensor_changes(value)
    if type(value) is int:
        return [-1, 0, 1, 5, -7, 99, *HUGE]
    if type(value) is float:
        return [-1.0, 0.0, 7.5]
    if type(value) is str:
        return ["nonsense"]
    if type(value) in (tuple, list) and value:
        return [value[:0], value[:-1], value + value[-1:]]
    return [flow.bool, flow.int64, flow.float64] if isinstance(value, flow.dtype) else []


def places(value, path=()):
    """The path and value of each argument, and of each item inside one."""
    if path:
        yield path, value
    if type(value) in (tuple, list, dict):
        for key, item in value.items() if type(value) is dict else enumerate(value):
            yield from places(item, (*path, key))


def arguments_of(sample):
    return [sample.args, sample.kwargs, *sample.inputs]


def mutations(sample):
    """Every single change to a sample, as a path and the number of the change."""
    return [
        (path, i)
        for path, value in places(arguments_of(sample))
        if len(path) > 1
        for i in range(len(changes_for(value)))
    ]


def _replaced(value, path, number):
    if not path:
        changes = changes_for(value)
        return changes[number % len(changes)] if changes else value
    copy = dict(value) if type(value) is dict else list(value)
    with contextlib.suppress(IndexError):  # An earlier change may have removed the item.
        copy[path[0]] = _replaced(value[path[0]], path[1:], number)
    return type(value)(copy)


def spoiled(sample, chosen):
    arguments = arguments_of(sample)
    for path, number in chosen:
        arguments = _replaced(arguments, path, number)
    args, kwargs, *inputs = arguments
    return type(sample)(args, kwargs, tuple(inputs), evaluating=sample.evaluating)


def is_huge(sample):
    found = []

    def note(value):
        found.append(
            value.low >= HUGE[0] if isinstance(value, T) else type(value) is int and value in HUGE
        )

    mapped(note, arguments_of(sample))
    return any(found)


@contextlib.contextmanager
def limits():
    """Cap the memory, and turn a hang into a failure."""

    def expire(*_):
        raise TimeoutError(f"the call took more than {SECONDS} s of processor time")

    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    before, handler = resource.getrlimit(resource.RLIMIT_AS), signal.signal(signal.SIGPROF, expire)
    resource.setrlimit(resource.RLIMIT_AS, (used + SPARE_BYTES, before[1]))
    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_AS, before)


class Oracle:
    """Answers `question(*arguments)` in a child process, since bad input can crash PyTorch."""

    def __init__(self, question):
        self._question, self._process = question, None

    def _serve(self, pipe):
        faulthandler.disable()
        self._pipe.close()  # Or it would outlive a parent that is killed.
        with contextlib.suppress(EOFError):
            while True:
                arguments = pipe.recv()
                with limits():
                    pipe.send(self._question(*arguments))

    def ask(self, *arguments):
        """The answer, or None if the child died or hung."""
        if self._process is None:
            context = multiprocessing.get_context("fork")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=self._serve, args=(theirs,), daemon=True)
            self._process.start()
            theirs.close()
        with contextlib.suppress(EOFError, OSError):
            self._pipe.send(arguments)
            if self._pipe.poll(SECONDS):
                return self._pipe.recv()
        self.close()
        return None

    def close(self):
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None
