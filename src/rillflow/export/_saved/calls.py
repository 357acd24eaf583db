"""A list of calls of public operators and layers, which is how a scripted module is saved.

It needs no example, and suits any sizes, ranks and dtypes. Each call checks its own arguments, as
it does for a user. A name in a file is only ever a key of the tables here.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import operator
import os
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

import rillflow as flow
from rillflow import _ops
from rillflow._core import dialect
from rillflow._core.checks import describe
from rillflow._core.dispatch import operator as operators
from rillflow._core.modes import modes, switched
from rillflow._core.tensor import Tensor
from rillflow._tensor.assertion import _assert
from rillflow.export._saved import data, trees
from rillflow.export._saved.data import entry, expect
from rillflow.export._saved.tensors import Reading, Writing
from rillflow.nn.modules.lazy import LazyModuleMixin
from rillflow.nn.modules.module import Module
from rillflow.serialization._format import Damaged

BINARY = "add sub mul truediv floordiv mod pow matmul and_ or_ xor lshift rshift".split()  # noqa: SIM905
_OPERATORS = "eq ne lt le gt ge neg pos invert abs getitem setitem"
_SPECIAL_METHODS = {
    *_OPERATORS.split(),
    *(form + name.rstrip("_") for name in BINARY for form in ("", "r", "i")),
}
_MATH = "ceil floor trunc sqrt log log2 log10 exp pow sin cos tanh prod"
_METADATA = (
    "size dim ndimension numel nelement is_floating_point is_complex is_contiguous item tolist"
)
_ATTRIBUTES = "shape ndim dtype device is_cuda requires_grad data T mT H mH real imag"
_EXCLUDED = "from_numpy from_scipy to_scipy"
_FOLDER = os.path.dirname(_ops.__file__) + os.sep


def _computes(name: str, function: Any) -> bool:
    """Whether it gives tensors, and has no effect beyond them."""
    if name.startswith("__"):
        return name.strip("_") in _SPECIAL_METHODS
    inner = inspect.unwrap(function)
    if not isinstance(inner, FunctionType) or name.startswith("_") or name in _EXCLUDED.split():
        return False
    returned = str(inner.__annotations__.get("return"))
    is_named_tuple = hasattr(inner.__globals__.get(returned), "_fields")
    is_operator = inner.__code__.co_filename.startswith(_FOLDER) or name in ("detach", "isclose")
    return is_operator and (is_named_tuple or "Tensor" in returned or returned == "Any")


def _method(name: str) -> Callable[..., Any]:
    def call(x: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(x, Tensor) and not (isinstance(x, flow.Size) and name == "numel"):
            raise TypeError(f"{name} is a method of tensors, not of {describe(x)}")
        return getattr(x, name)(*args, **kwargs)

    return call


def is_attribute(name: Any) -> bool:
    return name in _ATTRIBUTES.split()


def _attribute(x: Any, name: Any) -> Any:
    if (isinstance(x, Tensor) and is_attribute(name)) or name in getattr(type(x), "_fields", ()):
        return getattr(x, name)
    raise AttributeError(f"a saved program cannot read {name!r} of {describe(x)}")


@functools.cache
def functions() -> dict[str, Callable[..., Any]]:
    """What a file may call."""
    table = {"getattr": _attribute, "_assert": _assert, "len": len}
    in_place = (f"i{name.rstrip('_')}" for name in BINARY)
    table |= {
        f"operator.{x}": getattr(operator, x) for x in (*BINARY, *in_place, *_OPERATORS.split())
    }
    table |= {f"math.{name}": getattr(math, name) for name in _MATH.split()}
    table |= {f"Tensor.{name}": _method(name) for name in _METADATA.split()}
    for form, members in operators.NAMESPACES.items():
        for name, function in members.items() if form is not operators.PROPERTY else ():
            if _computes(name, function):
                key = f"{operators.PATHS[form]}.{name}".lstrip(".")
                table[key] = _method(name) if form is operators.METHOD else function
    return table  # type: ignore[return-value]


@functools.cache
def function_names() -> dict[int, str]:
    """By the id of each function."""
    table = reversed((functions() | {"getattr": getattr}).items())
    return {id(function): name for name, function in table}


@functools.cache
def layers() -> dict[str, type[Module]]:
    """The classes that a file may name."""
    return {
        name: cls
        for name, cls in vars(flow.nn).items()
        if isinstance(cls, type)
        and issubclass(cls, Module)
        and not issubclass(cls, LazyModuleMixin)
        and cls is not Module
        and dialect.own_module(cls).startswith("rillflow.nn.modules.")
    }


@dataclass(frozen=True)
class Result:
    """An argument's number, or else that of an earlier call, counted on from them."""

    number: int

    def __repr__(self) -> str:
        return f"%{self.number}"


class Call(NamedTuple):
    kind: str
    """One of "function", "layer" and "member"."""
    target: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    grad: bool = True
    """False for a call under `no_grad`."""


def _mapped(function: Callable[[Result], Any], x: Any) -> Any:
    if type(x) in (tuple, list):
        return type(x)([_mapped(function, part) for part in x])
    if isinstance(x, dict):
        return {key: _mapped(function, part) for key, part in x.items()}
    if type(x) is slice:
        return slice(*_mapped(function, (x.start, x.stop, x.step)))
    return function(x) if type(x) is Result else x


class Return(NamedTuple):
    results: list[Any]
    tree: Any


class Branch(NamedTuple):
    """Each side's results are numbered on from those before it."""

    condition: Result
    then: Calls
    otherwise: Calls


class Raise(NamedTuple):
    error: str
    """A key of `ERRORS`."""
    message: str


