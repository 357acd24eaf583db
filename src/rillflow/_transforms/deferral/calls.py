"""The handler that defers kernels.

Only generated code is deferred, which no value can make fail. Any other kernel runs at once, so its
errors come from the line that called it, as in eager mode.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from rillflow import _lazy
from rillflow._core.dispatch.call import Call, handler
from rillflow._core.modes import settings
from rillflow._core.spec import Spec
from rillflow._core.storage import Storage
from rillflow._core.tensor import Tensor, assemble
from rillflow._transforms.deferral.queue import queue
from rillflow._transforms.deferral.storages import Claimed, Pending, untrapped
from rillflow._transforms.deferral.stretch import Window, run_now

_MOST_BYTES = 2**32
"""A larger result may not fit in memory, and the line that asks for it should hear of that."""
_RESULTS_PER_HELD_BYTE = 4

_firsts: weakref.WeakValueDictionary[Hashable, Call] = weakref.WeakValueDictionary()


def _windows(operands: Sequence[Any]) -> list[Any]:
    return [(x._spec, x._storage, x._offset) if isinstance(x, Tensor) else x for x in operands]


def _described(spec: Spec | None) -> Hashable:
    return spec and (spec.shape, spec.dtype, spec.device, spec.strides, spec.is_number)


@handler("deferred")
class DeferredCall(Call):
    @_lazy.attribute
    def _first(self) -> Call | None:
        """What stands for all equal calls in stretches, since the cache of calls makes them anew.

        It is None if the call cannot be deferred.
        """
        specs = [x for x in (*self.operands, *self.results) if x and not x.is_number]
        if any(x.numel * x.dtype.itemsize >= _MOST_BYTES for x in self.results):
            return None
        if len({x.device for x in specs}) > 1 or not self.out.device._backend.defers(self):
            return None
        key = (
            self.primitive,
            *map(_described, self.operands),
            repr(self.attrs),
            *self.attrs.values(),
        )
        choices = self.out.device._backend.choices(), settings.deterministic, settings.winograd
        return _firsts.setdefault((key, choices), self)

    @_lazy.attribute
    def backlog(self) -> int:
        """Bytes that count towards a stretch's end, so that a GPU is not left idle for long."""
        if not self.out.device._backend.has_device_memory:
            return 0
        return sum(x.numel * x.dtype.itemsize for x in self.results) // _RESULTS_PER_HELD_BYTE

    @_lazy.attribute
    def _tensor_count(self) -> int:
        return sum(bool(x and not x.is_number) for x in self.operands)

    def run(self, operands: Sequence[Any]) -> Any:
        if self.kernel is None:
            return super().run(operands)
        storages = self.defer(_windows(operands), ())
        made: list[Tensor] = [
            assemble(spec, storage, 0, [0])
            for spec, storage in zip(self.results, storages, strict=True)
        ]
        return made[0] if self.single else tuple(made)

    def run_into(self, targets: Sequence[Tensor], operands: Sequence[Any]) -> None:
        if self.kernel is not None:
            self.defer(_windows(operands), _windows(targets))

    def defer(self, operands: Sequence[Any], targets: Sequence[Window]) -> Sequence[Storage]:
        first = self._first
        if first is not None and not (self.out.numel == 1 and self._is_counter(targets)):
            made = queue.add(first, operands, targets)
            if made is not None:
                return made
        return self._run_now(operands, targets)

    def _is_counter(self, targets: Sequence[Window]) -> bool:
        """Whether it makes or changes one element from numbers alone. Python often reads those."""
        if not targets:
            return not self._tensor_count
        return self._tensor_count == 1 and type(targets[0][1]) is Storage

    def _run_now(self, operands: Sequence[Any], targets: Sequence[Window]) -> Sequence[Storage]:
        written = queue.stretch.written
        waits = [
            x for x in operands if type(x) is tuple and (type(x[1]) is Pending or x[1] in written)
        ]
        if waits or any(type(x[1]) is not Storage for x in targets):
            queue.flush(self._obstacle())
        if queue.compiler is not None:
            queue.compiler.immediate_calls += 1
        given = [_readable(*x) if type(x) is tuple else x for x in operands]
        into: list[Tensor] = [assemble(*x, [0]) for x in targets]
        if (profiler := settings.profiler) is None:
            return run_now(self, given, into)
        return profiler.timed(self.primitive.name, given, lambda: run_now(self, given, into))

    def _obstacle(self) -> str:
        name = self.primitive.name
        if self._first is None:
            return f"{name} has no generated kernel for these operands"
        return f"{name} uses memory that NumPy or another process shares"


def _readable(spec: Spec, storage: Storage, offset: int) -> Tensor:
    """Memory that the stretch only reads can be read without a flush."""
    return assemble(spec, untrapped(storage) if type(storage) is Claimed else storage, offset, [0])
