"""Losses that ask for a margin: between classes, between ranked items, or between embeddings."""

from __future__ import annotations

from collections.abc import Callable

from rillflow._core.annotations import Tensor
from rillflow._core.checks import (
    FLOATING,
    check_choice,
    check_dtype,
    check_kind,
    check_positive,
    check_rank,
    check_same_dtype,
    check_shape,
)
from rillflow._core.dispatch.operator import NN, Form, operator
from rillflow._core.dtype import int32, int64
from rillflow._core.promotion import common_dtype, inexact
from rillflow._ops.loss.common import chosen_reduction, class_indices_p, reduced
from rillflow._ops.pointwise.definition import as_real
from rillflow._ops.pointwise.selection import where_p
from rillflow._ops.reduce.distance import pairwise_distance
from rillflow._ops.shape.shaping import cat


def _margin(margin: float) -> float:
    return float(as_real("margin", margin))


def _check_same_rank(**tensors: Tensor) -> None:
    if len({x.ndim for x in tensors.values()}) > 1:
        shapes = ", ".join(f"{name} {x._spec.shape}" for name, x in tensors.items())
        raise RuntimeError(f"the tensors must have equally many dimensions, got {shapes}")


def _rounded(loss: Tensor, *inputs: Tensor) -> Tensor:
    """Round a loss that was computed from upcast inputs back to their dtype."""
    return loss.to(inexact(common_dtype(x._spec for x in inputs)))


@operator(NN)
def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """How far `input1` is from leading by `margin` where `target` is 1, or `input2` where -1."""
    reduction = chosen_reduction(reduction, size_average, reduce)
    _check_same_rank(input1=input1, input2=input2, target=target)
    losses = (-target * (input1._upcast() - input2._upcast()) + _margin(margin)).clamp_min(0)
    return _rounded(reduced(losses, reduction), input1, input2, target)


