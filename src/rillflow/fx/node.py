"""One step of a graph, with the nodes that it reads and those that read it."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from rillflow._core.dispatch.operator import FLOW, NAMESPACES
from rillflow._tensor.assertion import _assert
from rillflow.fx import _attributes
from rillflow.fx._names import qualified_name
from rillflow.fx.immutable_collections import immutable_dict, immutable_list
from rillflow.fx.operator_schemas import ArgsKwargsPair, normalize_function, normalize_module
from rillflow.profiler._labels import _record_function_enter, _record_function_exit

if TYPE_CHECKING:
    from rillflow.fx.graph import Graph

__all__ = ["Node", "has_side_effect", "map_aggregate", "map_arg"]

F = TypeVar("F", bound=Callable[..., Any])
Target: TypeAlias = Callable[..., Any] | str
Argument: TypeAlias = Any

OPS = ("placeholder", "get_attr", "call_function", "call_method", "call_module", "output")
_RANDOM = (
    "bernoulli multinomial normal poisson rand rand_like randint randint_like randn randn_like"
    " randperm"
)
_random_functions = {NAMESPACES[FLOW][name] for name in _RANDOM.split()}
_side_effectful_functions: set[Callable[..., Any]] = {
    _assert, _record_function_enter, _record_function_exit, operator.setitem,
}  # fmt: skip
_get_qualified_name = qualified_name


def has_side_effect(fn: F) -> F:
    """Keep a function's calls in a graph, even where nothing reads their results."""
    _side_effectful_functions.add(fn)
    return fn


def map_aggregate(a: Argument, fn: Callable[[Any], Any]) -> Argument:
    """Apply a function to all that is nested in tuples, lists, dicts' values and slices."""
    if isinstance(a, tuple):
        items = [map_aggregate(item, fn) for item in a]
        return type(a)(*items) if hasattr(a, "_fields") else tuple(items)
    if isinstance(a, list):
        return immutable_list([map_aggregate(item, fn) for item in a])
    if isinstance(a, dict):
        return immutable_dict({key: map_aggregate(item, fn) for key, item in a.items()})
    if isinstance(a, slice):
        return slice(*(map_aggregate(item, fn) for item in (a.start, a.stop, a.step)))
    return fn(a)


def map_arg(a: Argument, fn: Callable[[Node], Any]) -> Argument:
    """Apply a function to each node in some arguments, and keep the rest."""
    return map_aggregate(a, lambda x: fn(x) if isinstance(x, Node) else x)


def _shown(a: Argument) -> str:
    if isinstance(a, Node):
        return f"%{a}"
    if isinstance(a, dict):
        return "{" + ", ".join(f"{key}: {_shown(item)}" for key, item in a.items()) + "}"
    if isinstance(a, list | tuple):
        items = ", ".join(map(_shown, a))
        return f"[{items}]" if isinstance(a, list) else f"({items}{',' * (len(a) == 1)})"
    return str(a)


def _type_name(annotation: Any) -> str:
    if isinstance(annotation, type):
        return qualified_name(annotation).removeprefix("builtins.")
    return repr(annotation)


