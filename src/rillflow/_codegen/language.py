"""The kernel language: Python that writes LLVM IR as it runs.

A kernel's body runs once, on symbolic values. Each operator on a `Value` appends one instruction,
`for i in loop(...)` emits a loop around its body, and `with when(...)` emits a branch. Ordinary
Python loops and conditions run at trace time, so they unroll and specialise. Nothing is
optimised here, and generated code checks nothing.
"""

from __future__ import annotations

import functools
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count as counter

from rillflow._codegen.target import Target

_BITS = {"i1": 1, "i8": 8, "i32": 32, "i64": 64, "float": 32, "double": 64, "ptr": 64}


@dataclass(frozen=True)
class Type:
    """An LLVM scalar type, or a vector of `lanes` of them."""

    element: str
    lanes: int = 1

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    def __mul__(self, lanes: int) -> Type:
        return Type(self.element, lanes)

    @property
    def is_float(self) -> bool:
        return self.element in ("float", "double")

    @property
    def bits(self) -> int:
        return _BITS[self.element]

    @property
    def nbytes(self) -> int:
        return self.lanes * (2 if self.element in ("i16", "half") else -(-self.bits // 8))

    @property
    def suffix(self) -> str:
        """The type as the name of an overloaded intrinsic spells it."""
        scalar = f"f{self.bits}" if self.is_float else self.element
        return scalar if self.lanes == 1 else f"v{self.lanes}{scalar}"


BOOL, I8, I32, I64, F32, F64, ADDRESS = map(Type, _BITS)


class Function:
    """The text of the function being traced."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.slots: list[str] = []
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self._numbers = counter()

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def module(self, name: str, parameters: str) -> str:
        """A whole LLVM module that defines this function."""
        width = 32 * self.target.lanes // self.target.registers_per_vector
        attributes = f'nounwind "min-legal-vector-width"="{width}" "prefer-vector-width"="{width}"'
        return self._text(f"ptr @{name}({parameters}) {attributes}", "ptr null")

    def gpu_module(self, name: str, parameters: str, threads: int) -> str:
        """The same, with this function as a kernel for an NVIDIA GPU's blocks of `threads`."""
        attributes = f'nounwind "nvvm.maxntid"="{threads}"'
        return self._text(f"ptx_kernel void @{name}({parameters}) {attributes}", "void")

    def _text(self, head: str, result: str) -> str:
        body = [*self.slots, *self.lines, f"ret {result}", "}"]
        return "\n".join([*sorted(self.declarations), f"define {head} {{", *body])


class _Tracing(threading.local):
    function: Function


_tracing = _Tracing()


@contextmanager
def tracing(target: Target) -> Iterator[Function]:
    """Collect the instructions of the enclosed code."""
    _tracing.function = Function(target)
    try:
        yield _tracing.function
    finally:
        del _tracing.function


def target() -> Target:
    """The processor that the current trace is for."""
    return _tracing.function.target


def statement(text: str) -> None:
    _tracing.function.lines.append(text)


def declare(prefix: str, definition: str) -> str:
    """Add a global variable to the module, and give its name."""
    name = _tracing.function.fresh(f"@{prefix}")
    _tracing.function.declarations.add(f"{name} = {definition}")
    return name


def emit(type: Type, instruction: str) -> Value:
    name = _tracing.function.fresh("%v")
    statement(f"{name} = {instruction}")
    return Value(type, name)


def _call_text(result: str, name: str, arguments: Sequence[Value | Pointer]) -> str:
    types = ", ".join(str(argument.type) for argument in arguments)
    _tracing.function.declarations.add(f"declare {result} @{name}({types})")
    return f"call {result} @{name}({', '.join(map(str, arguments))})"


def call(result: Type, name: str, *arguments: Value | Pointer) -> Value:
    """Call an LLVM intrinsic or a function of the C library."""
    return emit(result, _call_text(str(result), name, arguments))


def call_void(name: str, *arguments: Value | Pointer) -> None:
    statement(_call_text("void", name, arguments))


def _literal(number: float, type: Type) -> str:
    if not type.is_float:
        return str(int(number))
    if type.bits == 32:
        (number,) = struct.unpack("f", struct.pack("f", number))
    return "0x" + struct.pack(">d", number).hex()


def constant(number: float, type: Type) -> Value:
    text = _literal(number, type)
    return Value(type, text if type.lanes == 1 else f"splat ({type.element} {text})")


def vector_of(numbers: Sequence[int], element: Type = I32) -> Value:
    items = ", ".join(f"{element} {number}" for number in numbers)
    return Value(element * len(numbers), f"<{items}>")


def unify(*operands: Value | float) -> list[Value]:
    """Give operands one type: numbers take the values' type, and scalars are splat."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    type = max((value.type for value in values), key=lambda type: type.lanes)
    return [x.splat(type.lanes) if isinstance(x, Value) else constant(x, type) for x in operands]


@dataclass(frozen=True, eq=False)
class Value:
    """A number or a vector. Integers are signed, except under `>>`, which shifts zeros in."""

    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while tracing; use when() or where()")

    def __add__(self, other: Value | float) -> Value:
        return _arithmetic("add", "fadd contract", self, other)

    def __sub__(self, other: Value | float) -> Value:
        return _arithmetic("sub", "fsub contract", self, other)

    def __rsub__(self, other: float) -> Value:
        return _arithmetic("sub", "fsub contract", other, self)

    def __mul__(self, other: Value | float) -> Value:
        return _arithmetic("mul", "fmul contract", self, other)

    def __truediv__(self, other: Value | float) -> Value:
        return _arithmetic(None, "fdiv", self, other)

    def __rtruediv__(self, other: float) -> Value:
        return _arithmetic(None, "fdiv", other, self)

    def __floordiv__(self, other: Value | int) -> Value:
        """The quotient of integers that are not negative."""
        return _arithmetic("udiv", None, self, other)

    def __mod__(self, other: Value | int) -> Value:
        return _arithmetic("urem", None, self, other)

    def __and__(self, other: Value | int) -> Value:
        return _arithmetic("and", None, self, other)

    def __or__(self, other: Value | int) -> Value:
        return _arithmetic("or", None, self, other)

    def __xor__(self, other: Value | int) -> Value:
        return _arithmetic("xor", None, self, other)

    def __lshift__(self, other: Value | int) -> Value:
        return _arithmetic("shl", None, self, other)

    def __rshift__(self, other: Value | int) -> Value:
        return _arithmetic("lshr", None, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Value:
        return emit(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __lt__(self, other: Value | float) -> Value:
        return _compare("slt", "olt", self, other)

    def __le__(self, other: Value | float) -> Value:
        return _compare("sle", "ole", self, other)

    def __gt__(self, other: Value | float) -> Value:
        return _compare("sgt", "ogt", self, other)

    def __ge__(self, other: Value | float) -> Value:
        return _compare("sge", "oge", self, other)

    def __eq__(self, other: Value | float) -> Value:  # type: ignore[override]
        return _compare("eq", "oeq", self, other)

    def __ne__(self, other: Value | float) -> Value:  # type: ignore[override]
        return _compare("ne", "une", self, other)

    def splat(self, lanes: int) -> Value:
        if self.type.lanes == lanes:
            return self
        wide = self.type * lanes
        first = emit(wide, f"insertelement {wide} poison, {self}, i32 0")
        return shuffle(first, first, [0] * lanes)

    def lane(self, index: int) -> Value:
        return emit(self.type * 1, f"extractelement {self}, i32 {index}")

    def to(self, element: Type) -> Value:
        """Convert each lane's number to another type."""
        old, new = self.type, element * self.type.lanes
        if old == new:
            return self
        if old.is_float != new.is_float:
            conversion = "fptosi" if old.is_float else "uitofp" if old.bits == 1 else "sitofp"
        elif new.bits < old.bits:
            conversion = "fptrunc" if old.is_float else "trunc"
        else:
            conversion = "fpext" if old.is_float else "zext" if old.bits == 1 else "sext"
        return emit(new, f"{conversion} {self} to {new}")

    def reinterpret(self, element: Type) -> Value:
        """The same bits as another type of the same width."""
        new = element * self.type.lanes
        return emit(new, f"bitcast {self} to {new}")


def _arithmetic(integer: str | None, real: str | None, a: Value | float, b: Value | float) -> Value:
    a, b = unify(a, b)
    opcode = real if a.type.is_float else integer
    if opcode is None:
        raise TypeError(f"{integer or real} is not defined for {a.type}")
    return emit(a.type, f"{opcode} {a}, {b.name}")


def _compare(integer: str, real: str, a: Value | float, b: Value | float) -> Value:
    a, b = unify(a, b)
    opcode = f"fcmp {real}" if a.type.is_float else f"icmp {integer}"
    return emit(BOOL * a.type.lanes, f"{opcode} {a}, {b.name}")


def where(condition: Value, a: Value | float, b: Value | float) -> Value:
    """`a` where the condition holds, else `b`. Two plain numbers give float32."""
    if not isinstance(a, Value) and not isinstance(b, Value):
        a = constant(a, F32)
    a, b = unify(a, b)
    lanes = max(a.type.lanes, condition.type.lanes)
    a, b = a.splat(lanes), b.splat(lanes)
    return emit(a.type, f"select {condition}, {a}, {b}")


def rounded(value: Value) -> Value:
    """The value, rounded as if it were stored, so that no later operation contracts with it."""
    if not value.type.is_float:
        return value
    return call(value.type, f"llvm.arithmetic.fence.{value.type.suffix}", value)


def smaller(a: Value, b: Value | float) -> Value:
    """The lesser of two numbers; `a` if either is NaN."""
    return where(a > b, b, a)


def larger(a: Value, b: Value | float) -> Value:
    """The greater of two numbers; `a` if either is NaN."""
    return where(a < b, b, a)


def shuffle(a: Value, b: Value, picks: Sequence[int]) -> Value:
    """Pick lanes from `a` and `b` laid end to end."""
    return emit(a.type * len(picks), f"shufflevector {a}, {b}, {vector_of(picks)}")


def from_lanes(scalars: Sequence[Value]) -> Value:
    vector = Value(scalars[0].type * len(scalars), "poison")
    for index, scalar in enumerate(scalars):
        vector = emit(vector.type, f"insertelement {vector}, {scalar}, i32 {index}")
    return vector


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Transpose a square of vectors, by swapping ever larger blocks across its diagonal."""
    rows, lanes, block = list(rows), len(rows), 1
    while block < lanes:
        low = [lanes + i - block if i & block else i for i in range(lanes)]
        high = [lanes + i if i & block else i + block for i in range(lanes)]
        for i in range(lanes):
            if not i & block:
                a, b = rows[i], rows[i + block]
                rows[i], rows[i + block] = shuffle(a, b, low), shuffle(a, b, high)
        block *= 2
    return rows


def first_lanes(count: Value) -> Value:
    """A mask of a vector's first `count` lanes. Any count is allowed, negative ones too."""
    lanes = target().lanes
    return vector_of(range(lanes)) < larger(smaller(count, lanes), 0).to(I32)


def only_first(count: Value | None, vector: Value, filler: float) -> Value:
    """A vector with `filler` in its lanes past `count`, if there is a count."""
    return vector if count is None else where(first_lanes(count), vector, filler)


def fold_lanes(combine: Callable[[Value, Value], Value], vector: Value) -> Value:
    return functools.reduce(combine, (vector.lane(i) for i in range(vector.type.lanes)))


def _index(number: Value | int) -> Value:
    return number if isinstance(number, Value) else constant(number, I64)


def _alignment(type: Type) -> str:
    """A GPU reads only at multiples of the size, or else byte by byte."""
    return f"align {type.nbytes if target().is_gpu else 1}"


@dataclass(frozen=True)
class Pointer:
    """The address of an array's element. Offsets count elements."""

    element: Type
    name: str
    type = ADDRESS

    def __str__(self) -> str:
        return f"ptr {self.name}"

    def __add__(self, offset: Value | int) -> Pointer:
        moved = emit(ADDRESS, f"getelementptr {self.element}, {self}, {_index(offset)}")
        return Pointer(self.element, moved.name)

    def __getitem__(self, offset: Value | int) -> Value:
        return emit(
            self.element, f"load {self.element}, {self + offset}, {_alignment(self.element)}"
        )

    def __setitem__(self, offset: Value | int, value: Value) -> None:
        self.store(offset, value)

    def cast(self, element: Type) -> Pointer:
        return Pointer(element, self.name)

    def follow(self, offset: Value | int, element: Type) -> Pointer:
        """Load the pointer that is stored at `offset`."""
        return Pointer(element, (self + offset).cast(ADDRESS)[0].name)

    def load(self, offset: Value | int, count: Value | None = None, *, lanes: int = 0) -> Value:
        """Load a vector. With `count`, lanes past it are zero and their memory is not touched.

        A whole one may have other `lanes` than the target's.
        """
        type, at = self.element * (lanes or target().lanes), self + offset
        if count is None:
            return emit(type, f"load {type}, {at}, {_alignment(type)}")
        name = f"llvm.masked.load.{type.suffix}.p0"
        return call(type, name, at, constant(1, I32), first_lanes(count), constant(0, type))

    def load_strided(self, offset: Value | int, step: Value, count: Value | None = None) -> Value:
        """Load a vector's lanes `step` apart. Lanes past `count` repeat the last one."""
        at, lanes = self + offset, range(target().lanes)
        return from_lanes(
            [at[step * (i if count is None else smaller(count - 1, i))] for i in lanes]
        )

    def store(self, offset: Value | int, value: Value, count: Value | None = None) -> None:
        """Store a scalar or a vector; with `count`, only that many of the vector's lanes."""
        at = self + offset
        if count is None:
            statement(f"store {value}, {at}, {_alignment(value.type)}")
        else:
            name = f"llvm.masked.store.{value.type.suffix}.p0"
            call_void(name, value, at, constant(1, I32), first_lanes(count))

    def prefetch(self, offset: Value | int) -> None:
        """Ask for a cache line. Any address is safe."""
        read, keep_close, data = (constant(n, I32) for n in (0, 3, 1))
        call_void("llvm.prefetch.p0", self + offset, read, keep_close, data)


def stack(element: Type, size: int = 1) -> Pointer:
    """A few elements that live as long as the function's call."""
    name = _tracing.function.fresh("%s")
    _tracing.function.slots.append(f"{name} = alloca {element}, i32 {size}")
    return Pointer(element, name)


class Variable:
    """A value that changes in a loop or a branch. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._slot = stack(initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._slot[0]

    @value.setter
    def value(self, value: Value) -> None:
        self._slot[0] = value


def _label(name: str) -> None:
    statement(f"br label %{name}\n{name}:")


def _enter_if(condition: Value, otherwise: str) -> None:
    inside = _tracing.function.fresh("then")
    statement(f"br {condition}, label %{inside}, label %{otherwise}\n{inside}:")


@contextmanager
def when(condition: Value) -> Iterator[None]:
    """Run the enclosed code only if a scalar condition holds."""
    after = _tracing.function.fresh("after")
    _enter_if(condition, after)
    yield
    _label(after)


def either(condition: Value) -> Iterator[bool]:
    """Trace the body twice, for the condition true and false; the right copy runs."""
    with when(condition):
        yield True
    with when(~condition):
        yield False


@dataclass(frozen=True)
class Repetition:
    _exit: str

    def stop_if(self, condition: Value) -> None:
        _enter_if(~condition, self._exit)


@contextmanager
def repeat() -> Iterator[Repetition]:
    """Run the enclosed code until one of its `stop_if` conditions holds."""
    head, after = _tracing.function.fresh("head"), _tracing.function.fresh("after")
    _label(head)
    yield Repetition(after)
    statement(f"br label %{head}\n{after}:")


def loop(start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
    """Like `range` with a positive step, at run time."""
    index = Variable(_index(start))
    with repeat() as repetition:
        current = index.value
        repetition.stop_if(current >= stop)
        yield current
        index.value = current + step


def blocks(start: Value | int, stop: Value, size: Value | int) -> Iterator[tuple[Value, Value]]:
    """The start and length of each block of `size`; the last may be shorter."""
    for first in loop(start, stop, size):
        yield first, smaller(stop - first, size)


def unrolled(
    start: Value | int, stop: Value, times: int, each_turn: Callable[[], None] | None = None
) -> Iterator[Value]:
    """Like `loop`, with the body repeated `times` in each turn."""
    whole = stop - (stop - start) % times
    for first in loop(start, whole, times):
        if each_turn is not None:
            each_turn()
        yield from (first + i for i in range(times))
    yield from loop(whole, stop)


def vectors(start: Value | int, stop: Value) -> Iterator[tuple[Value, Value | None]]:
    """Step by vectors, giving each one's position and its `count` for loads and stores.

    The body is traced twice: for whole vectors, with no count, and for a last partial one.
    """
    rest = (stop - start) % target().lanes
    for position in loop(start, stop - rest, target().lanes):
        yield position, None
    with when(rest > 0):
        yield stop - rest, rest
