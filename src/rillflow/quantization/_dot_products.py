"""Adding the products of a quad of weights and one of inputs to each 32-bit lane, exactly.

Weights come as a vector of words, each with four signed bytes. Inputs are read as the words that
`encoded` made of them.
"""

from __future__ import annotations

from collections.abc import Sequence

from rillflow._codegen.language import I8, I32, Type, Value, call, constant, emit, shuffle
from rillflow._codegen.target import Target

_I16 = Type("i16")


def _as(element: Type, vector: Value) -> Value:
    new = element * (vector.type.nbytes // element.nbytes)
    return vector if new == vector.type else emit(new, f"bitcast {vector} to {new}")


def _shifted_down(vector: Value, bits: int) -> Value:
    """With its sign."""
    return emit(vector.type, f"ashr {vector}, {constant(bits, vector.type).name}")


class DotProducts:
    """The portable way, with a word for each input."""

    height = 2
    """The rows of a tile whose sums and operands fit the registers."""
    element = I32
    """What an input is stored as. So a quad has as many words as this has bytes."""
    weight_offset = 0
    """What `prepared` adds to each weight. The caller takes it off the sums."""

    def encoded(self, levels: Value) -> Value:
        """Some inputs, as they lie in memory."""
        return levels.to(self.element)

    def prepared(self, weights: Value) -> Sequence[Value]:
        """A factor for each of a quad's words of inputs. They serve all of a tile's rows."""
        return [_shifted_down(weights << bits, 24) for bits in (24, 16, 8, 0)]

    def add(self, sums: Value, weights: Value, inputs: Value) -> Value:
        return sums + weights * inputs


class _Vnni(DotProducts):
    """One instruction, whose first operand is unsigned."""

    height, element, weight_offset = 6, I8, 128

    def prepared(self, weights: Value) -> Sequence[Value]:
        return [_as(I32, _as(I8, weights) ^ -128)]

    def add(self, sums: Value, weights: Value, inputs: Value) -> Value:
        name = f"llvm.x86.avx512.vpdpbusd.{8 * sums.type.nbytes}"
        return call(sums.type, name, sums, weights, inputs)


class _Pairs(DotProducts):
    """A quad's even and odd elements, each as a pair of 16-bit numbers, are added in 32 bits.

    The instruction for bytes adds in 16 bits and would saturate. Avoiding that, by moving the
    weights' signs to the inputs, is no quicker than this.
    """

    height, element = 4, _I16

    def encoded(self, levels: Value) -> Value:
        order = [first + i for first in range(0, levels.type.lanes, 4) for i in (0, 2, 1, 3)]
        halves = _I16 * len(order)
        return emit(halves, f"trunc {shuffle(levels, levels, order)} to {halves}")

    def prepared(self, weights: Value) -> Sequence[Value]:
        halves = _as(_I16, weights)
        return _shifted_down(halves << 8, 8), _shifted_down(halves, 8)

    def add(self, sums: Value, weights: Value, inputs: Value) -> Value:
        name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[sums.type.lanes]
        return sums + call(sums.type, f"llvm.x86.{name}", weights, _as(_I16, inputs))


class _Neon(DotProducts):
    height, element = 6, I8

    def prepared(self, weights: Value) -> Sequence[Value]:
        return [_as(I8, weights)]

    def add(self, sums: Value, weights: Value, inputs: Value) -> Value:
        return call(sums.type, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums, weights, _as(I8, inputs))


_WAYS: dict[int, dict[str, type[DotProducts]]] = {
    16: {"avx512vnni": _Vnni, "avx512bw": _Pairs},
    8: {"avxvnni": _Vnni, "avx2": _Pairs},
    4: {"dotprod": _Neon, "sse2": _Pairs},
}
"""By a vector's lanes and then by the feature that each needs, the quickest first."""


def dot_products(target: Target) -> DotProducts:
    ways = _WAYS[target.lanes].items()
    return next((way for feature, way in ways if target.has(feature)), DotProducts)()
