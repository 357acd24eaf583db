"""Exporting an `nn.Graph` for the inputs that it was last compiled for."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rillflow._core.checks import check_choice, describe
from rillflow._core.dtype import bool_
from rillflow._core.modes import switched
from rillflow._core.pytree import tree_leaves
from rillflow._core.spec import Spec
from rillflow._core.tensor import Tensor
from rillflow._ops.creation.data import elements, tensor
from rillflow.compiler._nn_graph import Graph
from rillflow.export._capture.dims import Dim, Marks
from rillflow.export._onnx.program import captured, checked_opset, program_of, runtime
from rillflow.serialization import load

__all__ = ["convert_to_onnx_and_check", "export_onnx_model"]

_RELATIVE, _ABSOLUTE = 1e-2, 1e-5


def _examples(graph: Graph, low: float, high: float, more_rows: int = 0) -> Any:
    """Arguments like the graph's last ones. Floats are random, integers 0 and masks true."""
    if not isinstance(graph, Graph):
        raise TypeError(f"graph must be an nn.Graph, not {describe(graph)}")
    if not (known := [x for key in graph._steps if (x := graph._examples.get(key))]):
        raise RuntimeError("the graph's inputs are not known; call graph._compile(x) first")
    (leaves, tree), random = known[-1], np.random.default_rng(0)

    def example(x: Spec) -> Tensor:
        shape = [n + more_rows * (not dim) for dim, n in enumerate(x.shape)]
        if x.dtype.is_floating_point:
            return tensor(random.uniform(low, high, shape)).to(x.device, x.dtype)
        return tensor(np.full(shape, x.dtype is bool_)).to(x.device, x.dtype)

    return tree.unflatten([example(x) if isinstance(x, Spec) else x for x in leaves])


def _flattened(state: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, x in state.items():
        flat |= _flattened(x, f"{prefix}{key}.") if isinstance(x, Mapping) else {prefix + key: x}
    return flat


def _check_weights(graph: Graph, path: Any) -> None:
    states = {name: module.state_dict() for name, module in graph._modules.items()}
    saved = _flattened(load(path))

    def is_saved(own: Mapping[str, Any]) -> bool:
        return own.keys() == saved.keys() and all(
            np.array_equal(elements(x), elements(saved[key]), equal_nan=True)
            for key, x in own.items()
            if isinstance(x, Tensor)
        )

    if not any(map(is_saved, [_flattened(states), *states.values()])):
        raise ValueError(
            "flow_weight_dir holds other weights than the graph; load them into its module first"
        )


def export_onnx_model(
    graph: Graph,
    external_data: bool = False,
    opset: int | None = None,
    flow_weight_dir: str | os.PathLike[str] | None = None,
    onnx_model_path: str | os.PathLike[str] = "/tmp",
    dynamic_batch_size: bool = False,
) -> tuple[str, Callable[[], None]]:
    """Write a graph that has been compiled or called to a file, or to `model.onnx` in a folder.

    It gives the file's path, and a function for cleaning up, which finds nothing to remove. The
    weights are the graph's, so those in `flow_weight_dir` must equal them. With
    `dynamic_batch_size`, the first dimension of each input varies.
    """
    version, (args, kwargs) = checked_opset(opset), _examples(graph, -1, 1)
    if flow_weight_dir is not None:
        _check_weights(graph, flow_weight_dir)
    inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    marks: list[Marks] = [
        {0: Dim("batch")} if dynamic_batch_size and x.ndim else {} for x in inputs
    ]
    program = program_of(captured(graph, args, kwargs, marks=marks), version, None, None)
    if os.path.isdir(path := os.fspath(onnx_model_path)):
        path = os.path.join(path, "model.onnx")
    program.save(path, external_data=external_data or None)
    return path, lambda: None


def convert_to_onnx_and_check(
    graph: Graph,
    print_outlier: bool = True,
    external_data: bool = False,
    ort_optimize: bool = True,
    opset: int | None = None,
    flow_weight_dir: str | os.PathLike[str] | None = None,
    onnx_model_path: str | os.PathLike[str] = "/tmp",
    dynamic_batch_size: bool = False,
    device: str = "cpu",
    input_tensor_range: Sequence[float] | None = None,
) -> None:
    """`export_onnx_model`, and an `AssertionError` if ONNX Runtime differs from the graph by 1%.

    The inputs' floats are drawn from `input_tensor_range`, by default -10 to 10. `print_outlier`
    prints the elements that differ. `device` is a hint that does nothing: the graph runs where it
    was compiled, and ONNX Runtime on the CPU.
    """
    check_choice("device", device, ("cpu", "gpu", "cuda"))
    bounds = (-10, 10) if input_tensor_range is None else tuple(input_tensor_range)
    if len(bounds) != 2 or not bounds[0] < bounds[1]:
        raise ValueError(f"input_tensor_range must be two rising numbers, got {bounds}")
    path, _ = export_onnx_model(
        graph, external_data, opset, flow_weight_dir, onnx_model_path, dynamic_batch_size
    )
    options = runtime().SessionOptions()
    if not ort_optimize:
        options.graph_optimization_level = runtime().GraphOptimizationLevel.ORT_DISABLE_ALL
    session = runtime().InferenceSession(path, options, providers=["CPUExecutionProvider"])
    args, kwargs = _examples(graph, bounds[0], bounds[1], more_rows=int(dynamic_batch_size))
    inputs = [np.array(elements(x)) for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    results = session.run(
        None, dict(zip((x.name for x in session.get_inputs()), inputs, strict=True))
    )
    with graph._in_first_modes(), switched(grad=False, autocast=graph.config._autocast):
        leaves = tree_leaves(graph.build(*args, **kwargs))
    expected = [x for x in leaves if isinstance(x, Tensor | int | float)]
    for position, (result, x) in enumerate(zip(results, expected, strict=True)):
        wanted = elements(x) if isinstance(x, Tensor) else np.asarray(x)
        if result.shape != wanted.shape:
            raise AssertionError(f"output {position} has shape {result.shape}, not {wanted.shape}")
        differs = ~np.isclose(result, wanted, _RELATIVE, _ABSOLUTE, equal_nan=True)
        for index in map(tuple, np.argwhere(differs).tolist()) if print_outlier else ():
            print(f"output {position} at {index}: {result[index]}, not {wanted[index]}")
        if differs.any():
            raise AssertionError(f"ONNX Runtime differs in {differs.sum()} of output {position}")
