"""Sequences that fill the unit cube more evenly than random points do."""

from __future__ import annotations

from typing import Self

import numpy as np

import rillflow as flow
from rillflow import _lazy
from rillflow._core.annotations import DType, Tensor
from rillflow._core.checks import as_int, check_not_negative

__all__ = ["SobolEngine"]


class SobolEngine:
    """Sobol's sequence in `dimension` dimensions, with the direction numbers of Joe and Kuo.

    `scramble` applies a random linear map and a random shift to the binary digits. They are drawn
    from `seed`, or else from the default generator.

    >>> flow.quasirandom.SobolEngine(2).draw(3)
    tensor([[0.0000, 0.0000],
            [0.5000, 0.5000],
            [0.7500, 0.2500]])
    """

    MAXBIT = 30
    MAXDIM = 21201

    def __init__(self, dimension: int, scramble: bool = False, seed: int | None = None) -> None:
        if not 1 <= (size := as_int("SobolEngine: dimension", dimension)) <= self.MAXDIM:
            raise ValueError(f"SobolEngine: dimension must be from 1 to {self.MAXDIM}, got {size}")
        self.dimension, self.scramble, self.seed, self.num_generated = size, scramble, seed, 0
        plain = _lazy.module("scipy.stats.qmc").Sobol(size, scramble=False, bits=self.MAXBIT)
        self._directions = plain._sv.astype(np.int64)  # A row of MAXBIT for each dimension.
        self._shift = np.zeros(size, np.int64)
        if scramble:
            self._scramble(None if seed is None else flow.Generator().manual_seed(seed))

    def _scramble(self, generator: flow.Generator | None) -> None:
        def digits(rank: int) -> np.ndarray:
            shape = self.dimension, *[self.MAXBIT] * rank
            return flow.randint(2, shape, device="cpu", generator=generator).numpy()

        powers = 1 << np.arange(self.MAXBIT, dtype=np.int64)
        self._shift = digits(1) @ powers
        # Unit lower triangles over GF(2), each row as a mask with the leading digit first.
        masks = np.tril(digits(2), -1) @ powers[::-1] | powers[::-1]
        parities = np.bitwise_count(self._directions[:, :, None] & masks[:, None, :]) & 1
        self._directions = parities @ powers[::-1]

    def _advance(self, name: str, n: int) -> range:
        """The positions of the next `n` points, which then count as drawn."""
        check_not_negative(f"{name}: n", n := as_int(f"{name}: n", n))
        if (stop := self.num_generated + n) > 1 << self.MAXBIT:
            raise ValueError(f"{name}: the sequence has 2**{self.MAXBIT} points, not {stop}")
        self.num_generated = stop
        return range(stop - n, stop)

    def draw(self, n: int = 1, out: Tensor | None = None, dtype: DType | None = None) -> Tensor:
        """The next `n` points, as the rows of a matrix on the CPU."""
        dtype = dtype or flow.get_default_dtype()
        if not dtype.is_floating_point:
            raise TypeError(f"draw: dtype must be a floating-point one, got {dtype}")
        positions = self._advance("draw", n)
        # A point is the sum, without carries, of the directions that its position's Gray code
        # picks. Neighbours' codes differ in one digit: the lowest 1 of the later position.
        later = np.arange(positions.start, positions.stop)
        steps = self._directions.T[np.bitwise_count((later & -later) - 1)]
        code = positions.start ^ positions.start >> 1
        picked = self._directions[:, [bit for bit in range(self.MAXBIT) if code >> bit & 1]]
        steps[:1] = self._shift ^ np.bitwise_xor.reduce(picked, 1)
        points = flow.from_numpy(np.bitwise_xor.accumulate(steps) / (1 << self.MAXBIT)).to(dtype)
        return points if out is None else out.resize_(points.shape).copy_(points)

    def draw_base2(self, m: int, out: Tensor | None = None, dtype: DType | None = None) -> Tensor:
        """The next `2**m` points. All that were drawn must then number a power of two."""
        if (total := self.num_generated + 2**m) & (total - 1):
            raise ValueError(
                f"draw_base2: that would make {total} points in all, but only a power of two is"
                " evenly spread; draw() takes any number"
            )
        return self.draw(2**m, out, dtype)

    def fast_forward(self, n: int) -> Self:
        """Skip `n` points."""
        self._advance("fast_forward", n)
        return self

    def reset(self) -> Self:
        """Go back to the first point."""
        self.num_generated = 0
        return self

    def __repr__(self) -> str:
        seed = "" if self.seed is None else f", seed={self.seed}"
        return f"SobolEngine(dimension={self.dimension}{', scramble=True' * self.scramble}{seed})"
