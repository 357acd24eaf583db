"""Values that record what is done to them, and the part of a tracer that makes nodes."""

from __future__ import annotations

import copy
import dataclasses
import dis
import enum
import itertools
import operator
import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from types import EllipsisType, FrameType, NoneType
from typing import Any, NoReturn

import numpy as np

from rillflow._core import callers
from rillflow._core.device import Device
from rillflow._core.dispatch.operator import METHOD, NAMESPACES
from rillflow._core.dtype import DType
from rillflow._core.spec import Layout, MemoryFormat
from rillflow._core.tensor import Tensor
from rillflow._tensor.assertion import _assert
from rillflow.fx._source import BINARY, COMPARISONS, UNARY
from rillflow.fx.graph import Graph
from rillflow.fx.node import Argument, Node, Target, map_aggregate
from rillflow.fx.operator_schemas import _as_recorded

__all__ = [
    "Attribute", "GraphAppendingTracer", "ParameterProxy", "Proxy", "TraceError", "TracerBase",
]  # fmt: skip

_CONSTANTS = (
    NoneType, EllipsisType, int, float, complex, str, bytes, range, enum.Enum, np.generic, DType,
    Device, Layout, MemoryFormat, Tensor,
)  # fmt: skip
_ADVICE = "give the argument in concrete_args, or move the code to a function under fx.wrap"


class TraceError(ValueError):
    """The program needs a value that is not known while it is traced."""


class _NoLength(TraceError, RuntimeError):
    """PyTorch's programs catch `RuntimeError` here."""


class _NoNumber(TraceError, TypeError):
    """Python's protocols expect `TypeError` here."""


def _unknown(proxy: Proxy, use: str, advice: str = _ADVICE) -> str:
    return (
        f"{callers.user_line()}: {proxy!r} has no value while it is traced, so it cannot {use};"
        f" {advice}"
    )


def _instructions(frame: FrameType) -> list[dis.Instruction]:
    """The instruction that a frame is running, and the few after it."""
    every = dis.get_instructions(frame.f_code)
    ahead = (x for x in every if x.offset >= frame.f_lasti and x.opname != "EXTENDED_ARG")
    return list(itertools.islice(ahead, 4))


def _is_assertion(frame: FrameType) -> bool:
    skipped = ("TO_BOOL", "NOT_TAKEN")
    jump, load, *_ = [x for x in _instructions(frame) if x.opname not in skipped] * 2
    raises = load.opname == "LOAD_ASSERTION_ERROR" or load.argrepr == "AssertionError"
    return jump.opname.endswith("IF_TRUE") and raises and load.opname != "LOAD_GLOBAL"


def _find_proxy(*values: Any) -> Proxy | None:
    """The first proxy in some nested arguments."""
    for x in values:
        if isinstance(x, Proxy):
            return x
        if isinstance(x, tuple | list | dict | slice):
            parts = (x.start, x.stop, x.step) if isinstance(x, slice) else x
            found = _find_proxy(*(parts.values() if isinstance(parts, dict) else parts))
            if found is not None:
                return found
    return None


