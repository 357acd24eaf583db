"""A list of nodes in the order in which they run, and the ways to edit it."""

from __future__ import annotations

import contextlib
import copy
import inspect
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from rillflow._core.callers import warn
from rillflow.fx import _attributes
from rillflow.fx._names import Namespace, name_for
from rillflow.fx._source import CodeGen, PythonCode, Writer
from rillflow.fx._writes import Writes
from rillflow.fx.node import OPS, Argument, Node, Target, map_aggregate, map_arg
from rillflow.nn.modules.module import Module

__all__ = ["CodeGen", "Graph", "PythonCode"]

_NO_DEFAULT = object()
_Args = tuple[Argument, ...] | None
_Kwargs = dict[str, Argument] | None
_BodyTransformer = Callable[[list[str]], list[str]]


class _Nodes:
    """A graph's nodes. A loop over them may add and erase nodes as it goes."""

    def __init__(self, graph: Graph, link: str = "_next") -> None:
        self._graph, self._link = graph, link

    def __len__(self) -> int:
        return self._graph._len

    def __iter__(self) -> Iterator[Node]:
        node = root = self._graph._root
        while (node := getattr(node, self._link)) is not root:
            if not node._erased:
                yield node

    def __reversed__(self) -> Iterator[Node]:
        return iter(_Nodes(self._graph, "_prev"))


class _Restoring(contextlib.AbstractContextManager[None]):
    """Puts back, at the end of a block, a setting that has been changed already."""

    def __init__(self, owner: object, name: str, value: object) -> None:
        self._before = owner, name, getattr(owner, name)
        setattr(owner, name, value)

    def __exit__(self, *exception: object) -> None:
        setattr(*self._before)


@dataclass
class _Reference:
    """A node in a pickle's arguments. The node itself would nest as deep as the graph is long."""

    position: int


def _if_picklable(value: Any) -> Any:
    try:
        pickle.dumps(value)
    except (AttributeError, TypeError, pickle.PicklingError):
        return None
    return value


