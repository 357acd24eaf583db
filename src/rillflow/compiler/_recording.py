"""One traced call of a function: its program, its guards, and its inputs and outputs."""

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
from rillflow._core.pytree import tree_flatten, tree_map
from rillflow._core.spec import Spec
from rillflow._core.storage import Storage, layout_lock
from rillflow._core.tensor import Tensor, adopt
from rillflow._distributed.resharded_views import shard_of, write_back
from rillflow._distributed.shards import GlobalSpec, dense_shard, wrap_shard
from rillflow._graph import interpreter
from rillflow._graph.feed import Feed, holds_pending
from rillflow._graph.ir import Value
from rillflow._graph.optimization import optimize
from rillflow._graph.passes.dead_code import needed_for
from rillflow._ops.sparse.storage import is_sparse
from rillflow._transforms.tracing import GraphTracer, graph_break
from rillflow.compiler._signature import check_holds_no_tensors


def array_of(tensor: Tensor) -> np.ndarray:
    return (shard_of(tensor) if tensor.is_global else tensor)._array()


class TensorTemplate(NamedTuple):
    """The metadata needed to wrap an array as a tensor, local or global."""

    spec: Spec
    shard: Spec

    @staticmethod
    def of(tensor: Tensor) -> TensorTemplate:
        if tensor.device is META or is_sparse(tensor):
            graph_break("a meta or sparse tensor cannot enter or leave a graph")
        spec = tensor._spec
        if not isinstance(spec, GlobalSpec):
            return TensorTemplate(spec, spec.preserved())
        return TensorTemplate(spec, dense_shard(spec.preserved(), spec.sharding))

    def wrap(self, shard: Tensor) -> Tensor:
        if not isinstance(self.spec, GlobalSpec):
            return shard
        return wrap_shard(shard, self.spec.preserved(), self.spec.sharding)

    def __call__(self, array: np.ndarray) -> Tensor:
        return self.wrap(adopt(array, self.shard))


