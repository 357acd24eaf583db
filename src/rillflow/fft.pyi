# Written by `make stubs`.
# mypy: disable-error-code="override, misc"
import builtins
from typing import Unpack

from rillflow._core.annotations import Ints, Tensor
from rillflow._ops.creation.factories import Options

def fft(
    input: Tensor, n: builtins.int | None = None, dim: builtins.int = -1, norm: str | None = None
) -> Tensor:
    """The discrete Fourier transform along one dimension.

    `n` is the length of the signal, and the input is cut short or padded with zeros to fit it.
    `norm` says which direction divides by that length: "backward" (the default), "forward", or
    "ortho" for its square root in both.

    >>> flow.fft.fft(flow.tensor([1.0, 2.0, 1.0, 2.0])).abs()
    tensor([6., 0., 2., 0.])"""

def fft2(input: Tensor, s: Ints | None = None, dim: Ints = ..., norm: str | None = None) -> Tensor:
    """`fftn`, by default over the last two dimensions."""

def fftfreq(n: builtins.int, d: builtins.float = 1.0, **options: Unpack[Options]) -> Tensor:
    """The frequency of each element of `fft`, for `n` samples that lie `d` apart.

    >>> flow.fft.fftfreq(4, 0.25)
    tensor([ 0.,  1., -2., -1.])"""

def fftn(
    input: Tensor, s: Ints | None = None, dim: Ints | None = None, norm: str | None = None
) -> Tensor:
    """`fft` over several dimensions: by default all, or the last `len(s)`.

    `s` holds the signal's length in each, or -1 for the default. Where a result or an input is
    only one half of a symmetric whole, that is so in the last of the dimensions."""

def fftshift(input: Tensor, dim: Ints | None = None) -> Tensor:
    """Put a spectrum in ascending order of frequency, along some dimensions or all.

    >>> flow.fft.fftshift(flow.fft.fftfreq(4, 0.25))
    tensor([-2., -1.,  0.,  1.])"""

def hfft(
    input: Tensor, n: builtins.int | None = None, dim: builtins.int = -1, norm: str | None = None
) -> Tensor:
    """The real spectrum of a Hermitian signal, of which the input is the first half.

    `n` is the length of the signal, and the input is cut short or padded with zeros to fit it.
    `norm` says which direction divides by that length: "backward" (the default), "forward", or
    "ortho" for its square root in both.

    >>> flow.fft.hfft(flow.tensor([1.0, 2.0, 1.0]))
    tensor([ 6.,  0., -2.,  0.])"""

def hfft2(input: Tensor, s: Ints | None = None, dim: Ints = ..., norm: str | None = None) -> Tensor:
    """`hfftn`, by default over the last two dimensions."""

def hfftn(
    input: Tensor, s: Ints | None = None, dim: Ints | None = None, norm: str | None = None
) -> Tensor:
    """`hfft` over several dimensions: by default all, or the last `len(s)`.

    `s` holds the signal's length in each, or -1 for the default. Where a result or an input is
    only one half of a symmetric whole, that is so in the last of the dimensions."""

def ifft(
    input: Tensor, n: builtins.int | None = None, dim: builtins.int = -1, norm: str | None = None
) -> Tensor:
    """The inverse of `fft`.

    `n` is the length of the signal, and the input is cut short or padded with zeros to fit it.
    `norm` says which direction divides by that length: "backward" (the default), "forward", or
    "ortho" for its square root in both.

    >>> flow.fft.ifft(flow.tensor([6.0, 2.0])).real
    tensor([4., 2.])"""

def ifft2(input: Tensor, s: Ints | None = None, dim: Ints = ..., norm: str | None = None) -> Tensor:
    """`ifftn`, by default over the last two dimensions."""

def ifftn(
    input: Tensor, s: Ints | None = None, dim: Ints | None = None, norm: str | None = None
) -> Tensor:
    """`ifft` over several dimensions: by default all, or the last `len(s)`.

    `s` holds the signal's length in each, or -1 for the default. Where a result or an input is
    only one half of a symmetric whole, that is so in the last of the dimensions."""

