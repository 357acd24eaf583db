"""The tuned kernels of mobile and generative networks, between guard pages."""

import pytest

import rillflow as flow
from rillflow._backends.cpu import gemm
from rillflow._backends.cpu.runtime.kernel import Kernel
from rillflow.nn import functional as F
from tests.backends.cpu.test_kernels import any_order, small
from tests.backends.guarded import awkward, check_kernels, normal, seeds
from tests.settings import configured


@seeds(12)
def test_depthwise_convolution_with_same_padding(rng):
    channels, kernel, stride = awkward(rng), int(rng.choice([3, 5, 7])), int(rng.integers(1, 3))
    x = normal(rng, awkward(rng, most=3), channels, *awkward(rng, 2, most=33))
    check_kernels(
        lambda *operands: F.conv2d(*operands, stride, kernel // 2, groups=channels),
        x,
        normal(rng, channels, 1, kernel, kernel),
        normal(rng, channels),
        order=any_order(rng, 4),
    )


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("channels_last", [False, True])
def test_depthwise_convolution_is_vectorised_over_channels(stride, channels_last, monkeypatch):
    """As a product of matrices, each channel would use a single column of a tile."""
    x, weight = flow.randn(2, 24, 14, 14), flow.randn(24, 1, 3, 3, requires_grad=True)
    x = (x.to(memory_format=flow.channels_last) if channels_last else x).requires_grad_()
    launched, launch = [], Kernel.__call__
    monkeypatch.setattr(Kernel, "__call__", lambda k, *a: (launched.append(k), launch(k, *a))[1])
    y = F.conv2d(x, weight, None, stride, 1, groups=24)
    for operand in x, weight:
        assert gemm.lanewise_kernel() in launched
        launched.clear()
        flow.autograd.grad(y, operand, flow.ones_like(y), retain_graph=True)
    assert gemm.lanewise_kernel() in launched


@seeds(16)
def test_transposed_convolution_of_less_than_a_kernel(rng):
    rank, groups = int(rng.integers(1, 4)), int(rng.choice([1, 1, 3]))
    channels, filters = awkward(rng, 2, most=17)
    x = normal(rng, awkward(rng, most=3), channels * groups, *small(rng, rank, 1, 2))
    weight = normal(rng, channels * groups, filters, *small(rng, rank, 24 // rank**2, 30 // rank))
    stride, dilation = small(rng, rank, 1, 2), small(rng, rank, 1, 2)
    padding = 0 if rank == 3 else small(rng, rank, 0, 1)
    geometry = stride, padding, [step - 1 for step in stride], groups, dilation
    spread = getattr(F, f"conv_transpose{rank}d")
    check_kernels(
        lambda x, w: spread(x, w, None, *geometry), x, weight, order=any_order(rng, rank + 2)
    )


@seeds(24)
def test_resampling(rng):
    rank = int(rng.choice([1, 2, 2, 3]))
    blends = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][rank - 1]
    mode = str(rng.choice(["nearest", "nearest-exact", "area", *blends * 2]))
    options = {"antialias": rank == 2 and rng.random() < 0.5} if mode in blends else {}
    source, size = (awkward(rng, rank, most=48 // rank) for _ in range(2))
    x = normal(rng, awkward(rng, most=3), awkward(rng), size[0] + 1, *source[1:])
    check_kernels(
        lambda x: F.interpolate(x, size, mode=mode, **options), x, order=any_order(rng, rank + 2)
    )


@seeds(12)
def test_grid_sample(rng):
    rank, batch = int(rng.integers(2, 4)), awkward(rng, most=3)
    x = normal(rng, batch, awkward(rng), *awkward(rng, rank, most=9))
    grid = normal(rng, batch, *awkward(rng, rank, most=9), rank)
    mode = str(rng.choice(["bilinear", "nearest"]))
    check_kernels(
        lambda x, grid: F.grid_sample(x, grid, mode), x, grid, order=any_order(rng, x.ndim)
    )


@seeds(8)
def test_adaptive_max_pooling(rng):
    x, size = normal(rng, 2, awkward(rng), *awkward(rng, 2, most=17)), awkward(rng, 2, most=7)
    check_kernels(lambda x: F.adaptive_max_pool2d(x, size, True), x, order=any_order(rng, 4))


@seeds(12)
def test_overlap_and_add(rng):
    """Long strided windows into few channels, as in an inverse short-time Fourier transform."""
    channels, filters, stride = awkward(rng), awkward(rng, most=3), 1 + awkward(rng)
    x = normal(rng, awkward(rng, most=3), channels, 2 + awkward(rng, most=17))
    weight, padding = normal(rng, channels, filters, stride + awkward(rng)), int(rng.integers(3))
    check_kernels(lambda x, w: F.conv_transpose1d(x, w, None, stride, padding), x, weight)


@seeds(6)
def test_average_of_large_windows(rng):
    kernel = small(rng, 2, 9, 12)
    x = normal(rng, 2, awkward(rng), *(k + awkward(rng, most=17) for k in kernel))
    check_kernels(lambda x: F.avg_pool2d(x, kernel, ceil_mode=True), x, order=any_order(rng, 4))


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("order", [flow.contiguous_format, flow.channels_last])
def test_the_average_of_equal_whole_numbers_is_exact(jit, order):
    x = flow.arange(100.0).view(1, 100, 1, 1)
    image = x.expand(1, 100, 14, 22).contiguous(memory_format=order)
    with configured(jit=jit, tune_small=True):
        assert (F.adaptive_avg_pool2d(image, (2, 3)) == x).all()
        assert (F.interpolate(image, (3, 2), mode="area") == x).all()
