import itertools

import numpy as np
import torch

from tests.table import T, call, given, layer, op, refused


def log_probabilities(*shape):
    return T(*shape, make=lambda x: x - np.log(np.exp(x).sum(-1, keepdims=True)))


X, ROWS = log_probabilities(5, 2, 4), given([[1, 1, 2], [3, 2, 0]])
DIFFERS = {
    "non-finite": "a log-probability of +inf gives -inf, not NaN",
    "derivatives": "they hold only through log_softmax; see tests/ops/loss/test_losses.py",
}

op(
    "F.ctc_loss",
    call(X, ROWS, (5, 4), (3, 2)),
    call(X, given([1, 0, 2]), given([5, 3]), given([3, 0]), 3, "none"),
    call(X, ROWS, (3, 4), (3, 2), reduction="sum", zero_infinity=True),
    call(X.but(grad=False), ROWS, (3, 0), (3, 0), reduction="none"),
    call(log_probabilities(4, 3), given([2, 1]), given(4), given(2), reduction="none"),
    refused("input_lengths must be at most 5", X, ROWS, (6, 4), (3, 2)),
    refused("target_lengths must be at most 3", X, ROWS, (5, 4), (4, 2)),
    refused("one for each of 2 sequences", X, ROWS, (5,), (3, 2)),
    refused("blank must be a class from 0 to 3", X, ROWS, (5, 4), (3, 2), 4),
    reads_values=True,
    differs=DIFFERS,
)
layer(
    "CTCLoss",
    call().on(X, ROWS, (5, 4), (3, 2)),
    call(3, "none", True).on(X, given([1, 1, 2, 0]), (3, 4), (3, 1)),
    differs=DIFFERS,
)


def greedy(log_probs, input_lengths, merge_repeated=True):
    if not log_probs.is_floating_point() or input_lengths.max() > len(log_probs):
        raise RuntimeError("it takes log-probabilities")
    steps, batch, classes = log_probs.shape
    scores, paths = log_probs.detach().max(2)
    decoded, costs = paths.new_zeros(batch, steps), scores.new_zeros(batch, 1)
    for i, length in enumerate(input_lengths):
        path = paths[:length, i].tolist()
        path = [label for label, _ in itertools.groupby(path)] if merge_repeated else path
        labels = [label for label in path if label != classes - 1]
        decoded[i, : len(labels)], costs[i] = torch.tensor(labels), -scores[:length, i].sum()
    return decoded, costs


op(
    "F.ctc_greedy_decoder",
    call(T(7, 3, 3), given([7, 0, 5])),
    call(T(7, 3, 3), given([7, 2, 5], "int32"), False),
    refused("input_lengths must be from 0 to 7, got 8", T(7, 2, 3), given([7, 8])),
    reference=greedy,
)
