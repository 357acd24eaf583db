"""A program's own capture of eager calls as a CUDA graph.

While it lasts, its streams allocate from private pools, so that nothing else gets the memory that a
replay will write. Symbolic scalars, such as a draw's number, are read from a table on the GPU.
"""

from __future__ import annotations

import gc
import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rillflow._backends.cuda.buffers import Number
from rillflow._backends.cuda.commands import CommandList, Launch, LibraryCall
from rillflow._backends.cuda.graph.binding import Symbol
from rillflow._backends.cuda.launcher import as_word, launcher_for
from rillflow._backends.cuda.memory import DeviceArray, Pool, PrivatePool
from rillflow._backends.cuda.runtime import cupy
from rillflow._backends.cuda.streams import Stream
from rillflow._core.storage import Storage
from rillflow._core.symbolic import SymbolicScalar
from rillflow._core.tensor import Tensor

if TYPE_CHECKING:
    from rillflow._backends.cuda.backend import CudaBackend

_BYTE = np.dtype("u1")
_TABLE_WORDS = 2**13


def _storages(backend: CudaBackend) -> set[Storage]:
    """All that are alive on a GPU. Nothing lists them but the collector."""
    found = set()
    for x in gc.get_objects():
        storage = getattr(x, "_storage", None) if issubclass(type(x), Tensor) else x
        if type(storage) is Storage and storage.spec.device._backend is backend:
            found.add(storage)
    return found


def _settled(backend: CudaBackend) -> set[Storage]:
    """Those storages, each in the order that it reports, since a later rewrite would move it."""
    for storage in (storages := _storages(backend)):
        if storage.is_private:
            storage.rewrite()
    return storages


class Capture:
    """It starts as it is made, on the current stream. `pools` has a private one for each stream."""

    def __init__(self, backend: CudaBackend, pools: dict[Stream, Pool]) -> None:
        self.backend, self.stream, self._pools = backend, backend.enter(), pools
        self.kept: list[Any] = []
        """What the graph's nodes point to, such as the libraries' plans."""
        self._symbols: dict[Symbol, int] = {}
        self._tables: list[DeviceArray] = []
        self._usual_pools: dict[Stream, Pool] = {}
        self._writes = {x: x.writes for x in _settled(backend)}
        backend.equip(self.stream)
        self.stream.native.begin_capture()
        self.enlist(self.stream)

    def enlist(self, stream: Stream) -> None:
        """Have a stream that the program may fork into allocate privately too."""
        if stream.gpu == self.backend.index and stream not in self._usual_pools:
            if stream not in self._pools:
                self._pools[stream] = PrivatePool(self.backend.usage, self._pools)
            self._usual_pools[stream], stream.pool = stream.pool, self._pools[stream]

    def _address(self, symbol: Symbol) -> int:
        table, word = divmod(self._symbols.setdefault(symbol, len(self._symbols)), _TABLE_WORDS)
        if table == len(self._tables):  # A private block may be one that a captured kernel writes.
            size, pool = 8 * _TABLE_WORDS, self._usual_pools[self.stream]
            self._tables.append(pool.array(size, (size,), _BYTE, (1,)))
        return self._tables[table].address + 8 * word

    def launcher(
        self, commands: CommandList, operands: Sequence[Any], single: bool
    ) -> Callable[..., Any]:
        """For a list whose kernels must find the symbolic `operands` in the table."""

        def is_symbolic(x: Any) -> bool:
            return type(x) is Number and type(operands[x.slot]) is SymbolicScalar

        def address(x: Number) -> int:
            is_float = issubclass(x.type, float)
            conversions = x.conversions if is_float else (*x.conversions, as_word)
            return self._address(Symbol(operands[x.slot].index, conversions, is_float))

        for i, command in enumerate(commands.commands):
            if isinstance(command, LibraryCall) and any(map(is_symbolic, command.arguments)):
                raise RuntimeError("a library would freeze a number that changes between replays")
            if isinstance(command, Launch):
                words = tuple(k for k, x in enumerate(command.arguments) if is_symbolic(x))
                arguments = [address(x) if is_symbolic(x) else x for x in command.arguments]
                commands.commands[i] = Launch(
                    command.kernel.loading(words), command.grid, arguments
                )
        self.kept.append(commands)
        return launcher_for(commands, single, None)

    def end(self) -> list[Storage]:
        """Make `graph`, and list the storages that a replay writes."""
        self.backend.enter()
        try:
            writes, self._writes = self._writes, {}
            return [x for x in _settled(self.backend) if x.writes != writes.get(x)]
        finally:
            for stream, pool in self._usual_pools.items():
                stream.pool = pool
            self.graph = self.stream.native.end_capture()

    def replay(self, numbers: Sequence[Any]) -> None:
        stream, runtime = self.backend.enter(), cupy().cuda.runtime
        formats = "".join("d" if x.is_float else "q" for x in self._symbols)
        packed = struct.pack(formats, *(x.value(numbers) for x in self._symbols))
        words = np.frombuffer(packed, np.int64)
        for i, table in enumerate(self._tables):
            part, up = words[i * _TABLE_WORDS :][:_TABLE_WORDS], runtime.memcpyHostToDevice
            runtime.memcpyAsync(table.address, part.ctypes.data, part.nbytes, up, stream.handle)
        self.graph.launch(stream.native)
