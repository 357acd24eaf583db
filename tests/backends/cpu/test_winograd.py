"""Winograd's convolution: its error, its edges, and the input that it must not harm."""

import numpy as np
import pytest
import torch

import rillflow as flow
from rillflow._backends.cpu import winograd
from rillflow.nn import functional as F
from tests.backends.cpu.test_kernels import any_order
from tests.backends.guarded import awkward, check_kernels, normal, seeds
from tests.settings import configured


@pytest.fixture
def uses(monkeypatch):
    """The names of Winograd's entry points, as they are called."""
    names = []

    def noting(name, function):
        return lambda *args, **kwargs: (names.append(name), function(*args, **kwargs))[1]

    for name in "convolve", "weight_grad":
        monkeypatch.setattr(winograd, name, noting(name, getattr(winograd, name)))
    with configured(jit=True, winograd=True, plans=False):  # A plan would capture them again.
        yield names


@seeds(12)
def test_any_size_and_padding(rng, uses, monkeypatch):
    monkeypatch.setattr(winograd, "_WORTHWHILE", float("inf"))
    channels, filters = (16 * int(n) for n in rng.choice([1, 2, 3, 5, 8], 2))
    padding = tuple(rng.integers(3, size=2).tolist())
    size = [max(n, 3 - 2 * p) for n, p in zip(awkward(rng, 2, most=33), padding, strict=True)]
    x, weight = (
        normal(rng, awkward(rng, most=5), channels, *size),
        normal(rng, filters, channels, 3, 3),
    )
    if rng.random() < 0.5:  # These go the direct way.
        x[:, :, : size[0] // 2, size[1] // 3 :] = weight[: filters // 2, :, 2] = 0
    check_kernels(
        lambda x, w: F.conv2d(x / 8, w / 8, padding=padding), x, weight, order=any_order(rng, 4)
    )
    assert set(uses) == {"convolve", "weight_grad"}


def all_three(fw, dtype, x, weight, seed, padding=1):
    x, weight = (fw.tensor(a, dtype=dtype, requires_grad=True) for a in (x, weight))
    y = fw.nn.functional.conv2d(x, weight, padding=padding)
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

    x[1, 5, 6, 7] = flow.nan
    x = x.contiguous(memory_format=flow.channels_last)
    result = Residual()(x)
    assert uses
    with configured(jit=False):
        expected = F.leaky_relu(conv(x) + x, 0.2)
    flow.testing.assert_close(result, expected, atol=1e-4, rtol=1e-4, equal_nan=True)


def at_one_place(value, which):
    def spoil(arrays):
        for place in (0, 3, 5, 6), (-1, -1, -1, 0):
            arrays[which][tuple(np.mod(place, arrays[which].shape))] = value

    return spoil


def no_data_under_a_masked_loss(arrays):
    arrays["x"][:, 2, 5, 6], arrays["seed"][:, :, 2:9, 3:10] = -9999e3, 0


def a_spike_beside_a_larger_channel(arrays):
    arrays["x"][:, 0] *= 1e6
    arrays["weight"][:, 0] *= 1e-6
    arrays["x"][:, 1, 5, 6] = 1e6


def holes(arrays):
    arrays["x"][:, :, 3:9, 2:7] = arrays["seed"][:, :, 1:6, 5:] = 0


def one_tiny_pixel(arrays):
    for name, value in ("x", 1), ("seed", 1e-25):
        arrays[name][...] = 0
        arrays[name][:, :, 0, 0] = value


def causal_filters(arrays):
    arrays["weight"][:, :, 1, 1:] = arrays["weight"][:, :, 2] = 0


def blind_spots(arrays):
    np.fill_diagonal(arrays["weight"][:, :, 1, 1], 0)


def one_positive_filter(arrays):
    arrays["weight"][5] = abs(arrays["weight"][5])


def round_numbers(arrays):
    for array in arrays.values():
        array[...] = np.sign(array)


def operands(rng, filters, padding):
    x, weight = normal(rng, 3, 64, 13, 14), normal(rng, filters, 64, 3, 3)
    seed = normal(rng, 3, filters, 11 + 2 * padding, 12 + 2 * padding)
    return {"x": x, "weight": weight, "seed": seed}


@pytest.fixture
def always(uses, monkeypatch):
    monkeypatch.setattr(winograd, "_WORTHWHILE", float("inf"))
    return uses


SHAPES = pytest.mark.parametrize(("filters", "padding"), [(16, 1), (64, 0), (128, 1), (32, 2)])
SPOILERS = {
    f"{value} in {which}": at_one_place(value, which)
    for value in (np.nan, np.inf, 1e20, -1e6)
    for which in ("x", "seed")
} | {
    "nan in weight": at_one_place(np.nan, "weight"),
    "no data": no_data_under_a_masked_loss,
    "holes": holes,
    "scales": a_spike_beside_a_larger_channel,
    "tiny": one_tiny_pixel,
}


@SHAPES
@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
def test_an_outputs_error_follows_its_own_window(spoil, filters, padding, rng, always):
    spoil(arrays := operands(rng, filters, padding))
    results = all_three(flow, flow.float32, **arrays, padding=padding)
    assert len(always) == 3
    with configured(winograd=False):
        direct = all_three(flow, flow.float32, **arrays, padding=padding)
    bounds = all_three(torch, torch.float64, *map(abs, arrays.values()), padding=padding)
    for result, expected, bound in zip(results, direct, bounds, strict=True):
        finite = np.isfinite(expected)
        np.testing.assert_array_equal(result[~finite], expected[~finite])
        assert not (abs(result[finite] - expected[finite]) > 1e-5 * bound[finite]).any()
        assert np.isfinite(result[finite]).all()


@SHAPES
@pytest.mark.parametrize("mask", [causal_filters, blind_spots])
def test_a_masked_tap_has_no_effect_at_all(mask, filters, padding, rng, always):
    mask(arrays := operands(rng, filters, padding))
    before = all_three(flow, flow.float32, **arrays, padding=padding)[0]
    arrays["x"][:, 3, 6, 6] += 1
    after = all_three(flow, flow.float32, **arrays, padding=padding)[0]
    place = slice(None), 3, 5 + padding, 5 + padding
    assert always and (before[place] == after[place]).all() and (before != after).any()


@SHAPES
def test_filters_of_one_sign_or_of_round_numbers_are_exact(filters, padding, rng, always):
    round_numbers(arrays := operands(rng, filters, padding))
    expected = all_three(torch, torch.float64, **arrays, padding=padding)
    results = all_three(flow, flow.float32, **arrays, padding=padding)
    for result, exact in zip(results[:2], expected[:2], strict=True):
        np.testing.assert_array_equal(result, exact)
    one_positive_filter(arrays := operands(rng, filters, padding))
    arrays["x"][...] = 1
    inner = all_three(flow, flow.float32, **arrays, padding=padding)[0][:, 5, 2:-2, 2:-2]
    assert always and (inner == inner.flat[0]).all()


def test_ordinary_samples_keep_the_method_beside_a_spoiled_one(rng, always):
    arrays = operands(rng, 64, 1)
    clean = all_three(flow, flow.float32, **arrays)[0]
    arrays["x"][0] = np.nan
    np.testing.assert_array_equal(all_three(flow, flow.float32, **arrays)[0][1:], clean[1:])
    arrays["x"][1, :, 0, 0] += 1  # The method's rounding shows this outside its windows.
    assert (all_three(flow, flow.float32, **arrays)[0][1, :, 3, 3] != clean[1, :, 3, 3]).any()


def test_deterministic_algorithms_turn_it_off(uses):
    x, weight = flow.randn(2, 64, 16, 16), flow.randn(64, 64, 3, 3)
    graph = flow.nn.Graph.trace(lambda x: F.conv2d(x, weight))
    quick = graph(x)
    assert uses
    uses.clear()
    flow.use_deterministic_algorithms(True)
    try:
        assert not F.conv2d(x, weight).equal(quick) and not graph(x).equal(quick) and not uses
    finally:
        flow.use_deterministic_algorithms(False)
