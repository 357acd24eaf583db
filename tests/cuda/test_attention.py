"""Attention on a GPU, by cuDNN and by products, against the CPU's float64."""

import collections
import contextlib
import math

import pytest

import rillflow as flow
import rillflow.nn.functional as F
from rillflow._backends.cuda.kernels import attention, fused_attention
from rillflow.nn.attention import SDPBackend, sdpa_kernel
from tests.cuda.test_convolution import error, passes
from tests.settings import configured

attend = F.scaled_dot_product_attention
ERRORS = {flow.float64: 1e-12, flow.float32: 1e-5, flow.float16: 2e-3, flow.bfloat16: 1.5e-2}


@pytest.fixture(autouse=True)
def no_lengths_seen(monkeypatch):
    monkeypatch.setattr(fused_attention, "lengths_seen", collections.defaultdict(list))


@pytest.fixture
def real(request):
    return request.config.option.cuda


@pytest.fixture
def thorough(real, full):
    if not (real or full):
        pytest.skip("for a real GPU, or --full")


def operands(batch, queries, keys, features, dtype, value_features=None, key_batch=None):
    shapes = [(*batch, queries, features)]
    shapes += [(*(key_batch or batch), keys, n) for n in (features, value_features or features)]
    return [flow.randn(shape).to(dtype) for shape in shapes]


def check(inputs, mask=None, exact_mask=None, **options):
    """Both sides start from one seed."""
    dtype, exact_mask = inputs[0].dtype, mask if exact_mask is None else exact_mask
    g = flow.randn(*inputs[0].shape[:-1], inputs[2].shape[-1]).to(dtype)
    wide = exact_mask.double() if mask is not None and mask.is_floating_point() else mask
    flow.manual_seed(1)
    exact = passes(attend, [x.double() for x in inputs], g.double(), attn_mask=wide, **options)
    flow.manual_seed(1)
    mask = None if mask is None else mask.cuda()
    actual = passes(attend, [x.cuda() for x in inputs], g.cuda(), attn_mask=mask, **options)
    found = [*map(error, actual, exact)]
    assert all(x < ERRORS[dtype] for x in found) and all(x.dtype is dtype for x in actual), found
    return actual


def hiding(shape):
    """A boolean mask under which the fourth query sees nothing, if it has a row for each."""
    mask = flow.rand(shape) > 0.4
    mask[..., 3:4, :] = False
    return mask


FUSED = {  # The batch, the lengths and the features, for the fakes and for a GPU; then options.
    "causal": ([(2, 2), 128, 128, 8], [(2, 4), 512, 512, 64], {"is_causal": True}),
    "partial tiles": ([(2, 3), 19, 19, 16], [(2, 3), 197, 197, 64], {"scale": 0.2}),
    "more keys": ([(3,), 17, 40, 8], [(3,), 100, 333, 40], {"is_causal": True}),
    "more queries": ([(), 40, 17, 8], [(), 300, 77, 128], {"is_causal": True}),
}


@pytest.mark.parametrize("name", FUSED)
def test_fused(cudnn_runs, real, name):
    dtype = flow.bfloat16 if name == "causal" else flow.float16
    check(operands(*FUSED[name][real], dtype), **FUSED[name][2])
    assert len(cudnn_runs) == 2


def test_grouped_heads(cudnn_runs, real):
    inputs = operands((2, 6), *[(24, 24, 8), (256, 256, 64)][real], flow.bfloat16, None, (2, 2))
    check(inputs, is_causal=True, enable_gqa=True)
    assert len(cudnn_runs) == 2


@pytest.mark.parametrize(
    ("batch", "length", "causal"), [((2, 1), 192, False), ((1, 2), 192, True), ((2, 2), 21, False)]
)
def test_a_fused_query_that_sees_no_key_gives_zeros(cudnn_runs, real, batch, length, causal):
    length = length if real else min(length, 24)
    inputs = operands((2, 2), length, length, 64 if real else 8, flow.float16)
    result, q_grad, *_ = check(inputs, hiding((*batch, length, length)), is_causal=causal)
    assert not result[:, :, 3].any() and not q_grad[:, :, 3].any() and len(cudnn_runs) == 2