class TracerBase:
    """Adds nodes to `graph` for proxies. Its methods can be overridden."""

    graph: Graph
    record_stack_traces = False
    """Whether each node gets the lines that made it, as its `stack_trace`."""
    check_mutable_operations = False
    """Whether a call with `out=` is refused."""
    trace_asserts = False
    """Whether an `assert` of a proxy becomes a node, rather than an error."""
    proxy_buffer_attributes = False
    """Whether buffers are proxies, like parameters. Otherwise what they alone give is constant."""
    traced_func_name = "forward"
    module_stack: OrderedDict[str, tuple[str, type]] | None = None

    def _keeps_call(self, function: Callable[..., Any]) -> bool:
        """Whether a function that `wrap` marks becomes one node."""
        return True

    def create_node(
        self,
        kind: str,
        target: Target,
        args: tuple[Argument, ...],
        kwargs: dict[str, Argument],
        name: str | None = None,
        type_expr: Any = None,
    ) -> Node:
        """Add a node, whose arguments have been through `create_arg`."""
        if self.check_mutable_operations and kwargs.get("out") is not None:
            raise RuntimeError(f"{callers.user_line()}: this call writes to its argument 'out'")
        node = self.graph.create_node(kind, target, args, kwargs, name, type_expr)
        if self.module_stack:
            node.meta["nn_module_stack"] = self.module_stack.copy()
        if self.record_stack_traces and not node.stack_trace:
            stack = traceback.extract_stack()
            theirs = [x for x in stack if not x.filename.startswith(callers._NOT_THE_USERS)]
            node.stack_trace = "".join(traceback.format_list([tuple(x) for x in theirs]))
        return node

    def proxy(self, node: Node) -> Proxy:
        """The proxy for a node."""
        return Proxy(node, self)

    def create_proxy(
        self,
        kind: str,
        target: Target,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        name: str | None = None,
        type_expr: Any = None,
        proxy_factory_fn: Callable[[Node], Proxy] | None = None,
    ) -> Proxy:
        """Add a node for a call with these values, and return its proxy."""
        args, kwargs = self.create_arg(args), self.create_arg(kwargs)
        node = self.create_node(kind, target, args, kwargs, name, type_expr)
        return (proxy_factory_fn or self.proxy)(node)

    def create_arg(self, a: Any) -> Argument:
        """What stands for a value in a node's arguments: a node for a proxy, or a constant."""
        if isinstance(a, Proxy):
            return a.node
        if hasattr(type(a), "__fx_create_arg__"):
            return a.__fx_create_arg__(self)
        if isinstance(a, tuple | list):
            items = [self.create_arg(x) for x in a]
            if hasattr(a, "_fields"):
                return type(a)(*items)
            return tuple(items) if isinstance(a, tuple) else items
        if isinstance(a, dict) and not dataclasses.is_dataclass(a):
            if (key := _find_proxy(*a)) is not None:
                raise RuntimeError(_unknown(key, "be a key of a dict"))
            return {key: self.create_arg(x) for key, x in a.items()}
        if isinstance(a, slice):
            return slice(*map(self.create_arg, (a.start, a.stop, a.step)))
        if isinstance(a, (Node, *_CONSTANTS)):
            return a
        if dataclasses.is_dataclass(a) and not isinstance(a, type):
            names = [field.name for field in dataclasses.fields(a) if field.init]
            values = {name: self.create_arg(getattr(a, name)) for name in names}
            return self.create_node("call_function", type(a), (), values)
        raise NotImplementedError(
            f"{callers.user_line()}: a graph cannot hold an argument of type {type(a).__name__};"
            " override the tracer's create_arg, or give the class a __fx_create_arg__"
        )

    def to_bool(self, obj: Proxy) -> bool:
        """The truth of a proxy, which is an error unless a subclass knows it."""
        raise TraceError(_unknown(obj, "decide the control flow"))

    def iter(self, obj: Proxy) -> Iterator[Any]:
        """The items of a proxy, which is an error unless a subclass knows them."""
        raise TraceError(_unknown(obj, "be iterated over, or unpacked with * or **"))

    def keys(self, obj: Proxy) -> Any:
        """The keys of a proxy, as `**` asks for them."""
        return Attribute(obj, "keys")()


