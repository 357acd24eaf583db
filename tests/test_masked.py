"""What `masked` does where PyTorch is no oracle."""

import pytest

import rillflow as flow

MASK = [True, False, True]


def test_a_norm_of_negative_order_ignores_what_is_not_chosen():
    x = flow.tensor([2.0, 9.0, 2.0], requires_grad=True)
    length = flow.masked.norm(x, -1, mask=flow.tensor(MASK))
    length.backward()
    assert (length.item(), x.grad.tolist()) == (1, [0.25, 0, 0.25])


def test_the_median_honours_dtype():
    x, mask = flow.tensor([1.5, 0.0, 3.0]), flow.tensor(MASK)
    assert flow.masked.median(x, dtype=flow.float64, mask=mask).dtype is flow.float64


def test_no_integers_have_no_median():
    with pytest.raises(RuntimeError, match="needs an element, got 0"):
        flow.masked.median(flow.tensor([1, 2]), mask=flow.tensor(False))


def test_a_sparse_input_or_mask_is_made_dense():
    table = flow.nn.Embedding(3, 1, sparse=True)
    table(flow.tensor([2, 0, 2])).sum().backward()
    counts = table.weight.grad
    assert flow.masked.mean(counts).item() == 1
    assert flow.masked.mean(counts, mask=counts).item() == 1.5


def test_derivatives_of_logaddexp():
    def function(a, b):
        return flow.masked.logaddexp(a, b, input_mask=flow.tensor(MASK))

    pair = [flow.randn(3, dtype=flow.float64, requires_grad=True) for _ in range(2)]
    assert flow.autograd.gradcheck(function, pair) and flow.autograd.gradgradcheck(function, pair)
