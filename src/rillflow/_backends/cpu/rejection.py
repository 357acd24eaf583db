"""Gamma, Poisson and binomial draws by the rejection methods that PyTorch's CPU uses.

How many words an element takes depends on those before it, so they are drawn one by one.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from rillflow._backends.cpu.twister import Twister


def each(
    twister: Twister, out: np.ndarray, *parameters: np.ndarray, draw: Callable[..., float]
) -> None:
    """Fill `out` with a draw for each element's parameters."""
    rows = [x.ravel().tolist() for x in parameters]
    out[:] = [draw(twister, *numbers) for numbers in zip(*rows, strict=True)]


def _log(x: float) -> float:
    return math.log(x) if x else -math.inf


def log_gamma(twister: Twister, a: float) -> float:
    """By Marsaglia and Tsang (2000). The logarithm does not underflow where `a` is small."""
    boost = math.log(1 - twister.next_fraction()) / a if a < 1 else 0.0
    centre = a + (a < 1) - 1 / 3
    while True:
        z = twister.next_normal()
        if (root := 1 + z / math.sqrt(9 * centre)) > 0:
            cube, level = root**3, 1 - twister.next_fraction()
            if math.log(level) < z * z / 2 + centre * (1 - cube + math.log(cube)):
                return boost + math.log(centre * cube)


def _transformed_rejection(
    twister: Twister,
    hat: tuple[float, float, float],
    most: float,
    squeeze: float,
    log_density: Callable[[int], float],
) -> int:
    """Hörmann's scheme (1993). `log_density` is relative to the hat's height."""
    a, b, c = hat
    while True:
        u, level = twister.next_fraction() - 0.5, twister.next_fraction()
        if (margin := 0.5 - abs(u)) and 0 <= (
            k := math.floor((2 * a / margin + b) * u + c)
        ) <= most:
            if margin >= 0.07 and level <= squeeze:
                return k
            if _log(level / (a / margin**2 + b)) <= log_density(k):
                return k


def poisson(twister: Twister, rate: float) -> int:
    if rate >= 10:
        b = 0.931 + 2.53 * math.sqrt(rate)
        height = math.log(1.1239 + 1.1328 / (b - 3.4))

        def log_density(k: int) -> float:
            return k * math.log(rate) - rate - math.lgamma(k + 1) - height

        hat, squeeze = (0.02483 * b - 0.059, b, rate + 0.43), 0.9277 - 3.6224 / (b - 2)
        return _transformed_rejection(twister, hat, math.inf, squeeze, log_density)
    count, product, floor = 0, 1.0, math.exp(-rate)
    while rate and (product := product * twister.next_fraction()) > floor:
        count += 1
    return count


def binomial(twister: Twister, n: float, p: float) -> float:
    if p > 0.5:
        return n - binomial(twister, n, 1 - p)
    if not (n and p):
        return 0
    if n * p >= 10:
        spread, mode = math.sqrt(n * p * (1 - p)), math.floor((n + 1) * p)
        b = 1.15 + 2.53 * spread

        def log_mass(k: int) -> float:
            return k * math.log(p / (1 - p)) - math.lgamma(k + 1) - math.lgamma(n - k + 1)

        height = log_mass(mode) + math.log((2.83 + 5.1 / b) * spread)
        hat = 0.0248 * b + 0.01 * p - 0.0873, b, n * p + 0.5
        return _transformed_rejection(
            twister, hat, n, 0.92 - 4.2 / b, lambda k: log_mass(k) - height
        )
    successes, left = 0, n  # Each wait for a success is geometric.
    while (wait := _log(twister.next_fraction()) / math.log1p(-p)) <= left:
        successes, left = successes + 1, left - math.ceil(wait)
    return successes
