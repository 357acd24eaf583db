"""A scripted module's methods as lists of calls, found by symbolic tracing, without examples.

A method is traced for each mode, for each choice of the optional arguments that are None, and once
for each way through its branches. A question that a proxy would answer wrongly refuses the save.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import itertools
import operator
import random
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from rillflow import fx, return_types
from rillflow._core import callers
from rillflow._core.dispatch.operator import METHOD, NAMESPACES
from rillflow._core.modes import modes, switched
from rillflow._core.pytree import TreeSpec, tree_flatten, tree_leaves
from rillflow._core.tensor import Tensor
from rillflow._ops.random.generator import default_generator
from rillflow.export._saved import calls, modules
from rillflow.export._saved.calls import Branch, Call, Calls, Raise, Result, Return
from rillflow.export._saved.data import Unsavable
from rillflow.export._saved.exported import holder
from rillflow.export._saved.methods import Case, Method
from rillflow.export._saved.tensors import Writing
from rillflow.fx._symbolic_trace import _orig_module_call
from rillflow.fx.proxy import Attribute, Proxy
from rillflow.jit._bytecode import is_discarded, is_users, watching
from rillflow.jit._snapshot import snapshot
from rillflow.jit._trace import explained
from rillflow.nn.modules.module import Module

_MOST_OPTIONAL, _MOST_PATHS = 4, 64
_TYPE_TESTS = ("is_tensor", "has_type")
_FIELDS = {name for cls in vars(return_types).values() for name in getattr(cls, "_fields", ())}
_ADVICE = (
    "A saved script has no Python. Use jit.trace or export.export, which take example inputs and"
    " check the sizes in each run, or save the state dict and keep the source"
)


def _refuse(reason: str) -> NoReturn:
    raise Unsavable(f"{reason}, at {callers.user_line()}")


class _Strict:
    """Makes a proxy refuse the questions that it would answer wrongly, and record writes."""

    tracer: Any

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if is_users(frame := sys._getframe(1)) or frame.f_code.co_name in _TYPE_TESTS:
            _refuse("the code tests the type of a value")
        return type(self)

    def __hash__(self) -> int:
        if is_users(sys._getframe(1)):
            _refuse("the code looks a value up in a dict or a set")
        return id(self)

    def __bool__(self) -> bool:
        frame = sys._getframe(1)
        if not fx.proxy._is_assertion(frame):
            return self.tracer.decide(self)
        message = (
            f"the assertion in {frame.f_code.co_name}, at line {frame.f_lineno}, does not hold"
        )
        self.tracer.create_proxy("call_function", calls.functions()["_assert"], (self, message), {})
        return True

    def __iter__(self) -> Iterator[Any]:
        instruction = fx.proxy._instructions(frame := sys._getframe(1))[0]
        if instruction.opname != "UNPACK_SEQUENCE":
            return self.tracer.iter(self)
        count, record = instruction.argval, self.tracer.create_proxy
        message = f"{frame.f_code.co_name}, at line {frame.f_lineno}, must unpack {count} values"
        fits = record("call_function", len, (self,), {}) == count
        record("call_function", calls.functions()["_assert"], (fits, message), {})
        return iter(
            [record("call_function", operator.getitem, (self, i), {}) for i in range(count)]
        )

    def __format__(self, spec: str = "") -> str:
        if is_users(frame := sys._getframe(1)) and not is_discarded(frame):
            self.tracer.doubts.append(f"the code makes text of a value, at {callers.user_line()}")
        return "<a value>"

    __repr__ = __str__ = __format__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"a proxy has no attribute {name!r}")
        if _is_probing(sys._getframe(1)):
            _refuse(f"the code asks whether a value has {name}")
        attribute = _Attribute(self, name)  # type: ignore[arg-type]
        if not callable(getattr(Tensor, name, None)):
            attribute.node  # noqa: B018 - It is read now, since a write may follow.
        return attribute

    @property
    def keys(self) -> NoReturn:
        _refuse("the code asks for a value's keys")

    def __setattr__(self, name: str, value: Any) -> None:
        if is_users(sys._getframe(1)):
            _refuse(f"the code assigns to a tensor's {name}")
        object.__setattr__(self, name, value)


def _is_probing(frame: Any) -> bool:
    """Whether `hasattr` or `getattr` is asking, which a proxy would always satisfy."""
    return (
        is_users(frame)
        and "ATTR" not in (op := fx.proxy._instructions(frame)[0].opname)
        and "METHOD" not in op
    )


def _in_place(name: str) -> Callable[..., Any]:
    function = getattr(operator, name)
    return lambda self, other: self.tracer.create_proxy(
        "call_function", function, (self, other), {}
    )


for _name in (f"__i{x.rstrip('_')}__" for x in calls.BINARY):
    setattr(_Strict, _name, _in_place(_name))


class _Proxy(_Strict, Proxy):
    pass


class _Attribute(_Strict, Attribute):
    pass


class _Tracer(fx.Tracer):
    """It is also a function mode, which records even the calls that have no proxy, as of `rand`."""

    proxy_buffer_attributes = True

    def __init__(
        self, function: Callable[..., Any], method: Method, absent: frozenset[str]
    ) -> None:
        super().__init__()
        self._function, self._method, self._absent = function, method, absent
        self._copies: dict[Tensor, fx.Node] = {}
        self._kept: set[Tensor] = set()
        self.result_tree = TreeSpec()
        self.answers: list[bool] = []
        """To the code's questions, in order. Further ones get True."""
        self.questions: list[tuple[fx.Node, int, str]] = []
        """Each one's condition, the number of nodes before it, and its line."""
        self.doubts: list[str] = []
        """The wrong answers that only an error's message can bear."""
        self.refusal: str | None = None
        self.without_grad: set[fx.Node] = set()

    def meet_test(self, operator: str, values: list[Any], line: str) -> None:
        if not any(isinstance(x, Proxy) for x in tree_leaves(values)):
            return
        if operator == "type":
            self.doubts.append(f"the code tests the type of a value, at {line}")
        else:
            self.refusal = self.refusal or f"the code compares a value by `is`, at {line}"

    def decide(self, condition: Proxy) -> bool:
        if (depth := len(self.questions)) == _MOST_PATHS:
            _refuse("the code has a loop whose length depends on its arguments")
        self.questions.append((condition.node, len(self.graph.nodes), callers.user_line()))
        self.answers += [True] * (depth == len(self.answers))
        return self.answers[depth]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if NAMESPACES[METHOD].get(name) is func and f"Tensor.{name}" in calls.functions():
            return self.create_proxy("call_method", name, tuple(args), kwargs)
        if id(func) in calls.function_names():
            return self.create_proxy("call_function", func, tuple(args), kwargs)
        if name == "__setitem__":
            return self.create_proxy("call_function", operator.setitem, tuple(args), {})
        if name in _TYPE_TESTS and any(isinstance(x, Proxy) for x in args):
            _refuse("the code tests the type of a value")
        return func(*args, **kwargs)

    def proxy(self, node: fx.Node) -> Proxy:
        return _Proxy(node, self)

    def _keeps_call(self, function: Callable[..., Any]) -> bool:
        """A file cannot name a function of Python's, so its steps are recorded."""
        return id(function) in calls.function_names() or not isinstance(function, FunctionType)

    def is_leaf_module(self, m: Module, module_qualified_name: str) -> bool:
        return modules.is_layer(m)

    def create_node(
        self, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **more: Any
    ) -> Any:
        if kind in ("call_function", "call_method"):
            name = (
                f"Tensor.{target}"
                if kind == "call_method"
                else calls.function_names().get(id(target))
            )
            if name not in calls.functions():
                _refuse(f"a saved program cannot call {getattr(target, '__qualname__', target)}")
            if name == "getattr" and not (calls.is_attribute(args[1]) or args[1] in _FIELDS):
                _refuse(f"a saved program cannot read the attribute {args[1]}")
        if modes.autocast is not None:
            _refuse("a saved script cannot turn on autocast")
        node = super().create_node(kind, target, args, kwargs, *rest, **more)
        if not modes.grad:
            self.without_grad.add(node)
        return node

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, Tensor) and self._path_of_member(a) is None:
            if a in self._kept:
                return a
            if a not in self._copies:  # The code made it, so each run needs its own.
                self._copies[a] = self.create_node("call_method", "clone", (a,), {})
            return self._copies[a]
        if isinstance(a, Module):
            _refuse("the code passes a module as a value")
        return super().create_arg(a)

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        self._kept = {
            x
            for m in self.root.modules()
            for x in tree_leaves(list(vars(m).values()))
            if isinstance(x, Tensor)
        }
        names = self._method.parameters
        proxies = {name: self.create_proxy("placeholder", name, (), {}) for name in names}
        parameters = inspect.signature(self._function).parameters
        given = proxies | dict.fromkeys(self._absent)
        args = [
            given.pop(x) for x in names if parameters[x].kind is not inspect.Parameter.KEYWORD_ONLY
        ]

        def call() -> list[Any]:
            is_forward = self._function == getattr(self.root, "forward", None)
            function = (
                functools.partial(_orig_module_call, self.root) if is_forward else self._function
            )
            with switched(function_modes=(*modes.function_modes, self)), watching(self.meet_test):
                leaves, self.result_tree = tree_flatten(function(*args, **given))
            return leaves

        return call, []


