"""Where a sparse tensor's entries lie, in any layout."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rillflow._core.annotations import Layout, Shape, Tensor
from rillflow._core.dtype import int64
from rillflow._ops.creation.factories import arange, zeros
from rillflow._ops.index.counting import repeat_indices_p
from rillflow._ops.index.searching import searchsorted_p
from rillflow._ops.pointwise.requirements import required
from rillflow._ops.shape.shaping import cat, stack

COO, CSR, CSC = Layout.sparse_coo, Layout.sparse_csr, Layout.sparse_csc
INDEX_NAMES = {CSR: ("crow_indices", "col_indices"), CSC: ("ccol_indices", "row_indices")}


def within(name: str, positions: Tensor, size: int) -> Tensor:
    """A copy of some positions, which must all exist."""
    message = f"{name} must be from 0 to {size - 1}, got {{}}"
    return required(positions, (positions >= 0) & (positions < size), message)


def flat_positions(indices: Tensor, sizes: Shape, dims: Sequence[int]) -> Tensor:
    """Each entry's position in row-major order, among some dimensions."""
    total = indices[dims[0]] if dims else indices.new_zeros(indices.shape[1])
    for dim in dims[1:]:
        total = indices[dim].add(total, alpha=sizes[dim])
    return total


def matches(keys: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
    """All pairs of positions at which two vectors agree, in the order of the first."""
    from_least, order = others.sort(stable=True)
    first, last = (searchsorted_p(from_least, keys, right=right) for right in (False, True))
    own = repeat_indices_p(counts := last - first, total=int(counts.sum()))
    return own, order[arange(len(own), device=keys.device) + (last - counts.cumsum(0))[own]]


class Pattern:
    """The coordinates of each entry, in the order of the values. Tensors may share one.

    `sizes` are those of the dimensions that it indexes, with a compressed layout's batch. Entries
    in one place add up. A pattern is *coalesced* if it is known to have none such, and to be sorted
    by rows or, in CSC, by columns. A compressed one is always sorted by its compressed dimension.
    """

    def __init__(
        self,
        layout: Layout,
        sizes: Shape,
        indices: Tensor,
        *,
        coalesced: bool | None = False,
        unique: bool = False,
    ) -> None:
        """With None for `coalesced`, the indices are examined when that is first asked."""
        self.layout, self.sizes, self._indices = layout, sizes, indices
        self._coalesced, self._unique = coalesced, unique
        self._compressed: tuple[Tensor, Tensor] | None = None
        self._stamps: list[object] = []
        self.is_exposed = False
        """Whether a user may write to its indices. Only views may then share it."""

    @classmethod
    def of_compressed(cls, layout: Layout, sizes: Shape, starts: Tensor, plain: Tensor) -> Pattern:
        pattern = cls(layout, sizes, plain)
        pattern._compressed = starts, plain
        pattern._expand()
        return pattern

    @property
    def order(self) -> Shape:
        """The dimensions, from the one that is sorted first to the last."""
        dims = tuple(range(len(self.sizes)))
        return (*dims[:-2], dims[-1], dims[-2]) if self.layout is CSC else dims

    @property
    def indices(self) -> Tensor:
        """A column for each entry."""
        self._follow_writes()
        return self._indices

    @property
    def count(self) -> int:
        return self._indices.shape[1]

    @property
    def is_coalesced(self) -> bool:
        self._follow_writes()
        if self._coalesced is None:
            keys = self.keys()
            self._coalesced = bool((keys[1:] > keys[:-1]).all())
        return bool(self._coalesced)

    @property
    def is_unique(self) -> bool:
        return self.is_coalesced or self._unique

    def keys(self) -> Tensor:
        """Numbers that sort the entries into this layout's order."""
        return flat_positions(self.indices, self.sizes, self.order)

    def lies_as(self, other: Pattern) -> bool:
        a, b = self.indices, other.indices
        return a is b or (a.shape == b.shape and a.equal(b))

    def sorted_into(self, layout: Layout) -> tuple[Pattern, Tensor]:
        """The coalesced pattern in some layout, and the place there of each entry."""
        target = Pattern(layout, self.sizes, self.indices, coalesced=True)
        keys, order = target.keys().sort(stable=True)
        is_first = cat([keys[:1] == keys[:1], keys[1:] != keys[:-1]])
        target._indices = self.indices.index_select(1, order[is_first])
        return target, order.new_empty(order.shape).scatter_(0, order, is_first.cumsum(0) - 1)

    def transposed(self) -> Pattern:
        """The last two dimensions exchanged, which turns CSR into CSC and back."""
        indices, (*batch, rows, columns) = self.indices, self.sizes
        swapped = cat([indices[:-2], indices[-2:].flip(0)])
        layout = CSC if self.layout is CSR else CSR
        other = Pattern(layout, (*batch, columns, rows), swapped, coalesced=self._coalesced)
        other._compressed, other._stamps = self._compressed, self._stamps
        return other

    def moved(self, device: object) -> Pattern:
        """A copy, on some device."""
        other = Pattern(self.layout, self.sizes, self.indices.to(device, copy=True))
        other._coalesced, other._unique = self._coalesced, self._unique
        if self._compressed is not None:
            starts, plain = (x.to(device, copy=True) for x in self._compressed)
            other._compressed = starts, plain
            other._stamps = other._current_stamps()
        return other

    def _follow_writes(self) -> None:
        if self._compressed is not None and self._stamps != self._current_stamps():
            self._expand()

    def _current_stamps(self) -> list[object]:
        return [x._storage.stamp for x in self._compressed or ()]

    def compressed(self) -> tuple[Tensor, Tensor]:
        """Where each row's entries start, and their columns; in CSC, the other way round."""
        if self._compressed is None:
            (*batch, major, minor), indices = self.order, self._indices
            sizes = [self.sizes[dim] for dim in (*batch, major)]
            counts = zeros(math.prod(sizes), dtype=int64, device=indices.device)
            rows = flat_positions(indices, self.sizes, (*batch, major))
            ends = counts.index_add_(0, rows, rows.new_ones(self.count)).view(sizes).cumsum(-1)
            starts = cat([ends.new_zeros(*sizes[:-1], 1), ends], -1)
            each = self.count // (math.prod(sizes[:-1]) or 1)
            if batch and (starts[..., -1] != each).any():
                raise RuntimeError(f"in {self.layout}, each matrix must have equally many entries")
            self._compressed = starts, indices[minor].reshape(*sizes[:-1], each).clone()
            self._stamps = self._current_stamps()
        return self._compressed

    def _expand(self) -> None:
        (starts, plain), (*batch, major, minor) = self.compressed(), self.order
        names, each = INDEX_NAMES[self.layout], plain.shape[-1]
        message = f"{names[0]} must rise from 0 to the number of entries, {each}; got {{}}"
        fits = starts >= cat([starts[..., :1], starts[..., :-1]], -1)
        fits[..., 0] &= starts[..., 0] == 0
        fits[..., -1] &= starts[..., -1] == each
        counts = required(starts, fits, message).diff().flatten().to(int64)
        rows = repeat_indices_p(counts, total=plain.numel())
        coordinates = {minor: within(names[1], plain.flatten(), self.sizes[minor]).to(int64)}
        for dim in (major, *reversed(batch))[:-1]:
            coordinates[dim], rows = rows % self.sizes[dim], rows // self.sizes[dim]
        coordinates[self.order[0]] = rows
        self._indices = stack([coordinates[dim] for dim in range(len(self.sizes))])
        self._coalesced, self._unique, self._stamps = None, False, self._current_stamps()
