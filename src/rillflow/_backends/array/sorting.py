"""Sorting, selecting and searching. NaN is the largest value, and ties keep their order."""

from rillflow._backends.array.registry import Array, Namespace, array_kernel, host_kernel
from rillflow._core.spec import Spec
from rillflow._ops.index.ranking import nms_p
from rillflow._ops.index.searching import searchsorted_p
from rillflow._ops.index.sorting import argsort_p, kthvalue_index_p, topk_indices_p
from rillflow._ops.index.unique import lexsort_p


@array_kernel(argsort_p)
def _argsort(xp: Namespace, out: Spec, x: Array, *, dim: int, descending: bool) -> Array:
    if not descending:
        return xp.argsort(x, dim, kind="stable")
    backwards = xp.argsort(xp.flip(x, dim), dim, kind="stable")  # Keeps ties in their order.
    return x.shape[dim] - 1 - xp.flip(backwards, dim)


@array_kernel(lexsort_p)
def _lexsort(xp: Namespace, out: Spec, rows: Array) -> Array:
    return xp.lexsort(rows.T[::-1])


def _against_kth(xp: Namespace, rows: Array, k: int, largest: bool) -> tuple[Array, Array]:
    """Which elements come before their row's `k`th, counted from 1, and which equal it."""
    place = rows.shape[-1] - k if largest else k - 1
    kth = xp.partition(rows, place)[..., place, None]
    nan, kth_nan = rows != rows, kth != kth
    ties = (rows == kth) | (nan & kth_nan)
    return (rows > kth) | (nan > kth_nan) if largest else (rows < kth) | (nan < kth_nan), ties


@array_kernel(topk_indices_p)
def _topk_indices(xp: Namespace, out: Spec, x: Array, *, dim: int, k: int, largest: bool) -> Array:
    if not out.numel:
        return xp.empty(out.shape, "int64")
    rows = xp.moveaxis(x, dim, -1)
    ahead, ties = _against_kth(xp, rows, k, largest)
    if xp.count_nonzero(ahead) + xp.count_nonzero(ties) > out.numel:
        ties &= ties.cumsum(-1) <= k - ahead.sum(-1, keepdims=True)
    positions = xp.flatnonzero(ahead | ties) % rows.shape[-1]
    return xp.moveaxis(positions.reshape(*rows.shape[:-1], k), -1, dim)


@array_kernel(kthvalue_index_p)
def _kthvalue_index(xp: Namespace, out: Spec, x: Array, *, dim: int, k: int) -> Array:
    ahead, ties = _against_kth(xp, xp.moveaxis(x, dim, -1), k, largest=False)
    is_kth = ties.cumsum(-1) == k - ahead.sum(-1, keepdims=True)
    return is_kth.argmax(-1).reshape(out.shape)


@array_kernel(searchsorted_p)
def _searchsorted(
    xp: Namespace, out: Spec, sequence: Array, values: Array, *, right: bool
) -> Array:
    size = sequence.shape[-1]
    if sequence.ndim == 1:
        return xp.searchsorted(sequence, values, "right" if right else "left")
    passed = xp.zeros(values.shape, "int64")
    for bit in reversed(range(size.bit_length())):  # Bisect all rows at once.
        further = xp.minimum(passed + 2**bit, size)
        probe = xp.take_along_axis(sequence, further - 1, -1)
        stops = (probe > values if right else probe >= values) | (probe != probe)
        passed = xp.where(stops, passed, further)
    return passed


@host_kernel(nms_p)
def _nms(xp: Namespace, out: Spec, boxes: Array, *, threshold: float) -> Array:
    """Each kept box removes those that overlap it, so later steps compare fewer."""
    low, high = boxes.T[:2], boxes.T[2:]
    areas, survives, rest = (high - low).prod(0), xp.zeros(len(boxes), bool), xp.arange(len(boxes))
    while len(rest):
        best, rest = rest[:1], rest[1:]
        survives[best] = True
        sides = xp.minimum(high[:, best], high[:, rest]) - xp.maximum(low[:, best], low[:, rest])
        shared = sides.clip(0).prod(0)
        rest = rest[~(shared / (areas[best] + areas[rest] - shared) > threshold)]
    return survives