class Recording:
    """The methods are in the order of their use: while tracing, after it, and for each run.

    A tensor *escapes* if the function makes it and stores it outside, as on a module. Its storage
    is an extra output of the program, and is filled by the first run.
    """

    def __init__(self) -> None:
        self.tracer = GraphTracer()
        self.program, self.feed = self.tracer.program, Feed()
        self._arguments: list[tuple[Storage, Value]] = []
        self._placeholders: list[tuple[Tensor, Storage, Spec]] = []
        self._guards: list[Callable[[], bool]] = []

    @contextlib.contextmanager
    def tracing(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """Trace a block. It must drop its references to traced tensors, or they escape."""
        try:
            with self.tracer.active():
                yield
        except Exception as error:
            traceback.clear_frames(error.__traceback__)
            self._close()
            self.abandon(tensors)
            raise
        self._close()
        held = {storage for _, storage, _, _ in self._guarded}
        if any(storage.exported and storage not in held for storage in self._written):
            self.abandon(tensors)  # The array may be new in each call, or may be meant to last.
            graph_break("a tensor that is made from a NumPy array must not be written; clone it")

    def placeholder(self, tensor: Tensor) -> Tensor:
        """A traced leaf tensor with the same metadata, which is an input of the program."""
        template = TensorTemplate.of(tensor)
        shard = self.tracer.tensor_for(value := self.tracer.input(template.shard))
        self._arguments.append((shard._storage, value))
        return template.wrap(shard).requires_grad_(tensor.requires_grad)

    def arguments(self, tree: Any, tensors: Sequence[Tensor]) -> Any:
        placeholders = {tensor: self.placeholder(tensor) for tensor in tensors}
        self._placeholders = [(x, x._storage, x._spec) for x in placeholders.values()]
        return tree_map(lambda leaf: placeholders[leaf] if isinstance(leaf, Tensor) else leaf, tree)

    def value_of(self, tensor: Tensor) -> Value:
        return self.tracer.read(shard_of(tensor) if tensor.is_global else tensor)

    def returns(self, tree: Any) -> list[Tensor]:
        """Record the function's results, and list the tensors among them."""
        given, self._placeholders = self._placeholders, []
        if any(x._storage is not storage or x._spec is not spec for x, storage, spec in given):
            graph_break("an argument must not be given another shape or other memory in place")
        if any(x.grad_fn is not None for x, _, _ in given):
            graph_break("an argument must not be given a history in place")
        leaves, self._structure = tree_flatten(tree)
        for leaf in leaves:
            check_holds_no_tensors(leaf)
            if holds_pending(leaf):
                graph_break("records and tensor buffers cannot leave a graph; decode them in it")
        tensors = list(dict.fromkeys(x for x in leaves if isinstance(x, Tensor)))
        self.program.outputs = list(map(self.value_of, tensors))
        self._templates = list(map(TensorTemplate.of, tensors))
        places = {x: _Output(i) for i, x in enumerate(tensors)}
        self._leaves = [places[x] if isinstance(x, Tensor) else x for x in leaves]
        return tensors

    def add_guard(self, guard: Callable[[], bool]) -> None:
        """Have the function traced again once `guard` gives False."""
        self._guards.append(guard)

    def _close(self) -> None:
        """Find the inputs that the function wrote, and the tensors that escaped."""
        tracer, program = self.tracer, self.program
        pairs = [*self._arguments, *tracer.captured.items()]
        self.feed.sources = [value for _, value in pairs]
        program.inputs = [*self.feed.sources, *self.feed.inputs.values()]
        written = [i for i, pair in enumerate(pairs) if tracer.is_written(*pair)]
        program.updates = {pairs[i][1]: tracer.read_storage(pairs[i][0]) for i in written}
        self._written_arguments = [i for i in written if i < len(self._arguments)]
        self.captured = list(tracer.captured)
        self._written = {pairs[i][0] for i in written if i >= len(self._arguments)}
        del pairs, self._arguments[:], self._placeholders[:]
        guarded = self._drop_snapshots()
        if tracer.escaped_storages():
            gc.collect()
        escaped = tracer.escaped_storages()
        self._escaped = [weakref.ref(storage) for storage in escaped]
        self._escaped_values = list(map(tracer.read_storage, escaped))
        program.outputs += self._escaped_values
        self._guarded = [x for x in guarded if x[0]() is not None]

    def _drop_snapshots(self) -> list[tuple[weakref.ref[Tensor], Storage, Spec, bool]]:
        """List the tensors to guard. Temporary ones, such as views of parameters, die here."""
        snapshots, self.tracer.snapshots = self.tracer.snapshots.values(), {}
        written = [x.payload._versions for x in snapshots if x.payload._storage in self._written]
        self._versions = list({id(counter): counter for counter in written}.values())
        return [(x.tensor, x.payload._storage, x.payload._spec, x.autograd[2]) for x in snapshots]

    @property
    def has_escaped_tensors(self) -> bool:
        return bool(self._escaped)

    def abandon(self, tensors: Sequence[Tensor]) -> None:
        """For a program that will not run: compute the escaped tensors, and nothing else."""
        if self._escaped:
            arrays = [*map(array_of, tensors), *(storage.array for storage in self.captured)]
            known = dict(zip(self.feed.sources, arrays, strict=True))
            nodes = needed_for(self.program.nodes, self._escaped_values, with_effects=True)
            # Results of a backward pass, or of an operator that raises, stay without values.
            with contextlib.suppress(KeyError, RuntimeError, IndexError, ValueError):
                values = interpreter.evaluate(nodes, known, self._escaped_values)
                self._fill_escaped([array.copy("K") for array in values])

    def _fill_escaped(self, arrays: Iterable[np.ndarray]) -> None:
        for reference, array in zip(self._escaped, arrays, strict=True):
            if (storage := reference()) is not None:
                storage.__class__ = Storage
                storage.hold(array)
                storage.writes += 1

    def optimize(self, is_inference: bool) -> None:
        """Run the passes. Exported memory can change unnoticed, so it is not prepared ahead."""
        weights = {
            value: storage
            for storage, value in self.tracer.captured.items()
            if is_inference and storage not in self._written and not storage.exported
        }
        self._preparation = optimize(self.program, weights)
        self._weights = [weights[value] for value in self._preparation.inputs]
        self._prepared: tuple[list[object], list[np.ndarray]] | None = None
        """The weights' stamps and the arrays prepared from them: one tuple, set atomically."""
        self.tape = self.tracer.tape
        del self.tracer

    def numbers(self) -> list[Any] | None:
        """The symbolic scalars for a run now, or None if the function must be traced again."""
        for reference, storage, spec, needs_grad in self._guarded:
            if (x := reference()) is None:  # Its name was given to another tensor.
                return None
            if x._storage is not storage or x._spec is not spec or x._requires_grad != needs_grad:
                return None
        for guard in self._guards:
            if not guard():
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
        """Whether memory that the run writes is in two inputs, which a program cannot express."""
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
            self.add_guard(lambda: False)  # The next trace leaves those out.
        self._prepared = known = None  # Free the old arrays before making new ones.
        program, arrays = self._preparation, [storage.array for storage in self._weights]
        given = dict(zip(program.inputs, arrays, strict=True))
        prepared = interpreter.evaluate(program.nodes, given, program.outputs)
        self._prepared = stamps, prepared
        return prepared

    def inputs(self, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> list[np.ndarray]:
        for i in self._written_arguments:
            with switched(grad=False):
                mutation.check_writable(tensors[i], tensors[i]._spec, recording=False)
        prepared = self._prepared_weights()
        arrays = [*map(array_of, tensors), *[x.array for x in self.captured]]
        return [*arrays, *self.feed.run(arrays, numbers), *prepared]

    def finish(self, tensors: Sequence[Tensor], outputs: Sequence[np.ndarray]) -> list[Tensor]:
        """Bump the versions of what a run wrote, and wrap its results as tensors."""
        for storage in self._written:
            storage.writes += 1
        for counter in self._versions:
            counter[0] += 1
        for i in self._written_arguments:
            mutation.mark_written(tensors[i])
            write_back(tensors[i])
        if self._escaped:
            self._fill_escaped(outputs[-len(self._escaped) :])
        return [template(array) for template, array in zip(self._templates, outputs, strict=False)]

    def unflatten(self, results: Sequence[Tensor]) -> Any:
        """Put the output tensors into the structure that the function returned."""
        leaves = [results[x.index] if type(x) is _Output else x for x in self._leaves]
        return leaves[0] if self._structure.is_leaf() else self._structure.unflatten(leaves)


class _Output:
    """The placeholder for an output tensor in the structure of a function's results."""

    def __init__(self, index: int) -> None:
        self.index = index
