"""One traced call of a function: when it still applies, and how to run it again."""

from __future__ import annotations

import contextlib
import gc
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rillflow._core import dialect
from rillflow._core.device import META
from rillflow._core.dispatch import mutation
from rillflow._core.modes import switched
from rillflow._core.pytree import leaves_of, map_leaves
from rillflow._core.spec import Spec
from rillflow._core.storage import Storage, layout_lock
from rillflow._core.tensor import Tensor, adopt
from rillflow._distributed.resharded_views import shard_of, write_back
from rillflow._distributed.shards import GlobalSpec, dense_shard, wrap_shard
from rillflow._graph import interpreter
from rillflow._graph.ir import Value
from rillflow._graph.optimization import optimize
from rillflow._graph.passes.dead_code import needed_for
from rillflow._transforms.tracing import Tracer, graph_break
from rillflow.compiler._signature import check_holds_no_tensors


def array_of(tensor: Tensor) -> np.ndarray:
    return (shard_of(tensor) if tensor._spec.is_global else tensor)._array()


class Form(NamedTuple):
    """What makes a tensor of an array."""

    spec: Spec
    piece: Spec

    @staticmethod
    def of(tensor: Tensor) -> Form:
        if tensor.device is META or tensor.is_sparse:
            graph_break("a meta or sparse tensor cannot enter or leave a graph")
        spec = tensor._spec
        if not isinstance(spec, GlobalSpec):
            return Form(spec, spec.preserved())
        return Form(spec, dense_shard(spec.preserved(), spec.sharding))

    def around(self, piece: Tensor) -> Tensor:
        if not isinstance(self.spec, GlobalSpec):
            return piece
        return wrap_shard(piece, self.spec.preserved(), self.spec.sharding)

    def __call__(self, array: np.ndarray) -> Tensor:
        return self.around(adopt(array, self.piece))


