"""The operators that torchaudio has in C++. They compute on the host, in double precision."""

from __future__ import annotations

import numpy as np

import rillflow as flow
from rillflow import _lazy
from rillflow._core.annotations import Tensor


def _host(x: Tensor) -> np.ndarray:
    return x.detach().to("cpu", flow.float64).numpy()


def _like(model: Tensor, values: np.ndarray) -> Tensor:
    return flow.from_numpy(values).to(model.device, model.dtype)


def feed_back(signal: Tensor, flipped_poles: Tensor, padded_output: Tensor) -> Tensor:
    """Run each channel's all-pole filter, from rest, into the end of `padded_output`."""
    lfilter = _lazy.module("scipy.signal").lfilter
    values, order = _host(signal), flipped_poles.shape[1]
    filtered = np.empty_like(values)
    for channel, poles in enumerate(_host(flipped_poles)[:, ::-1] if values.size else ()):
        filtered[:, channel] = lfilter([1.0], [1.0, *poles[1:]], values[:, channel])
    padded_output[:, :, order - 1 :] = _like(padded_output, filtered)
    return padded_output


def overdrive(
    waveform: Tensor, distorted: Tensor, last_in: Tensor, last_out: Tensor, output: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Take the offset out of the distorted rows, and mix them with the clean ones in `output`."""
    if waveform.numel():
        state = 0.995 * _host(last_out) - _host(last_in)
        lfilter = _lazy.module("scipy.signal").lfilter
        centred, _ = lfilter([1.0, -1.0], [1.0, -0.995], _host(distorted), zi=state[:, None])
        output.copy_(_like(output, _host(waveform) / 2 + centred * 0.75))
        last_in.copy_(distorted.detach()[:, -1])
        last_out.copy_(_like(last_out, centred[:, -1]))
    return last_in, last_out, output


def _check_lengths(caller: str, name: str, lengths: Tensor, batch: int, longest: int) -> list[int]:
    values = lengths.tolist()
    if lengths.shape != (batch,) or min(values) < 0 or max(values) != longest:
        raise RuntimeError(
            f"{caller}: {name} must be {batch} lengths, of which the largest is {longest}; got"
            f" {values}"
        )
    return values


def _check_classes(caller: str, classes: np.ndarray, blank: int, count: int) -> None:
    for name, values in ("targets", classes), ("blank", np.array([blank])):
        if (outside := values[(values < 0) | (values >= count)]).size:
            raise RuntimeError(f"{caller}: {name} must be from 0 to {count - 1}, got {outside[0]}")


def forced_align(
    log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, blank: int
) -> tuple[Tensor, Tensor]:
    """The likeliest class of each frame among the paths that CTC reads as `targets`."""
    if (log_probs.ndim, targets.ndim) != (3, 2) or (len(log_probs), len(targets)) != (1, 1):
        raise RuntimeError(
            "forced_align: log_probs and targets must have 3 and 2 dimensions and a batch of 1, got"
            f" shapes {tuple(log_probs.shape)} and {tuple(targets.shape)}"
        )
    frames, labels = _host(log_probs[0]), targets[0].cpu().numpy()
    _check_lengths("forced_align", "input_lengths", input_lengths, 1, len(frames))
    _check_lengths("forced_align", "target_lengths", target_lengths, 1, len(labels))
    _check_classes("forced_align", labels, blank, frames.shape[1])
    if (needed := len(labels) + np.count_nonzero(labels[1:] == labels[:-1])) > len(frames):
        raise RuntimeError(f"forced_align: the targets need {needed} frames, got {len(frames)}")
    states = np.full(2 * len(labels) + 1, blank)
    states[1::2] = labels
    cannot_skip = states[2:] == states[:-2]
    best = np.where(np.arange(len(states)) == 0, 0, -np.inf)
    moves, options = [], np.full((3, len(states)), -np.inf)
    for number, frame in enumerate(frames):
        options[0], options[1, 1:] = best, best[:-1]
        options[2, 2:] = np.where(cannot_skip | (number == 0), -np.inf, best[:-2])
        moves.append(options.argmax(0).astype(np.int8))
        best = options.max(0) + frame[states]
    state, path = len(states) - 1 - int(len(states) > 1 and best[-2] >= best[-1]), []
    for move in reversed(moves):
        path.append(states[state])
        state -= int(move[state])
    return _like(targets, np.array([path[::-1]])), log_probs


def _lattice(down: np.ndarray, across: np.ndarray) -> np.ndarray:
    """The log-probability of reaching each node of a grid from its first, given the edges'."""
    rows, columns = len(across), down.shape[1]
    # The index -1 finds the padding, which no path reaches.
    totals = np.full((rows + 1, columns + 1), -np.inf)
    down, across = np.pad(down, ((0, 1), (0, 0))), np.pad(across, ((0, 0), (0, 1)))
    totals[0, 0] = 0
    for diagonal in range(1, rows + columns - 1):
        t = np.arange(max(0, diagonal - columns + 1), min(rows, diagonal + 1))
        u = diagonal - t
        totals[t, u] = np.logaddexp(
            totals[t - 1, u] + down[t - 1, u], totals[t, u - 1] + across[t, u - 1]
        )
    return totals[:-1, :-1]


def _transduced(scores: np.ndarray, labels: np.ndarray, blank: int) -> tuple[float, np.ndarray]:
    """One example's loss, and its gradient for the log-probabilities."""
    places = np.arange(len(labels))
    down, across = scores[..., blank], scores[:, places, labels]
    before = _lattice(down[:-1], across)
    after = _lattice(down[:-1][::-1, ::-1], across[::-1, ::-1])[::-1, ::-1] + down[-1, -1]
    before -= (total := after[0, 0])
    slopes = np.zeros_like(scores)
    slopes[:-1, :, blank] = -np.exp(before[:-1] + down[:-1] + after[1:])
    slopes[-1, -1, blank] = -1
    slopes[:, places, labels] -= np.exp(before[:, :-1] + across + after[:, 1:])
    return -total, slopes


@np.errstate(invalid="ignore")
def transducer_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    blank: int,
    clamp: float,
    fused_log_softmax: bool = True,
) -> tuple[Tensor, Tensor]:
    """Each example's RNN-T loss (Graves, 2012), and its gradient, within `clamp` if positive."""
    if logits.ndim != 4 or targets.shape != (len(logits), logits.shape[2] - 1):
        raise RuntimeError(
            "rnnt_loss: logits must be (batch, frames, labels + 1, classes) and targets (batch,"
            f" labels), got shapes {tuple(logits.shape)} and {tuple(targets.shape)}"
        )
    batch, longest, _, classes = logits.shape
    lengths = _check_lengths("rnnt_loss", "logit_lengths", logit_lengths, batch, longest)
    counts = _check_lengths("rnnt_loss", "target_lengths", target_lengths, batch, targets.shape[1])
    if not all(lengths):
        raise RuntimeError(f"rnnt_loss: logit_lengths must be positive, got {lengths}")
    losses, gradient = np.empty(batch), flow.zeros_like(logits)
    for i, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        _check_classes("rnnt_loss", labels := targets[i, :count].cpu().numpy(), blank, classes)
        example = logits.detach()[i, :length, : count + 1].double()
        scores = _host(example.log_softmax(-1) if fused_log_softmax else example)
        losses[i], slopes = _transduced(scores, labels, blank)
        if fused_log_softmax:
            slopes -= np.exp(scores) * slopes.sum(-1, keepdims=True)
        limit = clamp if clamp > 0 else np.inf
        gradient[i, :length, : count + 1] = _like(logits, slopes.clip(-limit, limit))
    return _like(logits, losses), gradient