def test_a_fused_row_keeps_its_digits_under_a_huge_mask(cudnn_runs):
    near = flow.randn(2, 1, 32, 32).masked_fill(flow.rand(32, 32) > 0.7, -math.inf).bfloat16()
    near[:, :, 5] = 0
    near[:, :, 6, :16], near[:, :, 6, 16:] = flow.finfo(flow.bfloat16).min, 0
    far = near.clone()
    far[:, :, 5] = flow.finfo(flow.bfloat16).min
    check(operands((2, 2), 32, 32, 16, flow.bfloat16), far, near)
    assert len(cudnn_runs) == 2


def test_heads_of_one_projection_are_not_copied(launches, cudnn_runs):
    def block(projection):
        q, k, v = (x.view(2, 128, 2, 16).transpose(1, 2) for x in projection.split(32, 2))
        return attend(q, k, v, is_causal=True).transpose(1, 2).view(2, 128, 32)

    x, g = flow.randn(2, 128, 96).half(), flow.randn(2, 128, 32).half()
    on_gpu = x.cuda().requires_grad_()
    result = block(on_gpu)
    assert len(launches) == len(cudnn_runs) == 1 and not result._storage.is_private
    result.backward(g.cuda())
    exact = passes(block, [x.double()], g.double())
    assert max(map(error, (result, on_gpu.grad), exact)) < ERRORS[flow.float16]


def test_changing_lengths_share_plans(cudnn_runs, monkeypatch):
    monkeypatch.setattr(fused_attention, "_EXACT_LENGTHS", 1)
    for length in 20, 21, 33, 70, 20:
        check(operands((2, 2), length, length, 16, flow.float16), is_causal=True)
    assert len(cudnn_runs) == 10 and len(set(cudnn_runs)) == 4


def dropped_weights(q, k, p, length):
    """With the identity as values, the result is the weights, and the values' gradient follows."""
    values = flow.eye(length, dtype=q.dtype, device="cuda").expand_as(k).contiguous()
    g = flow.randn_like(q)
    return values, g, passes(attend, (q, k, values), g, dropout_p=p)


@pytest.mark.parametrize("length", [24, 128])
def test_fused_dropout_has_one_mask_in_both_passes(cudnn_runs, length):
    q, k, _ = (x.cuda() / 2 for x in operands((2, 2), length, length, length, flow.float16))
    flow.manual_seed(3)
    values, g, actual = dropped_weights(q, k, 0.25, length)
    kept = (actual[0] != 0).cpu()
    assert abs(kept.double().mean() - 0.75) < 0.04 and not flow.equal(kept[0, 0], kept[1, 1])

    def exactly(q, k, v):
        return ((q @ k.mT * length**-0.5).softmax(-1) * kept / 0.75) @ v

    exact = passes(exactly, [x.cpu().double() for x in (q, k, values)], g.cpu().double())
    assert max(map(error, actual, exact)) < ERRORS[flow.float16] and len(cudnn_runs) == 2
    assert not flow.equal(dropped_weights(q, k, 0.25, length)[2][0], actual[0])
    flow.manual_seed(3)
    assert flow.equal(dropped_weights(q, k, 0.25, length)[2][0], actual[0])


@pytest.mark.usefixtures("thorough", "gpu")
def test_a_graph_draws_new_masks_for_fused_dropout():
    q, k, _ = (x.cuda() / 2 for x in operands((2, 2), 24, 24, 24, flow.float16))
    values = flow.eye(24, dtype=flow.float16, device="cuda").expand_as(k).contiguous()
    graph = flow.nn.Graph.trace(lambda q, k, v: attend(q, k, v, dropout_p=0.25))
    masks = [(graph(q, k, values) != 0).cpu() for _ in range(6)]
    assert len({x.numpy().tobytes() for x in masks}) == 6
    assert all(abs(x.double().mean() - 0.75) < 0.05 for x in masks)


def test_dropout_that_cudnn_cannot_differentiate_is_not_fused(cudnn_runs, real):
    if real:
        pytest.skip("which widths those are depends on the GPU")
    check(operands((2,), 16, 16, 136, flow.float16), dropout_p=0.5)
    assert not cudnn_runs
    check(operands((2,), 16, 16, 136, flow.float16))
    assert len(cudnn_runs) == 1


