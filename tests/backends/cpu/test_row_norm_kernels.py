"""The tuned layer, RMS and group norms."""

import numpy as np
import pytest
import torch

import rillflow as flow
from rillflow.nn import functional as F
from tests.backends.guarded import awkward, check_kernels, normal, seeds
from tests.settings import configured
from tests.table.running import assert_close

CHANNELS_LAST = (0, 2, 3, 1)


@seeds(8)
def test_layer_and_rms_norm(rng):
    *batch, length = awkward(rng, 3)

    def norms(x, weight, bias):
        full = F.layer_norm(x, [length], weight, bias, 0.1), F.rms_norm(x, [length], weight, 0.1)
        return *full, F.layer_norm(x, x.shape[1:], eps=0.1)

    arrays = normal(rng, *batch, length), normal(rng, length), normal(rng, length)
    check_kernels(norms, *arrays, order=rng.permutation(3).tolist())


@seeds(1)
def test_layer_norm_on_interleaved_vectors(rng):
    arrays = normal(rng, 3, 512), normal(rng, 512), normal(rng, 512)
    check_kernels(lambda x, weight, bias: F.layer_norm(x, [512], weight, bias), *arrays)


@seeds(8)
@pytest.mark.parametrize("order", [None, CHANNELS_LAST])
def test_group_norm(rng, order):
    (groups, members, height), width = awkward(rng, 3, most=9), awkward(rng)
    x = normal(rng, 2, groups * members, height, width)

    def norms(x, weight, bias):
        return F.group_norm(x, groups, weight, bias, 0.1), F.group_norm(x, members, eps=0.1)

    check_kernels(norms, x, normal(rng, x.shape[1]), normal(rng, x.shape[1]), order=order)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(
    "norm",
    [lambda F, x, w: F.layer_norm(x, [40], w), lambda F, x, w: F.group_norm(x, 4, w)],
    ids=["layer", "group"],
)
def test_a_large_mean_costs_no_precision(norm, jit):
    rng = np.random.default_rng(0)
    x, weight, g = normal(rng, 3, 40, 40) + 30000, normal(rng, 40), normal(rng, 3, 40, 40)

    def results(framework, dtype):
        *inputs, seed = (framework.tensor(a, dtype=dtype).requires_grad_() for a in (x, weight, g))
        y = norm(framework.nn.functional, *inputs)
        return [value.float() for value in (y, *framework.autograd.grad(y, inputs, seed))]

    with configured(jit=jit, tune_small=True):
        assert_close(results(flow, flow.float32), results(torch, torch.float64))


def test_group_norm_leaves_a_convolution_s_result_channels_last():
    with configured(jit=True, tune_small=True, private_layout=True):
        x = F.conv2d(flow.randn(2, 3, 6, 6), flow.randn(16, 3, 3, 3)).requires_grad_()
        y = F.group_norm(x, 4)
        (grad,) = flow.autograd.grad(y, x, flow.randn(y.shape))
    assert [tensor._array().strides[1] for tensor in (x, y, grad)] == [x.itemsize] * 3
