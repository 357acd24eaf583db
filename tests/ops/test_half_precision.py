"""Half precision reaches the primitives, which compute in float32 and round once."""

import numpy as np
import pytest

import rillflow as flow
from rillflow.nn import functional as F
from tests.ops.test_signatures import recording
from tests.settings import configured

IMAGES, FILTERS, ROWS, HEADS = (2, 4, 5, 5), (4, 4, 3, 3), (2, 3, 8), (2, 2, 5, 8)
LABELS = [2, 0, 2]


def grouped_attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


CASES = {  # The primitive, an operator that comes down to it, and its operands' shapes.
    "matmul": ("matmul", flow.matmul, ROWS, (2, 8, 3)),
    "tall matmul": ("linear", flow.matmul, ROWS, (8, 3)),
    "einsum": ("matmul", lambda a, b: flow.einsum("bik,bjk->bij", a, b), ROWS, ROWS),
    "linear": ("linear", F.linear, ROWS, (5, 8), (5,)),
    "addmm": ("linear", flow.addmm, (5,), (3, 8), (8, 5)),
    "conv": ("conv", F.conv2d, IMAGES, FILTERS),
    "biased conv": ("biased_conv", F.conv2d, IMAGES, FILTERS, (4,)),
    "transposed": ("biased_conv_input_grad", F.conv_transpose2d, IMAGES, FILTERS, (4,)),
    "attention": ("attention", F.scaled_dot_product_attention, HEADS, HEADS, HEADS, (5, 5)),
    "grouped attention": ("attention", grouped_attention, HEADS, *[(2, 1, 5, 8)] * 2),
    "softmax": ("softmax", lambda x: x.softmax(-1), ROWS),
    "sum": ("sum", lambda x: x.sum(1), ROWS),
    "mean": ("mean", lambda x: x.mean(1), ROWS),
    "cumsum": ("cumsum", lambda x: x.cumsum(1), ROWS),
    "max_pool": ("max_pool", lambda x: F.max_pool2d(x, 3, 1), IMAGES),
    "adaptive_avg_pool": ("resample", lambda x: F.adaptive_avg_pool2d(x, 2), IMAGES),
    "interpolate": ("resample", lambda x: F.interpolate(x, 7, mode="bilinear"), IMAGES),
    "layer_norm": ("row_norm", lambda x, *affine: F.layer_norm(x, [8], *affine), ROWS, (8,), (8,)),
    "rms_norm": ("row_norm", lambda x, weight: F.rms_norm(x, [8], weight), ROWS, (8,)),
    "group_norm": ("group_norm", lambda x, *v: F.group_norm(x, 2, *v), IMAGES, (4,), (4,)),
    "batch_norm": (
        "batch_norm", lambda x, *v: F.batch_norm(x, None, None, *v, True), IMAGES, (4,), (4,)
    ),
    "embedding": ("embedding", lambda weight: F.embedding(flow.tensor(LABELS), weight), (3, 8)),
    "nll": ("nll", lambda x: F.nll_loss(x, flow.tensor(LABELS)), (3, 8)),
}  # fmt: skip
ROUNDED_TWICE = {"softmax", "grouped attention"}
"""Gradients that start from a rounded result, or add up those of several heads."""

each_case = pytest.mark.parametrize("case", CASES)
each_dtype = pytest.mark.parametrize("dtype", [flow.float16, flow.bfloat16], ids=str)


def normal(shape, dtype, seed):
    return flow.tensor(np.random.default_rng(seed).standard_normal(shape)).to(dtype)


def result_and_grads(function, shapes, dtype, computing):
    """On values that `dtype` can hold."""
    operands = [normal(x, dtype, i).to(computing).requires_grad_() for i, x in enumerate(shapes)]
    result = function(*operands)
    return result, *flow.autograd.grad(
        result, operands, normal(result.shape, dtype, 9).to(computing)
    )


def assert_rounded_once(actual, exact, dtype):
    assert actual.dtype is dtype
    actual, exact = (x.detach().double().numpy() for x in (actual, exact))
    np.testing.assert_allclose(actual, exact, 0.501 * flow.finfo(dtype).eps, 1e-5)


@each_case
@each_dtype
def test_an_operator_hands_half_precision_to_its_primitives(case, dtype):
    name, function, *shapes = CASES[case]
    operands = [normal(shape, dtype, 0).requires_grad_() for shape in shapes[:3]]
    with recording() as forward:
        result = function(*operands)
    grad = flow.ones_like(result)
    with recording() as backward:
        result.backward(grad)
    assert [given[0].dtype for primitive, given, _ in forward if primitive.name == name] == [dtype]
    upcasts = [x for x, _, attrs in forward + backward if attrs.get("dtype") is flow.float32]
    assert len(upcasts) == (name == "attention")  # It keeps its result in float32.


@each_case
@pytest.mark.parametrize(
    ("dtype", "tuned"), [(flow.float16, False), (flow.bfloat16, True)], ids=["array", "tuned"]
)
def test_results_and_gradients_are_rounded_once(case, dtype, tuned):
    _, function, *shapes = CASES[case]
    with configured(jit=False):
        exact = result_and_grads(function, shapes, dtype, flow.float64)
    with configured(jit=tuned, tune_small=tuned):
        result, *grads = result_and_grads(function, shapes, dtype, dtype)
    assert_rounded_once(result, exact[0], dtype)
    for grad, expected in zip(grads, exact[1:], strict=True):
        if case in ROUNDED_TWICE:
            assert (grad - expected).abs().max() < 2 * flow.finfo(dtype).eps * expected.abs().max()
        else:
            assert_rounded_once(grad, expected, dtype)


@each_dtype
def test_a_graph_rounds_where_eager_mode_does(dtype):
    model = flow.nn.Sequential(
        flow.nn.Conv2d(4, 4, 3, bias=False),
        flow.nn.BatchNorm2d(4),
        flow.nn.Conv2d(4, 4, 1),
        flow.nn.GroupNorm(2, 4),
        flow.nn.Linear(3, 2),
    ).to(dtype)
    x = normal(IMAGES, dtype, 0)
    model(x)
    with flow.no_grad():
        expected, actual = model.eval()(x), flow.compile(model)(x)
    assert actual.dtype is dtype
    assert (actual - expected).abs().max() <= flow.finfo(dtype).eps * expected.abs().max()