class Recording:
    """Its methods stand in the order of their use: while tracing, after it, and for each run."""

    def __init__(self) -> None:
        self.tracer = Tracer()
        self.program = self.tracer.program
        self._arguments: list[tuple[Storage, Value]] = []
        self._given: list[tuple[Tensor, Storage, Spec]] = []
        self._conditions: list[Callable[[], bool]] = []

    @contextlib.contextmanager
    def tracing(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """The block must keep none of its tensors. Whatever else does, gets their values."""
        try:
            with self.tracer.active():
                yield
        except Exception as error:
            traceback.clear_frames(error.__traceback__)
            self._close()
            self.abandon(tensors)
            raise
        self._close()
        held = {storage for _, storage, _, _ in self._watched}
        if any(storage.exported and storage not in held for storage in self._written):
            self.abandon(tensors)  # The array may be new in each call, or may be meant to last.
            graph_break("a tensor that is made from a NumPy array must not be written; clone it")

    def stand_in(self, tensor: Tensor) -> Tensor:
        """A traced leaf like a tensor, whose values each run is given."""
        form = Form.of(tensor)
        piece = self.tracer.tensor_for(value := self.tracer.input(form.piece))
        self._arguments.append((piece._storage, value))
        return form.around(piece).requires_grad_(tensor.requires_grad)

    def arguments(self, nest: Any, tensors: Sequence[Tensor]) -> Any:
        stand_ins = {tensor: self.stand_in(tensor) for tensor in tensors}
        self._given = [(x, x._storage, x._spec) for x in stand_ins.values()]
        return map_leaves(lambda leaf: stand_ins[leaf] if isinstance(leaf, Tensor) else leaf, nest)

    def value_of(self, tensor: Tensor) -> Value:
        return self.tracer.read(shard_of(tensor) if tensor.is_global else tensor)

    def returns(self, nest: Any) -> list[Tensor]:
        """Note the function's results, and list the tensors among them."""
        given, self._given = self._given, []
        if any(x._storage is not storage or x._spec is not spec for x, storage, spec in given):
            graph_break("an argument must not be given another shape or other memory in place")
        if any(x.grad_fn is not None for x, _, _ in given):
            graph_break("an argument must not be given a history in place")
        for leaf in leaves_of(nest):
            check_holds_no_tensors(leaf)
        tensors = list(dict.fromkeys(x for x in leaves_of(nest) if isinstance(x, Tensor)))
        self.program.outputs = list(map(self.value_of, tensors))
        self._forms = list(map(Form.of, tensors))
        places = {x: _Output(i) for i, x in enumerate(tensors)}
        self._outline = map_leaves(lambda x: places[x] if isinstance(x, Tensor) else x, nest)
        return tensors

    def require(self, condition: Callable[[], bool]) -> None:
        self._conditions.append(condition)

    def _close(self) -> None:
        """Find what the function wrote, and what it left behind."""
        tracer, program = self.tracer, self.program
        pairs = [*self._arguments, *tracer.captured.items()]
        program.inputs = [value for _, value in pairs]
        written = [i for i, pair in enumerate(pairs) if tracer.is_written(*pair)]
        program.updates = {pairs[i][1]: tracer.whole(pairs[i][0]) for i in written}
        self._written_arguments = [i for i in written if i < len(self._arguments)]
        self.captured = list(tracer.captured)
        self._written = {pairs[i][0] for i in written if i >= len(self._arguments)}
        del pairs, self._arguments[:], self._given[:]
        watched = self._forget_met_tensors()
        if tracer.survivors():
            gc.collect()
        left = tracer.survivors()
        self._left = [weakref.ref(storage) for storage in left]
        self._left_values = list(map(tracer.whole, left))
        program.outputs += self._left_values
        self._watched = [x for x in watched if x[0]() is not None]

    def _forget_met_tensors(self) -> list[tuple[weakref.ref[Tensor], Storage, Spec, bool]]:
        """Those that were the function's own, such as views of parameters, die here."""
        met, self.tracer.met = self.tracer.met.values(), {}
        written = [x.payload._versions for x in met if x.payload._storage in self._written]
        self._versions = list({id(counter): counter for counter in written}.values())
        return [(x.tensor, x.payload._storage, x.payload._spec, x.history[2]) for x in met]

    @property
    def left_tensors_behind(self) -> bool:
        return bool(self._left)

    def abandon(self, tensors: Sequence[Tensor]) -> None:
        """It will not run. Give values to what it left behind, and change nothing else."""
        if self._left:
            arrays = [*map(array_of, tensors), *(storage.array for storage in self.captured)]
            known = dict(zip(self.program.inputs, arrays, strict=True))
            nodes = needed_for(self.program.nodes, self._left_values, with_effects=True)
            # Those of a backward pass cannot have any, nor those of an operator that refuses.
            with contextlib.suppress(KeyError, RuntimeError, IndexError, ValueError):
                values = interpreter.evaluate(nodes, known, self._left_values)
                self._fill_left([array.copy("K") for array in values])

    def _fill_left(self, arrays: Iterable[np.ndarray]) -> None:
        for reference, array in zip(self._left, arrays, strict=True):
            if (storage := reference()) is not None:
                storage.__class__, storage.array = Storage, array
                storage.writes += 1

    def optimize(self, is_inference: bool) -> None:
        """Memory that others can write unnoticed cannot be prepared ahead."""
        steady = {
            value: storage
            for storage, value in self.tracer.captured.items()
            if is_inference and storage not in self._written and not storage.exported
        }
        self._preparation = optimize(self.program, steady)
        self._weights = [steady[value] for value in self._preparation.inputs]
        self._prepared: tuple[list[object], list[np.ndarray]] | None = None
        """The weights' stamps, and what was made of them then. As one, for other threads."""
        self.tape = self.tracer.tape
        del self.tracer

    def numbers(self) -> list[Any] | None:
        """The symbolic scalars for a run now, or None if the function must be traced again."""
        for reference, storage, spec, needs_grad in self._watched:
            if (x := reference()) is None:  # Its name was given to another tensor.
                return None
            if x._storage is not storage or x._spec is not spec or x._requires_grad != needs_grad:
                return None
        for condition in self._conditions:
            if not condition():
                return None
        return self.tape.play()

    def holding_layouts(self, tensors: Sequence[Tensor]) -> contextlib.AbstractContextManager[Any]:
        """In the block, no other thread moves memory that a run writes."""
        written = [*self._written, *(tensors[i]._storage for i in self._written_arguments)]
        if written and dialect.current().shares_sent_tensors:
            return layout_lock
        for storage in written:
            if storage.array.strides != storage.spec.byte_strides and storage.is_private:
                return layout_lock
        return contextlib.nullcontext()

    def with_written_copied(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        written = self._written_arguments
        return [x.detach().clone() if i in written else x for i, x in enumerate(tensors)]

    def has_aliases(self, tensors: Sequence[Tensor]) -> bool:
        """Whether memory that the run writes comes in twice, which a program cannot know."""
        storages = [tensor._storage for tensor in tensors]
        return not self._written.isdisjoint(storages) or any(
            storages.count(storages[i]) > 1 or storages[i] in self.captured
            for i in self._written_arguments
        )

    def _prepared_weights(self) -> list[np.ndarray]:
        stamps, known = [storage.stamp for storage in self._weights], self._prepared
        if known is not None and known[0] == stamps:
            return known[1]
        if known is not None and any(storage.exported for storage in self._weights):
            self.require(lambda: False)  # The next trace leaves those out.
        self._prepared = known = None  # The old arrays go before the new ones come.
        program, arrays = self._preparation, [storage.array for storage in self._weights]
        given = dict(zip(program.inputs, arrays, strict=True))
        prepared = interpreter.evaluate(program.nodes, given, program.outputs)
        self._prepared = stamps, prepared
        return prepared

    def inputs(self, tensors: Sequence[Tensor]) -> list[np.ndarray]:
        for i in self._written_arguments:
            with switched(grad=False):
                mutation.check_writable(tensors[i], tensors[i]._spec, recording=False)
        prepared = self._prepared_weights()
        return [*map(array_of, tensors), *[x.array for x in self.captured], *prepared]

    def conclude(self, tensors: Sequence[Tensor], outputs: Sequence[np.ndarray]) -> list[Tensor]:
        """Note what a run changed, and make tensors of its results."""
        for storage in self._written:
            storage.writes += 1
        for counter in self._versions:
            counter[0] += 1
        for i in self._written_arguments:
            mutation.mark_written(tensors[i])
            write_back(tensors[i])
        if self._left:
            self._fill_left(outputs[-len(self._left) :])
        return [form(array) for form, array in zip(self._forms, outputs, strict=False)]

    def nested(self, results: Sequence[Tensor]) -> Any:
        """The function's results, from the tensors among them."""
        if type(self._outline) is _Output:
            return results[0]
        return map_leaves(lambda x: results[x.index] if type(x) is _Output else x, self._outline)


class _Output:
    """Stands for a tensor in the outline of a function's results."""

    def __init__(self, index: int) -> None:
        self.index = index
