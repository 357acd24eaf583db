"""Convolutions on cuDNN: values against the CPU's float64, layouts, plans and the switches."""

import pytest

import rillflow as flow
import rillflow.nn.functional as F
from rillflow._backends.cuda import cudnn
from rillflow._core.gpu_switches import gpu_switches
from rillflow._core.modes import caches
from tests.settings import configured
from tests.table.running import assert_close

switches = flow.backends.cudnn

CASES = {  # The function, the input's and the weight's shapes, and the options.
    "3x3": (F.conv2d, (2, 8, 9, 7), (16, 8, 3, 3), {"padding": 1}),
    "stem": (F.conv2d, (2, 3, 13, 12), (8, 3, 7, 7), {"stride": 2, "padding": 3}),
    "1x1": (F.conv2d, (1, 16, 6, 5), (8, 16, 1, 1), {"stride": 2}),
    "odd": (F.conv2d, (3, 13, 9, 8), (7, 13, 3, 2), {"stride": (2, 3), "dilation": (2, 1)}),
    "depthwise": (F.conv2d, (2, 8, 7, 7), (8, 1, 3, 3), {"padding": 1, "groups": 8}),
    "groups": (F.conv2d, (2, 6, 5, 5), (9, 2, 3, 3), {"padding": (4, 0), "groups": 3}),
    "same": (F.conv2d, (2, 3, 6, 5), (4, 3, 4, 2), {"padding": "same"}),
    "1d": (F.conv1d, (2, 9, 17), (5, 9, 4), {"stride": 2, "padding": 2}),
    "3d": (F.conv3d, (2, 8, 4, 5, 6), (8, 4, 2, 3, 3), {"padding": 1, "groups": 2}),
    "transposed": (
        F.conv_transpose2d, (2, 8, 4, 5), (8, 3, 3, 3),
        {"stride": 2, "padding": 1, "output_padding": 1},
    ),
    "cropped": (F.conv_transpose1d, (2, 4, 6), (4, 5, 3), {"dilation": 3, "output_padding": 2}),
}  # fmt: skip
LARGE = {
    "resnet stem": (F.conv2d, (2, 3, 224, 224), (64, 3, 7, 7), {"stride": 2, "padding": 3}),
    "resnet 3x3": (F.conv2d, (4, 256, 14, 14), (256, 256, 3, 3), {"padding": 1}),
    "resnet 1x1": (F.conv2d, (2, 512, 28, 28), (1024, 512, 1, 1), {"stride": 2}),
    "patches": (F.conv2d, (2, 3, 224, 224), (192, 3, 16, 16), {"stride": 16}),
}
ERRORS = {"float64": 1e-13, "float32": 2e-5, "tf32": 2e-3, "float16": 2e-3, "bfloat16": 1e-2}


def error(actual, exact):
    return float((actual.detach().cpu().double() - exact).norm() / exact.norm())


def passes(function, operands, g, **options):
    leaves = [x.detach().requires_grad_() for x in operands]
    result = function(*leaves, **options)
    return result.detach(), *flow.autograd.grad(result, leaves, g)


def errors(case, dtype):
    function, image, weight, options = case
    x, w = flow.randn(image).to(dtype), flow.randn(weight).to(dtype)
    g = flow.randn(function(x.to("meta"), w.to("meta"), **options).shape).to(dtype)
    operands = x, w, flow.randn(g.shape[1]).to(dtype)
    exact = passes(function, [x.double() for x in operands], g.double(), **options)
    actual = passes(function, [x.cuda() for x in operands], g.cuda(), **options)
    assert all(x.dtype is dtype for x in actual)
    return [*map(error, actual, exact)]


@pytest.mark.parametrize("name", CASES | LARGE)
@pytest.mark.parametrize("precision", ERRORS)
def test_values_and_gradients(request, cudnn_runs, full, name, precision):
    is_usual = precision == "float32" or (name == "stem" and precision in ("tf32", "bfloat16"))
    if not request.config.option.cuda and (name in LARGE or not (is_usual or full)):
        pytest.skip("for a real GPU, or --full")
    with switches.flags(enabled=True, allow_tf32=precision == "tf32"):
        found = errors((CASES | LARGE)[name], getattr(flow, precision, flow.float32))
    assert max(found) < ERRORS[precision], found
    assert len(cudnn_runs) == 3


