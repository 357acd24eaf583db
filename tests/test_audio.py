"""torchaudio's compiled operators, against their definitions."""

import itertools

import numpy as np
import pytest
import torch

import rillflow as flow
from rillflow import _audio
from rillflow.mock_torch import enable


def test_feed_back(rng):
    signal, poles = rng.standard_normal((2, 3, 9)), rng.uniform(-0.5, 0.5, (3, 3))
    poles[:, -1], expected = 1, np.zeros((2, 3, 11))
    for t in range(9):
        expected[..., t + 2] = signal[..., t] - (expected[..., t : t + 3] * poles).sum(-1)
    output = flow.zeros(2, 3, 11, dtype=flow.float64)
    _audio.feed_back(flow.tensor(signal), flow.tensor(poles), output)
    np.testing.assert_allclose(output, expected)


def test_overdrive(rng):
    clean, distorted = rng.standard_normal((2, 3, 9))
    last_in, last_out = rng.standard_normal((2, 3))
    arguments = [flow.tensor(x) for x in (clean, distorted, last_in, last_out, clean * 0)]
    found = _audio.overdrive(*arguments)
    for t in range(9):
        last_out, last_in = distorted[:, t] - last_in + 0.995 * last_out, distorted[:, t]
        np.testing.assert_allclose(found[2][:, t], clean[:, t] / 2 + last_out * 0.75)
    np.testing.assert_allclose(flow.stack(found[:2]), [last_in, last_out])


@pytest.mark.parametrize("labels", [[1], [2, 2], [1, 2, 1], [1, 1, 1]])
def test_forced_align_finds_the_best_path(labels, rng):
    def read(path):
        return [label for label, _ in itertools.groupby(path) if label]

    paths = [path for path in itertools.product(range(3), repeat=5) if read(path) == labels]
    for scores in rng.standard_normal((5, 5, 3)):
        lengths = flow.tensor([5]), flow.tensor([len(labels)])
        found, _ = _audio.forced_align(
            flow.tensor(scores[None]), flow.tensor([labels]), *lengths, 0
        )
        assert tuple(found[0].tolist()) == max(paths, key=lambda x: scores[range(5), x].sum())


def over_all_paths(scores, labels, t=0, u=0):
    last = len(scores) - 1
    if (t, u) == (last, len(labels)):
        return scores[t, u, 0]
    steps = [(0, t + 1, u)] * (t < last) + [(label, t, u + 1) for label in labels[u : u + 1]]
    ways = [scores[t, u, label] + over_all_paths(scores, labels, *to) for label, *to in steps]
    return torch.stack(ways).logsumexp(0)


@pytest.mark.parametrize(("clamp", "fused"), [(-1, True), (0.1, True), (-1, False)])
def test_transducer_loss_sums_over_all_paths(clamp, fused, rng):
    logits = torch.tensor(rng.standard_normal((3, 4, 3, 4)), requires_grad=True)
    labels, lengths, counts = [[1, 3], [2, 9], [9, 9]], [4, 1, 3], [2, 1, 0]
    scores = logits.log_softmax(-1) if fused else logits
    rows = zip(scores, labels, lengths, counts, strict=True)
    expected = -torch.stack([over_all_paths(x[:t], y[:u]) for x, y, t, u in rows])
    expected.sum().backward()
    arguments = map(flow.tensor, (logits.detach().numpy(), labels, lengths, counts))
    losses, gradient = _audio.transducer_loss(*arguments, 0, clamp, fused)
    np.testing.assert_allclose(losses, expected.detach())
    slopes = logits.grad.clamp(-clamp, clamp) if clamp > 0 else logits.grad
    np.testing.assert_allclose(gradient, slopes, atol=1e-12)


def test_refusals():
    def align(labels, frames=2):
        lengths = flow.tensor([frames]), flow.tensor([len(labels)])
        return _audio.forced_align(flow.zeros(1, 2, 3), flow.tensor([labels]), *lengths, 0)

    for message, *arguments in ("need 3", [1, 1]), ("got -1", [-1]), ("input_lengths", [1], 3):
        with pytest.raises(RuntimeError, match=message):
            align(*arguments)


def test_only_torchaudios_libraries_load():
    with enable():
        flow.ops.load_library("torchaudio/lib/_torchaudio.abi3.so")
        assert flow.ops.torchaudio.forced_align is _audio.forced_align
        with pytest.raises(NotImplementedError, match=r"load_library, for other\.so"):
            flow.ops.load_library("other.so")
