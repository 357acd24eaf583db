"""Connectionist temporal classification: labelling a sequence without knowing the alignment."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from rillflow._core.annotations import Ints, Shape, Tensor
from rillflow._core.batching import writable_with
from rillflow._core.checks import (
    FLOATING,
    as_int,
    as_ints,
    check_dtype,
    check_kind,
    check_not_negative,
    check_rank,
    check_shape,
)
from rillflow._core.dispatch.operator import NN, operator
from rillflow._core.dispatch.primitive import Primitive
from rillflow._core.dtype import Kind, int32, int64
from rillflow._ops.creation.factories import arange
from rillflow._ops.loss.common import chosen_reduction, class_indices_p, reduced
from rillflow._ops.pointwise.definition import pointwise
from rillflow._ops.pointwise.selection import where_p
from rillflow._ops.shape.shaping import cat

# Stands for log 0, at which the derivatives of `logaddexp` would be NaN.
_IMPOSSIBLE = -1e30


def _lengths(name: str, lengths: Tensor | Ints, batch: int, limit: int) -> Shape:
    if isinstance(lengths, Tensor):
        check_kind(name, lengths.dtype, {Kind.INTEGER})
        lengths = lengths.flatten().tolist()
    lengths = as_ints(name, lengths)
    if len(lengths) != batch:
        raise RuntimeError(
            f"{name} must have one for each of {batch} sequences, got {len(lengths)}"
        )
    check_not_negative(name, lengths)
    if max(lengths) > limit:
        raise RuntimeError(f"{name} must be at most {limit}, got {max(lengths)}")
    return lengths


def _padded_targets(targets: Tensor, lengths: Sequence[int], blank: int) -> Tensor:
    """Targets, whether end to end or in rows, as rows that are filled up with blanks."""
    counts = targets.new_tensor(lengths).unsqueeze(1)
    positions = arange(max(lengths), device=targets.device)
    if targets.ndim == 2:
        check_shape("targets", targets, (len(lengths), targets.shape[1]))
        rows = targets[:, : max(lengths)]
    else:
        check_shape("targets, end to end,", targets, (sum(lengths),))
        rows = targets[where_p(positions < counts, counts.cumsum(0) - counts + positions, 0)]
    return where_p(positions < counts, rows, blank)


def _log_likelihoods(
    log_probs: Tensor, labels: Tensor, counts: Tensor, active: Tensor, blank: int
) -> Tensor:
    """The forward algorithm. Its states are the labels, with a blank before, between and after."""
    steps, batch, _ = log_probs.shape
    states = labels.new_full((batch, 2 * labels.shape[1] + 1), blank)
    states[:, 1::2] = labels
    # A path may jump over the blank between two labels that differ.
    jump_costs = writable_with(log_probs.new_full(states.shape, _IMPOSSIBLE), labels)
    jump_costs[:, 3::2].masked_fill_(labels[:, 1:] != labels[:, :-1], 0)
    emissions = log_probs.gather(2, states.expand(steps, -1, -1)).clamp_min(_IMPOSSIBLE)
    margin = log_probs.new_full((batch, 2), _IMPOSSIBLE)
    paths = log_probs.new_full(states.shape, _IMPOSSIBLE)
    paths[:, 0] = 0
    for emission, is_active in zip(emissions, active, strict=True):
        earlier = cat([margin, paths], 1)
        arriving = paths.logaddexp(earlier[:, 1:-1]).logaddexp(earlier[:, :-2] + jump_costs)
        paths = where_p(is_active, arriving + emission, paths)
    # A path ends on the last label, or on the blank after it.
    earlier, last = cat([margin, paths], 1), 2 * counts.unsqueeze(1) + 1
    return earlier.gather(1, last).logaddexp(earlier.gather(1, last + 1)).squeeze(1)


@operator(NN)
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Ints,
    target_lengths: Tensor | Ints,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Minus the log-probability of the targets, summed over all their alignments with the input.

    `log_probs` is (time, batch, classes) or (time, classes), and must come from `log_softmax`.
    `targets` are padded rows, or lie end to end. A mean first divides each loss by its target's
    length. A target that is too long for its input costs infinity, or 0 with `zero_infinity`.

    >>> F.ctc_loss(flow.full((2, 1, 2), 0.5).log(), flow.tensor([[1]]), [2], [1]).neg().exp()
    tensor(0.7500)
    """
    reduction = chosen_reduction(reduction)
    check_rank("log_probs", log_probs, 2, 3)
    check_kind("log_probs", log_probs.dtype, FLOATING)
    check_rank("targets", targets, 1, 2)
    if not log_probs.numel():
        raise RuntimeError(f"log_probs must not be empty, got shape {log_probs._spec.shape}")
    x = log_probs._upcast() if log_probs.ndim == 3 else log_probs._upcast().unsqueeze(1)
    steps, batch, classes = x.shape
    if not 0 <= (blank := as_int("blank", blank)) < classes:
        raise RuntimeError(f"blank must be a class from 0 to {classes - 1}, got {blank}")
    durations = _lengths("input_lengths", input_lengths, batch, steps)
    lengths = _lengths("target_lengths", target_lengths, batch, targets.shape[-1])
    labels = _padded_targets(targets.to(int64), lengths, blank)
    labels = class_indices_p(labels, classes=classes, ignored=None)
    counts = labels.new_tensor(lengths)
    active = arange(steps, device=x.device).view(-1, 1, 1) < labels.new_tensor(durations)[:, None]
    losses = -_log_likelihoods(x, labels, counts, active, blank)
    # The total probability is constant after `log_softmax`. Counting its gradient all the same
    # gives PyTorch's gradient for `log_probs`, which is the one for the logits.
    mass = where_p(active, x, -math.inf).exp().sum((0, 2))
    losses = losses + where_p(mass.isfinite(), mass - mass.detach(), False)
    impossible = losses > -_IMPOSSIBLE / 2
    losses = losses * where_p(impossible, 0.0 if zero_infinity else math.inf, 1.0)
    if reduction == "mean":
        losses = losses / counts.clamp_min(1)
    return reduced(losses if log_probs.ndim == 3 else losses.sum(), reduction).to(log_probs.dtype)


