"""What the table cannot say of `scaled_dot_product_attention`."""

import pytest

import rillflow as flow
from rillflow.nn import functional as F
from tests.settings import configured
from tests.table.running import assert_close


def test_dropout_zeroes_weights_and_scales_the_rest():
    x = flow.zeros(50, 20, 4)
    weights = F.scaled_dot_product_attention(x, x, flow.eye(20), dropout_p=0.25)
    kept = weights[weights != 0]
    assert kept.numel() / weights.numel() == pytest.approx(0.75, abs=0.02)
    assert_close(kept, flow.full(kept.shape, 1 / 20 / 0.75))


def test_dropped_weights_are_independent():
    x = flow.zeros(4, 256, 1)
    kept = F.scaled_dot_product_attention(x, x, flow.eye(256), dropout_p=0.5) != 0
    signs = (2.0 * kept - 1).view(1024, 256)
    for vectors in signs, signs.T:  # A correlation has a deviation of one over this root.
        deviations = (vectors @ vectors.T).triu(1) / vectors.shape[1] ** 0.5
        pairs = len(vectors) * (len(vectors) - 1) / 2
        assert deviations.abs().max() < 6
        assert (deviations.square().sum() / pairs).item() == pytest.approx(1, abs=0.05)


def test_dropout_has_the_derivatives_of_the_weights_that_it_kept():
    shapes = (2, 130, 3), (2, 5, 3), (2, 5, 4), (130, 5)
    q, k, v, mask = inputs = [flow.randn(x, dtype=flow.float64, requires_grad=True) for x in shapes]

    def attend(values):
        flow.manual_seed(1)
        return F.scaled_dot_product_attention(q, k, values, mask, dropout_p=0.4)

    def derivatives(result):
        first = flow.autograd.grad(result.square().sum(), inputs, retain_graph=True)
        recorded = flow.autograd.grad(result.square().sum(), inputs, create_graph=True)
        return result, first, flow.autograd.grad(sum(x.square().sum() for x in recorded), inputs)

    factors = (attend(flow.eye(5).double()) != 0).double() / 0.6
    weights = (q @ k.mT / 3**0.5 + mask).softmax(-1) * factors
    assert_close(derivatives(attend(v)), derivatives(weights @ v), tolerance=1e-9)


def test_queries_broadcast_over_batches_of_keys():
    q, k, v = flow.randn(2, 1, 4, 5), flow.randn(3, 6, 5), flow.randn(2, 1, 1, 6, 2)
    assert_close(F.scaled_dot_product_attention(q, k, v, scale=1), (q @ k.mT).softmax(-1) @ v)


@pytest.mark.parametrize("key_heads", [4, 2])
def test_heads_join_up_again_without_a_copy(key_heads):
    query, key = flow.randn(2, 5, 4, 3).transpose(1, 2), flow.randn(2, key_heads, 6, 3)
    result = F.scaled_dot_product_attention(query, key, key, enable_gqa=True)
    assert result.transpose(1, 2).is_contiguous()


def test_the_result_for_a_plain_batch_may_be_written_to():
    x = flow.randn(2, 5, 3, requires_grad=True)
    (expected,) = flow.autograd.grad(2 * F.scaled_dot_product_attention(x, x, x).sum(), x)
    F.scaled_dot_product_attention(x, x, x).mul_(2).sum().backward()
    assert_close(x.grad, expected)


def test_a_mask_and_causality_combine():
    x, mask = flow.randn(2, 3, 5, 4, requires_grad=True), flow.randn(5, 5, requires_grad=True)
    combined = mask + flow.full((5, 5), -flow.inf).triu(1)

    def with_gradients(result):
        return result, flow.autograd.grad(result.square().sum(), (x, mask))

    assert_close(
        with_gradients(F.scaled_dot_product_attention(x, x, x, mask, is_causal=True)),
        with_gradients(F.scaled_dot_product_attention(x, x, x, combined)),
    )


def test_no_keys_give_zeros():
    result = F.scaled_dot_product_attention(flow.ones(4, 5), flow.ones(0, 5), flow.ones(0, 3))
    assert_close(result, flow.zeros(4, 3))


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("queries", [3, 9])
def test_a_nan_spoils_its_own_query_only(jit, queries):
    query, key = flow.randn(queries, 4), flow.randn(5, 4)
    query[1, 2] = flow.nan
    with configured(jit=jit, tune_small=True):
        result = F.scaled_dot_product_attention(query, key, key)
    assert result.isnan().tolist() == [[i == 1] * 4 for i in range(queries)]
