"""Runs a module or a function on proxies, to get its graph."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import math
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from rillflow._core import callers
from rillflow._core.dialect import own_module
from rillflow._core.modes import modes, switched
from rillflow._core.tensor import Tensor
from rillflow.fx._concrete import PH, PHBase, _assert_is_none, create_arguments
from rillflow.fx._constants import Constants
from rillflow.fx._patching import Patcher as _Patcher
from rillflow.fx._patching import unpatched
from rillflow.fx._wrapping import ProxyableClassMeta, wrap
from rillflow.fx._wrapping import autowrap as _autowrap_check
from rillflow.fx._wrapping import patch_wrapped_functions as _patch_wrapped_functions
from rillflow.fx.graph import Graph
from rillflow.fx.graph_module import GraphModule
from rillflow.fx.node import Argument
from rillflow.fx.proxy import ParameterProxy, Proxy, TracerBase
from rillflow.nn.modules._tree import joined
from rillflow.nn.modules.container import Sequential
from rillflow.nn.modules.dropout import _DropoutNd
from rillflow.nn.modules.lazy import LazyModuleMixin
from rillflow.nn.modules.module import Module
from rillflow.nn.parameter import Parameter

__all__ = [
    "PH", "FunctionType", "PHBase", "ProxyableClassMeta", "Tracer", "_assert_is_none",
    "is_fx_symbolic_tracing", "is_fx_tracing", "symbolic_trace", "wrap",
]  # fmt: skip

# PyTorch Geometric writes its own `trace` with these, and with the private names above.
_orig_module_call, _orig_module_getattr = Module.__call__, Module.__getattr__
_orig_lazy_call = LazyModuleMixin.__call__
_NO_LEAVES = ("rillflow.fx.", "rillflow.vision.")


class _State(threading.local):
    depth = 0


_state = _State()


def is_fx_tracing() -> bool:
    """Whether this thread is inside `Tracer.trace`."""
    return _state.depth > 0


is_fx_symbolic_tracing = is_fx_tracing


def _dropout_forward(self: _DropoutNd, input: Any) -> Any:
    """Without OneFlow's optional `addend`, whose proxy would not be None."""
    return _DropoutNd.forward(self, input)


def _globals_of(function: Any) -> Iterator[dict[str, Any]]:
    for layer in function, inspect.unwrap(function):
        if isinstance(namespace := getattr(layer, "__globals__", None), dict):
            yield namespace


