"""The short-time Fourier transform, and its inverse."""

from __future__ import annotations

from rillflow._core.annotations import Tensor
from rillflow._core.callers import warn
from rillflow._core.checks import (
    INEXACT,
    as_int,
    check_kind,
    check_positive,
    check_rank,
    check_shape,
)
from rillflow._core.dispatch.operator import FLOW, METHOD, operator
from rillflow._core.dtype import Kind
from rillflow._ops.nn.patches import fold
from rillflow._ops.pointwise.complex_numbers import view_as_real
from rillflow._ops.pointwise.requirements import required
from rillflow._ops.shape.padding import pad
from rillflow._ops.shape.views import detached_view
from rillflow._ops.signal.fourier import fft, ifft, irfft, rfft

_LEAST_COVERAGE = 1e-11
"""A sample whose squared window weights add up to less than this cannot be recovered."""


def _lengths(n_fft: int, hop_length: int | None, win_length: int | None) -> tuple[int, int, int]:
    """Those of a frame, of the step between frames and of the window."""
    check_positive("n_fft", size := as_int("n_fft", n_fft))
    hop = size // 4 if hop_length is None else as_int("hop_length", hop_length)
    width = size if win_length is None else as_int("win_length", win_length)
    check_positive("hop_length", hop)
    if not 0 < width <= size:
        raise RuntimeError(f"win_length must be from 1 to n_fft, {size}, got {width}")
    return size, hop, width


def _margins(size: int, width: int) -> tuple[int, int]:
    """What lies before and after a window in the middle of a frame."""
    return (size - width) // 2, (size - width + 1) // 2


def _frame_weights(window: Tensor | None, size: int, width: int, input: Tensor) -> Tensor:
    if window is None:
        window = input.new_ones(width, dtype=input.dtype.to_real())
    check_shape("window", window, (width,))
    return pad(window, _margins(size, width))


@operator(FLOW | METHOD)
def stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    """The spectra of a signal's overlapping frames, as (frequency, frame), or a batch of those.

    Frames have `n_fft` samples and start `hop_length` apart, by default a quarter of that. The
    window, by default ones, weights the `win_length` samples in the middle of each. With `center`
    the signal is padded so that frame `t` is centred on sample `t * hop_length`; otherwise the
    frame starts there or, with `align_to_window`, its window does. A real signal's spectra are
    `onesided` by default. Unless `return_complex`, a last dimension holds their two parts.

    >>> flow.stft(flow.ones(64), 16, window=flow.hann_window(16), return_complex=True).shape
    rillflow.Size([9, 17])
    """
    check_rank("input", input, 1, 2)
    check_kind("input", input.dtype, INEXACT)
    size, hop, width = _lengths(n_fft, hop_length, win_length)
    is_complex = input.dtype.is_complex or (window is not None and window.dtype.is_complex)
    if return_complex is None and not is_complex:
        raise RuntimeError("return_complex must be given for a real input; True is the usual")
    if onesided and is_complex:
        raise RuntimeError("onesided must not be True for a complex input or window")
    if center and align_to_window is not None:
        raise RuntimeError(f"align_to_window needs center=False, got {align_to_window} without it")
    if center:
        input = pad(input.unsqueeze(0), (size // 2, size // 2), pad_mode).squeeze(0)
    if size > input.shape[-1]:
        raise RuntimeError(f"n_fft must be at most the length, {input.shape[-1]}, got {size}")
    if align_to_window:
        input = pad(input, _margins(size, width))
    frames = input.unfold(-1, size, hop)
    if window is not None or width < size:
        frames = frames * _frame_weights(window, size, width, input)
    transform = fft if is_complex or not (onesided is None or onesided) else rfft
    spectra = transform(frames, norm="ortho" if normalized else None).mT
    return detached_view(spectra if return_complex in (None, True) else view_as_real(spectra))


def _overlapped(frames: Tensor, hop: int) -> Tensor:
    """The sum of a batch of (frame, sample) matrices' frames, each `hop` after the last."""
    count, size = frames.shape[1:]
    return fold(frames.mT, (1, size + hop * (count - 1)), (1, size), stride=(1, hop)).flatten(1)


@operator(FLOW | METHOD)
def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """The signal whose `stft`, with the same arguments, is nearest to the input.

    Some window must give weight to each sample. The signal is cut short or padded to `length`.

    >>> spectra = flow.stft(flow.arange(1.0, 7.0), 4, return_complex=True)
    >>> flow.istft(spectra, 4, length=6)
    tensor([1., 2., 3., 4., 5., 6.])
    """
    check_kind("input", input.dtype, {Kind.COMPLEX})
    check_rank("input", input, 2, 3)
    check_positive("the input's shape", input._spec.shape)
    size, hop, width = _lengths(n_fft, hop_length, win_length)
    if hop > width:
        raise RuntimeError(f"hop_length must be at most win_length, {width}, got {hop}")
    bins, count = input.shape[-2:]
    onesided = bins != size if onesided is None else onesided
    if bins != (expected := size // 2 + 1 if onesided else size):
        raise RuntimeError(f"input must have {expected} frequencies for n_fft {size}, got {bins}")
    weights = _frame_weights(window, size, width, input)
    if onesided if return_complex else weights.dtype.is_complex:
        raise RuntimeError(
            "return_complex must be False for onesided spectra, and True for a complex window"
        )
    inverse = ifft if return_complex else irfft
    frames = inverse(input.reshape(-1, bins, count).mT, size, norm="ortho" if normalized else None)
    frames = frames * weights
    squares = weights.to(frames.dtype).square().expand(1, count, size)
    total, coverage = _overlapped(frames, hop), _overlapped(squares, hop)
    start = size // 2 if center else 0
    length = total.shape[1] - 2 * start if length is None else as_int("length", length)
    check_positive("the signal's length", length)
    total, coverage = (x[:, start : start + length] for x in (total, coverage))
    gap = "the windows must cover every sample, but overlap and add to {} at one"
    signal = total / required(coverage, ~(coverage.abs() < _LEAST_COVERAGE), gap)
    if missing := length - signal.shape[1]:
        signal = pad(signal, (0, missing))
        warn(f"istft: no frame reaches the last {missing} samples, so they are zero")
    return detached_view(signal.view(*input.shape[:-2], length))
