"""Runs a graph node by node, on values or on proxies."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rillflow.fx import _attributes
from rillflow.fx._source import last_uses
from rillflow.fx._symbolic_trace import Tracer
from rillflow.fx.graph import Graph
from rillflow.fx.graph_module import GraphModule
from rillflow.fx.node import Argument, Node, map_arg
from rillflow.fx.proxy import Proxy
from rillflow.nn.modules.module import Module

__all__ = ["Interpreter", "Transformer"]

_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]


class Interpreter:
    """Runs a module's graph, or `graph` with its members. Each op has a method to override.

    With `garbage_collect_values`, a value leaves `env` after its last use.
    """

    def __init__(
        self, module: Module, garbage_collect_values: bool = True, graph: Graph | None = None
    ) -> None:
        self.module, self.garbage_collect_values = module, garbage_collect_values
        self.submodules = dict(module.named_modules())
        self.graph: Graph = module.graph if graph is None else graph
        self.env: dict[Node, Any] = {}
        self.args_iter: Iterator[Any] = iter(())
        self.name = "Interpreter"
        self.extra_traceback = True
        self.user_to_last_uses = last_uses(self.graph.nodes)

    def run(
        self,
        *args: Any,
        initial_env: dict[Node, Any] | None = None,
        enable_io_processing: bool = True,
    ) -> Any:
        """The graph's result. A node that has a value in `initial_env` is not run."""
        self.env = {} if initial_env is None else initial_env
        self.args_iter = iter(self.graph.process_inputs(*args) if enable_io_processing else args)
        self.user_to_last_uses = last_uses(self.graph.nodes)
        for node in self.graph.nodes:
            if node not in self.env:
                try:
                    self.env[node] = self.run_node(node)
                except Exception as error:
                    if self.extra_traceback:
                        error.add_note(f"in {node.format_node()}\n{node.stack_trace or ''}".strip())
                    raise
            if self.garbage_collect_values:
                for dead in self.user_to_last_uses.get(node, ()):
                    self.env.pop(dead, None)
            if node.op == "output":
                result = self.env[node]
                return self.graph.process_outputs(result) if enable_io_processing else result
        return None

    def boxed_run(self, args_list: list[Any]) -> Any:
        """`run`, which empties the list of arguments, so that each is freed after its last use."""
        inputs = self.graph.find_nodes(op="placeholder")
        if len(args_list) != len(inputs):
            raise RuntimeError(f"boxed_run: needs {len(inputs)} arguments, got {len(args_list)}")
        env = dict(zip(inputs, args_list, strict=True))
        args_list.clear()
        return self.run(initial_env=env)

    def run_node(self, n: Node) -> Any:
        """A node's value, from the method that has the name of its op."""
        args, kwargs = self.fetch_args_kwargs_from_env(n)
        return getattr(self, n.op)(n.target, args, kwargs)

    def placeholder(self, target: Any, args: _Args, kwargs: _Kwargs) -> Any:
        """The next of the arguments of `run`, or else the default."""
        if target.startswith("*"):
            return {} if target.startswith("**") else list(self.args_iter)
        for value in self.args_iter:
            return value
        if not args:
            raise RuntimeError(f"run: there is no argument for {target!r}, which has no default")
        return args[0]

    def get_attr(self, target: Any, args: _Args, kwargs: _Kwargs) -> Any:
        """The member at a dotted path."""
        return self.fetch_attr(target)

    def call_function(self, target: Any, args: _Args, kwargs: _Kwargs) -> Any:
        """A function's result."""
        return target(*args, **kwargs)

    def call_method(self, target: Any, args: _Args, kwargs: _Kwargs) -> Any:
        """The result of a method of the first argument."""
        return getattr(args[0], target)(*args[1:], **kwargs)

    def call_module(self, target: Any, args: _Args, kwargs: _Kwargs) -> Any:
        """The result of the module at a dotted path."""
        return self.fetch_attr(target)(*args, **kwargs)

    def output(self, target: Any, args: _Args, kwargs: _Kwargs) -> Any:
        """The graph's result."""
        return args[0]

    def fetch_attr(self, target: str) -> Any:
        """The module's member at a dotted path."""
        try:
            return _attributes.fetch(self.module, target)
        except AttributeError as error:
            raise RuntimeError(f"the graph refers to {target!r}, which the module lacks") from error

    def fetch_args_kwargs_from_env(self, n: Node) -> tuple[_Args, _Kwargs]:
        """A node's arguments, with values in place of nodes."""
        return self.map_nodes_to_values(n.args, n), self.map_nodes_to_values(n.kwargs, n)

    def map_nodes_to_values(self, args: Argument, n: Node) -> Argument:
        """Some of the arguments of `n`, with values in place of nodes."""

        def value(node: Node) -> Any:
            if node not in self.env:
                raise RuntimeError(f"{n} reads {node}, which has no value; try Graph.lint")
            return self.env[node]

        return map_arg(args, value)


class _AllLeaves(Tracer):
    def is_leaf_module(self, m: Module, module_qualified_name: str) -> bool:
        return True


class Transformer(Interpreter):
    """An interpreter on proxies. What its overridden methods do to them makes a new module.

    >>> class Negating(flow.fx.Transformer):
    ...     def output(self, target, args, kwargs):
    ...         return -args[0]
    >>> Negating(flow.fx.symbolic_trace(lambda x: x + 1)).transform()(flow.ones(1))
    tensor([-2.])
    """

    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.new_graph = Graph()
        self.new_graph.set_codegen(module.graph._codegen)
        self.tracer = _AllLeaves()
        self.tracer.graph, self.tracer.root = self.new_graph, module

    def run_node(self, n: Node) -> Any:
        """A node's proxy. One that only repeats the node keeps its type and its stack trace."""
        result = super().run_node(n)
        new = vars(result).get("node") if isinstance(result, Proxy) else None
        if new is not None and new.op == n.op and new.target == n.target:
            new.type = n.type
            kept = ("is_wrapped", "nn_module_stack", "stack_trace")
            new.meta |= {key: n.meta[key] for key in kept if key in n.meta}
        return result

    def placeholder(self, target: Any, args: _Args, kwargs: _Kwargs) -> Proxy:
        """Add an input to the new graph."""
        return self.tracer.create_proxy("placeholder", target, args, {})

    def get_attr(self, target: Any, args: _Args, kwargs: _Kwargs) -> Proxy:
        """Add a read of a member to the new graph."""
        return self.tracer.create_proxy("get_attr", target, args, kwargs)

    def call_module(self, target: Any, args: _Args, kwargs: _Kwargs) -> Any:
        """Add a call of a module to the new graph."""
        module = self.fetch_attr(target)
        return self.tracer.call_module(module, module.forward, args, kwargs)

    def call_function(self, target: Any, args: _Args, kwargs: _Kwargs) -> Any:
        """Add a call of a function to the new graph."""
        return self.tracer.create_proxy("call_function", target, args, kwargs)

    def transform(self) -> GraphModule:
        """The new module, which shares the old one's members."""
        result = self.run(enable_io_processing=False)
        self.new_graph.output(self.tracer.create_arg(result))
        return GraphModule(self.module, self.new_graph)