class Graph:
    """The nodes of one function. After an edit, `recompile` the module that has the graph.

    >>> graph = flow.fx.Graph()
    >>> x = graph.placeholder("x")
    >>> _ = graph.output(graph.call_function(flow.neg, (x,)))
    >>> flow.fx.GraphModule({}, graph)(flow.ones(1))
    tensor([-1.])
    """

    def __init__(
        self,
        owning_module: Module | None = None,
        tracer_cls: type | None = None,
        tracer_extras: dict[str, Any] | None = None,
    ) -> None:
        self.owning_module = owning_module
        self._tracer_cls, self._tracer_extras = tracer_cls, tracer_extras
        self._root = Node(self, "", "root", "", (), {})
        self._insert: Callable[[Node], None] = self._root.prepend
        self._len = 0
        self._positions: dict[Node, int] = {}  # Filled when it is asked, and cleared by an edit.
        self._graph_namespace = Namespace()
        self._codegen = CodeGen()

    @property
    def nodes(self) -> _Nodes:
        """The nodes in order. A loop over them may add and erase nodes as it goes."""
        return _Nodes(self)

    def _position(self, node: Node) -> int:
        if not self._positions:
            self._positions.update({x: position for position, x in enumerate(self.nodes)})
        if node not in self._positions:
            raise RuntimeError(f"{node} was erased, or is in another graph")
        return self._positions[node]

    def output_node(self) -> Node:
        """The node that gives the result."""
        for node in reversed(self.nodes):
            if node.op == "output":
                return node
        raise RuntimeError("the graph has no output node")

    def find_nodes(self, *, op: str, target: Target | None = None, sort: bool = True) -> list[Node]:
        """The nodes with an op and perhaps a target. They are in order, whatever `sort` says."""
        return [x for x in self.nodes if x.op == op and (target is None or x.target == target)]

    def create_node(
        self,
        op: str,
        target: Target,
        args: _Args = None,
        kwargs: _Kwargs = None,
        name: str | None = None,
        type_expr: Any = None,
    ) -> Node:
        """Add a node at the insertion point. Its name is made unique, and an identifier."""
        if not isinstance(args, tuple | None) or not isinstance(kwargs, dict | None):
            raise TypeError(
                "create_node: args must be a tuple and kwargs a dict, not"
                f" {type(args).__name__} and {type(kwargs).__name__}"
            )
        name = self._graph_namespace.create_name(name_for(target) if name is None else name)
        node = Node(self, name, op, target, args or (), kwargs or {}, type_expr)
        self._insert(node)
        self._len += 1
        return node

    def placeholder(
        self, name: str, type_expr: Any = None, default_value: Any = _NO_DEFAULT
    ) -> Node:
        """Add a parameter of the function."""
        is_required = default_value is _NO_DEFAULT or default_value is inspect.Signature.empty
        args = () if is_required else (default_value,)
        return self.create_node("placeholder", name, args, type_expr=type_expr)

    def get_attr(self, qualified_name: str, type_expr: Any = None) -> Node:
        """Add a read of the module's member at a dotted path."""
        return self.create_node("get_attr", qualified_name, type_expr=type_expr)

    def call_module(
        self, module_name: str, args: _Args = None, kwargs: _Kwargs = None, type_expr: Any = None
    ) -> Node:
        """Add a call of the submodule at a dotted path."""
        return self.create_node("call_module", module_name, args, kwargs, type_expr=type_expr)

    def call_method(
        self, method_name: str, args: _Args = None, kwargs: _Kwargs = None, type_expr: Any = None
    ) -> Node:
        """Add a call of a method of the first argument."""
        return self.create_node("call_method", method_name, args, kwargs, type_expr=type_expr)

    def call_function(
        self,
        the_function: Callable[..., Any],
        args: _Args = None,
        kwargs: _Kwargs = None,
        type_expr: Any = None,
        name: str | None = None,
    ) -> Node:
        """Add a call of a function."""
        return self.create_node("call_function", the_function, args, kwargs, name, type_expr)

    def output(self, result: Argument, type_expr: Any = None) -> Node:
        """Add the return of a value."""
        return self.create_node("output", "output", (result,), type_expr=type_expr)

    def inserting_before(self, n: Node | None = None) -> contextlib.AbstractContextManager[None]:
        """Put new nodes before one, or with None at the start. Under `with`, only for the block."""
        return self.inserting_after(self._root) if n is None else self._inserting(n, n.prepend)

    def inserting_after(self, n: Node | None = None) -> contextlib.AbstractContextManager[None]:
        """Put each new node just after one, and so before the others that were put there.

        With None they go at the end. Under `with`, this holds only for the block.
        """
        return self.inserting_before(self._root) if n is None else self._inserting(n, n.append)

    def _inserting(self, node: Node, insert: Callable[[Node], None]) -> _Restoring:
        self._check_owned(node)
        return _Restoring(self, "_insert", insert)

    def _check_owned(self, node: Node) -> None:
        if node.graph is not self:
            raise RuntimeError(f"{node} is in another graph")

    def erase_node(self, to_erase: Node) -> None:
        """Remove a node that has no users."""
        self._check_owned(to_erase)
        if to_erase.users:
            raise RuntimeError(f"erase_node: {to_erase} is still used by {list(to_erase.users)}")
        if to_erase._erased:
            warn(f"erase_node: {to_erase} has been erased already")
            return
        to_erase._unlink()
        to_erase._erased = True
        self._len -= 1
        to_erase._set_arguments(*map_arg((to_erase.args, to_erase.kwargs), lambda _: None))

    def node_copy(
        self, node: Node, arg_transform: Callable[[Node], Argument] = lambda x: x
    ) -> Node:
        """Add a copy of any graph's node. `arg_transform` gives what stands for each input here."""
        args, kwargs = map_arg((node.args, node.kwargs), arg_transform)
        copied = self.create_node(node.op, node.target, args, kwargs, node.name, node.type)
        copied.meta = copy.copy(node.meta)
        return copied

    def graph_copy(
        self, g: Graph, val_map: dict[Node, Any], return_output_node: bool = False
    ) -> Argument:
        """Add copies of a graph's nodes but for its output, and return what stands for its result.

        Nodes that are in `val_map` already are not copied, and the copies are entered in it.
        """
        for node in list(g.nodes):
            if node.op == "output":
                result = map_arg(node.args[0], val_map.__getitem__)
                return (result, node) if return_output_node else result
            if node not in val_map:
                val_map[node] = self.node_copy(node, val_map.__getitem__)
        return None

    def eliminate_dead_code(self, is_impure_node: Callable[[Node], bool] | None = None) -> bool:
        """Erase the nodes that have no users and are not impure. Returns whether there were any.

        Unless `is_impure_node` decides, an in-place write stays if its tensor is read later.
        """
        self.lint()
        count, writes = self._len, Writes(self.nodes, self.owning_module)
        unused = {node for node in writes.written if not node.users}

        def must_stay(node: Node) -> bool:
            return node.is_impure() or writes.is_needed(node, node in unused)

        for node in reversed(self.nodes):
            if not node.users and not (is_impure_node or must_stay)(node):
                self.erase_node(node)
        return self._len < count

    def lint(self) -> None:
        """Check the nodes' order, names and targets, and raise `RuntimeError` at a fault."""
        seen: set[Node] = set()
        names: set[str] = set()
        for node in self.nodes:
            self._check_owned(node)
            if node.op not in OPS:
                raise RuntimeError(f"lint: {node} has the unknown op {node.op!r}")
            for x in node.all_input_nodes:
                if x not in seen:
                    fault = "comes after it" if x.graph is self else "is in another graph"
                    raise RuntimeError(f"lint: {node} reads {x}, which {fault}")
            if node.name in names:
                raise RuntimeError(f"lint: two nodes have the name {node.name!r}")
            seen.add(node)
            names.add(node.name)
            self._check_target(node)

    def _check_target(self, node: Node) -> None:
        target, root = node.target, self.owning_module
        if not (callable(target) if node.op == "call_function" else isinstance(target, str)):
            raise RuntimeError(f"lint: {node} is a {node.op}, so its target cannot be {target!r}")
        if root is not None and node.op in ("get_attr", "call_module"):
            if not _attributes.exists(root, target):
                raise RuntimeError(f"lint: {node} refers to {target!r}, which the module lacks")
            if node.op == "call_module" and not isinstance(_attributes.fetch(root, target), Module):
                raise RuntimeError(f"lint: {node} calls {target!r}, which is no module")

    def set_codegen(self, codegen: CodeGen) -> None:
        """Choose how the generated function takes its arguments and returns its result."""
        self._codegen = codegen

    def on_generate_code(
        self, make_transformer: Callable[[_BodyTransformer | None], _BodyTransformer]
    ) -> contextlib.AbstractContextManager[None]:
        """Pass the generated lines through a function, which is made from the one before it."""
        transformer = make_transformer(self._codegen._body_transformer)
        return _Restoring(self._codegen, "_body_transformer", transformer)

    def process_inputs(self, *args: Any) -> Any:
        """The placeholders' values, given the generated function's arguments."""
        return self._codegen.process_inputs(*args)

    def process_outputs(self, out: Any) -> Any:
        """The generated function's result, given the graph's."""
        return self._codegen.process_outputs(out)

    def python_code(self, root_module: str, *, verbose: bool = False) -> PythonCode:
        """The graph as a function, which reads members from the variable `root_module`.

        With `verbose`, comments give the lines and shapes that the nodes have in their `meta`.
        """
        return Writer(self.nodes, self._codegen, root_module, verbose).write()

    def print_tabular(self) -> None:
        """Print a table with a row for each node."""
        head = ["opcode", "name", "target", "args", "kwargs"]
        rows = [[str(x) for x in (n.op, n, n.target, n.args, n.kwargs)] for n in self.nodes]
        widths = [max([len(x) + 2, *(len(row[i]) for row in rows)]) for i, x in enumerate(head)]
        for row in head, ["-" * width for width in widths], *rows:
            print("  ".join(map(str.ljust, row, widths)).rstrip())

    def __str__(self) -> str:
        return "\n    ".join(["graph():", *(node.format_node() for node in self.nodes)])

    def __deepcopy__(self, memo: dict[int, Any]) -> Graph:
        graph = memo[id(self)] = Graph(None, self._tracer_cls, self._tracer_extras)
        graph._codegen = copy.deepcopy(self._codegen, memo)
        for node in self.nodes:
            memo[id(node)] = graph.node_copy(node, lambda x: memo[id(x)])
        return graph

    def __getstate__(self) -> dict[str, Any]:
        """What running the graph needs. The nodes' `meta` may hold anything, so it is left out."""
        nodes = [
            {
                "op": node.op,
                "target": node.target,
                "arguments": map_arg(
                    (node.args, node.kwargs), lambda x: _Reference(self._position(x))
                ),
                "name": node.name,
                "type": _if_picklable(node.type),
                "is_wrapped": bool(node.meta.get("is_wrapped")),
            }
            for node in self.nodes
        ]
        return {"nodes": nodes, "codegen": self._codegen}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Graph.__init__(self)
        self._codegen = state["codegen"]
        made: list[Node] = []
        for stored in state["nodes"]:
            args, kwargs = map_aggregate(
                stored["arguments"], lambda x: made[x.position] if isinstance(x, _Reference) else x
            )
            op, target, name = stored["op"], stored["target"], stored["name"]
            made.append(self.create_node(op, target, args, kwargs, name, stored["type"]))
            if stored["is_wrapped"]:
                made[-1].meta["is_wrapped"] = True
