"""Printing a function as MLIR, in the generic form, which stays the same between versions.

Every name is generated, so nothing that a user wrote can be taken for syntax.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rillflow._core import dtype as dtypes
from rillflow._core.dtype import DType
from rillflow.export._tosa.ir import Sizes, Value, in_order, sole_element

ELEMENT_TYPES = {
    dtypes.bool_: "i1", dtypes.uint8: "i8", dtypes.int8: "i8", dtypes.int16: "i16",
    dtypes.int32: "i32", dtypes.int64: "i64",
    dtypes.float16: "f16", dtypes.bfloat16: "bf16", dtypes.float32: "f32",
}  # fmt: skip

_MOST_INLINE = 16  # Longer constants go to the end of the text, so that the program stays legible.
_ALIGNMENT = (64).to_bytes(4, "little").hex()


def _type(x: Value | Sizes) -> str:
    if isinstance(x, Sizes):
        return f"!tosa.shape<{len(x.sizes)}>"
    return f"tensor<{''.join(f'{n}x' for n in x.shape)}{ELEMENT_TYPES[x.dtype]}>"


def _listed(items: Iterable[Any]) -> str:
    return ", ".join(map(str, items))


def _literal(array: np.ndarray) -> str:
    if array.dtype.kind in "biu":
        return str(array.tolist()).lower()
    if array.ndim:
        return f"[{_listed(_literal(np.asarray(row)) for row in array)}]"
    if math.isfinite(number := float(array)):
        return np.format_float_scientific(np.float32(number), trim="0")
    return f"0x{array.view(f'u{array.itemsize}').item():X}"


def _attribute(name: str, value: Any) -> str:
    if isinstance(value, DType):
        return ELEMENT_TYPES[value]
    if isinstance(value, tuple):
        return f"array<{'i32' if name == 'perms' else 'i64'}: {_listed(value)}>"
    return str(value).lower() if isinstance(value, bool) else f"{value} : i32"


class _Printer:
    """Operators that print alike are emitted once."""

    def __init__(self, arguments: Sequence[Value]) -> None:
        self.names = {x: f"%arg{i}" for i, x in enumerate(arguments)}
        self.lines: list[str] = []
        self._known: dict[str, str] = {}
        self.resources: dict[bytes, tuple[str, str]] = {}
        self.adds_resources = True

    def name(self, x: Value | Sizes) -> str:
        if isinstance(x, Sizes):
            sizes = f"[{_listed(x.sizes)}]" if x.sizes else ""
            values = f"values = dense<{sizes}> : tensor<{len(x.sizes)}xindex>"
            return self._line("const_shape", (), [values], x)
        if x not in self.names:
            attrs = [f"{key} = {_attribute(key, value)}" for key, value in x.attrs.items()]
            if x.array is not None:
                attrs = [f"values = {self._elements(x, x.array)} : {_type(x)}"]
            self.names[x] = self._line(x.op, (*x.operands, *x.settings), attrs, x)
        return self.names[x]

    def _line(
        self, op: str, operands: Sequence[Value | Sizes], attrs: list[str], result: Value | Sizes
    ) -> str:
        properties = f" <{{{_listed(attrs)}}}>" if attrs else ""
        call = f'"tosa.{op}"({_listed(map(self.name, operands))}){properties}'
        line = f"{call} : ({_listed(map(_type, operands))}) -> {_type(result)}"
        if line not in self._known or op == "identity":
            self._known[line] = f"%{len(self.lines)}"
            self.lines.append(f"{self._known[line]} = {line}")
        return self._known[line]

    def function(self, arguments: Sequence[Value], results: Sequence[Value]) -> str:
        for value in in_order(results):
            self.name(value)
        returned: list[str] = []
        for x in results:  # TOSA's binary format wants each result to be a tensor of its own.
            is_taken = x.op == "argument" or self.name(x) in returned
            returned.append(self._line("identity", [x], [], x) if is_taken else self.name(x))
        declared = _listed(f"{self.name(x)}: {_type(x)}" for x in arguments)
        types = _listed(map(_type, results))
        parts = [
            f"module {{\n  func.func @main({declared}) -> ({types}) {{\n",
            *(f"    {line}\n" for line in self.lines),
            f"    return {_listed(returned)} : {types}\n  }}\n}}\n",
        ]
        return "".join(parts)

    def _elements(self, x: Value, array: np.ndarray) -> str:
        if (element := sole_element(x)) is not None:
            return f"dense<{_literal(element)}>"
        if x.numel <= _MOST_INLINE or x.dtype is dtypes.bool_:  # Tools disagree on packing bits.
            return f"dense<{_literal(array)}>"
        data = array.tobytes()
        if (key := hashlib.sha256(_type(x).encode() + data).digest()) not in self.resources:
            if not self.adds_resources:
                return f'dense<"0x{data.hex()}">'
            self.resources[key] = f"constant{len(self.resources)}", data.hex()
        return f"dense_resource<{self.resources[key][0]}>"


class Variant(NamedTuple):
    """A second function that reuses the weights in another's text, to save memory."""

    function: str
    weights_start: int

    def within(self, text: str) -> str:
        return self.function + text[self.weights_start :]


def printed(
    arguments: Sequence[Value], results: Sequence[Value], extras: Sequence[Value]
) -> tuple[str, Variant | None]:
    """The text, and if there are `extras`, a variant that returns them after the results."""
    printer, variant = _Printer(arguments), None
    parts = [printer.function(arguments, results)]
    if extras:
        printer.adds_resources = False
        variant = Variant(printer.function(arguments, [*results, *extras]), len(parts[0]))
    if printer.resources:
        parts.append("\n{-#\n  dialect_resources: {\n    builtin: {")
        for i, (name, digits) in enumerate(printer.resources.values()):
            parts += ["," * bool(i), f'\n      {name}: "0x{_ALIGNMENT}', digits, '"']
        parts.append("\n    }\n  }\n#-}\n")
    return "".join(parts), variant