class _Path(NamedTuple):
    """One way through the code. A placeholder has a call too, so that positions are numbers."""

    calls: list[Call]
    answers: list[bool]
    questions: list[tuple[Result, int, str]]
    end: Return | Raise


def _converted(tracer: _Tracer, error: Raise | None) -> _Path:
    numbers, steps = dict[fx.Node, Result](), list[Call]()

    def plain(x: Any) -> Any:
        if isinstance(x, tuple | list):
            return (list if isinstance(x, list) else tuple)(map(plain, x))
        if isinstance(x, dict):
            return {key: plain(part) for key, part in x.items()}
        if isinstance(x, slice):
            return slice(*plain((x.start, x.stop, x.step)))
        return numbers[x] if isinstance(x, fx.Node) else x

    nodes = list(tracer.graph.nodes)
    for node in nodes if error else nodes[:-1]:
        kind = {"get_attr": "member", "call_module": "layer"}.get(node.op, "function")
        target = f"Tensor.{node.target}" if node.op == "call_method" else node.target
        target = calls.function_names()[id(target)] if node.op == "call_function" else target
        grad = node not in tracer.without_grad
        steps.append(Call(kind, str(target), plain(node.args), plain(node.kwargs), grad))
        numbers[node] = Result(len(numbers))
    questions = [(numbers[node], count, line) for node, count, line in tracer.questions]
    end = error or Return(plain(nodes[-1].args[0]), tracer.result_tree)
    return _Path(steps, tracer.answers, questions, end)