@operator(NN)
def hinge_embedding_loss(
    input: Tensor,
    target: Tensor,
    margin: float = 1.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """For distances: themselves where `target` is 1, and their shortfall of `margin` where -1."""
    reduction, x = chosen_reduction(reduction, size_average, reduce), input._upcast()
    check_kind("input", input.dtype, FLOATING)
    shortfall = (_margin(margin) - x).clamp_min(0)
    losses = where_p(target != 1, shortfall, False) + where_p(target != -1, x, False)
    return reduced(losses, reduction).to(input.dtype)


@operator(NN)
def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`1 - cosine` where `target` is 1, and the cosine's excess over `margin` where it is -1."""
    reduction = chosen_reduction(reduction, size_average, reduce)
    check_rank("target", target, 0, 1)
    check_rank("input1", input1, target.ndim + 1)
    check_rank("input2", input2, target.ndim + 1)
    a, b = input1._upcast(), input2._upcast()
    squares = ((a * a).sum(-1) + 1e-12) * ((b * b).sum(-1) + 1e-12)
    cosine = (a * b).sum(-1) / squares.sqrt()
    excess = (cosine - _margin(margin)).clamp_min(0)
    losses = where_p(target == 1, 1 - cosine, where_p(target == -1, excess, False))
    return _rounded(reduced(losses, reduction), input1, input2)


@operator(NN)
def triplet_margin_with_distance_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """How far `negative` is from lying `margin` further from `anchor` than `positive` does.

    With `swap`, the distance from `positive` to `negative` counts instead if it is shorter.
    """
    reduction, distance = chosen_reduction(reduction), distance_function or pairwise_distance
    check_positive("margin", margin := _margin(margin), ValueError)
    _check_same_rank(anchor=anchor, positive=positive, negative=negative)
    near, far = distance(anchor, positive), distance(anchor, negative)
    if swap:
        far = far.minimum(distance(positive, negative))
    losses = (margin + near._upcast() - far._upcast()).clamp_min(0)
    return _rounded(reduced(losses, reduction), near, far)


@operator(NN)
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`triplet_margin_with_distance_loss` with the distance of the p-norm."""
    loss = triplet_margin_with_distance_loss(
        anchor._upcast(),
        positive._upcast(),
        negative._upcast(),
        distance_function=lambda a, b: pairwise_distance(a, b, p, eps),
        margin=margin,
        swap=swap,
        reduction=chosen_reduction(reduction, size_average, reduce),
    )
    return _rounded(loss, anchor.real, positive.real, negative.real)


def _scores(input: Tensor, target: Tensor) -> Tensor:
    """The input, upcast, as one row of scores or a batch of them."""
    check_kind("input", input.dtype, FLOATING)
    check_rank("input", input, 0, 1, 2)
    check_dtype("target", target, int64)
    if input.shape[-1:] == (0,):
        raise RuntimeError(f"input must have at least one class, got shape {input._spec.shape}")
    return input._upcast().reshape(input.shape or (1,))


@operator(NN)
def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """How far the target class is from leading each other by `margin`, to the power `p`.

    The sum over the other classes is divided by the number of all classes.
    """
    reduction, x = chosen_reduction(reduction, size_average, reduce), _scores(input, target)
    check_choice("p", p, (1, 2))
    check_rank("target", target, 0, 1)
    *batch, classes = x.shape
    check_shape("target", target.flatten(), batch or (1,))
    index = class_indices_p(target, classes=classes, ignored=None).view(*target.shape, 1)
    x = x.reshape(*target.shape, classes)
    shortfalls = _margin(margin) - x.gather(-1, index) + x
    shortfalls = where_p(shortfalls > 0, shortfalls, False).scatter(-1, index, 0)
    losses = (shortfalls**p).sum(-1) / classes
    if weight is not None:
        check_shape("weight", weight, (classes,))
        check_same_dtype(input=input, weight=weight)
        losses = losses * weight._upcast()[target]
    return reduced(losses, reduction).to(input.dtype)


@operator(NN)
def multilabel_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """How far each target class is from leading each other class by 1, over the number of classes.

    A row of `target` lists classes, up to its first -1.
    """
    reduction, x = chosen_reduction(reduction, size_average, reduce), _scores(input, target)
    target = target.reshape(target.shape or (1,))
    check_shape("target", target, x.shape)
    index = class_indices_p(target, classes=x.shape[-1], ignored=-1)
    listed = (target < 0).cumsum(-1) == 0
    is_rival = target.new_zeros(x.shape).scatter_add(-1, index, listed.to(int64)) == 0
    # Each target sets a bar 1 below its score, and pays for what rivals exceed it by. With bars and
    # rivals in descending order, running totals give that without a table of all pairs.
    heights = cat([x.gather(-1, index) - 1, x], -1)
    heights, order = heights.sort(dim=-1, descending=True, stable=True)
    neither, known = listed.new_zeros(x.shape), ~heights.isnan()
    bars = cat([listed, neither], -1).gather(-1, order) & known
    rivals = cat([neither, is_rival], -1).gather(-1, order) & known
    count = rivals.cumsum(-1)
    excess = where_p(rivals, heights, False).cumsum(-1) - count * heights
    losses = where_p(bars & (count > 0), excess, False).sum(-1) / x.shape[-1]
    return reduced(losses, reduction).to(input.dtype)


@operator(Form(0), name="CombinedMarginLoss")
def combined_margin(x: Tensor, label: Tensor, m1: float, m2: float, m3: float) -> Tensor:
    """Cosines, with the one at each row's label replaced by `cos(m1 * angle + m2) - m3`."""
    check_rank("x", x, 2)
    check_kind("x", x.dtype, FLOATING)
    check_shape("label", label, x.shape[:1])
    check_dtype("label", label, int32, int64)
    index = class_indices_p(label.to(int64), classes=x.shape[1], ignored=None).unsqueeze(1)
    cosines = x.gather(1, index)._upcast()
    if (m1, m2) != (1, 0):  # Going through the angle makes the gradient at 1 and -1 NaN.
        cosines = (m1 * cosines.acos() + m2).cos()
    return x.scatter(1, index, (cosines - m3).to(x.dtype))
