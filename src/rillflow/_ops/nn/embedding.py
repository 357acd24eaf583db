"""Looking up rows of a table, one by one or pooled into bags."""

from __future__ import annotations

from typing import Any

from rillflow._core import folds, sbp
from rillflow._core.annotations import Shape, Spec, Tensor
from rillflow._core.batching import writable_with
from rillflow._core.checks import (
    FLOATING,
    as_int,
    as_number,
    check_choice,
    check_dtype,
    check_kind,
    check_positive,
    check_rank,
    check_same_dtype,
    check_shape,
)
from rillflow._core.dispatch.operator import NN, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.dtype import int32, int64
from rillflow._core.modes import switched
from rillflow._ops.creation.factories import arange, zeros
from rillflow._ops.index.indexing import index_fold, index_p, index_put_p
from rillflow._ops.index.searching import searchsorted
from rillflow._ops.pointwise.requirements import required
from rillflow._ops.reduce.cumulative import shifted
from rillflow._ops.shape.shaping import cat
from rillflow._ops.sparse.storage import from_coordinates


def _scatter_add(values: Tensor, positions: Tensor, shape: Shape) -> Tensor:
    """Sum values into the rows that `positions` name. Flattening those would lose a split."""
    total = writable_with(zeros(shape, dtype=values.dtype, device=values.device), values, positions)
    return index_put_p(total, values, positions, dim=0, wrap=False, accumulate=True, out=total)


def _counts(positions: Tensor, size: int) -> Tensor:
    return _scatter_add(positions.new_ones(positions.shape), positions, (size,))


def _embedding_grad(
    g: Tensor,
    weight_spec: Spec,
    index: Tensor,
    padding: int | None,
    by_frequency: bool,
    sparse: bool,
) -> Tensor:
    if by_frequency:
        counts = index_p(_counts(index, weight_spec.shape[0]), index, dim=0, wrap=False)
        g = g / counts.unsqueeze(-1)
    if sparse and not g._spec.axes:
        positions, rows = index.flatten(), g.reshape(index.numel(), weight_spec.shape[1])
        if padding is not None:
            positions, rows = positions[used := positions != padding], rows[used]
        return from_coordinates(weight_spec.shape[:1], positions.to(int64)[None], rows)
    grad = _scatter_add(g, index, weight_spec.shape)
    if padding is not None:
        grad[padding] = 0
    return grad


def _signatures(weight: Spec, index: Spec, **attrs: Any) -> list[sbp.Signature]:
    labels = sbp.labels(index.ndim)
    return sbp.signatures([(None, "width"), labels], [*labels, "width"], linear=[(0,)])


def _fold(call: folds.Examples) -> folds.Fold:
    if not call.batched[0]:
        # Given a function, the gradient rule still sees one example, and counts within it.
        function = embedding_p if call.attrs["by_frequency"] else None
        return call.fold([None, folds.Place(call.operands[1].shape)], function=function)
    fold = index_fold(call._replace(attrs={"dim": 0, "wrap": False}))
    return fold._replace(function=fold.function or index_p)


@primitive(
    grad=(_embedding_grad, None),
    sbp=_signatures,
    jvp=lambda t, index: index_p(t[0], index, dim=0, wrap=False),
    batch=_fold,
)
def embedding_p(
    weight: Spec, index: Spec, *, padding: int | None, by_frequency: bool, sparse: bool
) -> Spec:
    """The rows at `index`. The attributes affect only the gradient."""
    return weight.new((*index.shape, weight.shape[1]))


def padding_row(padding_idx: int | None, rows: int, name: str = "padding_idx") -> int | None:
    """The row that `padding_idx` names, counted from the front."""
    if padding_idx is None:
        return None
    if not -rows <= (row := as_int(name, padding_idx)) < rows:
        raise RuntimeError(f"{name} must name one of the {rows} rows, got {row}")
    return row % rows


def _limit_norms(weight: Tensor, index: Tensor, max_norm: float, norm_type: float) -> None:
    """Shrink, in place, the rows that are about to be read."""
    with switched(grad=False, forward_ad=False):
        positions = index.flatten().to(int64)
        rows = weight.index_select(0, positions)._upcast()
        norms = rows.norm(norm_type, 1, keepdim=True)
        limited = (rows * (max_norm / (norms + 1e-7))).where(norms > max_norm, rows)
        weight.index_copy_(0, positions, limited.to(weight.dtype))