@pytest.fixture
def defaults():
    return gpu_switches.for_convolutions()


def test_tf32_is_on_by_default(defaults, gpu):
    x, w = flow.randn(4, 64, 16, 16), flow.randn(64, 64, 3, 3)
    exact, on_gpu = F.conv2d(x.double(), w.double()), (x.cuda(), w.cuda())
    rounds = flow.cuda.get_device_capability() >= (8, 0)
    for _ in range(8):  # The last of these have a plan.
        assert error(F.conv2d(*on_gpu), exact) < ERRORS["float32"]
    switches.allow_tf32 = True
    assert gpu_switches.for_convolutions() == defaults
    assert rounds * 5e-5 < error(F.conv2d(*on_gpu), exact) < ERRORS["tf32"]
    switches.conv.fp32_precision = "ieee"
    assert error(F.conv2d(*on_gpu), exact) < ERRORS["float32"] and not switches.allow_tf32


def test_only_weights_over_1x1_are_copied(launches, cudnn_runs):
    x, small, large = (flow.randn(8, 8, n, n, device="cuda") for n in (5, 1, 3))
    features = F.conv2d(x, small)
    assert features.is_contiguous() and features._storage.is_private
    launches.clear()
    F.conv2d(F.conv2d(features, small).relu_(), small)
    assert len(launches) == 1
    F.conv2d(features, large.requires_grad_()).backward(features[..., :3, :3])
    assert not large.grad._storage.is_private and len(cudnn_runs) == 5


def test_channels_last_and_misaligned_operands(cudnn_runs):
    def program(x, w):
        strided = F.conv2d(x[:, 1:, ::2], w.flatten()[1:289].view(4, 8, 3, 3))
        last = F.conv2d(x.contiguous(memory_format=flow.channels_last), w)
        return strided, last, last.stride()

    x, w = flow.randn(2, 9, 8, 6), flow.randn(4, 9, 3, 3)
    assert_close(program(x.cuda(), w.cuda()), program(x, w))
    assert len(cudnn_runs) == 2


def test_equal_calls_share_a_plan_on_any_stream(cudnn_runs):
    x, w = flow.randn(1, 8, 5, 5), flow.randn(8, 8, 3, 3)
    first = F.conv2d(x.cuda(), w.cuda())
    caches.clear()
    with flow.cuda.stream(stream := flow.cuda.Stream()):
        second = F.conv2d(x.cuda().contiguous(memory_format=flow.channels_last), w.cuda())
    stream.synchronize()
    assert flow.equal(first, second) and cudnn_runs[0] is cudnn_runs[1]


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("asked_of", ["cudnn", "all"])
def test_deterministic_gradients_repeat(asked_of):
    x, w, g = (flow.randn(n, device="cuda") for n in [(8, 8, 34, 34), (8, 8, 3, 3), (8, 8, 32, 32)])
    switches.deterministic = asked_of == "cudnn"
    with configured(deterministic=asked_of == "all"):
        first, *others = (passes(F.conv2d, (x, w), g) for _ in range(3))
    assert all(flow.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


def test_benchmark_times_the_engines_once(cudnn_runs):
    switches.benchmark, switches.benchmark_limit = True, 2
    assert max(errors(CASES["3x3"], flow.float16)) < ERRORS["float16"]
    assert len(cudnn_runs) > 12
    cudnn_runs.clear()
    errors(CASES["3x3"], flow.float16)
    assert len(cudnn_runs) == 3


@pytest.mark.parametrize("reason", ["disabled", "missing"])
def test_without_cudnn_the_array_kernels_serve(cudnn_runs, monkeypatch, reason):
    assert switches.is_available() and switches.version() >= 91800
    if reason == "missing":
        monkeypatch.setattr(cudnn, "front_end", lambda: None)
        monkeypatch.setattr(cudnn, "plan_for", cudnn.plan_for.__wrapped__)
        assert not switches.is_available() and switches.version() is None
    switches.enabled = reason == "missing"
    assert max(errors(CASES["3x3"], flow.float32)) < ERRORS["float32"] and not cudnn_runs
