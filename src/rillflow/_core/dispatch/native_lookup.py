"""`keys.find` as a built-in function, which takes a third of the time.

It follows the tokens of the usual arguments down the tree as it reads them, and builds no key.
For any other argument it calls `keys.follow`.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterator
from typing import Any

from rillflow._codegen import cpython
from rillflow._codegen.cpython import Frame, fields, items_of, size_of, type_of, words_of
from rillflow._codegen.language import (
    BOOL,
    F64,
    I32,
    I64,
    Value,
    Variable,
    constant,
    either,
    repeat,
    stack,
    when,
)
from rillflow._codegen.methods import allocator
from rillflow._core.autograd.views import ViewLink
from rillflow._core.dispatch import keys
from rillflow._core.spec import Size
from rillflow._core.storage import UNDECIDED, Storage
from rillflow._core.tensor import Tensor

_HELD = {
    "None": None, "True": True, "bool": bool, "float": float, "int": int, "list": list,
    "slice": slice, "tuple": tuple, "Size": Size, "Tensor": Tensor, "out": "out",
    "atoms": keys.ATOMS, "plain": keys.PLAIN_TENSORS, "keyword": keys.KEYWORD,
    "needs_grad": keys.NEEDS_GRAD, "plan": keys.PLAN, "follow": keys.follow,
    "refresh": ViewLink.refresh, "undecided": UNDECIDED,
}  # fmt: skip
_SLOTS = {
    "_view": Tensor, "_spec": Tensor, "_requires_grad": Tensor, "_storage": Tensor,
    "layout": Storage,
}  # fmt: skip
_TRUE, _FALSE = constant(1, BOOL), constant(0, BOOL)
_FIRST_FIELD = object.__basicsize__ // 8


def _position(cls: type, slot: str) -> int:
    """Which of an instance's words holds a slot."""
    instance: Any = allocator(cls)()
    setattr(instance, slot, marker := object())
    words = (ctypes.c_uint64 * (cls.__basicsize__ // 8)).from_address(id(instance))
    return list(words).index(id(marker))


class _Walk:
    """Holds a reference to its node, since Python may run and clear the tree. A miss makes it 0."""

    def __init__(self, frame: Frame, tree: Value, for_primitive: Value) -> None:
        self.call, self.for_primitive = frame.call, for_primitive
        self.held = {name: frame.held[i] for i, name in enumerate(_HELD, 1)}
        self.positions = {name: words_of(frame.held[0])[i] for i, name in enumerate(_SLOTS)}
        self.call("Py_IncRef", tree)
        self.node = Variable(tree)

    def _move(self, owned: Value) -> None:
        self.call("Py_DecRef", self.node.value)
        self.node.value = owned

    def step(self, token: Value) -> None:
        with when(self.node.value != 0):
            child = self.call("PyDict_GetItemWithError", self.node.value, token)
            self.call("Py_IncRef", child)
            self._move(child)

    def _run(self, name: str, *values: Value) -> Value:
        arguments = stack(I64, len(values))
        for i, value in enumerate(values):
            arguments[i] = value
        count, none = constant(len(values), I64), constant(0, I64)
        return self.call("PyObject_Vectorcall", self.held[name], arguments, count, none)

    def _is(self, cls: Value, *names: str) -> Value:
        found = cls == self.held[names[0]]
        return found | self._is(cls, *names[1:]) if names[1:] else found

    def _is_in(self, name: str, cls: Value) -> Value:
        return self.call("PySet_Contains", self.held[name], cls, result=I32) == 1

    def _slot(self, owner: Value, name: str) -> Value:
        return fields(owner)[self.positions[name]]

    def items(self, sequence: Value) -> Iterator[Value]:
        """Those of a tuple or of a list, which another thread may change, until a miss."""
        index, item = Variable(constant(0, I64)), Variable(constant(0, I64))
        with repeat() as each:
            each.stop_if((index.value >= size_of(sequence)) | (self.node.value == 0))
            for is_list in either(type_of(sequence) == self.held["list"]):
                at = index.value
                item.value = (
                    self.call("PyList_GetItem", sequence, at) if is_list else items_of(sequence)[at]
                )
            self.call("Py_IncRef", item.value)
            yield item.value
            self.call("Py_DecRef", item.value)
            index.value += 1

    def _tensor(self, x: Value, is_done: Variable) -> None:
        link = self._slot(x, "_view")
        with when((link != 0) & (link != self.held["None"])):
            outcome = self._run("refresh", link, x)
            with when(outcome == 0):
                self._move(outcome)
            self.call("Py_DecRef", outcome)
        spec, storage = self._slot(x, "_spec"), self._slot(x, "_storage")
        with when((spec != 0) & (storage != 0)):
            layout = self._slot(storage, "layout")
            with when(self._is(layout, "None", "undecided")):
                self.step(spec)
                with when(self._slot(x, "_requires_grad") == self.held["True"]):
                    self.step(self.held["needs_grad"])
                with when(self._is(layout, "undecided")):
                    self.step(layout)
                is_done.value = _TRUE

    def _other(self, x: Value, is_done: Variable, looks_inside: bool) -> None:
        cls = type_of(x)
        for is_atom in either(self._is(cls, "int") | (x == self.held["None"])):
            if is_atom:
                self.step(x)
                is_done.value = _TRUE
                continue
            is_number = Variable(self._is(cls, "bool"))
            with when(self._is(cls, "float")):
                number = fields(x, F64)[_FIRST_FIELD]
                is_number.value = (number > 0.0) | (number < 0.0)
            with when(is_number.value):
                self.step(cls)
                self.step(x)
                is_done.value = _TRUE
            with when(self._is(cls, "slice")):
                self._slice(x, is_done)
            if looks_inside:
                with when(self._is(cls, "tuple", "list", "Size")):
                    self._sequence(x)
                    is_done.value = _TRUE
            with when(~is_done.value), when(self._is_in("atoms", cls)):
                self.step(x)
                is_done.value = _TRUE

    def _slice(self, x: Value, is_done: Variable) -> None:
        bounds = [fields(x)[_FIRST_FIELD + i] for i in range(3)]
        start, stop, step = (self._is(type_of(n), "int") | (n == self.held["None"]) for n in bounds)
        with when(start & stop & step):
            for token in self.held["slice"], *bounds:
                self.step(token)
            is_done.value = _TRUE

    def _sequence(self, x: Value) -> None:
        self.step(type_of(x))
        self.step(length := self.call("PyLong_FromSsize_t", size_of(x)))
        self.call("Py_DecRef", length)
        for item in self.items(x):
            self.value(item, looks_inside=False)

    def value(self, x: Value, looks_inside: bool = True) -> None:
        cls, is_done = type_of(x), Variable(_FALSE)
        is_tensor = Variable(self._is(cls, "Tensor"))
        with when(~self._is(cls, "Tensor", "int")):
            is_tensor.value = self._is_in("plain", cls)
        with when(is_tensor.value):
            self._tensor(x, is_done)
        with when(~is_tensor.value):
            for by_type in either(self.for_primitive == self.held["True"]):
                if not by_type:
                    self._other(x, is_done, looks_inside)
                    continue
                with when(self._is(cls, "float", "int", "bool") | (x == self.held["None"])):
                    self.step(cls)
                    is_done.value = _TRUE
                if looks_inside:
                    with when(self._is(cls, "tuple")):
                        self._sequence(x)
                        is_done.value = _TRUE
        with when(~is_done.value & (self.node.value != 0)):
            self._move(self._run("follow", self.node.value, x, self.for_primitive))
            with when(self.node.value == self.held["None"]):
                self._move(constant(0, I64))


def _find(frame: Frame) -> Value:
    tree, mode, args, kwargs, for_primitive = (frame.arguments[i] for i in range(5))
    walk = _Walk(frame, tree, for_primitive)
    walk.step(mode)
    for x in walk.items(args):
        walk.value(x)
    position, name, value = stack(I64), stack(I64), stack(I64)
    position[0] = constant(0, I64)
    with repeat() as each:
        each.stop_if(walk.node.value == 0)
        each.stop_if(frame.call("PyDict_Next", kwargs, position, name, value, result=I32) == 0)
        walk.step(walk.held["keyword"])
        walk.step(name[0])
        is_attribute = (for_primitive == walk.held["True"]) & (name[0] != walk.held["out"])
        with when(is_attribute):
            walk.step(value[0])
        with when(~is_attribute & (walk.node.value != 0)):
            walk.value(value[0])
    walk.step(walk.held["plan"])
    with when((walk.node.value == 0) & (frame.call("PyErr_Occurred") == 0)):
        frame.call("Py_IncRef", walk.held["None"])
        walk.node.value = walk.held["None"]
    return walk.node.value


def compiled() -> Callable[..., Any]:
    positions = [_position(cls, slot) for slot, cls in _SLOTS.items()]
    return cpython.builtin(_find, struct.pack(f"{len(positions)}q", *positions), *_HELD.values())