class Node:
    """An input, a member, a call or the result. A `Graph`'s methods make nodes.

    `op` says which, and `target` names the input, member, function, method or module.
    `users` has the nodes that read this one as its keys, and `meta` is free for passes to use.
    """

    def __init__(
        self,
        graph: Graph,
        name: str,
        op: str,
        target: Target,
        args: tuple[Argument, ...],
        kwargs: dict[str, Argument],
        return_type: Any = None,
    ) -> None:
        if op != "root" and op not in OPS:
            raise ValueError(f"Node: op must be one of {', '.join(OPS)}, got {op!r}")
        if not (callable(target) if op == "call_function" else isinstance(target, str)):
            wanted = "callable" if op == "call_function" else "a string"
            raise ValueError(f"Node: the target of {op} must be {wanted}, got {target!r}")
        self.graph, self.name, self.op, self.type = graph, name, op, return_type
        self.target: Any = target
        self.users: dict[Node, None] = {}
        self.meta: dict[str, Any] = {}
        self._input_nodes: dict[Node, None] = {}
        self._prev = self._next = self
        self._erased = False
        self._set_arguments(args, kwargs)

    def _set_arguments(self, args: tuple[Argument, ...], kwargs: dict[str, Argument]) -> None:
        inputs: dict[Node, None] = {}

        def note(node: Node) -> Node:
            inputs[node] = None
            return node

        self._args, self._kwargs = map_arg(tuple(args), note), map_arg(kwargs, note)
        for node in self._input_nodes:
            node.users.pop(self, None)
        for node in inputs:
            node.users[self] = None
        self._input_nodes = inputs

    @property
    def args(self) -> tuple[Argument, ...]:
        """The arguments by position. Assigning them updates the inputs' `users`."""
        return self._args

    @args.setter
    def args(self, args: tuple[Argument, ...]) -> None:
        self._set_arguments(args, self._kwargs)

    @property
    def kwargs(self) -> dict[str, Argument]:
        """The arguments by keyword. Assigning them updates the inputs' `users`."""
        return self._kwargs

    @kwargs.setter
    def kwargs(self, kwargs: dict[str, Argument]) -> None:
        self._set_arguments(self._args, kwargs)

    @property
    def all_input_nodes(self) -> list[Node]:
        """The nodes in the arguments, each once."""
        return list(self._input_nodes)

    @property
    def next(self) -> Node:
        """The following node. After the last comes one whose `op` is "root"."""
        return self._next

    @property
    def prev(self) -> Node:
        """The preceding node. Before the first comes one whose `op` is "root"."""
        return self._prev

    @property
    def stack_trace(self) -> str | None:
        """The lines that made this node, if the tracer had `record_stack_traces`."""
        return self.meta.get("stack_trace")

    @stack_trace.setter
    def stack_trace(self, trace: str | None) -> None:
        self.meta["stack_trace"] = trace

    def _unlink(self) -> None:
        """Leave the list. The node's own links stay, for the loops that stand on it."""
        self._prev._next, self._next._prev = self._next, self._prev
        self.graph._positions.clear()

    def prepend(self, x: Node) -> None:
        """Move a node to just before this one."""
        if x.graph is not self.graph:
            raise ValueError(f"{x} is in another graph than {self}; use Graph.node_copy")
        if x._erased or self._erased:
            raise RuntimeError(f"{x if x._erased else self} has been erased from its graph")
        if x is not self:
            x._unlink()
            x._prev, x._next = self._prev, self
            self._prev._next = self._prev = x

    def append(self, x: Node) -> None:
        """Move a node to just after this one."""
        following = self._next
        while following._erased:
            following = following._next
        following.prepend(x)

    def update_arg(self, idx: int, arg: Argument) -> None:
        """Replace one argument by position."""
        args = list(self._args)
        args[idx] = arg
        self.args = tuple(args)

    def insert_arg(self, idx: int, arg: Argument) -> None:
        """Add an argument at a position."""
        if not 0 <= idx <= len(self._args):
            raise IndexError(f"insert_arg: idx must be from 0 to {len(self._args)}, got {idx}")
        self.args = (*self._args[:idx], arg, *self._args[idx:])

    def update_kwarg(self, key: str, arg: Argument) -> None:
        """Set one argument by keyword."""
        self.kwargs = {**self._kwargs, key: arg}

    def replace_input_with(self, old_input: Node, new_input: Node) -> None:
        """Read another node, wherever this one reads `old_input`."""
        arguments = self._args, self._kwargs
        self._set_arguments(*map_arg(arguments, lambda x: new_input if x is old_input else x))

    def replace_all_uses_with(
        self,
        replace_with: Node,
        delete_user_cb: Callable[[Node], bool] | None = None,
        *,
        propagate_meta: bool = False,
    ) -> list[Node]:
        """Make this node's users, or those that the callback picks, read another. Returns them."""
        if propagate_meta:
            if replace_with.meta:
                raise ValueError(f"propagate_meta would overwrite the meta of {replace_with}")
            replace_with.meta.update(self.meta)
        users = [user for user in list(self.users) if not delete_user_cb or delete_user_cb(user)]
        for user in users:
            user.replace_input_with(self, replace_with)
        return users

    def is_impure(self, impure_random: bool = True) -> bool:
        """Whether the node must stay although nothing reads it. A call such as `add_` need not."""
        if self.op == "call_function":
            effects = _side_effectful_functions | (_random_functions if impure_random else set())
            return any(self.target is function for function in effects)
        if self.op == "call_module" and (root := self.graph.owning_module) is not None:
            return bool(getattr(_attributes.fetch(root, self.target), "_is_impure", False))
        is_assignment = self.op == "call_method" and self.target == "__setitem__"
        return is_assignment or self.op in ("placeholder", "output")

    def normalized_arguments(
        self,
        root: Any,
        arg_types: Any = None,
        kwarg_types: Any = None,
        normalize_to_only_use_kwargs: bool = False,
    ) -> ArgsKwargsPair | None:
        """The arguments of a function's or a module's call with its defaults, if they fit it."""
        by_keyword = normalize_to_only_use_kwargs
        if self.op == "call_function":
            types = arg_types, kwarg_types
            return normalize_function(self.target, self.args, self.kwargs, *types, by_keyword)
        if self.op == "call_module":
            return normalize_module(root, self.target, self.args, self.kwargs, by_keyword)
        return None

    def _pretty_print_target(self, target: Target) -> str:
        return target if isinstance(target, str) else qualified_name(target)

    def format_node(self) -> str:
        """The node's line in the text of its graph."""
        if self.op == "output":
            return f"return {self.args[0]}"
        annotation = "" if self.type is None else f"{_type_name(self.type)} "
        target = self._pretty_print_target(self.target)
        head = f"%{self} : {annotation}[num_users={len(self.users)}] = {self.op}[target={target}]"
        if self.op.startswith("call_"):
            return f"{head}(args = {_shown(self.args)}, kwargs = {_shown(self.kwargs)})"
        return f"{head}(default={self.args[0]})" if self.args else head

    def __repr__(self) -> str:
        return self.name

    def __lt__(self, other: Node) -> bool:
        return self.graph._position(self) < self.graph._position(other)

    def __le__(self, other: Node) -> bool:
        return self is other or self < other

    def __deepcopy__(self, memo: dict[int, Any]) -> Node:
        copy.deepcopy(self.graph, memo)
        return memo.get(id(self), self)  # An erased node has no copy.

    def __reduce__(self) -> tuple[Any, ...]:
        return _node_at, (self.graph, self.graph._position(self))


def _node_at(graph: Graph, position: int) -> Node:
    return list(graph.nodes)[position]
