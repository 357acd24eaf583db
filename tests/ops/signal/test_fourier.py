"""Fourier transforms beyond the table: empty batches, and signals of a usual size."""

import numpy as np
import pytest
import torch

import rillflow as flow
from tests.table.running import assert_close


@pytest.mark.parametrize(("name", "length"), [("fft", 6), ("rfft", 4), ("irfft", 10)])
def test_an_empty_batch_has_an_empty_transform(name, length):
    x = flow.ones(0, 6, requires_grad=True)
    result = getattr(flow.fft, name)(x)
    result.abs().sum().backward()
    assert (result.shape, x.grad.shape) == ((0, length), (0, 6))


def test_masking_a_spectrogram_trains_as_in_pytorch():
    def step(framework):
        rng, window = np.random.default_rng(0), framework.hann_window(100)
        wave, mask = (
            framework.tensor(rng.random(shape, "float32"), requires_grad=True)
            for shape in [(2, 1000), (65, 1)]
        )
        spectra = wave.stft(128, 30, 100, window, return_complex=True)
        restored = (spectra * mask).istft(128, 30, 100, window, length=1000)
        ((restored - wave).square().sum() + spectra.abs().log1p().mean()).backward()
        return spectra, restored, wave.grad, mask.grad

    assert_close(step(flow), step(torch))


def test_istft_warns_of_samples_that_no_frame_reaches():
    spectra = flow.stft(flow.ones(8), 4, return_complex=True)
    with pytest.warns(UserWarning, match="istft: no frame reaches the last 2 samples") as caught:
        assert flow.istft(spectra, 4, length=12)[-3:].tolist() == [1, 0, 0]
    assert caught[0].filename == __file__
