"""Fourier transforms, from SciPy, whose single-precision ones are faster than NumPy's."""

from rillflow._backends.array.registry import Array, Namespace, array_kernel, scipy_function
from rillflow._core.spec import Shape, Spec
from rillflow._ops.signal.fourier import fft_p, irfft_p, rfft_p


@array_kernel(fft_p)
def _fft(xp: Namespace, out: Spec, x: Array, *, dims: Shape, norm: str, inverse: bool) -> Array:
    return scipy_function(xp, "fft", "ifftn" if inverse else "fftn")(x, axes=dims, norm=norm)


@array_kernel(rfft_p)
def _rfft(xp: Namespace, out: Spec, x: Array, *, dims: Shape, norm: str) -> Array:
    return scipy_function(xp, "fft", "rfftn")(x, axes=dims, norm=norm)


@array_kernel(irfft_p)
def _irfft(xp: Namespace, out: Spec, x: Array, *, dims: Shape, norm: str, size: int) -> Array:
    return scipy_function(xp, "fft", "irfftn")(
        x, s=[out.shape[dim] for dim in dims], axes=dims, norm=norm
    )