def _as_raise(error: Exception) -> Raise:
    """For a `raise` in the user's code. Any other error comes from the tracing, and goes on."""
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    is_raise = dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("RAISE_VARARGS", "RERAISE")
    if not (is_raise and is_users(frame)):
        raise error
    names = (cls.__name__ for cls in type(error).__mro__ if cls in calls.ERRORS.values())
    return Raise(next(names, "RuntimeError"), f"{error} (in {frame.f_code.co_name}, line {line})")


def _state(root: Module) -> list[tuple[str, Any]]:
    tables = ((path, (vars(x), x._parameters, x._buffers)) for path, x in root.named_modules())
    return [
        (f"{path}.{name}".lstrip("."), leaf)
        for path, some in tables
        for table in some
        for name, value in table.items()
        for leaf in tree_leaves(value)
    ]


def _generator_states() -> tuple[Any, ...]:
    _, key, *rest = np.random.get_state()
    return random.getstate(), list(key), rest, default_generator.get_state().tolist()


@contextlib.contextmanager
def _unchanged(root: Module) -> Iterator[None]:
    before, states, own = _state(root), _generator_states(), default_generator.get_state()
    yield
    if _generator_states() != states:
        default_generator.set_state(own)  # The next trace must see the seed change it too.
        raise Unsavable("the code sets a seed, or draws from Python's or NumPy's generator")
    for old, new in itertools.zip_longest(before, _state(root)):
        if old is None or new is None or old[0] != new[0] or old[1] is not new[1]:
            raise Unsavable(f"the code changes the attribute {(new or old)[0]}")