def _durations(m: Any, lengths: Any, *, steps: int) -> Any:
    valid = (lengths >= 0) & (lengths <= steps)
    return m.checked(lengths, valid, f"input_lengths must be from 0 to {steps}")


durations_p: Primitive[Tensor] = pointwise("durations", _durations)


@operator(NN)
def ctc_greedy_decoder(
    log_probs: Tensor, input_lengths: Tensor, merge_repeated: bool = True
) -> tuple[Tensor, Tensor]:
    """The labels along the most likely path, and minus that path's log-probability.

    `log_probs` is (time, batch, classes), and its last class is the blank. The labels come as
    (batch, time), filled up with zeros; the scores as (batch, 1).
    """
    check_rank("log_probs", log_probs, 3)
    check_kind("log_probs", log_probs.dtype, FLOATING)
    steps, batch, classes = log_probs.shape
    check_shape("input_lengths", input_lengths, (batch,))
    check_dtype("input_lengths", input_lengths, int32, int64)
    scores, path = log_probs.detach().transpose(0, 1).max(2)
    active = arange(steps, device=path.device) < durations_p(input_lengths, steps=steps)[:, None]
    kept = active & (path != classes - 1)
    if merge_repeated:
        kept[:, 1:] &= path[:, 1:] != path[:, :-1]
    places = (kept.cumsum(1) - 1).clamp_min(0)
    decoded = path.new_zeros(path.shape).scatter_add(1, places, path * kept)
    return decoded, -where_p(active, scores, False).sum(1, keepdim=True)
