"""Discrete Fourier transforms.

Three primitives, for complex, real and Hermitian signals, are each other's derivatives. Every
public transform is one of them in one direction, over one, two or any number of dimensions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, Unpack

from rillflow._core import sbp
from rillflow._core.annotations import Ints, Shape, Spec, Tensor
from rillflow._core.checks import (
    FLOATING,
    REAL,
    as_int,
    as_ints,
    as_number,
    canonical_dims,
    check_choice,
    check_dtype,
    check_kind,
    check_min_rank,
    check_not_negative,
    check_positive,
)
from rillflow._core.dispatch.operator import FFT, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.dtype import complex64, complex128, float32, float64
from rillflow._core.promotion import inexact
from rillflow._ops.creation.factories import Options, Request, arange
from rillflow._ops.shape.padding import constant_pad_nd
from rillflow._ops.shape.views import replaced

_OPPOSITE = {"backward": "forward", "ortho": "ortho", "forward": "backward"}
"""Under the opposite normalisation, the inverse transform is the adjoint."""


def _signatures(x: Spec, *, dims: Shape, **attrs: Any) -> list[sbp.Signature]:
    labels = sbp.labels(x.ndim, dims)
    return sbp.signatures([labels], labels, linear=[(0,)])


@primitive(
    grad=(
        lambda g, dims, norm, inverse: fft_p(
            g, dims=dims, norm=_OPPOSITE[norm], inverse=not inverse
        ),
    ),
    sbp=_signatures,
)
def fft_p(x: Spec, *, dims: Shape, norm: str, inverse: bool) -> Spec:
    return x.new(dtype=x.dtype.to_complex())


def _multiplicities(half: Tensor, dim: int, size: int) -> Tensor:
    """How many frequencies of a whole spectrum each one of its half stands for."""
    counts = half.new_ones(half.shape[dim], dtype=half.dtype.to_real())
    counts[1 : (size + 1) // 2] = 2
    return counts.view(-1, *(1,) * (half.ndim - 1 - dim))


def _rfft_grad(g: Tensor, x_spec: Spec, dims: Shape, norm: str) -> Tensor:
    size = x_spec.shape[dims[-1]]
    shares = g / _multiplicities(g, dims[-1], size)
    return irfft_p(shares, dims=dims, norm=_OPPOSITE[norm], size=size)


@primitive(grad=(_rfft_grad,), sbp=_signatures)
def rfft_p(x: Spec, *, dims: Shape, norm: str) -> Spec:
    """The last of `dims` keeps only the frequencies that are not negative."""
    check_kind("input", x.dtype, REAL)
    return x.new(replaced(x.shape, dims[-1], x.shape[dims[-1]] // 2 + 1), x.dtype.to_complex())


def _irfft_grad(g: Tensor, dims: Shape, norm: str, size: int) -> Tensor:
    half = rfft_p(g, dims=dims, norm=_OPPOSITE[norm])
    return half * _multiplicities(half, dims[-1], size)


@primitive(grad=(_irfft_grad,), sbp=_signatures)
def irfft_p(x: Spec, *, dims: Shape, norm: str, size: int) -> Spec:
    """The inverse of `rfft_p`, for a signal of `size` in the last of `dims`."""
    return x.new(replaced(x.shape, dims[-1], size), x.dtype.to_real())


def _resized(x: Tensor, dims: Shape, sizes: Sequence[int | None]) -> Tensor:
    """Cut short or padded with zeros. A size of None is the input's own."""
    for dim, size in zip(dims, sizes, strict=True):
        have = x.shape[dim]
        check_positive(f"the signal's length in dimension {dim}", have if size is None else size)
        if size is not None and size > have:
            x = constant_pad_nd(x, (*(0, 0) * (x.ndim - 1 - dim), 0, size - have))
        elif size is not None and size < have:
            x = x.narrow(dim, 0, size)
    return x


_Transform: TypeAlias = Callable[[Tensor, Shape, Sequence[int | None], str], Tensor]


