"""Turn a model's Python into a graph of its calls, edit the graph, and turn it back into Python.

>>> def f(x):
...     return (x + 1).relu()
>>> traced = flow.fx.symbolic_trace(f)
>>> [node.name for node in traced.graph.nodes]
['x', 'add', 'relu', 'output']
>>> traced(flow.tensor([-3.0, 1.0]))
tensor([0., 2.])
"""

from rillflow import _lazy
from rillflow.fx._concrete import PH
from rillflow.fx._symbolic_trace import Tracer, symbolic_trace
from rillflow.fx._wrapping import ProxyableClassMeta, wrap
from rillflow.fx.graph import CodeGen, Graph
from rillflow.fx.graph_module import GraphModule
from rillflow.fx.interpreter import Interpreter, Transformer
from rillflow.fx.node import Node, has_side_effect, map_arg
from rillflow.fx.proxy import Proxy
from rillflow.fx.subgraph_rewriter import replace_pattern

__all__ = [
    "PH", "CodeGen", "Graph", "GraphModule", "Interpreter", "Node", "Proxy", "ProxyableClassMeta",
    "Tracer", "Transformer", "has_side_effect", "map_arg", "replace_pattern", "symbolic_trace",
    "wrap",
]  # fmt: skip

__getattr__ = _lazy.submodules(__name__)
