"""`flow.export.tosa`, and what it returns."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rillflow._core.checks import describe
from rillflow._core.dtype import DType, bool_
from rillflow._core.modes import switched
from rillflow._core.pytree import tree_map
from rillflow._core.spec import Spec
from rillflow._core.tensor import Tensor, adopt
from rillflow._graph.ir import type_of
from rillflow._ops.sparse.storage import is_sparse
from rillflow._transforms.tracing import GraphBreak
from rillflow.compiler._signature import signature
from rillflow.export._tosa import iree
from rillflow.export._tosa.capture import capture, outline_of, prepare, tensors_of
from rillflow.export._tosa.conversion import converted
from rillflow.export._tosa.ir import Value
from rillflow.export._tosa.passes.checks import Check
from rillflow.export._tosa.passes.narrowing import check_examples
from rillflow.export._tosa.text import Variant, printed
from rillflow.serialization._atomic import replacing


class _Side:
    """The function's arguments or its results: as the model has them, and as TOSA does."""

    def __init__(self, outline: Any, specs: Sequence[Spec], values: Sequence[Value]) -> None:
        self.outline, self.specs = outline, [spec.new() for spec in specs]
        self.values = [Value("argument", x.shape, x.dtype) for x in values]  # Without the weights.

    def __str__(self) -> str:
        return ", ".join(map(type_of, self.specs))


class _Effects(NamedTuple):
    """What a model does besides returning, which only the compiled function can do too.

    It runs a `variant` that also returns the `written` inputs, and a flag for each of the `checks`.
    """

    variant: Variant | None = None
    written: Sequence[int] = ()
    checks: Sequence[Check] = ()


class TosaProgram:
    """A model as `tosa` exported it. `text` is its MLIR module, weights included."""

    _effects = _Effects()

    def __init__(self, text: str, arguments: _Side, results: _Side, effects: _Effects) -> None:
        self.text, self._arguments, self._results, self._effects = text, arguments, results, effects

    def __repr__(self) -> str:
        return f"<TosaProgram ({self._arguments}) -> ({self._results})>"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the text to a file, which is replaced only once the new one is whole."""
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"save: path must be a string or a path, not {describe(path)}")
        with replacing(path) as file:
            file.write(self.text.encode())

    def compile(self, *flags: str) -> Callable[..., Any]:
        """A function like the model, which IREE runs on this CPU. `flags` go to `iree-compile`.

        It takes arguments like the example inputs, and its results have no gradients. Like the
        model, it writes to its arguments, and raises for values such as an index out of range.
        """
        arguments, results, lock = self._arguments, self._results, threading.Lock()
        variant, written, checks = self._effects
        extras = [arguments.values[i] for i in written] + [Value("argument", (1,), bool_)] * len(
            checks
        )
        text = variant.within(self.text) if variant else self.text
        run = iree.compiled(text, arguments.values, [*results.values, *extras], flags)

        def main(*inputs: Any) -> Any:
            _check_outline(arguments, inputs)
            triples = zip(
                given := tensors_of(inputs), arguments.specs, arguments.values, strict=True
            )
            arrays = [_input_array(i, x, spec, y.dtype) for i, (x, spec, y) in enumerate(triples)]
            _check_apart(arrays, written)
            with lock:
                arrays = run(arrays)
            specs = [*results.specs, *(arguments.specs[i] for i in written)]
            for check, fails in zip(checks, arrays[len(specs) :], strict=True):
                if fails.any():
                    raise check.failure()
            outputs = [
                adopt(array.astype(spec.dtype._numpy, copy=False), spec)
                for array, spec in zip(arrays, specs, strict=False)
            ]
            with switched(grad=False):
                for i, new in zip(written, outputs[len(results.specs) :], strict=True):
                    given[i].copy_(new)
            tensors = iter(outputs)
            return tree_map(lambda x: next(tensors) if x is Tensor else x, results.outline)

        return main


def _check_outline(arguments: _Side, inputs: tuple[Any, ...]) -> None:
    """Arguments other than tensors were fixed at export, so they must equal their examples."""
    outlines = arguments.outline, outline_of(inputs)
    with contextlib.suppress(GraphBreak):
        if signature(outlines[0], []) == signature(outlines[1], []):
            return
    wanted, given = (tree_map(lambda x: "tensor" if x is Tensor else x, y) for y in outlines)
    raise TypeError(
        f"main: the arguments must be like the examples, {wanted}, and equal to those that are no"
        f" tensors; got {given}"
    )


def _check_apart(arrays: Sequence[np.ndarray], written: Sequence[int]) -> None:
    """The program was traced for inputs that do not see each other's writes."""
    for i in written:
        for j, other in enumerate(arrays):
            if i != j and np.shares_memory(arrays[i], other):
                raise RuntimeError(
                    f"main: input {i} is written, so it must not share memory with input {j}"
                )


def _input_array(position: int, x: Tensor, spec: Spec, held: DType) -> np.ndarray:
    """`held` is the argument's dtype in TOSA."""
    if is_sparse(x) or (x.shape, x.dtype, x.device) != (spec.shape, spec.dtype, spec.device):
        raise RuntimeError(
            f"main: input {position} must be a dense {type_of(spec)} on the CPU, as its example"
            f" was, got {type_of(x._spec)} on {x.device}"
        )
    array = x._array()
    if held is not spec.dtype and (lost := array[array.astype(held._numpy) != array]).size:
        raise ValueError(f"main: with narrow_int64, input {position} must fit int32, got {lost[0]}")
    return array


def tosa(
    model: Callable[..., Any], *example_inputs: Any, narrow_int64: bool = False
) -> TosaProgram:
    """Export a module, an `nn.Graph` or a function to TOSA 1.0, for inputs like the examples.

    The tensors among the examples are the arguments of `@main`. All else is fixed as it is now:
    shapes, weights, other arguments, and whether each module trains. TOSA 1.0 lacks int64, though
    IREE runs it; `narrow_int64` holds it in int32, where each value must fit. What TOSA cannot
    express raises `NotImplementedError`, which names the operator and the line that called it.

    >>> program = flow.export.tosa(nn.Linear(3, 2), flow.ones(4, 3))
    >>> print(program.text.splitlines()[1].strip())
    func.func @main(%arg0: tensor<4x3xf32>) -> (tensor<4x2xf32>) {
    """
    try:
        program, outline, written = capture(model, example_inputs)
    except GraphBreak as error:
        error.args = (f"export.tosa: {error}",)
        raise
    specs = [[x.spec for x in side] for side in (program.inputs, program.outputs)]
    prepare(program)
    arguments, results, flags = converted(program, narrow_int64)
    if narrow_int64:
        check_examples(program, [x._array() for x in tensors_of(example_inputs)])
    count = len(results) - len(written)
    text, variant = printed(
        arguments, results[:count], [*results[count:], *(flag for _, flag in flags)]
    )
    return TosaProgram(
        text,
        _Side(outline_of(example_inputs), specs[0], arguments),
        _Side(outline, specs[1][:count], results[:count]),
        _Effects(variant, written, [check for check, _ in flags]),
    )