class Tracer(TracerBase):
    """Makes the graph of a module or a function. Override its methods to change what it records.

    The functions in `autowrap_modules` and `autowrap_functions` are treated as under `wrap`. With
    `param_shapes_constant`, the shape of a parameter is a value, and not a proxy.
    """

    def __init__(
        self,
        autowrap_modules: Iterable[ModuleType] = (math,),
        autowrap_functions: Iterable[Callable[..., Any]] = (),
        param_shapes_constant: bool = False,
    ) -> None:
        self._autowrap_search = list(autowrap_modules)
        offered = [
            value
            for module in self._autowrap_search
            for name, value in list(vars(module).items())
            if callable(value) and not isinstance(value, type) and not name.startswith("_")
        ]
        self._autowrap_functions = [unpatched(x) for x in (*offered, *autowrap_functions)]
        self._autowrap_function_ids = set(map(id, self._autowrap_functions))
        self.param_shapes_constant = param_shapes_constant
        self.submodule_paths: dict[Module, str] | None = None
        self.tensor_attrs: dict[Tensor, str] = {}
        self.module_stack = OrderedDict()
        self.num_calls: Counter[str] = Counter()
        self._member_paths: tuple[Graph, dict[int, str]] | None = None
        self._constants: list[str] = []

    root: Module

    def is_leaf_module(self, m: Module, module_qualified_name: str) -> bool:
        """Whether a module's call is one node. So are those of `nn`'s layers, but `Sequential`."""
        home = f"{own_module(type(m))}."
        is_ours = home.startswith("rillflow.") and not home.startswith(_NO_LEAVES)
        return is_ours and not isinstance(m, Sequential)

    def path_of_module(self, mod: Module) -> str:
        """A module's dotted path in the root."""
        if self.submodule_paths and mod in self.submodule_paths:
            return self.submodule_paths[mod]
        for path, module in self.root.named_modules():
            if module is mod:
                return path
        raise NameError(
            f"{callers.user_line()}: this {type(mod).__name__} is not a submodule of the module"
            " that is traced; assign it in __init__"
        )

    def call_module(
        self, m: Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Record the call of a leaf, or trace through `forward`, which also runs the hooks."""
        path = self.path_of_module(m)
        key = f"{path}@{self.num_calls[path]}" if self.num_calls[path] else path
        self.num_calls[path] += 1
        outer = self.module_stack
        self.module_stack = OrderedDict({**(outer or {}), key: (path, type(m))})
        try:
            if self.is_leaf_module(m, path):
                return self.create_proxy("call_module", path, args, kwargs)
            return forward(*args, **kwargs)
        finally:
            self.module_stack = outer

    def _path_of_member(self, tensor: Tensor) -> str | None:
        if self._member_paths is None or self._member_paths[0] is not self.graph:
            members = itertools.chain(self.root.named_buffers(), self.root.named_parameters())
            self._members = dict(members)  # Keeps the ids in use.
            self._member_paths = self.graph, {id(x): path for path, x in self._members.items()}
        return self._member_paths[1].get(id(tensor))

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: dict[str, Proxy]) -> Any:
        """What the program gets for a module's member: a proxy, if that is a parameter."""
        kind = Tensor if self.proxy_buffer_attributes else Parameter
        if not isinstance(attr_val, kind) or (path := self._path_of_member(attr_val)) is None:
            return attr_val
        if path not in parameter_proxy_cache:
            proxy = self.create_proxy("get_attr", path, (), {})
            if self.param_shapes_constant:
                proxy = ParameterProxy(self, proxy.node, path, attr_val)
            parameter_proxy_cache[path] = proxy
        return parameter_proxy_cache[path]

    def get_fresh_qualname(self, prefix: str) -> str:
        """A name that starts with `prefix`, and that the root does not have."""
        names = (f"{prefix}{number}" for number in itertools.count())
        return next(name for name in names if not hasattr(self.root, name))

    def _path_of_tensor(self, tensor: Tensor) -> str:
        if path := self._path_of_member(tensor) or self.tensor_attrs.get(tensor):
            return path
        self._member_paths = None  # The program may have registered it since.
        if path := self._path_of_member(tensor):
            return path
        if isinstance(tensor, Parameter):
            raise NameError(
                f"{callers.user_line()}: this parameter is not in the module that is traced"
            )
        path = self.tensor_attrs[tensor] = self.get_fresh_qualname("_tensor_constant")
        vars(self.root)[path] = tensor
        self._constants.append(path)
        return path

    def create_arg(self, a: Any) -> Argument:
        """Tensors and modules become `get_attr` nodes. The root gets the tensors that it lacks."""
        if isinstance(a, Tensor):
            return self.create_node("get_attr", self._path_of_tensor(a), (), {})
        if isinstance(a, Module):
            return self.create_node("get_attr", self.path_of_module(a), (), {})
        if isinstance(a, tuple) and hasattr(a, "_fields"):
            return self.create_node("call_function", type(a), tuple(map(self.create_arg, a)), {})
        if isinstance(type(a), ProxyableClassMeta):
            self._constants.append(path := self.get_fresh_qualname(f"_{type(a).__name__}_constant"))
            setattr(self.root, path, a)
            return self.create_node("get_attr", path, (), {})
        return super().create_arg(a)

    def create_args_for_root(
        self, root_fn: Callable[..., Any], is_module: bool, concrete_args: Any = None
    ) -> tuple[Callable[..., Any], list[Any]]:
        """Add the placeholders. Returns the function to call, and its arguments."""
        return create_arguments(self, root_fn, [self.root] * is_module, concrete_args)

    @contextlib.contextmanager
    def _intercepting(self, function: Callable[..., Any]) -> Iterator[None]:
        """Send this thread's calls of modules, and reads of their members, to the tracer."""
        proxies: dict[str, Proxy] = {}

        def read(module: Module, name: str) -> Any:
            return self.getattr(name, _orig_module_getattr(module, name), proxies)

        def call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            for namespace in _globals_of(module.forward):
                _autowrap_check(patcher, namespace, self._autowrap_function_ids)
            forward = functools.partial(_orig_module_call, module)
            return self.call_module(module, forward, args, kwargs)

        def call_lazy(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            is_leaf = self.is_leaf_module(module, self.path_of_module(module))
            return (call if is_leaf else _orig_lazy_call)(module, *args, **kwargs)

        constants = Constants(self)
        function_modes = (*modes.function_modes, constants)
        with _Patcher() as patcher, switched(function_modes=function_modes):
            patcher.patch_method(LazyModuleMixin, "__call__", call_lazy)
            patcher.patch_method(Module, "__getattr__", read)
            patcher.patch_method(Module, "__call__", call)
            _patch_wrapped_functions(patcher)
            for namespace in *_globals_of(function), *map(vars, self._autowrap_search):
                _autowrap_check(patcher, namespace, self._autowrap_function_ids)
            yield
        constants.finish()

    def trace(self, root: Module | Callable[..., Any], concrete_args: Any = None) -> Graph:
        """The graph of a module or a function. See `symbolic_trace`."""
        if not callable(root):
            raise TypeError(f"trace: needs a module or a function, not {type(root).__name__}")
        is_module = isinstance(root, Module)
        self.root = root if isinstance(root, Module) else Module()
        function = getattr(type(root), self.traced_func_name) if is_module else root
        if function is _DropoutNd.forward:
            function = _dropout_forward
        self.graph = Graph(tracer_cls=type(self))
        self.submodule_paths = {module: path for path, module in self.root.named_modules()}
        self.tensor_attrs = {
            value: joined(path, name)
            for module, path in self.submodule_paths.items()
            for name, value in vars(module).items()
            if isinstance(value, Tensor)
        }
        self._constants, self.num_calls = [], Counter()
        _state.depth += 1
        try:
            call, args = self.create_args_for_root(function, is_module, concrete_args)
            with self._intercepting(function):
                result = self.create_arg(call(*args))
                returns = getattr(call, "__annotations__", {}).get("return")
                self.create_node("output", "output", (result,), {}, type_expr=returns)
        except BaseException:
            for name in self._constants:
                vars(self.root).pop(name, None)
            raise
        finally:
            _state.depth -= 1
            self.submodule_paths = None
        return self.graph


def symbolic_trace(root: Module | Callable[..., Any], concrete_args: Any = None) -> GraphModule:
    """A module that makes the same calls as `root`, which runs once, on proxies.

    `concrete_args` gives some parameters values, on which the code may then branch. The result
    checks that it is called with those. In a container, `PH` marks what stays an input.

    >>> def f(x, twice):
    ...     return x * 2 if twice else x
    >>> flow.fx.symbolic_trace(f, {"twice": True})(flow.ones(1), True)
    tensor([2.])
    """
    tracer = Tracer()
    graph = tracer.trace(root, concrete_args)
    return GraphModule(tracer.root, graph, getattr(root, "__name__", type(root).__name__))
