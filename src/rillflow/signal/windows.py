"""Windows of `M` samples, under SciPy's names.

They are symmetric by default, as for designing filters. With `sym=False` they are periodic, as for
spectral analysis.

>>> flow.signal.windows.hann(5)
tensor([0.0000, 0.5000, 1.0000, 0.5000, 0.0000])
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Unpack

from rillflow._core.annotations import Tensor
from rillflow._core.checks import (
    as_int,
    as_number,
    check_choice,
    check_not_negative,
    check_positive,
    describe,
)
from rillflow._core.dispatch.operator import Form, operator
from rillflow._core.dtype import float32, float64
from rillflow._ops.creation.factories import Options, Request
from rillflow._ops.signal.windows import BLACKMAN, HANN, Profile, bessel, cosines, sampled, triangle

__all__ = [
    "bartlett", "blackman", "cosine", "exponential", "gaussian", "general_cosine",
    "general_hamming", "hamming", "hann", "kaiser", "nuttall",
]  # fmt: skip

_named_in_errors = operator(Form(0))


def _window(profile: Profile, M: int, sym: bool, options: Options) -> Tensor:
    check_not_negative("M", as_int("M", M), ValueError)
    check_choice("dtype", Request(options).dtype, (float32, float64))
    return sampled(profile, M, not sym, options)


@_named_in_errors
def bartlett(M: int, *, sym: bool = True, **options: Unpack[Options]) -> Tensor:
    """A triangle."""
    return _window(triangle, M, sym, options)


@_named_in_errors
def cosine(M: int, *, sym: bool = True, **options: Unpack[Options]) -> Tensor:
    """Half a period of a sine, which reaches zero half a sample beyond each end."""
    return _window(
        lambda x, steps: (x * (math.pi / 2 * steps / max(steps + 1, 1))).cos(), M, sym, options
    )


@_named_in_errors
def general_cosine(
    M: int, *, a: Iterable[float], sym: bool = True, **options: Unpack[Options]
) -> Tensor:
    """A sum of cosines that peak in the middle, where `a[k]` weights the one of `k` periods."""
    if not isinstance(a, Iterable):
        raise TypeError(f"a must be a list of numbers, not {describe(a)}")
    if not (coefficients := [as_number("a coefficient", weight) for weight in a]):
        raise ValueError("a must hold at least one coefficient")
    return _window(cosines(coefficients), M, sym, options)


@_named_in_errors
def general_hamming(
    M: int, *, alpha: float = 0.54, sym: bool = True, **options: Unpack[Options]
) -> Tensor:
    """`general_cosine` with the coefficients `alpha` and `1 - alpha`."""
    return _window(cosines([alpha := as_number("alpha", alpha), 1 - alpha]), M, sym, options)


@_named_in_errors
def hamming(M: int, *, sym: bool = True, **options: Unpack[Options]) -> Tensor:
    """A raised cosine that falls to 0.08."""
    return general_hamming(M, sym=sym, **options)


@_named_in_errors
def hann(M: int, *, sym: bool = True, **options: Unpack[Options]) -> Tensor:
    """A raised cosine that falls to zero."""
    return _window(HANN, M, sym, options)


@_named_in_errors
def blackman(M: int, *, sym: bool = True, **options: Unpack[Options]) -> Tensor:
    """A sum of three cosines, with lower side lobes than `hann`."""
    return _window(BLACKMAN, M, sym, options)


@_named_in_errors
def nuttall(M: int, *, sym: bool = True, **options: Unpack[Options]) -> Tensor:
    """The sum of four cosines with the lowest side lobes."""
    return _window(cosines([0.3635819, 0.4891775, 0.1365995, 0.0106411]), M, sym, options)


@_named_in_errors
def kaiser(M: int, *, beta: float = 12.0, sym: bool = True, **options: Unpack[Options]) -> Tensor:
    """The Kaiser window. A larger `beta` makes it narrower."""
    check_not_negative("beta", beta := as_number("beta", beta), ValueError)
    return _window(bessel(beta), M, sym, options)


@_named_in_errors
def gaussian(M: int, *, std: float = 1.0, sym: bool = True, **options: Unpack[Options]) -> Tensor:
    """A bell curve with a standard deviation of `std` samples."""
    check_positive("std", std := as_number("std", std), ValueError)
    return _window(lambda x, steps: (-((x * (steps / 2 / std)) ** 2) / 2).exp(), M, sym, options)


@_named_in_errors
def exponential(
    M: int,
    *,
    center: float | None = None,
    tau: float = 1.0,
    sym: bool = True,
    **options: Unpack[Options],
) -> Tensor:
    """A peak at sample `center`, by default the middle, that falls by `e` in `tau` samples."""
    check_positive("tau", tau := as_number("tau", tau), ValueError)
    if sym and center is not None:
        raise ValueError(f"center must be None for a symmetric window, got {center}")

    def profile(x: Tensor, steps: int) -> Tensor:
        shift = 0 if center is None else as_number("center", center) - steps / 2
        return (-(x * (steps / 2) - shift).abs() / tau).exp()

    return _window(profile, M, sym, options)
