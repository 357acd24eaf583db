"""Pooling and interpolation, against the CPU's float64."""

import pytest

import rillflow as flow
from rillflow.nn import functional as F
from tests.cuda.test_indexing import compare
from tests.settings import configured

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.fixture
def images(request):
    """Their values are distinct in half precision, within any window."""
    shape = (3, 24, 57, 64) if request.config.option.cuda else (2, 8, 9, 12)
    rows, columns = (flow.randperm(15)[flow.arange(n) % 15] for n in shape[2:])
    return (15 * rows[:, None] + columns - 100) / 64 * flow.randn(*shape[:2], 1, 1).sign()


def channels_last(x):
    return x.contiguous(memory_format=flow.channels_last)


@pytest.mark.parametrize(
    ("layout", "dtype"), [(flow.Tensor.clone, flow.float32), (channels_last, flow.bfloat16)]
)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.max_pool2d(x, 3, 2, 1),
        lambda x: F.max_pool2d(x, (5, 2), (1, 3), (2, 0), ceil_mode=True),
        lambda x: F.avg_pool2d(x, 3, 2, 1, True, False),
        lambda x: F.adaptive_avg_pool2d(x, (4, 7)),
        lambda x: F.interpolate(x, scale_factor=2),
        lambda x: F.interpolate(x, (20, 5), mode="bilinear", align_corners=True),
        lambda x: F.interpolate(x, (4, 17), mode="bicubic", antialias=True),
        lambda x: F.fold(F.unfold(x, 3, 1, 1, 2), x.shape[2:], 3, 1, 1, 2),
    ],
)
@pytest.mark.usefixtures("thorough")
def test_values_and_gradients(images, gpu_only, function, layout, dtype):
    def guarded(x):
        with gpu_only:
            return function(x)

    compare(guarded, layout(images), dtype=dtype)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "area", "linear"])
@pytest.mark.usefixtures("thorough")
def test_a_gradients_band_is_wide_enough(mode):
    for source, factor in [(1, 40), (2, 33.3), (7, 0.15), (13, 1.01), (50, 0.77), (5, 7.9)]:
        x = flow.randn(1, 1, source)
        compare(lambda x, k=factor: F.interpolate(x, None, k, mode), x, dtype=flow.float64)


@pytest.mark.usefixtures("thorough")
def test_average_pooling_without_generated_kernels(images):
    with configured(jit=False):
        compare(lambda x: F.avg_pool2d(x, 3, 2, 1, True, False), images)
        compare(lambda x: F.avg_pool2d(x, 2, divisor_override=3), images)


def test_max_pooling_is_one_launch_each_way(images, launches):
    x = channels_last(images).cuda().requires_grad_()
    slopes = flow.ones_like(F.max_pool2d(x, 3, 2, 1))
    launches.clear()
    flow.autograd.grad(F.max_pool2d(x, 3, 2, 1), x, slopes)
    assert launches == ["max_pool", "max_pool_backward"]