@operator(NN)
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The row of `weight` for each position in `input`.

    Row `padding_idx` gets no gradient. Rows whose norm exceeds `max_norm` are first scaled down,
    in `weight` itself. `scale_grad_by_freq` divides a row's gradient by how often it was read.
    With `sparse`, the gradient of a weight that is a leaf holds only the rows that were read.

    >>> F.embedding(flow.tensor([2, 0]), flow.arange(6).view(3, 2))
    tensor([[4, 5],
            [0, 1]])
    """
    check_rank("weight", weight, 2)
    check_dtype("input", input, int64, int32)
    padding = padding_row(padding_idx, weight.shape[0])
    if max_norm is not None:
        _limit_norms(weight, input, as_number("max_norm", max_norm), norm_type)
    # A computed weight's gradient goes on into other rules, which take only dense ones.
    sparse = bool(sparse) and weight.is_leaf
    by_frequency = bool(scale_grad_by_freq)
    return embedding_p(weight, input, padding=padding, by_frequency=by_frequency, sparse=sparse)


def _checked_offsets(offsets: Tensor, count: int) -> Tensor:
    """Bags start at 0, in order, and within the input."""
    first = arange(offsets.shape[0], device=offsets.device) == 0
    offsets = required(offsets, ~first | (offsets == 0), "offsets must start at 0, got {}")
    in_order = (offsets >= shifted(offsets, 0, 0)) & (offsets <= count)
    message = f"offsets must not decrease, nor exceed the input's length, {count}; got {{}}"
    return required(offsets, in_order, message)


def _bags(input: Tensor, offsets: Tensor | None, include_last_offset: bool) -> tuple[Tensor, int]:
    """The bag of each entry, and their number. An entry that is in no bag gets that number."""
    check_rank("input", input, 1, 2)
    if input.ndim == 2:
        if offsets is not None:
            raise ValueError("offsets must be None where the input has a row for each bag")
        check_positive("the length of the input's rows", input.shape[1])
        return arange(input.shape[0], device=input.device).repeat_interleave(
            input.shape[1]
        ), input.shape[0]
    if offsets is None:
        raise ValueError("offsets must say where each bag starts, as the input is a vector")
    check_rank("offsets", offsets, 1)
    check_dtype("offsets", offsets, int64, int32)
    if include_last_offset and not offsets.shape[0]:
        raise RuntimeError("offsets must not be empty if include_last_offset is true")
    entries, starts = (
        arange(input.shape[0], device=input.device),
        _checked_offsets(offsets, input.shape[0]),
    )
    return searchsorted(starts[1:], entries, right=True), offsets.shape[0] - bool(
        include_last_offset
    )


def _maximum_by_bag(rows: Tensor, bag: Tensor, slots: int) -> Tensor:
    """The first of a tie takes the whole gradient. An empty bag reads an extra row of zeros."""
    values, (count, width) = rows.detach(), rows.shape
    peaks = values.new_zeros(slots, width).index_reduce(0, bag, values, "amax", include_self=False)
    wins = (values == peaks.index_select(0, bag)) | values.isnan()
    entries = arange(count, device=rows.device).unsqueeze(1).where(wins, count)
    winners = entries.new_full((slots, width), count).index_reduce(0, bag, entries, "amin")
    return cat([rows, rows.new_zeros(1, width)]).gather(0, winners)


@operator(NN)
def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The `"sum"`, `"mean"` or `"max"` of the embeddings in each bag; zeros for an empty one.

    A bag is a row of `input`, or a stretch of a vector that starts at one of `offsets`. With
    `include_last_offset`, the last of those only ends a bag. Entries that equal `padding_idx`
    count for nothing. `per_sample_weights` scales the terms of a sum. See `embedding` too.

    >>> F.embedding_bag(flow.tensor([0, 2, 1]), flow.eye(3), flow.tensor([0, 2]))
    tensor([[0.5000, 0.0000, 0.5000],
            [0.0000, 1.0000, 0.0000]])
    """
    check_choice("mode", mode, ("sum", "mean", "max"))
    check_kind("weight", weight.dtype, FLOATING)
    if mode == "max" and (sparse or scale_grad_by_freq):
        raise ValueError("mode 'max' takes neither sparse nor scale_grad_by_freq")
    if per_sample_weights is not None:
        if mode != "sum":
            raise NotImplementedError(f"per_sample_weights needs mode 'sum', got {mode!r}")
        check_shape("per_sample_weights", per_sample_weights, input.shape)
        check_same_dtype(weight=weight, per_sample_weights=per_sample_weights)
    bag, bags = _bags(input, offsets, include_last_offset)
    options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
    rows = embedding(input, weight, *options)._upcast()
    used = input != (-1 if padding_idx is None else padding_row(padding_idx, len(weight)))
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.unsqueeze(-1)
    if input.ndim == 2 and mode != "max":  # Each bag keeps to its own row, as a split batch needs.
        pooled = rows.where(used.unsqueeze(-1), 0).sum(1)
        count = used.sum(1, keepdim=True).clamp_min(1) if mode == "mean" else 1
        return (pooled / count).to(weight.dtype)
    rows, bag = rows.flatten(0, -2), bag.where(used.flatten(), bags)
    if mode == "max":
        pooled = _maximum_by_bag(rows, bag, bags + 1)
    else:
        pooled = _scatter_add(rows, bag, (bags + 1, rows.shape[1]))
    if mode == "mean":
        pooled = pooled / _counts(bag, bags + 1).clamp_min(1).unsqueeze(1)
    return pooled[:bags].to(weight.dtype, copy=True)
