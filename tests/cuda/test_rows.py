"""Kernels over rows: reductions, scans, softmax, norms and losses, against the CPU's float64."""

import copy
import math

import numpy as np
import pytest

import rillflow as flow
from rillflow._core.dispatch.call import Call
from rillflow.nn import functional as F
from tests.settings import configured
from tests.table.running import leaves

pytestmark = pytest.mark.usefixtures("gpu")

F32, BF16 = flow.float32, flow.bfloat16
TOLERANCES = {flow.float64: 1e-12, F32: 2e-5, flow.float16: 2e-3, BF16: 1.6e-2}


def same(x):
    return x


def normal(*shape, dtype=F32, seed=0):
    values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return flow.from_numpy(np.asarray(values)).to(dtype)


def assert_near(actual, expected, tolerance=None):
    """Relative to each element, or to the root mean square of them all."""
    assert actual.is_cuda and actual.shape == expected.shape
    if not actual.is_floating_point():
        assert actual.dtype is expected.dtype
        np.testing.assert_array_equal(actual.cpu().numpy(), expected.numpy())
        return
    tolerance = tolerance or TOLERANCES[actual.dtype]
    found, exact = (x.detach().cpu().double().numpy() for x in (actual, expected))
    finite = exact[np.isfinite(exact)]
    typical = np.sqrt(np.mean(finite**2)) if finite.size else 0
    np.testing.assert_allclose(found, exact, tolerance, tolerance * typical)


def outcome(function, inputs, grad, view):
    inputs = view(inputs[0]), *inputs[1:]
    inputs = [x.detach().requires_grad_(grad and x.is_floating_point()) for x in inputs]
    results = leaves(function(*inputs))
    if not grad:
        return results
    first, sources = results[0], [x for x in inputs if x.requires_grad]
    seed = normal(*first.shape, dtype=BF16, seed=9).to(first.device, first.dtype)
    return [*results, *flow.autograd.grad(first, sources, seed)]


def check(function, *inputs, grad=False, tolerance=None, view=same):
    exact = [x.double() if x.is_floating_point() else x for x in inputs]
    with configured(jit=False):
        expected = outcome(function, exact, grad, view)
    for pair in zip(
        outcome(function, [x.cuda() for x in inputs], grad, view), expected, strict=True
    ):
        assert_near(*pair, tolerance)


def channels_last(x):
    return x.contiguous(memory_format=flow.channels_last)


