"""Issuing a program's actions, whose arguments lie in one table of words."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from rillflow._backends.cuda import launcher
from rillflow._backends.cuda.commands import Launch, LibraryCall
from rillflow._backends.cuda.graph.binding import Action, Address, PythonCall, Symbol
from rillflow._backends.cuda.memory import DeviceArray
from rillflow._backends.cuda.streams import Stream
from rillflow._graph import interpreter
from rillflow._graph.binding import BufferView
from rillflow._graph.ir import Value

if TYPE_CHECKING:
    from rillflow._backends.cuda.backend import CudaBackend

_ARENA, _SYMBOLS = -2, -1


class Run(NamedTuple):
    numbers: Sequence[Any]
    foreign: dict[Value, Any]
    """The arrays of the values on other devices."""


Step: TypeAlias = Callable[[Stream, Run], None]


class Table:
    """`steps` has a function for each action, which queues it on a stream.

    Kernels read `symbols` from the GPU's memory, so that a captured launch sees new values.
    """

    def __init__(self, backend: CudaBackend, actions: Sequence[Action]) -> None:
        self._backend, self._actions = backend, actions  # Faults' messages live as long as these.
        self.symbols: dict[Symbol, int] = {}
        """Each one's position in that memory."""
        self._initial: list[int] = []
        self._relative: list[tuple[int, int]] = []  # A word, and the slot whose address it adds.
        makers = [self._add(action) for action in actions]
        self._words = np.array(self._initial, np.int64)
        self._places, self._slots = np.array(self._relative, np.intp).reshape(-1, 2).T.copy()
        self._offsets, self._view = self._words[self._places], self._words.data
        self.steps = [make() for make in makers]
        del self._initial, self._relative

    def fill(self, addresses: Sequence[int], arena: int, symbols: int) -> None:
        """`addresses` are those of the inputs and the outputs."""
        bases = np.array([*addresses, arena, symbols], np.int64)
        self._words[self._places] = self._offsets + bases[self._slots]

    def _word(self, x: Any) -> int:
        """Add an argument's word, and give its position."""
        position = len(self._initial)
        if type(x) is Symbol:
            self._relative.append((position, _SYMBOLS))
            x = 8 * self.symbols.setdefault(x, len(self.symbols))
        elif type(x) is Address and x.buffer.array is not None:
            x = x.buffer.array.address + x.offset
        elif type(x) is Address:
            self._relative.append((position, _ARENA if x.buffer.slot is None else x.buffer.slot))
            x = x.buffer.offset + x.offset
        elif isinstance(x, float):
            (x,) = struct.unpack("q", struct.pack("d", x))
        self._initial.append(int(x))
        return position

    def _add(self, action: Action) -> Callable[[], Step]:
        """Add its words. The step can be made once they lie in their array."""
        if isinstance(action, PythonCall):
            places = {key: self._word(Address(*x[:2])) for key, x in action.views.items()}
            return lambda: self._python_call(action, places)
        command = action.command
        if isinstance(command, LibraryCall):
            arguments = enumerate(command.arguments)
            places = {i: self._word(x) for i, x in arguments if type(x) is Address}
            return lambda: self._library_call(command, places)
        loaded = tuple(i for i, x in enumerate(command.arguments) if type(x) is Symbol)
        launch = command._replace(kernel=command.kernel.loading(loaded))
        start = self._word(0)
        for x in (*launcher.header(launch, self._backend.index), *launch.arguments):
            self._word(x)
        return lambda: self._launch(launch, start)

    def _launch(self, command: Launch, start: int) -> Step:
        words, launch = self._view, launcher.native_launch()
        packed = ctypes.c_char_p(self._words.ctypes.data + 8 * start)

        def step(stream: Stream, run: Run) -> None:
            words[start] = stream.handle
            if status := launch(packed):
                launcher.fail(status)

        return step

    def _library_call(self, command: LibraryCall, places: dict[int, int]) -> Step:
        words, (function, given) = self._view, command
        symbols = [(i, x) for i, x in enumerate(given) if type(x) is Symbol]

        def step(stream: Stream, run: Run) -> None:
            arguments = list(given)
            for i, place in places.items():
                arguments[i] = words[place]
            for i, symbol in symbols:
                arguments[i] = symbol.value(run.numbers)
            function(stream, *arguments)

        return step

    def _python_call(self, call: PythonCall, places: dict[Any, int]) -> Step:
        return functools.partial(_interpret, self._backend, self._view, call, places)


def _array(address: int, view: BufferView) -> DeviceArray:
    return DeviceArray(address, view.shape, view.dtype, view.strides)


def _interpret(
    backend: CudaBackend,
    words: Any,
    call: PythonCall,
    places: dict[Any, int],
    stream: Stream,
    run: Run,
) -> None:
    arrays = {key: _array(words[places[key]], view) for key, view in call.views.items()}
    if (node := call.node) is None:
        backend.copy(arrays["destination"], arrays["source"])
        return
    known: Any = {x: arrays.get(x, run.foreign.get(x)) for x in node.values}
    made = interpreter.evaluate([node], known, node.results, run.numbers)
    backend.enter()  # The node may have used another GPU.
    for value, array in zip(node.results, made, strict=True):
        if value in arrays:
            backend.copy(arrays[value], array)
        else:
            run.foreign[value] = array
