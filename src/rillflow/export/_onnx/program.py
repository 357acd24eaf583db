"""`flow.export.onnx`, and what it returns."""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Mapping, Sequence
from typing import IO, Any

import numpy as np

from rillflow import _extras, _lazy
from rillflow._core.checks import as_int, describe
from rillflow._core.dispatch.errors import named
from rillflow._core.pytree import tree_leaves
from rillflow._core.tensor import Tensor
from rillflow._ops.creation.data import elements, tensor
from rillflow.export._capture.capture import capture
from rillflow.export._capture.decisions import CaptureError
from rillflow.export._capture.ir import Program
from rillflow.export._onnx import writing
from rillflow.export._onnx.conversion import converted, outputs_of
from rillflow.export._onnx.expansions import expansion

DEFAULT_OPSET, OLDEST_OPSET = 20, 11


def runtime() -> Any:
    try:
        return _lazy.module("onnxruntime")
    except ModuleNotFoundError as error:
        message = f"running an ONNX model needs onnxruntime; {_extras.advice('onnx')}"
        raise ModuleNotFoundError(message, name=error.name) from error


class OnnxProgram:
    """A model as `onnx` exported it, with a copy of its weights. Calling it needs ONNX Runtime."""

    def __init__(self, model: Any, arrays: dict[str, np.ndarray], source: Program) -> None:
        self._model, self._arrays, self._session = model, arrays, None
        self._argument_tree = source.argument_tree
        self.conditions = [str(x.holds) for x in source.conditions if not x.is_about_emptiness]

    def __repr__(self) -> str:
        sides = self._model.graph.input, self._model.graph.output
        inputs, outputs = (", ".join(x.name for x in side) for side in sides)
        return f"<OnnxProgram ({inputs}) -> ({outputs})>"

    @property
    def model_proto(self) -> Any:
        """A new `onnx.ModelProto`, with the weights in it."""
        return writing.with_weights(self._model, self._arrays)

    def save(
        self, destination: str | os.PathLike[str] | IO[bytes], *, external_data: bool | None = None
    ) -> None:
        """Write the model to a path or a file object. An old file is replaced only by a whole one.

        With `external_data`, the weights go to a second file, whose name adds `.data`. By default
        they do so if they exceed 2 GB, which one file cannot hold.
        """
        is_large = writing.is_too_large(self._model, self._arrays)
        is_path = isinstance(destination, str | os.PathLike)
        if not is_path and not hasattr(destination, "write"):
            raise TypeError(f"save: expected a path or a file object, got {describe(destination)}")
        is_external = is_large if external_data is None else external_data
        if (is_external and not is_path) or (is_large and not is_external):
            raise ValueError("save: weights above 2 GB need external_data, and that needs a path")
        if isinstance(destination, str | os.PathLike):
            writing.write(self._model, self._arrays, os.fspath(destination), is_external)
        else:
            destination.write(self.model_proto.SerializeToString())

    def optimize(self) -> None:
        """A speed hint, which does nothing: exporting has simplified the model."""

    def _start(self) -> Any:
        start = functools.partial(runtime().InferenceSession, providers=["CPUExecutionProvider"])
        if not writing.is_too_large(self._model, self._arrays):
            return start(self.model_proto.SerializeToString())
        self._folder = tempfile.TemporaryDirectory()  # The runtime maps the weights from it.
        self.save(path := os.path.join(self._folder.name, "model.onnx"))
        return start(path)

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        """The model's outputs, from ONNX Runtime on the CPU, for arguments like the examples."""
        leaves = tree_leaves(self._argument_tree.flatten_up_to((args, kwargs)))
        arrays = [np.array(elements(x), order="C") for x in leaves if isinstance(x, Tensor)]
        names = [x.name for x in self._model.graph.input if x.name not in self._arrays]
        if len(names) != len(arrays):
            raise TypeError(f"the model takes the tensors {names}, got {len(arrays)}")
        session = self._session = self._session or self._start()
        return tuple(map(tensor, session.run(None, dict(zip(names, arrays, strict=True)))))


def checked_opset(opset: int | None) -> int:
    newest = writing.library().defs.onnx_opset_version()
    version = DEFAULT_OPSET if opset is None else as_int("opset", opset)
    if not OLDEST_OPSET <= version <= newest:
        raise ValueError(f"the opset must be from {OLDEST_OPSET} to {newest}, got {version}")
    return version


def completed_names(what: str, given: Sequence[str] | None, defaults: Sequence[str]) -> list[str]:
    if isinstance(given, str) or not all(isinstance(x, str) and x for x in given or ()):
        raise TypeError(f"{what} must be a list of names, got {given!r}")
    if len(given := list(given or ())) > len(defaults):
        raise ValueError(f"{what} has {len(given)} names, for only {len(defaults)} tensors")
    return given + list(defaults[len(given) :])


def captured(model: Any, args: Sequence[Any], kwargs: Any, **dynamic: Any) -> Program:
    try:
        return capture(model, args, kwargs, **dynamic, expansions=expansion, target="onnx")
    except CaptureError as error:
        raise named(error, "export.onnx", final=True) from None


def program_of(
    source: Program,
    opset: int,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
    folds: bool = True,
) -> OnnxProgram:
    if not (results := outputs_of(source)):
        raise ValueError("export.onnx: the model must return a tensor, or a pytree of some")
    defaults = [f"output_{i}" for i in range(len(results))] if results[1:] else ["output"]
    ins = completed_names("input_names", input_names, source.input_names)
    while not {*ins}.isdisjoint(defaults):
        defaults = [f"{name}_" if name in ins else name for name in defaults]
    outs = completed_names("output_names", output_names, defaults)
    if len({*ins, *outs}) < len(ins) + len(outs):
        raise ValueError(f"inputs and outputs must all have different names, got {ins} and {outs}")
    graph, inputs, outputs = converted(source, opset, folds)
    sides = dict(zip(ins, inputs, strict=True)), dict(zip(outs, outputs, strict=True))
    shapes = [getattr(x, "shape", ()) for x in results]
    return OnnxProgram(*writing.skeleton(graph, *sides, shapes), source)


def onnx(
    model: Any,
    *example_inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    opset: int | None = None,
) -> OnnxProgram:
    """Export a module, an `nn.Graph` or a function to ONNX, by default in opset 20.

    The tensors among the examples and `kwargs` are the inputs. `dynamic_shapes` follows them, and
    gives a name or a `Dim` to each dimension that may vary. All else is fixed as it is now. What
    ONNX cannot express raises `NotImplementedError`, and code that fixes a varying size or
    branches on a value raises `CaptureError`. Both name the line.

    >>> program = flow.export.onnx(nn.Linear(3, 2), flow.ones(4, 3), dynamic_shapes=[{0: "batch"}])
    >>> program(flow.ones(7, 3))[0].shape
    rillflow.Size([7, 2])
    """
    version = checked_opset(opset)
    source = captured(model, example_inputs, kwargs, dynamic_shapes=dynamic_shapes)
    return program_of(source, version, input_names, output_names)
