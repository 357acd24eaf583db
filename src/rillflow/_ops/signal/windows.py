"""Windows for spectral analysis.

Each is a profile: a function of the distance from the middle, which runs from -1 to 1. A periodic
window is the symmetric one that is longer by a sample, without its last.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias, Unpack

from rillflow._core.annotations import Tensor
from rillflow._core.checks import FLOATING, as_int, as_number, check_kind, check_not_negative
from rillflow._core.dispatch.operator import FLOW, operator
from rillflow._core.dtype import float64
from rillflow._ops.creation.factories import Options, Request, arange

Profile: TypeAlias = Callable[[Tensor, int], Tensor]
"""From the positions, and the number of steps between -1 and 1, to the weights."""


def sampled(profile: Profile, length: int, periodic: bool, options: Options) -> Tensor:
    """A window, computed in double precision."""
    check_not_negative("window_length", length := as_int("window_length", length))
    request = Request(options)
    check_kind("dtype", request.dtype, FLOATING)
    steps = length if periodic and length > 1 else length - 1
    offsets = arange(length, dtype=float64, device=request.device) - steps / 2
    return request.finish(profile(offsets / (max(steps, 1) / 2), steps).to(request.dtype))


def cosines(coefficients: Sequence[float]) -> Profile:
    """The sum of harmonics with these weights. A lone sample is 1, whatever they add up to."""

    def profile(x: Tensor, steps: int) -> Tensor:
        if not steps:
            return x + 1
        terms = (weight * (math.pi * k * x).cos() for k, weight in enumerate(coefficients))
        return sum(terms, x.new_zeros(()))

    return profile


def triangle(x: Tensor, steps: int) -> Tensor:
    return 1 - x.abs()


def bessel(beta: float) -> Profile:
    def profile(x: Tensor, steps: int) -> Tensor:
        return (beta * (1 - x * x).sqrt()).i0() / x.new_full((), beta).i0()

    return profile


HANN, BLACKMAN = cosines([0.5, 0.5]), cosines([0.42, 0.5, 0.08])


@operator(FLOW)
def hann_window(window_length: int, periodic: bool = True, **options: Unpack[Options]) -> Tensor:
    """One period of a raised cosine. A `periodic` window suits `stft`; the other is symmetric.

    >>> flow.hann_window(4), flow.hann_window(3, periodic=False)
    (tensor([0.0000, 0.5000, 1.0000, 0.5000]), tensor([0., 1., 0.]))
    """
    return sampled(HANN, window_length, periodic, options)


@operator(FLOW)
def hamming_window(
    window_length: int,
    periodic: bool = True,
    alpha: float = 0.54,
    beta: float = 0.46,
    **options: Unpack[Options],
) -> Tensor:
    """One period of `alpha - beta * cos`, laid out like `hann_window`.

    >>> flow.hamming_window(4)
    tensor([0.0800, 0.5400, 1.0000, 0.5400])
    """
    profile = cosines([as_number("alpha", alpha), as_number("beta", beta)])
    return sampled(profile, window_length, periodic, options)


@operator(FLOW)
def blackman_window(
    window_length: int, periodic: bool = True, **options: Unpack[Options]
) -> Tensor:
    """A sum of three cosines, with lower side lobes than `hann_window`.

    >>> flow.blackman_window(4)[1:]
    tensor([0.3400, 1.0000, 0.3400])
    """
    return sampled(BLACKMAN, window_length, periodic, options)


@operator(FLOW)
def bartlett_window(
    window_length: int, periodic: bool = True, **options: Unpack[Options]
) -> Tensor:
    """A triangle, laid out like `hann_window`.

    >>> flow.bartlett_window(4)
    tensor([0.0000, 0.5000, 1.0000, 0.5000])
    """
    return sampled(triangle, window_length, periodic, options)


@operator(FLOW)
def kaiser_window(
    window_length: int, periodic: bool = True, beta: float = 12.0, **options: Unpack[Options]
) -> Tensor:
    """The Kaiser window, laid out like `hann_window`. A larger `beta` makes it narrower.

    >>> flow.kaiser_window(4, beta=2.0)
    tensor([0.4387, 0.8348, 1.0000, 0.8348])
    """
    return sampled(bessel(as_number("beta", beta)), window_length, periodic, options)
