"""The blocked attention kernels."""

import gc
import tracemalloc

import numpy as np
import pytest
import torch

import rillflow as flow
from rillflow._backends.cpu.runtime import allocator, pool
from rillflow.nn import functional as F
from tests.backends.guarded import awkward, check_kernels, normal, seeds
from tests.settings import configured
from tests.table.running import assert_close

ACROSS_BLOCKS = (1, 17, 63, 65, 97, 130, 193, 261)
MASKS = {
    "none": lambda rng, queries, keys: [],
    "boolean": lambda rng, queries, keys: [rng.random((2, 1, queries, keys)) < 0.3],
    "padding": lambda rng, queries, keys: [rng.random((2, 1, 1, keys)) < 0.7],
    "float": lambda rng, queries, keys: [normal(rng, 1, 2, queries, keys)],
}


def operands(rng, queries, keys, features, value_features):
    sizes = (queries, features), (keys, features), (keys, value_features)
    return [normal(rng, 2, 2, *size) for size in sizes]


@seeds(6)
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("causal", [False, True])
def test_awkward_sizes_and_layouts(rng, mask, causal):
    (queries, keys), features = rng.choice(ACROSS_BLOCKS, 2).tolist(), awkward(rng)
    arrays = operands(rng, queries, keys, features, features if causal else awkward(rng))
    check_kernels(
        lambda *tensors: F.scaled_dot_product_attention(*tensors, is_causal=causal),
        *arrays,
        *MASKS[mask](rng, queries, keys),
        order=[(0, 1, 2, 3), (0, 2, 1, 3), (3, 0, 1, 2)][rng.integers(3)],
    )


@seeds(6)
@pytest.mark.parametrize("mask", MASKS)
def test_a_few_queries(rng, mask):
    queries, keys, features = awkward(rng, most=3), rng.choice(ACROSS_BLOCKS), awkward(rng)
    causal = rng.random() < 0.3
    check_kernels(
        lambda *tensors: F.scaled_dot_product_attention(*tensors, is_causal=causal),
        *operands(rng, queries, keys, features, features if causal else awkward(rng)),
        *MASKS[mask](rng, queries, keys),
        order=[(0, 1, 2, 3), (0, 2, 1, 3)][rng.integers(2)],
    )


@pytest.mark.parametrize("spare", [256, 255])
def test_one_query_with_as_many_keys_as_the_scratch_area_holds(rng, spare):
    k, v = normal(rng, 2, pool.SCRATCH_FLOATS - spare, 2)
    check_kernels(F.scaled_dot_product_attention, normal(rng, 1, 2), k, v, grads=False)


@seeds(4)
@pytest.mark.parametrize("causal", [False, True])
def test_dropout_drops_the_same_weights_in_every_kernel(rng, causal):
    (queries, keys), features = rng.choice(ACROSS_BLOCKS, 2).tolist(), awkward(rng)
    check_kernels(
        lambda *x: F.scaled_dot_product_attention(*x, dropout_p=0.3, is_causal=causal),
        *operands(rng, queries, keys, features, features),
    )


@pytest.mark.parametrize(("features", "value_features"), [(128, 128), (256, 256), (3, 256)])
def test_the_widest_heads_fit_in_the_scratch_area(features, value_features):
    arrays = operands(np.random.default_rng(0), 70, 100, features, value_features)
    check_kernels(F.scaled_dot_product_attention, *arrays)


def attention_and_gradients(framework, arrays, dtype, **options):
    tensors = [framework.tensor(x, dtype=dtype, requires_grad=True) for x in arrays]
    result = framework.nn.functional.scaled_dot_product_attention(*tensors, **options)
    return [x.float() for x in (result, *framework.autograd.grad(result.square().sum(), tensors))]


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(
    ("features", "mask_shape", "causal"),
    [(8, None, True), (8, (300, 270), False), (8, (2, 1, 1, 270), False), (260, None, False)],
)
def test_many_blocks_agree_with_pytorch(jit, features, mask_shape, causal):
    rng = np.random.default_rng(0)
    arrays = operands(rng, 300, 270, features, features)
    arrays += [normal(rng, *mask_shape)] if mask_shape else []
    with configured(jit=jit):
        ours = attention_and_gradients(flow, arrays, flow.float32, is_causal=causal)
    assert_close(ours, attention_and_gradients(torch, arrays, torch.float64, is_causal=causal))


@pytest.mark.parametrize("jit", [False, True])
def test_a_row_of_the_lowest_float_gets_the_gradient_of_even_weights(jit):
    """Padding is often masked so. A log-sum-exp in one float would make every weight 1."""
    q, k, v = (flow.randn(5, 4, requires_grad=True) for _ in range(3))
    mask = flow.full((5, 5), flow.finfo(flow.float32).min)
    with configured(jit=jit, tune_small=True):
        F.scaled_dot_product_attention(q, k, v, mask).sum().backward()
    assert_close(v.grad, flow.ones(5, 4))


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("p", [0.0, 0.1])
@pytest.mark.slow
def test_memory_is_linear_in_length(jit, p):
    def peak_bytes(length):
        shapes = *[(1, 1, length, 4)] * 3, (1, length)
        tensors = [flow.randn(shape, requires_grad=True) for shape in shapes]
        gc.collect()
        allocator.release_idle()
        tracemalloc.start()
        try:
            F.scaled_dot_product_attention(*tensors, p, True).sum().backward()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    with configured(jit=jit):
        peak_bytes(1024)  # Compiling takes memory too.
        short, long = peak_bytes(1024), peak_bytes(4096)
    assert long < 8 * short  # Linear growth is a factor of 4, and quadratic growth one of 16.
    assert long < 4096 * 4096 * 4 / 2  # Half of one matrix of scores.
