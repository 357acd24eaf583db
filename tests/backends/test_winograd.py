"""Winograd's convolution: its error, its edges, and the switch that turns it off."""

import subprocess
import sys

import pytest
import torch

import rillflow as flow
from rillflow._backends.cpu import winograd
from rillflow.nn import functional as F
from tests.backends.guarded import awkward, check_kernels, normal, seeds
from tests.backends.test_kernels import any_order
from tests.settings import configured


@pytest.fixture
def uses(monkeypatch):
    """The names of Winograd's entry points, as they are called."""
    names = []

    def noting(name, function):
        return lambda *args, **kwargs: (names.append(name), function(*args, **kwargs))[1]

    for name in "convolve", "weight_grad":
        monkeypatch.setattr(winograd, name, noting(name, getattr(winograd, name)))
    with configured(jit=True, winograd=True):
        yield names


@seeds(16)
def test_any_size_and_padding(rng, uses, monkeypatch):
    monkeypatch.setattr(winograd, "_WORTHWHILE", float("inf"))
    channels, filters = (16 * int(n) for n in rng.choice([1, 2, 3, 5, 8], 2))
    padding = tuple(rng.integers(4, size=2).tolist())
    size = [max(n, 3 - 2 * p) for n, p in zip(awkward(rng, 2, most=33), padding, strict=True)]
    x, weight = (
        normal(rng, awkward(rng, most=5), channels, *size),
        normal(rng, filters, channels, 3, 3),
    )
    check_kernels(
        lambda x, w: F.conv2d(x / 8, w / 8, padding=padding), x, weight, order=any_order(rng, 4)
    )
    assert set(uses) == {"convolve", "weight_grad"}


def all_three(fw, dtype, x, weight, seed):
    x, weight = (fw.tensor(a, dtype=dtype, requires_grad=True) for a in (x, weight))
    y = fw.nn.functional.conv2d(x, weight, padding=1)
    grads = fw.autograd.grad(y, [x, weight], fw.tensor(seed, dtype=dtype))
    return [result.detach().numpy() for result in (y, *grads)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("batch", "size", "channels", "filters"),
    [(8, 56, 64, 64), (3, 28, 128, 96), (2, 14, 256, 256), (5, 7, 1024, 80), (1, 40, 640, 48)],
)
@pytest.mark.parametrize("rng", [0], indirect=True)
def test_the_error_against_float64(batch, size, channels, filters, rng, uses):
    x = normal(rng, batch, channels, size, size).clip(0)  # Inputs with a mean round the worst.
    arrays = x, normal(rng, filters, channels, 3, 3), normal(rng, batch, filters, size, size)
    results = all_three(flow, flow.float32, *arrays)
    assert len(uses) == 3
    for result, exact in zip(results, all_three(torch, torch.float64, *arrays), strict=True):
        assert ((result - exact) ** 2).mean() ** 0.5 < 1e-5 * (exact**2).mean() ** 0.5


def test_a_graph_applies_its_epilogue(uses):
    conv, x = flow.nn.Conv2d(64, 64, 3, padding=1).requires_grad_(False), flow.randn(2, 64, 14, 11)

    class Residual(flow.nn.Graph):
        def __init__(self):
            super().__init__()
            self.conv = conv

        def build(self, x):
            return F.leaky_relu(self.conv(x) + x, 0.2)

    x = x.contiguous(memory_format=flow.channels_last)
    result = Residual()(x)
    assert uses
    with configured(jit=False):
        expected = F.leaky_relu(conv(x) + x, 0.2)
    flow.testing.assert_close(result, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("switch", "spoiled"), [("0", 9), ("1", 16)])
def test_the_switch_keeps_a_nan_within_its_windows(switch, spoiled, monkeypatch):
    program = """
import rillflow as flow
x = flow.ones(1, 64, 16, 16)
x[0, 0, 5, 5] = flow.nan
print(flow.conv2d(x, flow.ones(64, 64, 3, 3), padding=1)[0, 0].isnan().sum().item())
"""
    monkeypatch.setenv("RILLFLOW_WINOGRAD", switch)
    monkeypatch.delenv("RILLFLOW_JIT", raising=False)
    assert int(subprocess.check_output([sys.executable, "-c", program])) == spoiled
