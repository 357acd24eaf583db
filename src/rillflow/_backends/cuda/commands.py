"""A call's work on a GPU, written down once for its layouts: allocations, launches, library calls.

A *builder* is `builder(commands, out, *operands, **attrs)`, where `out` is the result's spec, or a
tuple of them. It gets a `Buffer` for each tensor and a `Number` for each number, adds commands, and
returns its results' buffers, which may lie in any order. It sees no value and no address, so the
same list serves eager calls, plans and graphs. If its primitive writes in place, it may also get
`into=`, the targets. It raises `Unsupported` to pass the call on.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from rillflow._backends.cuda.buffers import Buffer, Number, Table
from rillflow._backends.cuda.kernel import GpuKernel, kernel_for
from rillflow._codegen.language import F64, I64
from rillflow._core.dtype import DType, uint8
from rillflow._core.spec import dense_strides

if TYPE_CHECKING:
    from rillflow._backends.cuda.backend import CudaBackend

ALIGNMENT = 16
"""The bytes of the widest load."""
THREADS = 256
MOST_WORDS = 4096 // 8
"""Of a kernel's parameters."""

_MOST_BLOCKS = 2**31 - 1, 65535, 65535
_BLOCKS_PER_MULTIPROCESSOR = 64


class Unsupported(Exception):
    """A builder cannot serve a call."""


class Allocation(NamedTuple):
    slot: int
    nbytes: int


class Launch(NamedTuple):
    kernel: GpuKernel
    grid: tuple[int, ...]
    arguments: Sequence[Any]
    """A `Buffer`, a `Number` or a constant for each of the kernel's words."""


class LibraryCall(NamedTuple):
    function: Callable[..., Any]
    arguments: Sequence[Any]


Command = Allocation | Launch | LibraryCall


def _parameter(x: Any, words: list[Any]) -> Any:
    if x is None:
        return None
    if type(x) is Table:
        words += x
        return len(x)
    if type(x) is not Buffer and type(x) is not Number and isinstance(x, list | tuple):
        return tuple([_parameter(item, words) for item in x])
    words.append(x)
    if type(x) is Buffer:
        return x.dtype
    return F64 if issubclass(x.type if type(x) is Number else type(x), float) else I64


class CommandList:
    """Its first slots are the `operands`, which include any targets, and the rest it allocates."""

    def __init__(self, backend: CudaBackend, operands: Sequence[Buffer | Number | None]) -> None:
        self.backend, self.operands = backend, operands
        self.commands: list[Command] = []
        self.results: list[Buffer] = []
        """Each fills a slot of its own."""
        self._slots = len(operands)

    def empty(
        self, shape: Iterable[int], dtype: DType, order: Iterable[int] | None = None
    ) -> Buffer:
        """Uninitialised memory. Unless it is a result, it is freed after its last use."""
        sizes = tuple(shape)
        strides = dense_strides(sizes, range(len(sizes)) if order is None else order)
        self.commands.append(Allocation(self._slots, max(math.prod(sizes) * dtype.itemsize, 1)))
        self._slots += 1
        return Buffer(self._slots - 1, sizes, strides, dtype, ALIGNMENT)

    def workspace(self, nbytes: int) -> Buffer:
        return self.empty((nbytes,), uint8)

    def blocks_for(self, count: int, threads: int = THREADS) -> int:
        """A grid for a `grid_loop` over `count` indices."""
        most = _BLOCKS_PER_MULTIPROCESSOR * self.backend.facts.multiprocessors
        return min(-(-count // threads), most)

    def launch(
        self,
        body: Callable[..., None],
        grid: int | tuple[int, ...],
        threads: int,
        /,
        *arguments: Any,
        **constants: Any,
    ) -> None:
        """Run a function of the kernel language in a grid of blocks.

        A buffer arrives as `Elements`, an integer as an I64 and a float as an F64, also inside
        lists; None stays, and a `Table` is a `Pointer` to I64 that is only read. The kernel is
        compiled once for those types and the hashable `constants`.
        """
        words: list[Any] = []
        parameters = _parameter(arguments, words)
        blocks = (*((grid,) if isinstance(grid, int) else grid), 1, 1)[:3]
        if len(words) > MOST_WORDS or any(map(int.__gt__, blocks, _MOST_BLOCKS)):
            raise Unsupported
        if all(blocks):
            kernel = kernel_for(body, parameters, tuple(constants.items()), threads)
            self.commands.append(Launch(kernel, blocks, words))

    def call(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Have `function(stream, *arguments)` queue work, with an address for each buffer."""
        self.commands.append(LibraryCall(function, arguments))