class GraphAppendingTracer(TracerBase):
    """Lets proxies add nodes to a graph that exists, at its insertion point."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph


class Proxy:
    """Stands for a node's value. An operator, a method or an attribute of it adds a node.

    >>> graph = flow.fx.Graph()
    >>> x = flow.fx.Proxy(graph.placeholder("x"))
    >>> flow.tanh(x + 1)
    Proxy(tanh)
    """

    __array_ufunc__ = None  # NumPy's scalars leave their operators to ours.

    def __init__(self, node: Node, tracer: TracerBase | None = None) -> None:
        self.tracer = GraphAppendingTracer(node.graph) if tracer is None else tracer
        self.node = node

    def __repr__(self) -> str:
        return f"Proxy({self.node.name})"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name.endswith("__"):  # Protocols probe for these.
            raise AttributeError(f"a proxy has no attribute {name!r}")
        return Attribute(self, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Proxy:
        return copy.copy(self)  # A copy of the graph would get the nodes that follow.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.tracer.create_proxy("call_method", "__call__", (self, *args), kwargs)

    def __getitem__(self, key: Any) -> Any:
        return self.tracer.create_proxy("call_function", operator.getitem, (self, key), {})

    def __setitem__(self, key: Any, value: Any) -> None:
        self.tracer.create_proxy("call_function", operator.setitem, (self, key, value), {})

    def __iter__(self) -> Iterator[Any]:
        instruction = _instructions(sys._getframe(1))[0]
        if instruction.opname == "UNPACK_SEQUENCE":  # As in `a, b = x`, which tells the length.
            return (self[position] for position in range(instruction.argval))
        return self.tracer.iter(self)

    def __bool__(self) -> bool:
        if self.tracer.trace_asserts and _is_assertion(sys._getframe(1)):
            message = f"the assertion at {callers.user_line()} does not hold"
            self.tracer.create_proxy("call_function", _assert, (self, message), {})
            return True
        return self.tracer.to_bool(self)

    def __len__(self) -> NoReturn:
        advice = "to record the call, put fx.wrap('len') at the top level of the file"
        raise _NoLength(_unknown(self, "give its len", advice))

    def __index__(self) -> NoReturn:
        raise _NoNumber(_unknown(self, "be a Python number"))

    def keys(self) -> Any:
        """See `TracerBase.keys`."""
        return self.tracer.keys(self)

    def _as_one_node(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Record a call that has a gradient of its own. None means: trace through it."""
        if any(callable(x) and not isinstance(x, Proxy) for x in (*args, *kwargs.values())):
            return None  # As in `checkpoint`. The function may hold proxies.
        try:
            return self.tracer.create_proxy("call_function", func, args, kwargs)
        except NotImplementedError as error:
            callers.warn(f"this call is traced through, and loses its own gradient: {error}")
            return None

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Iterable[Any] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tuple(args), kwargs or {}
        tracers: dict[int, TracerBase] = {}

        def note(x: Any) -> None:
            if isinstance(x, Proxy):
                tracers.setdefault(id(x.tracer.graph), x.tracer)

        map_aggregate((args, kwargs), note)
        if len(tracers) != 1:
            raise RuntimeError(
                f"{callers.user_line()}: a call must have proxies of one graph, not {len(tracers)}"
            )
        (tracer,) = tracers.values()
        return cls._record(tracer, func, args, kwargs)

    @staticmethod
    def _record(tracer: TracerBase, func: Any, args: Any, kwargs: dict[str, Any]) -> Proxy:
        args, kwargs = _as_recorded(func, args, kwargs)
        if NAMESPACES[METHOD].get(name := getattr(func, "__name__", "")) is func:
            return tracer.create_proxy("call_method", name, args, kwargs)
        return tracer.create_proxy("call_function", func, args, kwargs)


def _add_operator(name: str, *, reflected: bool = False) -> None:
    function = getattr(operator, name)

    def method(self: Proxy, *others: Any) -> Proxy:
        args = (*others, self) if reflected else (self, *others)
        return self.tracer.create_proxy("call_function", function, args, {})

    method.__name__ = method.__qualname__ = f"__{'r' * reflected}{name.rstrip('_')}__"
    setattr(Proxy, method.__name__, method)


for _name in *BINARY, *COMPARISONS, *UNARY, "abs":
    _add_operator(_name)
for _name in BINARY:
    _add_operator(_name, reflected=True)


class Attribute(Proxy):
    """A proxy's attribute. It gets a node only when it is used, as it may be a method."""

    def __init__(self, root: Proxy, attr: str) -> None:
        self.root, self.attr, self.tracer = root, attr, root.tracer
        self._node: Node | None = None

    @property
    def node(self) -> Node:  # type: ignore[override]
        """The node that reads the attribute."""
        if self._node is None:
            args = self.root, self.attr
            self._node = self.tracer.create_proxy("call_function", getattr, args, {}).node
        return self._node

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.tracer.create_proxy("call_method", self.attr, (self.root, *args), kwargs)


class ParameterProxy(Proxy):
    """A parameter's proxy that gives its true shape, so that the program may branch on it."""

    def __init__(self, tracer: TracerBase, node: Node, name: str, param: Tensor) -> None:
        super().__init__(node, tracer)
        self.name, self.param = name, param

    def __getattr__(self, name: str) -> Any:
        if name in ("dim", "ndim", "nelement", "numel", "shape", "size"):
            return getattr(self.param, name)
        return super().__getattr__(name)
