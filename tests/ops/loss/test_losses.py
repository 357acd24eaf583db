"""What the sample table cannot say about losses and distances."""

import math

import numpy as np
import pytest
import torch

import rillflow as flow
from rillflow.nn import functional as F
from tests.table.running import assert_close

TARGETS, INPUT_LENGTHS, TARGET_LENGTHS = [[1, 1, 2], [3, 2, 0], [2, 2, 2]], (6, 4, 4), (3, 2, 3)


def ctc(framework, log_probs, **options):
    arguments = framework.tensor(TARGETS), INPUT_LENGTHS, TARGET_LENGTHS
    return framework.nn.functional.ctc_loss(log_probs, *arguments, zero_infinity=True, **options)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_ctc_gradients_for_log_probabilities_and_for_logits(rng, reduction):
    values = rng.normal(size=(6, 3, 4))

    def gradients(framework):
        logits = framework.tensor(values, requires_grad=True)
        log_probs = logits.log_softmax(2)
        loss = ctc(framework, log_probs, reduction=reduction)
        return framework.autograd.grad(loss, [log_probs, logits])

    assert_close(gradients(flow), gradients(torch))


def test_ctc_has_second_derivatives(rng):
    values, direction = rng.normal(size=(2, 6, 3, 4))

    def gradient(shift):
        logits = flow.tensor(values + shift * direction, requires_grad=True)
        loss = ctc(flow, logits.log_softmax(2))
        return logits, flow.autograd.grad(loss, logits, create_graph=True)[0]

    exact = flow.autograd.grad(*reversed(gradient(0)), flow.tensor(direction))[0]
    assert_close(exact, (gradient(1e-6)[1] - gradient(-1e-6)[1]) / 2e-6, tolerance=1e-6)


def test_ctc_takes_classes_that_are_ruled_out(rng):
    values = rng.normal(size=(6, 3, 4))
    values[0, :, 2] = values[3, 1, 1] = -math.inf
    logits = flow.tensor(values, requires_grad=True)
    loss = ctc(flow, logits.log_softmax(2))
    assert_close(loss, ctc(torch, torch.tensor(values).log_softmax(2)))
    assert flow.autograd.grad(loss, logits)[0].isfinite().all()


def test_ctc_refuses_a_target_that_is_no_class():
    with pytest.raises(IndexError, match=r"ctc_loss: .* from 0 to 2, got 3"):
        ctc(flow, flow.zeros(6, 3, 3))


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_ignored_rows_get_no_gradient(smoothing):
    def gradient(framework):
        logits = framework.arange(6.0).view(2, 3).requires_grad_()
        labels = framework.tensor([-100, -100])
        loss = framework.nn.functional.cross_entropy(logits, labels, label_smoothing=smoothing)
        return loss, framework.autograd.grad(loss, logits)

    assert_close(gradient(flow), gradient(torch))


@pytest.mark.parametrize("p", [1.0, 2.0, 3.0, math.inf])
@pytest.mark.parametrize("rows", [3, 30])
def test_a_distance_of_zero_has_a_gradient_of_zero(p, rows):
    x = flow.ones(rows, 2, requires_grad=True)
    (flow.cdist(x, x, p).sum() + F.pdist(x, p).sum()).backward()
    assert not x.grad.any()


def test_distances_in_several_blocks(rng):
    values = rng.normal(size=(2, 80, 50))

    def distances(framework):
        x = framework.tensor(values, requires_grad=True)
        table = framework.cdist(x[0], x[1], 3.0)
        return table, framework.autograd.grad(table.square().sum(), x)

    assert_close(distances(flow), distances(torch))


def test_half_precision_means_do_not_overflow():
    x = flow.full((1000,), 100.0, dtype=flow.float16)
    np.testing.assert_equal(F.mse_loss(x, flow.zeros_like(x)).item(), 10000)


def test_broadcasting_a_target_warns_at_the_callers_line():
    with pytest.warns(UserWarning, match="broadcasts") as caught:
        F.mse_loss(flow.zeros(3, 1), flow.zeros(3))
    assert caught[0].filename == __file__


def test_adaptive_softmax_scores_and_predicts(rng):
    rows = rng.normal(size=(20, 8)) * 3
    ours, theirs = (
        f.nn.AdaptiveLogSoftmaxWithLoss(8, 7, [2, 4], 2.0).double() for f in (flow, torch)
    )
    ours.load_state_dict({k: flow.tensor(x.numpy()) for k, x in theirs.state_dict().items()})
    results = [
        (layer.log_prob(x), layer.predict(x))
        for layer, x in [(ours, flow.tensor(rows)), (theirs, torch.tensor(rows))]
    ]
    assert_close(*results)
    assert results[0][1].min() < 2 <= results[0][1].max()


@pytest.mark.parametrize(
    "options",
    [
        {"batch_chunk_size": 0},
        {"chunking_method": "aspect_ratio:0"},
        {"acc_policy": "x"},
        {"acc_dtype": 3},
    ],
    ids=str,
)
def test_options_of_linear_cross_entropy_are_checked(options):
    for framework in torch, flow:
        with pytest.raises(ValueError, match=next(iter(options))):
            framework.nn.LinearCrossEntropyOptions(**options)


def test_options_of_linear_cross_entropy_change_no_value():
    def loss(fw):
        options = fw.nn.LinearCrossEntropyOptions(batch_chunk_size=2, acc_dtype=fw.float32)
        x, weight = fw.arange(6.0).view(3, 2).sin(), fw.arange(8.0).view(4, 2).cos()
        return fw.nn.functional.linear_cross_entropy(
            x, weight, fw.tensor([3, 0, 1]), options=options
        )

    assert_close(loss(flow), loss(torch))
