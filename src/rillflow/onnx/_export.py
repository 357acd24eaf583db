"""`onnx.export`, which takes the arguments of both of PyTorch's exporters."""

from __future__ import annotations

import contextlib
import enum
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

from rillflow._core.checks import canonical_dim, describe
from rillflow._core.modes import modes, switched
from rillflow._core.pytree import tree_leaves
from rillflow._core.tensor import Tensor
from rillflow._ops.creation.factories import zeros
from rillflow.export._capture import dims
from rillflow.export._capture.capture import signed
from rillflow.export._capture.dims import Dim, Marks
from rillflow.export._capture.expressions import Expr, evaluate
from rillflow.export._capture.ir import Value
from rillflow.export._onnx import writing
from rillflow.export._onnx.program import (
    OnnxProgram,
    captured,
    checked_opset,
    completed_names,
    program_of,
)
from rillflow.export._saved.exported import ExportedProgram
from rillflow.nn.modules.module import Module
from rillflow.testing import assert_close


class TrainingMode(enum.Enum):
    """Whether a module is exported in evaluation mode, as it is, or in training mode."""

    EVAL = 0
    PRESERVE = 1
    TRAINING = 2


class OperatorExportTypes(enum.Enum):
    """What may stand in for an operator that ONNX lacks. Here nothing does: it is refused."""

    ONNX = 0
    ONNX_ATEN = 1
    ONNX_ATEN_FALLBACK = 2
    ONNX_FALLTHROUGH = 3


def is_in_onnx_export() -> bool:
    """Whether this thread is exporting a model to ONNX."""
    return getattr(modes.tracer, "target", None) == "onnx"


@contextlib.contextmanager
def _in_mode(model: Any, mode: TrainingMode) -> Iterator[None]:
    if not isinstance(model, Module) or mode is TrainingMode.PRESERVE:
        yield
        return
    before = {module: module.training for module in model.modules()}
    try:
        model.train(mode is TrainingMode.TRAINING)
        yield
    finally:
        for module, was_training in before.items():
            module.training = was_training


def _labels(name: str, axes: Any) -> dict[int, str]:
    if isinstance(axes, Mapping):
        return dict(axes)
    if not isinstance(axes, list | tuple):
        raise TypeError(f"dynamic_axes of {name} must be a dict or a list, not {describe(axes)}")
    return {axis: f"{name}_dynamic_axes_{i + 1}" for i, axis in enumerate(axes)}


def _marks(
    names: Sequence[str], examples: Sequence[Tensor], axes: Mapping[str, Any]
) -> list[Marks]:
    """A name is only a label here, so dimensions whose examples differ are told apart."""
    sizes: dict[str, int] = {}
    marks: list[Marks] = []
    for name, x in zip(names, examples, strict=True):
        marks.append({})
        for axis, label in _labels(name, axes.get(name, {})).items():
            dim = canonical_dim(axis, x.ndim, f"dynamic_axes of {name}")
            while sizes.setdefault(label, size := x.size(dim)) != size:
                label += "_"
            marks[-1][dim] = Dim(label)
    return marks


def _examples_of(saved: ExportedProgram) -> tuple[Any, Any, list[Marks]]:
    """Arguments like those that a program was captured for, and its sizes that vary."""
    program, sizes = saved._runner.program, saved._runner.examples
    roots = {name: Dim(name, min=low, max=high) for name, (low, high) in program.ranges.items()}  # type: ignore[arg-type]
    devices = iter(saved._runner.devices[len(program.weights) :])

    def example(x: Value) -> Tensor:
        return zeros([evaluate(n, sizes) for n in x.shape], dtype=x.dtype, device=next(devices))

    leaves = [example(x) if type(x) is Value else x for x in program.arguments]
    marks = [
        {dim: evaluate(n, roots) for dim, n in enumerate(x.shape) if type(n) is Expr}
        for x in program.inputs
    ]
    args, kwargs = program.argument_tree.unflatten(leaves)
    return args, kwargs, marks


def _label_outputs(program: OnnxProgram, axes: Mapping[str, Any]) -> None:
    graph = program._model.graph
    if unknown := axes.keys() - {x.name for x in (*graph.input, *graph.output)}:
        warnings.warn(f"dynamic_axes: there is no input or output {sorted(unknown)}", stacklevel=3)
    declared = (*graph.input, *graph.value_info, *graph.output)
    meanings = {n.dim_param: n.dim_param for x in declared for n in x.type.tensor_type.shape.dim}
    for x in graph.output:
        shape = x.type.tensor_type.shape.dim
        for axis, label in axes[x.name].items() if isinstance(axes.get(x.name), Mapping) else ():
            # A runtime may take sizes of one name to be equal, and share memory by them.
            own = shape[axis].dim_param if -len(shape) <= axis < len(shape) else ""
            if own and meanings.setdefault(label, own) == own:
                shape[axis].dim_param = label


