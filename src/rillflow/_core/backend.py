"""The interface between the core and a kind of device."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from rillflow._core.device import Device
    from rillflow._core.dispatch.call import Call, Kernel
    from rillflow._core.dispatch.primitive import Primitive

Array: TypeAlias = Any
"""An array of a back end: NumPy's, or another with its `shape`, `dtype` and `strides`."""


class ArrayLayout(NamedTuple):
    """An array without its memory."""

    shape: tuple[int, ...]
    dtype: np.dtype
    strides: tuple[int, ...]


class Row(NamedTuple):
    """One among many calls. Its operands and targets are positions in a list that all share."""

    call: Call
    operands: Sequence[int]
    targets: Sequence[int]


class GraphPasses(NamedTuple):
    """The passes that a back end adds to the neutral ones. Each changes a program in place."""

    before_hoisting: Sequence[Callable[[Any, Any], None]] = ()
    """These also take the program's weights. Work that they add on those alone runs only once."""
    after_hoisting: Sequence[Callable[[Any], None]] = ()


class Costs(NamedTuple):
    """Estimates, by which `compile` judges whether deferring pays. Times are in nanoseconds."""

    bandwidth: float = 1
    """How many times as fast as main memory its memory is."""
    launch: float = 0
    """What the host spends on each kernel in eager mode, and not in a graph."""
    run: float = 0
    """What starting a graph costs beyond the CPU's."""


class Backend:
    """A device's kernels, graph support and memory. Strides and offsets count bytes.

    This base class serves the devices that have none: `meta`, and placements.
    """

    # Kernels

    kernel_sets: tuple[str, ...] = ()
    """The names that its kernels have in `Primitive.register`, the most preferred first.

    The kernels that a primitive has in one set must accept different calls.
    """
    namespace: Any = None
    """The NumPy-like functions that array kernels call."""

    def bind(self, call: Call) -> Kernel:
        """The first kernel that accepts a call whose results are on this device."""
        for name in self.kernel_sets:
            for binder in call.primitive.binders.get(name, ()):
                if (kernel := binder(call)) is not None:
                    return self.running(kernel)
        raise NotImplementedError(f"{call.primitive.name} has no kernel for {call.out.device}")

    def specialize(
        self, call: Call, operands: Sequence[Any], results: Sequence[ArrayLayout], writes: bool
    ) -> Callable[..., Any] | None:
        """For a plan: something quicker than `call.kernel` that gives the same bits and layouts.

        `operands` has an `ArrayLayout` for each tensor, and an example of each number. The function
        takes a storage's array and an offset for each tensor, then for each result if it `writes`.
        A back end with device memory always gives one.
        """
        return None

    def fuses(self, primitive: Primitive[Any]) -> bool:
        """Whether it has a kernel for a primitive that elsewhere runs as several others."""
        return False

    def specialize_many(
        self, rows: Sequence[Row], operands: Sequence[Any]
    ) -> Callable[..., Any] | None:
        """For `foreach`: all the calls as one function, for arrays that lie like `operands`.

        It takes what that of `specialize` does, and gives the results of the rows with no targets.
        """
        return None

    def transfers(self, call: Call) -> dict[int, Device]:
        """The positions of the CPU operands that move to this device before a call."""
        return {}

    def running(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Adapt a function of `namespace`'s arrays to this back end's own, in any thread."""
        return function

    def synchronize(self) -> None:
        """Wait for the work that was queued on this device."""

    # Graphs

    costs = Costs()

    def acting_for(self, thread: int) -> contextlib.AbstractContextManager[Any]:
        """A block whose work is queued where another thread's would be."""
        return contextlib.nullcontext()

    def defers(self, call: Call) -> bool:
        """Whether `compile` may run a call later, in a graph. No value may make it fail."""
        return False

    def choices(self) -> Hashable:
        """The settings of its own that its kernels go by."""
        return None

    def graph_passes(self) -> GraphPasses:
        """The passes for a program on this device."""
        return GraphPasses()

    def executable(self, program: Any, workspace: dict[Backend, Any] | None) -> Any:
        """A `_graph.executable.Executable` for an optimised program, or None to interpret it.

        Programs that never run at the same time share a `workspace`, in which a back end may keep
        the memory of their intermediate values. Without one, it keeps none between runs.
        """
        return None

    # Memory

    array_type: Any = None
    has_device_memory = False
    """Whether its arrays lie outside main memory, where NumPy cannot read them."""

    def empty(
        self, shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...] | None = None
    ) -> Array:
        """An uninitialised array. `strides` must leave no gaps."""
        raise NotImplementedError

    def asarray(self, value: Any, dtype: np.dtype) -> Array:
        """A kernel's result, which may be a scalar or of a wider dtype, as an array of `dtype`."""
        raise NotImplementedError

    def window(
        self,
        array: Array,
        shape: tuple[int, ...],
        dtype: np.dtype,
        offset: int,
        strides: tuple[int, ...],
    ) -> Array:
        """Another array in the block of memory that a dense one fills."""
        raise NotImplementedError

    def copy(self, destination: Array, source: Array) -> None:
        """Copy between two arrays of one shape and dtype, in any layouts."""
        raise NotImplementedError

    def relocated(self, array: Array, strides: tuple[int, ...]) -> Array:
        """A copy in another dense layout, which is to take the array's place for all its users."""
        self.copy(result := self.empty(array.shape, array.dtype, strides), array)
        return result

    def clone(self, array: Array) -> Array:
        """A dense copy, with its dimensions in the same order."""
        return array.copy("K")

    def to_host(self, array: Array) -> np.ndarray:
        """The elements in main memory, which may be the array itself."""
        raise NotImplementedError

    def from_host(self, array: np.ndarray) -> Array:
        """The elements in this device's memory, which may be the array itself."""
        raise NotImplementedError

    def pinned(
        self, shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...], nbytes: int
    ) -> np.ndarray:
        """For an accelerator: an array in page-locked main memory. Its `base` has `is_pinned`."""
        raise NotImplementedError

    def record_stream(self, storage: Any, stream: Any) -> None:
        """For an accelerator: keep a dead storage's memory until a stream is done with it."""
        raise NotImplementedError

    def address(self, array: Array) -> int:
        """The address of an array's first element."""
        raise NotImplementedError

    def is_writable(self, array: Array) -> bool:
        """False for read-only memory that came from another library."""
        return True

    def may_overlap(self, a: Array, b: Array) -> bool:
        """Whether two storages' arrays may share memory, as those from another library can."""
        return False