def ifftshift(input: Tensor, dim: Ints | None = None) -> Tensor:
    """The inverse of `fftshift`.

    >>> flow.fft.ifftshift(flow.tensor([-1, 0, 1]))
    tensor([ 0,  1, -1])"""

def ihfft(
    input: Tensor, n: builtins.int | None = None, dim: builtins.int = -1, norm: str | None = None
) -> Tensor:
    """The inverse of `hfft`: the first half of the signal that has a given real spectrum.

    `n` is the length of the signal, and the input is cut short or padded with zeros to fit it.
    `norm` says which direction divides by that length: "backward" (the default), "forward", or
    "ortho" for its square root in both.

    >>> flow.fft.ihfft(flow.tensor([6.0, 0.0, -2.0, 0.0])).real
    tensor([1., 2., 1.])"""

def ihfft2(
    input: Tensor, s: Ints | None = None, dim: Ints = ..., norm: str | None = None
) -> Tensor:
    """`ihfftn`, by default over the last two dimensions."""

def ihfftn(
    input: Tensor, s: Ints | None = None, dim: Ints | None = None, norm: str | None = None
) -> Tensor:
    """`ihfft` over several dimensions: by default all, or the last `len(s)`.

    `s` holds the signal's length in each, or -1 for the default. Where a result or an input is
    only one half of a symmetric whole, that is so in the last of the dimensions."""

def irfft(
    input: Tensor, n: builtins.int | None = None, dim: builtins.int = -1, norm: str | None = None
) -> Tensor:
    """The inverse of `rfft`. Unless `n` is given, the signal's length is taken to be even.

    `n` is the length of the signal, and the input is cut short or padded with zeros to fit it.
    `norm` says which direction divides by that length: "backward" (the default), "forward", or
    "ortho" for its square root in both.

    >>> flow.fft.irfft(flow.fft.rfft(flow.tensor([1.0, 2.0, 3.0])), n=3)
    tensor([1., 2., 3.])"""

def irfft2(
    input: Tensor, s: Ints | None = None, dim: Ints = ..., norm: str | None = None
) -> Tensor:
    """`irfftn`, by default over the last two dimensions."""

def irfftn(
    input: Tensor, s: Ints | None = None, dim: Ints | None = None, norm: str | None = None
) -> Tensor:
    """`irfft` over several dimensions: by default all, or the last `len(s)`.

    `s` holds the signal's length in each, or -1 for the default. Where a result or an input is
    only one half of a symmetric whole, that is so in the last of the dimensions."""

def rfft(
    input: Tensor, n: builtins.int | None = None, dim: builtins.int = -1, norm: str | None = None
) -> Tensor:
    """`fft` of a real signal, without the negative frequencies, which mirror the others.

    `n` is the length of the signal, and the input is cut short or padded with zeros to fit it.
    `norm` says which direction divides by that length: "backward" (the default), "forward", or
    "ortho" for its square root in both.

    >>> flow.fft.rfft(flow.tensor([1.0, 2.0, 1.0, 2.0])).abs()
    tensor([6., 0., 2.])"""

def rfft2(input: Tensor, s: Ints | None = None, dim: Ints = ..., norm: str | None = None) -> Tensor:
    """`rfftn`, by default over the last two dimensions."""

def rfftfreq(n: builtins.int, d: builtins.float = 1.0, **options: Unpack[Options]) -> Tensor:
    """The frequency of each element of `rfft`, for `n` samples that lie `d` apart.

    >>> flow.fft.rfftfreq(4, 0.25)
    tensor([0., 1., 2.])"""

def rfftn(
    input: Tensor, s: Ints | None = None, dim: Ints | None = None, norm: str | None = None
) -> Tensor:
    """`rfft` over several dimensions: by default all, or the last `len(s)`.

    `s` holds the signal's length in each, or -1 for the default. Where a result or an input is
    only one half of a symmetric whole, that is so in the last of the dimensions."""
