"""A finished graph as the `onnx` library's messages, and as files."""

from __future__ import annotations

import collections
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, Any

import numpy as np

import rillflow
from rillflow import _extras, _lazy
from rillflow.export._capture.expressions import Expr
from rillflow.export._onnx.graph import ELEMENT_TYPES, Graph, Node, Term
from rillflow.export._onnx.refusals import FOR_OPERANDS, refusal
from rillflow.serialization._atomic import replacing

LARGEST_MESSAGE = 2**31 - 2**20
"""Protocol Buffers holds less than 2 GiB, of which the weights' names and shapes take a little."""
_SMALLEST_EXTERNAL, _ALIGNMENT = 1024, 4096


def library() -> Any:
    try:
        return _lazy.module("onnx")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"exporting to ONNX needs the onnx package; {_extras.advice('onnx')}", name=error.name
        ) from error


def _live(graph: Graph, outputs: Iterable[Term]) -> list[Node]:
    wanted, kept = {id(x) for x in outputs}, []
    for node in reversed(graph.nodes.values()):
        if not wanted.isdisjoint(map(id, node.outputs)):
            wanted.update(map(id, node.inputs))
            kept.append(node)
    return kept[::-1]


def _check_schema(node: Node, opset: int) -> None:
    onnx = library()
    if not onnx.defs.has(node.op, opset, ""):
        first = next(n for n in range(opset, 100) if onnx.defs.has(node.op, n, ""))
        raise refusal(node.origin, FOR_OPERANDS["opset"].format(first))
    for x, formal in zip(node.inputs, onnx.defs.get_schema(node.op, opset).inputs, strict=False):
        name = x and onnx.TensorProto.DataType.Name(ELEMENT_TYPES[x.dtype]).lower()
        if x and f"tensor({name})" not in formal.types:
            raise refusal(node.origin, FOR_OPERANDS["types"].format(node.op, x.dtype._name, opset))


class _Names:
    def __init__(self, taken: Iterable[str]) -> None:
        self._taken, self._counts = set(taken), collections.Counter[str]()

    def fresh(self, stem: str, is_numbered: bool = True) -> str:
        name = stem
        while name in self._taken or (is_numbered and name == stem):
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name


class _Declarations:
    """A runtime takes sizes of one label to be equal, and a user's name may read like a formula."""

    def __init__(self, names: Iterable[str]) -> None:
        self._labels = {Expr("size", name): name for name in names}
        self._unique = _Names(self._labels.values())

    def __call__(self, name: str, x: Term, shape: Sequence[Any]) -> Any:
        for n in shape:
            if type(n) is Expr and n not in self._labels:
                self._labels[n] = self._unique.fresh(str(n), is_numbered=False)
        sizes = [self._labels.get(n, n) for n in shape]
        return library().helper.make_tensor_value_info(name, ELEMENT_TYPES[x.dtype], sizes)


def skeleton(
    graph: Graph, inputs: Mapping[str, Term], outputs: Mapping[str, Term], shapes: Sequence[Any]
) -> tuple[Any, dict[str, np.ndarray]]:
    """The model without its initializers, and copies of those. `shapes` are the outputs'."""
    helper, unique = library().helper, _Names([*inputs, *outputs])
    names, arrays = {id(x): name for name, x in inputs.items()}, dict[str, np.ndarray]()
    for name, x in outputs.items():
        if x.node is not None:
            names.setdefault(id(x), name)

    def name_of(x: Term | None) -> str:
        if x is not None and id(x) not in names:
            stem = x.name or (x.node.op.lower() if x.node else "constant")
            names[id(x)] = unique.fresh(stem, is_numbered=not x.name)
            if x.array is not None:
                arrays[names[id(x)]] = np.array(x.array, order="C")
        return "" if x is None else names[id(x)]

    nodes = []
    for node in _live(graph, outputs.values()):
        _check_schema(node, graph.opset)
        given = list(map(name_of, node.inputs))
        while not given[-1]:
            given.pop()
        title = unique.fresh(node.name or node.op, is_numbered=not node.name)
        nodes.append(helper.make_node(node.op, given, list(map(name_of, node.outputs)), title))
        for key, value in node.attrs.items():
            nodes[-1].attribute.append(helper.make_attribute(key, value))
    for name, x in outputs.items():
        if name_of(x) != name:
            nodes.append(
                helper.make_node("Identity", [name_of(x)], [name], unique.fresh("Identity"))
            )
    declared = _Declarations(graph.program.ranges)
    declared_inputs = [declared(name, x, x.shape) for name, x in inputs.items()]
    declared_outputs = list(map(declared, outputs, outputs.values(), shapes))
    # A runtime fuses some operators only if it knows that their operands have equal shapes.
    inner = {names[id(x)]: x for x in graph.terms.values() if x.node and id(x) in names}
    known = [declared(name, x, x.shape) for name, x in inner.items() if name not in outputs]
    opsets = [helper.make_opsetid("", graph.opset)]
    model = helper.make_model(
        helper.make_graph(nodes, "main", declared_inputs, declared_outputs, value_info=known),
        opset_imports=opsets,
        ir_version=helper.find_min_ir_version_for(opsets),
        producer_name="rillflow",
        producer_version=rillflow.__version__,
    )
    return model, arrays


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def with_weights(
    model: Any, arrays: Mapping[str, np.ndarray], data: IO[bytes] | None = None, location: str = ""
) -> Any:
    """A copy of a skeleton with its initializers. The large ones go to `data`, if it is given."""
    onnx, offset = library(), 0
    whole = onnx.ModelProto()
    whole.CopyFrom(model)
    for name, array in arrays.items():
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = whole.graph.initializer.add(name=name, dims=array.shape, data_type=kind)
        if data is None or array.nbytes < _SMALLEST_EXTERNAL:
            tensor.raw_data = array.tobytes()
            continue
        offset += data.write(bytes(-offset % _ALIGNMENT))
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in ("location", location), ("offset", offset), ("length", array.nbytes):
            tensor.external_data.add(key=key, value=str(value))
        data.write(_bytes_of(array))
        offset += array.nbytes
    return whole


def is_too_large(model: Any, arrays: Mapping[str, np.ndarray]) -> bool:
    return model.ByteSize() + sum(x.nbytes for x in arrays.values()) > LARGEST_MESSAGE


def write(model: Any, arrays: Mapping[str, np.ndarray], path: str, is_external: bool) -> None:
    """Old files are replaced only once all the new ones are written."""
    with replacing(path) as file:
        if not is_external:
            file.write(with_weights(model, arrays).SerializeToString())
            return
        with replacing(f"{path}.data") as data:
            whole = with_weights(model, arrays, data, f"{os.path.basename(path)}.data")
            file.write(whole.SerializeToString())
            file.flush()