def _complex(inverse: bool) -> _Transform:
    def transform(x: Tensor, dims: Shape, sizes: Sequence[int | None], norm: str) -> Tensor:
        if not dims:
            return x.to(x.dtype.to_complex(), copy=True)
        return fft_p(_resized(x, dims, sizes), dims=dims, norm=norm, inverse=inverse)

    return transform


def _check_some(dims: Shape) -> None:
    if not dims:
        raise RuntimeError("there must be at least one dimension to transform, got none")


def _from_real(x: Tensor, dims: Shape, sizes: Sequence[int | None], norm: str) -> Tensor:
    _check_some(dims)
    return rfft_p(_resized(x, dims, sizes), dims=dims, norm=norm)


def _to_real(x: Tensor, dims: Shape, sizes: Sequence[int | None], norm: str) -> Tensor:
    _check_some(dims)
    size = 2 * (x.shape[dims[-1]] - 1) if sizes[-1] is None else sizes[-1]
    check_positive(f"the signal's length in dimension {dims[-1]}", size)
    half = _resized(x.to(x.dtype.to_complex()), dims, (*sizes[:-1], size // 2 + 1))
    return irfft_p(half, dims=dims, norm=norm, size=size)


def _from_hermitian(x: Tensor, dims: Shape, sizes: Sequence[int | None], norm: str) -> Tensor:
    return _to_real(x.conj(), dims, sizes, _OPPOSITE[norm])


def _to_hermitian(x: Tensor, dims: Shape, sizes: Sequence[int | None], norm: str) -> Tensor:
    return _from_real(x, dims, sizes, _OPPOSITE[norm]).conj()


def _dims_and_sizes(ndim: int, s: Ints | None, dim: Ints | None) -> tuple[Shape, list[int | None]]:
    sizes = None if s is None else [None if n == -1 else n for n in as_ints("s", s)]
    if dim is None:
        count = ndim if sizes is None else len(sizes)
        if count > ndim:
            raise RuntimeError(f"s must have at most one size for each of {ndim} dimensions: {s}")
        dim = range(ndim - count, ndim)
    dims = canonical_dims(dim, ndim)
    if dims and not ndim:
        raise IndexError(f"dim must be a dimension of the input, which has none; got {dim}")
    if sizes is not None and len(sizes) != len(dims):
        raise RuntimeError(f"s and dim must be equally long, got {s} and {dim}")
    return dims, sizes or [None] * len(dims)


def _publish(name: str, transform: _Transform, summary: str, example: str) -> Any:
    """Publish `name`, `name2` and `namen`."""

    def run(x: Tensor, dims: Shape, sizes: Sequence[int | None], norm: str | None) -> Tensor:
        check_choice("norm", norm, (*_OPPOSITE, None), RuntimeError)
        x = x.to(inexact(x.dtype))
        check_dtype("input", x, float32, float64, complex64, complex128)
        return transform(x, dims, sizes, norm or "backward")

    def one(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
        dims, _ = _dims_and_sizes(input.ndim, None, as_int("dim", dim))
        return run(input, dims, [None if n is None else as_int("n", n)], norm)

    def two(
        input: Tensor, s: Ints | None = None, dim: Ints = (-2, -1), norm: str | None = None
    ) -> Tensor:
        return run(input, *_dims_and_sizes(input.ndim, s, dim), norm)

    def several(
        input: Tensor, s: Ints | None = None, dim: Ints | None = None, norm: str | None = None
    ) -> Tensor:
        return run(input, *_dims_and_sizes(input.ndim, s, dim), norm)

    one.__doc__ = f"""{summary}

    `n` is the length of the signal, and the input is cut short or padded with zeros to fit it.
    `norm` says which direction divides by that length: "backward" (the default), "forward", or
    "ortho" for its square root in both.

    {example}
    """
    two.__doc__ = f"`{name}n`, by default over the last two dimensions."
    several.__doc__ = f"""`{name}` over several dimensions: by default all, or the last `len(s)`.

    `s` holds the signal's length in each, or -1 for the default. Where a result or an input is
    only one half of a symmetric whole, that is so in the last of the dimensions.
    """
    operator(FFT, name=f"{name}2")(two)
    operator(FFT, name=f"{name}n")(several)
    return operator(FFT, name=name)(one)


fft = _publish(
    "fft",
    _complex(inverse=False),
    "The discrete Fourier transform along one dimension.",
    """>>> flow.fft.fft(flow.tensor([1.0, 2.0, 1.0, 2.0])).abs()
    tensor([6., 0., 2., 0.])""",
)
ifft = _publish(
    "ifft",
    _complex(inverse=True),
    "The inverse of `fft`.",
    """>>> flow.fft.ifft(flow.tensor([6.0, 2.0])).real
    tensor([4., 2.])""",
)
rfft = _publish(
    "rfft",
    _from_real,
    "`fft` of a real signal, without the negative frequencies, which mirror the others.",
    """>>> flow.fft.rfft(flow.tensor([1.0, 2.0, 1.0, 2.0])).abs()
    tensor([6., 0., 2.])""",
)
irfft = _publish(
    "irfft",
    _to_real,
    "The inverse of `rfft`. Unless `n` is given, the signal's length is taken to be even.",
    """>>> flow.fft.irfft(flow.fft.rfft(flow.tensor([1.0, 2.0, 3.0])), n=3)
    tensor([1., 2., 3.])""",
)
hfft = _publish(
    "hfft",
    _from_hermitian,
    "The real spectrum of a Hermitian signal, of which the input is the first half.",
    """>>> flow.fft.hfft(flow.tensor([1.0, 2.0, 1.0]))
    tensor([ 6.,  0., -2.,  0.])""",
)
ihfft = _publish(
    "ihfft",
    _to_hermitian,
    "The inverse of `hfft`: the first half of the signal that has a given real spectrum.",
    """>>> flow.fft.ihfft(flow.tensor([6.0, 0.0, -2.0, 0.0])).real
    tensor([1., 2., 1.])""",
)


def _frequencies(n: int, d: float, options: Options, *, half: bool) -> Tensor:
    check_not_negative("n", n := as_int("n", n))
    request = Request(options)
    check_kind("dtype", request.dtype, FLOATING)
    cycles = arange(n // 2 + 1 if half else n, dtype=float64, device=request.device)
    if not half:
        cycles = cycles.where(2 * cycles < n, cycles - n)
    return request.finish((cycles / (n * as_number("d", d))).to(request.dtype))


@operator(FFT)
def fftfreq(n: int, d: float = 1.0, **options: Unpack[Options]) -> Tensor:
    """The frequency of each element of `fft`, for `n` samples that lie `d` apart.

    >>> flow.fft.fftfreq(4, 0.25)
    tensor([ 0.,  1., -2., -1.])
    """
    return _frequencies(n, d, options, half=False)


@operator(FFT)
def rfftfreq(n: int, d: float = 1.0, **options: Unpack[Options]) -> Tensor:
    """The frequency of each element of `rfft`, for `n` samples that lie `d` apart.

    >>> flow.fft.rfftfreq(4, 0.25)
    tensor([0., 1., 2.])
    """
    return _frequencies(n, d, options, half=True)


def _rolled_by_half(x: Tensor, dim: Ints | None, direction: int) -> Tensor:
    check_min_rank("input", x, 1)
    _check_some(dims := tuple(range(x.ndim)) if dim is None else as_ints("dim", dim))
    return x.roll([direction * (x.size(d) // 2) for d in dims], dims)


@operator(FFT)
def fftshift(input: Tensor, dim: Ints | None = None) -> Tensor:
    """Put a spectrum in ascending order of frequency, along some dimensions or all.

    >>> flow.fft.fftshift(flow.fft.fftfreq(4, 0.25))
    tensor([-2., -1.,  0.,  1.])
    """
    return _rolled_by_half(input, dim, 1)


@operator(FFT)
def ifftshift(input: Tensor, dim: Ints | None = None) -> Tensor:
    """The inverse of `fftshift`.

    >>> flow.fft.ifftshift(flow.tensor([-1, 0, 1]))
    tensor([ 0,  1, -1])
    """
    return _rolled_by_half(input, dim, -1)