@pytest.mark.usefixtures("thorough", "gpu")
def test_what_needs_dropouts_mask_gets_it_or_is_refused():
    def penalty(q, k, v):
        flow.manual_seed(0)
        q = q.detach().requires_grad_()
        (grad,) = flow.autograd.grad(attend(q, k, v, dropout_p=0.25).sum(), q, create_graph=True)
        return flow.autograd.grad(grad.square().sum(), q)[0]

    def bias_grad(*inputs):
        flow.manual_seed(0)
        bias = inputs[0].new_zeros(24, 24, requires_grad=True)
        return flow.autograd.grad(attend(*inputs, bias, 0.25).square().sum(), bias)[0]

    def tangent(q, k, v):
        flow.manual_seed(0)
        return flow.func.jvp(lambda q: attend(q, k, v, dropout_p=0.25), (q,), (k,))[1]

    inputs = operands((2, 2), 24, 24, 24, flow.float16)
    on_gpu, wide = [x.cuda() for x in inputs], [x.double() for x in inputs]
    with pytest.raises(RuntimeError, match="under sdpa_kernel"):
        penalty(*on_gpu)
    with sdpa_kernel(SDPBackend.MATH):
        assert error(penalty(*on_gpu), penalty(*wide)) < 5e-3
    assert all(error(f(*on_gpu), f(*wide)) < 5e-3 for f in (bias_grad, tangent))


def test_the_switches_reach_planned_calls(cudnn_runs):
    inputs = [x.cuda() for x in operands((2, 2), 24, 24, 24, flow.float16)]
    for context, is_fused in [
        (contextlib.nullcontext(), True),
        (sdpa_kernel(SDPBackend.MATH), False),
        (sdpa_kernel([SDPBackend.FLASH_ATTENTION]), True),
        (flow.backends.cudnn.flags(enabled=False), False),
    ]:
        cudnn_runs.clear()
        with context:
            for _ in range(7):
                attend(*inputs)
        assert len(cudnn_runs) == 7 * is_fused


def test_deterministic_gradients_repeat(cudnn_runs, real):
    inputs = [x.cuda() for x in operands((2, 2), *[(24, 24, 8), (512, 512, 64)][real], flow.half)]
    with configured(deterministic=True):
        first, second = (passes(attend, inputs, inputs[0]) for _ in range(2))
    assert all(map(flow.equal, first, second)) and len(cudnn_runs) == 4


@pytest.mark.parametrize("dtype", [flow.float32, flow.float64, flow.bfloat16], ids=str)
@pytest.mark.parametrize("in_blocks", [False, True])
def test_products(request, launches, cudnn_runs, real, monkeypatch, dtype, in_blocks):
    if dtype is not flow.float32:
        request.getfixturevalue("thorough")
    queries, keys = (301, 517) if real else (11, 13)
    if in_blocks:
        monkeypatch.setattr(attention, "SCORE_BYTES", 16 * keys * (queries // 2))
    inputs = operands((2, 2), queries, keys, 5, dtype)
    check(inputs, hiding((2, 1, queries, keys)), is_causal=True, dropout_p=0.3)
    assert (launches.count("attention_weights") > 2) == in_blocks and not cudnn_runs


@pytest.mark.usefixtures("thorough", "gpu")
@pytest.mark.parametrize("keys", [300, 2100])
def test_products_with_long_rows_and_a_shared_mask(keys):
    check(operands((2,), 5, keys, 3, flow.float32, 7), flow.randn(2, 1, keys))


@pytest.mark.parametrize(
    ("dtype", "queries", "keys", "features", "options"),
    [
        (flow.bfloat16, 1, 300, 128, {}),
        (flow.float16, 4, 37, 40, {"mask": True}),
        (flow.float32, 3, 9, 4, {"is_causal": True}),
    ],
)
def test_a_few_queries_take_one_launch(request, launches, dtype, queries, keys, features, options):
    if dtype is not flow.float16:
        request.getfixturevalue("thorough")
    inputs = operands((1, 4), queries, keys, features, dtype, None, (1, 2))
    options = {"mask": hiding((queries, keys))} if "mask" in options else options
    check(inputs, enable_gqa=True, **options)
    assert launches[0] == "attend_one_query"
    launches.clear()
    attend(*(x.cuda() for x in inputs), enable_gqa=True)
    assert launches == ["attend_one_query"]