def _body(
    target: Any, name: str, method: Method, mode: bool | None, absent: frozenset[str]
) -> Calls | str:
    """The calls, or the reason that there are none."""
    counter = itertools.count(1)

    def traced(answers: list[bool]) -> _Path:
        root, raised = snapshot(holder(target)), None
        if mode is not None:
            root.train(mode)
        tracer = _Tracer(
            getattr(root, name) if isinstance(target, Module) else target, method, absent
        )
        tracer.answers = answers
        with _unchanged(root), switched(grad=True, autocast=None):
            try:
                tracer.trace(root)
            except Exception as error:
                raised = _as_raise(error)
        if reason := tracer.refusal or (not raised and next(iter(tracer.doubts), None)):
            raise Unsavable(reason)
        return _converted(tracer, raised)

    def joined(path: _Path, depth: int, start: int) -> Calls:
        if depth == len(path.questions):
            return Calls(start, path.calls[start:], path.end)
        condition, stop, line = path.questions[depth]
        other = traced([*path.answers[:depth], False])
        if next(counter) >= _MOST_PATHS:
            raise Unsavable(f"there are over {_MOST_PATHS} ways through its branches, at {line}")
        sides = (joined(x, depth + 1, stop) for x in (path, other))
        return Calls(start, path.calls[start:stop], Branch(condition, *sides))

    try:
        calls.encode(body := joined(traced([]), 0, len(method.parameters)), Writing())
    except Exception as error:  # Code may fail in any way on a proxy, or on None.
        return (
            str(error) if isinstance(error, Unsavable | fx.proxy.TraceError) else explained(error)
        )
    return body


def _signed(function: Callable[..., Any]) -> Method:
    parameters = inspect.signature(function).parameters.values()
    if any(x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD) for x in parameters):
        raise Unsavable(f"{function.__name__} takes any number of arguments. {_ADVICE}")
    method = Method([x.name for x in parameters])
    method.defaults = {x.name: x.default for x in parameters if x.default is not x.empty}
    method.optional = [
        x.name
        for x in parameters
        if x.default is None or re.search(r"\bNone\b|Optional", str(x.annotation))
    ]
    return method


def _method(target: Any, name: str) -> Method:
    root = holder(target)
    method = _signed(getattr(root, name) if isinstance(target, Module) else target)
    if name == "forward" and modules.is_layer(root):
        count, method.optional = len(method.parameters), []
        results = dict(zip(method.parameters, map(Result, range(count)), strict=True))
        method.bodies[Case()] = Calls(
            count, [Call("layer", "", (), results)], Return([Result(count)], TreeSpec())
        )
        return method
    if len(method.optional) > _MOST_OPTIONAL:
        raise Unsavable(f"{name} has over {_MOST_OPTIONAL} arguments that may be None. {_ADVICE}")
    counts = range(len(method.optional) + 1)
    choices = [frozenset(x) for n in counts for x in itertools.combinations(method.optional, n)]
    parts = {path: x for path, x in modules.walk(root)[0].items() if not modules.is_layer(x)}
    method.watched, now = list(parts), frozenset(path for path, x in parts.items() if x.training)
    required = frozenset(x for x in method.optional if method.defaults.get(x, 0) is None)
    all_modes = {frozenset(parts): True, frozenset[str](): False} | {now: None}
    for (training, mode), absent in itertools.product(all_modes.items(), choices):
        body = method.bodies[Case(training, absent)] = _body(target, name, method, mode, absent)
        if isinstance(body, str) and training == now and absent in (required, frozenset()):
            raise Unsavable(f"{name} cannot keep its branches: {body}. {_ADVICE}")
    texts = {(case.absent, _text(body)) for case, body in method.bodies.items()}
    if len(texts) == len(choices):  # Only its layers read their modes.
        method.watched = []
        method.bodies = {Case(absent=case.absent): x for case, x in method.bodies.items()}
    return method


def _text(body: Any) -> str:
    """Equal for bodies that compute alike."""
    if isinstance(body, str):
        return body
    stored = calls.encode(body, writing := Writing())
    return repr((stored, list(map(id, writing.tensors))))


def scripted_methods(target: Any) -> dict[str, Method]:
    """A function as `forward`, or a module's `forward` and the methods that `export` marks."""
    names = ["forward"]
    if isinstance(target, Module):
        members = (x for cls in type(target).__mro__ for x in vars(cls).items())
        marked = [
            name for name, x in members if isinstance(x, FunctionType) and "_is_exported" in vars(x)
        ]
        names = names * (type(target).forward is not Module.forward or not marked) + marked
    return {name: _method(target, name) for name in dict.fromkeys(names)}