def _expose_weights(program: OnnxProgram, names: Sequence[str]) -> None:
    helper = writing.library().helper
    for name in names:
        kind = helper.np_dtype_to_tensor_dtype((array := program._arrays[name]).dtype)
        program._model.graph.input.append(helper.make_tensor_value_info(name, kind, array.shape))


def _verify(program: OnnxProgram, model: Any, args: Sequence[Any], kwargs: Any) -> None:
    results = program(*args, **kwargs)
    with switched(grad=False):
        leaves = [
            x for x in tree_leaves(model(*args, **kwargs)) if isinstance(x, Tensor | int | float)
        ]
    for result, expected in zip(results, leaves, strict=True):
        if isinstance(expected, Tensor):
            tolerance = 1e-2 if expected.dtype._is_half else 1e-4
            assert_close(result, expected.cpu(), rtol=tolerance, atol=tolerance, equal_nan=True)


def export(
    model: Any,
    args: Any = (),
    f: str | os.PathLike[str] | IO[bytes] | None = None,
    export_params: bool = True,
    verbose: bool | None = None,
    training: TrainingMode | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    operator_export_type: OperatorExportTypes | None = None,
    opset_version: int | None = None,
    do_constant_folding: bool = True,
    dynamic_axes: Mapping[str, Any] | None = None,
    keep_initializers_as_inputs: bool | None = False,
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamo: bool = True,
    dynamic_shapes: Any = None,
    external_data: bool | None = None,
    verify: bool = False,
    optimize: bool = True,
    autograd_inlining: bool = True,
    artifacts_dir: str | os.PathLike[str] = ".",
    **unsupported: Any,
) -> OnnxProgram | None:
    """Export a model or an `ExportedProgram` to ONNX, and write it to `f` if that is given.

    A module is exported in evaluation mode, unless `training` says otherwise. Sizes vary by
    `dynamic_shapes`, as for `export.onnx`, or by `dynamic_axes`, which goes by the inputs' names.
    With `dynamo=False` nothing is returned, and a dict at the end of `args` holds keywords.
    `external_data` is as for `ONNXProgram.save`. `verify` compares ONNX Runtime with the model on
    the examples, and `verbose` prints the graph. `optimize` and `autograd_inlining` are hints that
    do nothing, and no artifacts are written.

    >>> axes = {"x": {0: "batch"}}
    >>> flow.onnx.export(nn.ReLU(), flow.ones(1, 3), input_names=["x"], dynamic_axes=axes)
    <OnnxProgram (x) -> (output)>
    """
    _check_unsupported(unsupported, operator_export_type)
    opset = checked_opset(opset_version)
    args, kwargs = tuple(args) if isinstance(args, tuple) else (args,), dict(kwargs or {})
    marks = None
    if isinstance(model, ExportedProgram):
        own_args, own_kwargs, marks = _examples_of(model)
        args, kwargs = (args, kwargs) if args or kwargs else (own_args, own_kwargs)
        model, training = model.module(), training or TrainingMode.PRESERVE
    if not dynamo:
        if f is None:
            raise ValueError("onnx.export: with dynamo=False, f must be given")
        if args and type(args[-1]) is dict and not kwargs:
            args, kwargs = args[:-1], args[-1]
    kwargs = dims.in_order(signed(model), kwargs)
    if dynamic_axes and dynamic_shapes is None:
        names = completed_names(
            "input_names", input_names, dims.input_names(signed(model), args, kwargs)
        )
        examples = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        marks = _marks(names, examples, dynamic_axes)
    dynamic = {"marks": marks} if dynamic_shapes is None else {"dynamic_shapes": dynamic_shapes}
    with _in_mode(model, TrainingMode(training or TrainingMode.EVAL)):
        source = captured(model, args, kwargs, **dynamic)
        weights = {x.name for x in source.weights.values()}
        folds = do_constant_folding and export_params and not keep_initializers_as_inputs
        program = program_of(source, opset, input_names, output_names, folds)
        if verify:
            _verify(program, model, args, kwargs)
    _label_outputs(program, dynamic_axes or {})
    if keep_initializers_as_inputs or not export_params:
        _expose_weights(program, exposed := [name for name in program._arrays if name in weights])
        for name in () if export_params else exposed:
            del program._arrays[name]
    if verbose:
        print(writing.library().printer.to_text(program._model))
    if f is not None:
        program.save(f, external_data=external_data)
    return program if dynamo else None


_UNSUPPORTED = (
    "custom_opsets", "custom_translation_table", "dump_exported_program",
    "export_modules_as_functions", "fallback", "profile", "report",
)  # fmt: skip


def _check_unsupported(given: Mapping[str, Any], kind: OperatorExportTypes | None) -> None:
    for name, value in given.items():
        if name not in _UNSUPPORTED:
            raise TypeError(f"onnx.export: there is no argument named {name!r}")
        if value:
            raise NotImplementedError(f"onnx.export: {name} is not supported; leave it out")
    if kind is OperatorExportTypes.ONNX_ATEN:
        raise NotImplementedError("onnx.export: only ONNX's own operators can be written")
