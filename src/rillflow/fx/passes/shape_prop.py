"""Notes the shape and the dtype of each node's result."""

from __future__ import annotations

from typing import Any, NamedTuple

from rillflow._core.dtype import DType
from rillflow._core.spec import Layout, MemoryFormat, Size
from rillflow._core.tensor import Tensor
from rillflow.fx.graph_module import GraphModule
from rillflow.fx.interpreter import Interpreter
from rillflow.fx.node import Node, map_aggregate

__all__ = ["ShapeProp", "TensorMetadata"]

_FORMATS = MemoryFormat.contiguous_format, MemoryFormat.channels_last, MemoryFormat.channels_last_3d


class TensorMetadata(NamedTuple):
    """A tensor without its values."""

    shape: Size
    dtype: DType
    requires_grad: bool
    stride: tuple[int, ...]
    memory_format: MemoryFormat | None
    is_quantized: bool
    qparams: dict[str, Any]


def _extract_tensor_metadata(result: Tensor, include_contiguity: bool = True) -> TensorMetadata:
    is_dense = result.layout is Layout.strided
    formats = _FORMATS if is_dense and include_contiguity else ()
    memory_format = next((x for x in formats if result.is_contiguous(memory_format=x)), None)
    stride = result.stride() if is_dense else ()
    return TensorMetadata(
        result.shape, result.dtype, result.requires_grad, stride, memory_format, False, {}
    )


class ShapeProp(Interpreter):
    """Runs a module, and gives each node `meta["type"]`, and `meta["tensor_meta"]` for tensors.

    >>> from rillflow.fx.passes.shape_prop import ShapeProp
    >>> traced = flow.fx.symbolic_trace(lambda x: x.sum(0))
    >>> _ = ShapeProp(traced).propagate(flow.ones(2, 3))
    >>> [tuple(node.meta["tensor_meta"].shape) for node in traced.graph.nodes]
    [(2, 3), (3,), (3,)]
    """

    def __init__(self, gm: GraphModule, fake_mode: None = None) -> None:
        if fake_mode is not None:
            raise NotImplementedError("ShapeProp: there is no fake_mode; use tensors on 'meta'")
        super().__init__(gm)

    def run_node(self, n: Node) -> Any:
        """A node's value, which is described in its `meta`."""
        result = super().run_node(n)
        tensors = []

        def describe(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            tensors.append(x)
            return _extract_tensor_metadata(x)

        described = map_aggregate(result, describe)
        if tensors:
            n.meta["tensor_meta"] = described
        n.meta["type"] = type(result)
        return result

    def propagate(self, *args: Any) -> Any:
        """The module's result for some arguments."""
        return self.run(*args)