ERRORS: dict[str, type[Exception]] = {
    cls.__name__: cls
    for cls in (
        AssertionError,
        IndexError,
        NotImplementedError,
        RuntimeError,
        TypeError,
        ValueError,
    )
}


@dataclass(eq=False)
class Calls:
    count: int
    """Of the values before its first call."""
    calls: list[Call]
    end: Return | Branch | Raise

    def __post_init__(self) -> None:
        last: dict[Result, int] = {}
        later = [x._reads for x in self.end if isinstance(x, Calls)]
        for position, call in enumerate([*self.calls, (*self.end, later)]):
            _mapped(lambda x: last.update({x: position}), tuple(call))  # noqa: B023
        self._reads: list[Result] = [x for x in last if x.number < self.count]
        self._dead: list[list[int]] = [[] for _ in range(len(self.calls) + 1)]
        for result, position in last.items():
            self._dead[position].append(result.number)

    def __str__(self) -> str:
        lines = [
            f"%{number} = {kind} {target}{args} {kwargs or ''}{'' if grad else ' no_grad'}"
            for number, (kind, target, args, kwargs, grad) in enumerate(self.calls, self.count)
        ]
        match self.end:
            case Branch(condition, then, otherwise):
                sides = [textwrap.indent(str(side), "    ") for side in (then, otherwise)]
                lines += [f"if {condition}:", sides[0], "else:", sides[1]]
            case Return(results):
                lines.append(f"return {results}")
            case Raise(error, message):
                lines.append(f"raise {error}({message!r})")
        return "\n".join(lines)

    def run(
        self, modules: Mapping[str, Module], members: Mapping[str, Tensor], values: list[Any]
    ) -> Any:
        """`values` are those before its first call. It adds its own."""
        table = functions()

        def resolved(x: Any) -> Any:
            return _mapped(lambda result: values[result.number], x)

        for (kind, target, args, kwargs, grad), dead in zip(self.calls, self._dead, strict=False):
            if kind == "member":
                values.append(members[target])
            else:
                function = modules[target] if kind == "layer" else table[target]
                with switched(grad=False) if modes.grad and not grad else contextlib.nullcontext():
                    values.append(function(*resolved(args), **resolved(kwargs)))
            for number in dead:
                values[number] = None
        if isinstance(end := self.end, Raise):
            raise ERRORS[end.error](end.message)
        if isinstance(end, Return):
            return end.tree.unflatten(resolved(end.results))
        return (end.then if resolved(end.condition) else end.otherwise).run(
            modules, members, values
        )


def encode_value(x: Any, writing: Writing) -> Any:
    """An argument, or a layer's attribute."""

    def special(x: Any) -> Any:
        if isinstance(x, Result | Tensor):
            return {"result": x.number} if isinstance(x, Result) else {"tensor": writing.add(x)}
        return {"function": name} if (name := function_names().get(id(x))) else None

    return data.encode(x, special)


def value_tags(reading: Reading) -> dict[str, Callable[[Any], Any]]:
    return {"tensor": reading.tensor, "function": lambda x: entry(functions(), x, "function")}


def encode(body: Calls, writing: Writing) -> dict[str, Any]:
    stored: dict[str, Any] = {
        "calls": [
            [kind, target, encode_value(args, writing), encode_value(kwargs, writing)]
            for kind, target, args, kwargs, _ in body.calls
        ],
        "no_grad": [position for position, call in enumerate(body.calls) if not call.grad],
    }
    if isinstance(end := body.end, Raise):
        return stored | {"raise": list(end)}
    if isinstance(end, Branch):
        sides = {"then": encode(end.then, writing), "else": encode(end.otherwise, writing)}
        return stored | {"if": end.condition.number} | sides
    results = encode_value(tuple(end.results), writing)
    return stored | {"results": results, "result_tree": trees.encode(end.tree)}


def decode(stored: Any, reading: Reading, modules: Mapping[str, Module], count: int) -> Calls:
    calls = list[Call]()

    def result(number: Any) -> Result:
        if type(number) is not int or not 0 <= number < count + len(calls):
            raise Damaged(f"there is no result {number!r:.40}")
        return Result(number)

    tags = {"tensor": reading.tensor, "result": result}
    tables: dict[str, Any] = {"function": functions(), "layer": modules, "member": reading.members}
    for kind, target, args, kwargs in expect(stored["calls"], list, "the calls"):
        found = entry(entry(tables, kind, "kind of call"), target, kind)
        if kind == "layer" and type(found) not in layers().values():
            raise Damaged(f"{target:.80} is no layer")
        args, kwargs = data.decode(args, tags), data.decode(kwargs, tags)
        data.names(list(expect(kwargs, dict, "a call's keywords")), "a call's keywords")
        calls.append(Call(kind, target, expect(args, tuple, "a call's arguments"), kwargs))
    for position in expect(stored.get("no_grad", []), list, "the calls under no_grad"):
        calls[position] = data.item(calls, position, "call")._replace(grad=False)
    if "raise" in stored:
        entry(ERRORS, (error := Raise(*data.names(stored["raise"], "an error"))).error, "error")
        return Calls(count, calls, error)
    if "if" in stored:
        sides = (decode(stored[x], reading, modules, count + len(calls)) for x in ("then", "else"))
        return Calls(count, calls, Branch(result(stored["if"]), *sides))
    results = list(expect(data.decode(stored["results"], tags), tuple, "the results"))
    if (tree := trees.decode(stored["result_tree"])).num_leaves != len(results):
        raise Damaged("the results do not fit their containers")
    return Calls(count, calls, Return(results, tree))