LAYOUTS = {  # A shape for the fakes and one for a GPU, a view, and the dimension.
    "pairs": ((70, 2), (100_003, 2), same, 1),
    "short rows": ((5, 3, 40), (37, 129, 768), same, 2),
    "rows of several warps": ((3, 1200), (300, 4100), same, 1),
    "ragged rows": ((5, 1029), (301, 4099), same, 1),
    "long ragged rows": ((3, 20_011), (33, 50_257), same, 1),
    "one row": ((150_001,), (3_000_001,), same, 0),
    "columns": ((50, 72), (4099, 768), same, 0),
    "long columns": ((9001, 8), (200_704, 12), same, 0),
    "odd columns": ((3, 37, 5), (7, 1001, 333), same, 1),
    "misaligned": ((4, 300), (40, 30_000), lambda x: x[:, 1:], 1),
    "gaps": ((6, 10, 14), (60, 100, 140), lambda x: x[1:, ::2, ::3].permute(2, 0, 1), 2),
    "broadcast": ((3, 1, 8), (30, 1, 800), lambda x: x.expand(-1, 9, -1), 1),
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


@pytest.fixture
def rows(layout, is_real, thorough):
    """Checks a function of a view and a dimension."""
    *shapes, view, dim = LAYOUTS[layout]

    def run(function, make=same, dtype=F32, **options):
        x = make(normal(*shapes[is_real])).to(dtype)
        check(lambda x: function(x, dim), x, view=view, **options)

    return run


@each_layout
def test_sums(rows):
    rows(flow.sum, lambda x: x + 1)
    rows(flow.mean, dtype=BF16)


@each_layout
def test_positions_of_extremes(rows):
    """Small integers tie."""
    rows(flow.argmax, flow.round)
    rows(flow.argmin, lambda x: x.where(x < 2.5, math.nan), flow.float16)


@each_layout
def test_scans(rows):
    rows(flow.cumsum)
    rows(flow.cumsum, lambda x: x * 9, flow.int64)


@each_layout
def test_softmax(rows):
    rows(flow.softmax, lambda x: 3 * x + 50, grad=True, tolerance=1e-4)
    rows(lambda x, dim: x.log_softmax(dim), dtype=BF16)


@each_layout
def test_layer_norm(rows):
    def layer_norm(x, dim):
        x = x.movedim(dim, -1)
        return F.layer_norm(x, x.shape[-1:], eps=0.1)

    rows(layer_norm, lambda x: x + 100, grad=True)


@pytest.mark.parametrize("dtype", [flow.bool, flow.uint8, flow.int32, flow.float64], ids=str)
def test_other_dtypes(thorough, dtype):
    x = (normal(70, 40) * 2).abs().to(dtype)
    check(lambda x: (x.sum(0), x.amax(1), x.amin(), x.any(0), x[:5].prod(0), x.all(1)), x)


def test_any_dimensions_are_reduced(thorough):
    x = normal(3, 4, 5, 6)
    for dims in (0, 2), (1, 3), (0, 2, 3), None:
        check(lambda x, dims=dims: (x.sum(dims, keepdim=True), x.norm(dim=dims)), x)


def test_products_pass_the_range_of_float32(thorough):
    check(lambda x: (x.prod(), x.cumprod(0)[-1]), flow.tensor([1e30, 1e30, 1e-30, 1e-30]))


def test_a_long_sum_keeps_its_precision_and_repeats(launches, is_real):
    x = flow.full((2**26 if is_real else 2**17,), 0.1, device="cuda")
    launches.clear()
    total = x.sum()
    assert launches == ["reduce"] * 2
    assert total.item() == pytest.approx(len(x) * x[0].item(), rel=1e-6)
    assert flow.equal(x.sum(), total)


def test_a_tensor_of_over_two_billion_elements(is_real):
    if not is_real or flow.cuda.mem_get_info()[0] < 2**32:
        pytest.skip("it takes a real GPU")
    x = flow.zeros(2**31 + 64, dtype=flow.int8, device="cuda")
    x[-3] = 5
    assert (x.sum().item(), x.argmax().item()) == (5, len(x) - 3)
    assert x.view(64, -1).amax(1)[-1].item() == x.view(-1, 64).amax(0)[-3].item() == 5


@pytest.mark.parametrize("size", [6, 20_000])
def test_rows_that_are_not_finite(thorough, size):
    x = normal(5, size)
    x[0], x[1, :-1], x[2, 3], x[3, 4] = -math.inf, -math.inf, math.inf, math.nan
    with np.errstate(all="ignore"):
        check(lambda x: (x.softmax(1), x.log_softmax(1), x.amax(1), x.argmin(1), x.sum(1)), x)


@pytest.mark.parametrize(
    ("shapes", "dtype"),
    [
        ([(40, 72), (2051, 768)], F32),
        ([(9, 1100), (300, 4096)], BF16),
        ([(3, 7), (1000, 333)], flow.float64),
        ([(2, 8200), (70, 16_384)], F32),
    ],
)
def test_weights_of_row_norms(thorough, is_real, shapes, dtype):
    *_, size = shape = shapes[is_real]
    x, weight, bias = normal(*shape), normal(size, seed=1), normal(size, seed=2)
    check(
        lambda x, *v: F.layer_norm(x, [size], *v),
        x.to(dtype),
        weight.to(dtype),
        bias.to(dtype),
        grad=True,
    )
    check(lambda x, v: F.rms_norm(x, [size], v, 1e-6), x.to(dtype), weight.to(dtype), grad=True)


IMAGES = {  # For the fakes, and for a GPU.
    "few rows": ((1, 72, 3, 3), (1, 2048, 7, 7)),
    "some rows": ((2, 12, 9, 10), (1, 256, 56, 56)),
    "many rows": ((2, 12, 70, 70), (4, 72, 112, 112)),
}
each_image = pytest.mark.parametrize("images", IMAGES)
each_format = pytest.mark.parametrize("arrange", [same, channels_last])


@each_image
@each_format
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_batch_norm(thorough, is_real, images, arrange, dtype):
    _, channels, *_ = shape = IMAGES[images][is_real]

    def step(x, weight, bias):
        running = weight.detach() * 2, bias.detach().abs()
        trained = F.batch_norm(x, *running, weight, bias, True, 0.3)
        return trained, *running, F.batch_norm(x, *running, weight, bias)

    vectors = normal(2, channels, seed=1)
    check(step, arrange(normal(*shape) * 2 + 3).to(dtype), *vectors, grad=True)


@each_image
@each_format
def test_group_norm(thorough, is_real, images, arrange):
    _, channels, *_ = shape = IMAGES[images][is_real]
    x, vectors = arrange(normal(*shape) + 3), normal(2, channels, seed=1)
    check(lambda x, *v: F.group_norm(x, 4, *v), x, *vectors, grad=True)


@pytest.mark.parametrize("mapped", [False, True])
def test_variances_survive_a_large_mean_and_an_outlier(mapped):
    x = normal(20_000, 4) + flow.tensor([1e4, -1e6, 0, 0])
    x[0, 2], x[:, 3] = 1e5, 0.1

    def variance(x):
        running = x.new_zeros(4), x.new_zeros(4)
        F.batch_norm(x, *running, training=True, momentum=1.0)
        return running[1]

    found = flow.vmap(variance)(x.cuda()[None])[0] if mapped else variance(x.cuda())
    np.testing.assert_allclose(found.cpu().numpy(), x.double().var(0).numpy(), 1e-5, 1e-15)


def test_batch_norm_takes_two_launches_each_way(launches):
    layer, x = flow.nn.BatchNorm2d(8), channels_last(normal(2, 8, 3, 3))
    twin, y, g = copy.deepcopy(layer).cuda(), x.cuda().requires_grad_(), x.cuda()
    for _ in range(7):  # The last ones run as plans.
        layer(x), launches.clear()
        flow.autograd.grad(twin(y), [y, *twin.parameters()], g)
        assert launches == ["map", "batch_moments", "map", "batch_affine_grads", "map"]
    for pair in zip(twin.buffers(), layer.buffers(), strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("capture", [flow.nn.Graph.trace, flow.compile], ids=["graph", "compile"])
def test_a_graph_tracks_running_statistics(thorough, capture):
    layer, x = flow.nn.BatchNorm1d(4), normal(6, 4)
    twin = copy.deepcopy(layer).cuda()
    graph = capture(twin)
    for step in range(8):
        assert_near(graph(x.cuda() + step), layer(x + step))
    for pair in zip(twin.buffers(), layer.buffers(), strict=True):
        assert_near(*pair)


def labels(classes, *shape):
    target = flow.from_numpy(np.random.default_rng(3).integers(classes, size=shape))
    target.view(-1)[1] = -100
    return target


@pytest.mark.parametrize(
    ("shapes", "dtype"),
    [
        ([(7, 10), (1001, 1000)], F32),
        ([(3, 17_001), (33, 50_257)], BF16),
        ([(2, 5, 3, 4), (2, 21, 128, 128)], F32),
        ([(2, 40, 3), (2, 4000, 77)], flow.float64),
    ],
)
@pytest.mark.parametrize(
    ("reduction", "is_weighted", "smoothing"),
    [("mean", False, 0.0), ("none", False, 0.1), ("mean", True, 0.2)],
)
def test_cross_entropy(thorough, is_real, shapes, dtype, reduction, is_weighted, smoothing):
    samples, classes, *positions = shape = shapes[is_real]
    weight = normal(classes, dtype=BF16, seed=1).abs()

    def loss(x, target):
        weights = weight.to(x.device, x.dtype) if is_weighted else None
        return F.cross_entropy(x, target, weights, reduction=reduction, label_smoothing=smoothing)

    logits = (normal(*shape) * 3 - 20).to(dtype)
    check(loss, logits, labels(classes, samples, *positions), grad=True)


def test_cross_entropy_has_a_second_derivative(thorough):
    def slope(x, target):
        loss = F.cross_entropy(x, target, label_smoothing=0.1)
        return flow.autograd.grad(loss, x, create_graph=True)[0]

    check(slope, normal(4, 6), labels(6, 4), grad=True)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_nll(thorough, is_real, reduction):
    for samples, classes in (5, 7), (70_001, 3), (300, 50_257 if is_real else 600):
        x, target = normal(samples, classes) - 3, labels(classes, samples)
        check(lambda x, y: F.nll_loss(x, y, reduction=reduction), x, target, grad=True)


@pytest.mark.parametrize("loss", [F.cross_entropy, F.nll_loss])
def test_a_bad_target_is_raised_at_the_next_wait(loss):
    x = flow.zeros(3, 4, device="cuda", requires_grad=True)
    for bad in 4, -1, 2**40:
        with pytest.raises(IndexError, match=rf"{loss.__name__}: .* from 0 to 3, got {bad}\."):
            loss(x, flow.tensor([0, bad, -100], device="cuda")).backward()
            flow.cuda.synchronize()


WIDENING = {  # A function of half precision and a float32 vector, and its launches both ways.
    "cross_entropy": (lambda x, v: F.cross_entropy(x, v.long()[:2], v, reduction="none"), 3),
    "softmax": (lambda x, v: x.softmax(1), 2),
    "log_softmax": (lambda x, v: F.log_softmax(x, 1), 2),
    "layer_norm": (lambda x, v: F.layer_norm(x, [8], v, v), 3),
    "rms_norm": (lambda x, v: F.rms_norm(x, [8], v), 3),
    "group_norm": (lambda x, v: F.group_norm(x, 2, v, v), 7),
}


@pytest.mark.parametrize("name", WIDENING)
def test_autocast_makes_no_float32_copy(thorough, launches, monkeypatch, name):
    function, count = WIDENING[name]
    x, vector = normal(2, 8, dtype=BF16).requires_grad_(), normal(8, seed=1).abs()
    expected = function(x.float(), vector)
    seed = normal(*expected.shape, seed=2)
    y, v, g = x.detach().cuda().requires_grad_(), vector.cuda(), seed.cuda()
    run = Call.run
    for step in range(41):
        if step == 40:  # It must run as plans.
            monkeypatch.setattr(Call, "run", None)
        launches.clear()
        with flow.autocast("cuda", BF16):
            result = function(y, v)
        (grad,) = flow.autograd.grad(result, y, g)
        assert (result.dtype, grad.dtype, len(launches)) == (F32, BF16, count)
    monkeypatch.setattr(Call, "run", run)
    assert_near(result, expected)
    assert_near(grad, *flow.autograd.grad(expected, x, seed))


@pytest.mark.parametrize("name", WIDENING)
def test_transformations_take_the_steps_of_what_is_fused(thorough, name):
    function, _ = WIDENING[name]

    def transformed(x, vector):
        def widened(x):
            with flow.autocast("cuda", BF16):
                return function(x if x.is_cuda else x.float(), vector)

        result = widened(y := x.detach().requires_grad_())
        seeds = flow.eye(result.numel(), device=x.device).view(-1, *result.shape)
        (jacobian,) = flow.autograd.grad(result, y, seeds, True, is_grads_batched=True)
        (slope,) = flow.autograd.grad(result, y, seeds[1], create_graph=True)
        return jacobian, flow.vmap(widened)(x[None]), *flow.autograd.grad(slope[0, 1], y)

    x, vector = normal(2, 8, dtype=BF16), normal(8, seed=1).abs()
    for pair in zip(transformed(x.cuda(), vector.cuda()), transformed(x, vector), strict=True):
        assert_near(*pair)
