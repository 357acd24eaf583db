"""`nn.init`. Random initialisers are compared with PyTorch's by distribution."""

import pytest
import torch
from scipy import stats

import rillflow as flow
from tests.scenarios import agrees, refusal

RANDOM = [
    ("uniform_", {"a": -3, "b": 1}),
    ("normal_", {"mean": 2, "std": 0.1}),
    ("trunc_normal_", {}),
    ("trunc_normal_", {"mean": 1, "std": 2, "a": 0, "b": 6}),
    ("trunc_normal_", {"std": 0.02}),
    ("xavier_uniform_", {"gain": 2}),
    ("xavier_normal_", {}),
    ("kaiming_uniform_", {"a": 2}),
    ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "tanh"}),
    ("orthogonal_", {"gain": 3}),
]
every_random = pytest.mark.parametrize(("name", "options"), RANDOM)


@every_random
def test_distributions(name, options):
    ours, theirs = (
        getattr(fw.nn.init, name)(fw.empty(20, 150, 4), **options).flatten().numpy()
        for fw in (flow, torch)
    )
    assert stats.ks_2samp(ours, theirs).pvalue > 1e-3


@every_random
@pytest.mark.parametrize("dtype", [flow.float64, flow.bfloat16])
def test_a_generator_decides_and_nothing_is_recorded(name, options, dtype):
    state, results = flow.get_rng_state(), []
    for _ in range(2):
        weight = flow.nn.Parameter(flow.zeros(3, 4, dtype=dtype).t())
        generator = flow.Generator().manual_seed(1)
        assert getattr(flow.nn.init, name)(weight, **options, generator=generator) is weight
        results.append(weight)
    assert flow.equal(*results) and weight.all() and weight.is_leaf
    assert flow.equal(state, flow.get_rng_state())


@every_random
def test_empty_and_meta_tensors_pass(name, options):
    for tensor in flow.empty(0, 3), flow.empty(3, 0), flow.empty(2, 3, device="meta"):
        assert getattr(flow.nn.init, name)(tensor, **options) is tensor


@agrees
def test_fixed_values(fw):
    init = fw.nn.init
    return (
        [fill(fw.nn.Parameter(fw.empty(2, 3))) for fill in (init.zeros_, init.ones_, init.eye_)],
        init.constant_(fw.empty(2), 0.5),
        [init.dirac_(fw.empty(shape)) for shape in [(3, 2, 4), (2, 3, 3, 2), (1, 1, 2, 3, 1)]],
        init.dirac_(fw.empty(6, 2, 3), groups=2),
    )


@agrees
def test_gains(fw):
    names = "linear", "conv2d", "conv_transpose3d", "sigmoid", "tanh", "relu", "leaky_relu", "selu"
    gain = fw.nn.init.calculate_gain
    return [float(gain(name, slope)) for name in names for slope in (None, 0.2)]


@pytest.mark.parametrize("shape", [(3, 5), (5, 3), (4, 2, 2)])
def test_orthogonal(shape):
    matrix = flow.nn.init.orthogonal_(flow.empty(shape), gain=2).flatten(1)
    assert flow.linalg.svdvals(matrix).tolist() == pytest.approx([2] * min(matrix.shape), rel=1e-5)


def test_sparse_zeroes_a_share_of_each_column():
    zeros = flow.nn.init.sparse_(flow.empty(10, 50), 0.25) == 0
    assert (zeros.sum(0) == 3).all() and zeros.any(1).all()


def test_a_truncation_far_in_the_tail_still_varies():
    x = flow.nn.init.trunc_normal_(flow.empty(2000), a=8, b=9)
    assert x.mean().item() == pytest.approx(stats.truncnorm.mean(8, 9), abs=0.01)


@agrees
def test_refusals(fw):
    init, vector, matrix = fw.nn.init, fw.empty(3), fw.empty(3, 3)
    by_fan = init.xavier_uniform_, init.xavier_normal_, init.kaiming_uniform_, init.kaiming_normal_
    return [
        [refusal(fill, vector) for fill in (*by_fan, init.orthogonal_, init.eye_, init.dirac_)],
        refusal(init.sparse_, vector, 0.5),
        refusal(init.kaiming_normal_, matrix, mode="fan"),
        refusal(init.kaiming_normal_, matrix, nonlinearity="gelu"),
        refusal(init.calculate_gain, "leaky_relu", "steep"),
        refusal(init.dirac_, fw.empty(3, 1, 1), groups=2),
        refusal(init.uniform_, matrix, 1, 0),
        refusal(init.normal_, matrix, std=-1),
    ]
