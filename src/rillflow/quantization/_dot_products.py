"""Adding the products of four bytes to each 32-bit lane, exactly, on each family of processors.

Both operands are vectors of words with four signed bytes each. A weight may be any byte, and an
input lies within ±127.
"""

from __future__ import annotations

from typing import Any

from rillflow._codegen.language import I8, I32, Type, Value, call, constant, emit, where
from rillflow._codegen.target import Target

_I16 = Type("i16")


def _as(element: Type, vector: Value) -> Value:
    new = element * (vector.type.nbytes // element.nbytes)
    return vector if new == vector.type else emit(new, f"bitcast {vector} to {new}")


class DotProducts:
    """The portable way, which widens every byte."""

    height = 2
    """The rows of a tile whose sums and operands fit the registers."""
    weight_offset = 0
    """What `prepared` adds to each weight. The caller takes it off the sums."""

    def prepared(self, weights: Value) -> Any:
        """What `add` needs of some weights, which serves all of a tile's rows."""
        return self._bytes(weights)

    def add(self, sums: Value, weights: Any, inputs: Value) -> Value:
        for a, b in zip(weights, self._bytes(inputs), strict=True):
            sums = sums + a * b
        return sums

    @staticmethod
    def _bytes(words: Value) -> list[Value]:
        shift = constant(24, words.type).name
        return [emit(words.type, f"ashr {words << bits}, {shift}") for bits in (0, 8, 16, 24)]


class _Vnni(DotProducts):
    """One instruction, whose first operand is unsigned."""

    height, weight_offset = 6, 128

    def prepared(self, weights: Value) -> Value:
        return _as(I8, weights) ^ -128

    def add(self, sums: Value, weights: Value, inputs: Value) -> Value:
        name = f"llvm.x86.avx512.vpdpbusd.{8 * sums.type.nbytes}"
        return call(sums.type, name, sums, _as(I32, weights), inputs)


class _Pairs(DotProducts):
    """AVX2 and AVX-512 add pairs of unsigned times signed bytes in 16 bits, which may saturate.

    So the weights' signs move to the inputs, and a pair's sum is at most 2 × 128 × 127.
    """

    height = 4

    def prepared(self, weights: Value) -> tuple[Value, Value]:
        signed = _as(I8, weights)
        return signed, where(signed < 0, -signed, signed)

    def add(self, sums: Value, weights: tuple[Value, Value], inputs: Value) -> Value:
        (signed, magnitudes), inputs = weights, _as(I8, inputs)
        if sums.type.lanes == 8:
            name = "llvm.x86.avx2.{}".format
            inputs = call(inputs.type, name("psign.b"), inputs, signed)
            to_pairs, to_quads = name("pmadd.ub.sw"), name("pmadd.wd")
        else:
            inputs = where(signed < 0, -inputs, inputs)
            to_pairs, to_quads = "llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"
        pairs = call(_I16 * (2 * sums.type.lanes), to_pairs, magnitudes, inputs)
        return sums + call(sums.type, to_quads, pairs, constant(1, pairs.type))


class _Neon(DotProducts):
    height = 6

    def prepared(self, weights: Value) -> Value:
        return _as(I8, weights)

    def add(self, sums: Value, weights: Value, inputs: Value) -> Value:
        return call(sums.type, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums, weights, _as(I8, inputs))


def dot_products(target: Target) -> DotProducts:
    """The quickest way that a processor has."""
    vnni, pairs = ("avx512vnni", "avx512bw") if target.has("avx512f") else ("avxvnni", "avx2")
    ways = (vnni, _Vnni), (pairs, _Pairs), ("dotprod", _Neon)
    return next((way for feature, way in ways if target.has(feature)), DotProducts)()
