"""Batches of sequences of unequal lengths: as a list, padded, or packed for recurrent layers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from rillflow._core.annotations import Number, Tensor
from rillflow._core.checks import as_int, check_choice, check_min_rank, describe
from rillflow._ops.creation.data import tensor
from rillflow._ops.shape.shaping import cat

__all__ = [
    "PackedSequence", "invert_permutation", "pack_padded_sequence", "pack_sequence",
    "pad_packed_sequence", "pad_sequence", "unpack_sequence", "unpad_sequence",
]  # fmt: skip


class _Fields(NamedTuple):
    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None
    unsorted_indices: Tensor | None


def _converting(method: str) -> Callable[..., PackedSequence]:
    def convert(self: PackedSequence, *args: Any, **kwargs: Any) -> PackedSequence:
        data = getattr(self.data, method)(*args, **kwargs)
        if data is self.data:
            return self
        orders = [None if x is None else x.to(data.device) for x in self[2:]]
        return type(self)(data, self.batch_sizes, *orders)

    convert.__name__, convert.__doc__ = method, f"The sequences with `data.{method}(...)` as data."
    return convert


class PackedSequence(_Fields):
    """Sequences interleaved in time, from the longest to the shortest, with no padding.

    `data` has the first element of each sequence, then every second one, and so on, and
    `batch_sizes` says how many each step has. If the sequences had to be sorted, `sorted_indices`
    has the original position of each, and `unsorted_indices` is its inverse.
    """

    __slots__ = ()

    def __new__(
        cls,
        data: Tensor,
        batch_sizes: Tensor | None = None,
        sorted_indices: Tensor | None = None,
        unsorted_indices: Tensor | None = None,
    ) -> Self:
        if batch_sizes is None:
            if not (isinstance(data, list | tuple) and len(data) >= 2):
                raise TypeError("PackedSequence: batch_sizes must be given with the data")
            return cls(*data)
        if unsorted_indices is None:
            unsorted_indices = invert_permutation(sorted_indices)
        return super().__new__(cls, data, batch_sizes, sorted_indices, unsorted_indices)

    to, cpu, cuda, pin_memory = map(_converting, ["to", "cpu", "cuda", "pin_memory"])
    double, float, half = map(_converting, ["double", "float", "half"])
    long, int, short, char, byte = map(_converting, ["long", "int", "short", "char", "byte"])

    @property
    def is_cuda(self) -> bool:
        """Whether the data is on an NVIDIA GPU."""
        return self.data.is_cuda

    def is_pinned(self) -> bool:
        """Whether the data is in page-locked memory."""
        return self.data.is_pinned()


def invert_permutation(permutation: Tensor | None) -> Tensor | None:
    """The permutation that undoes another; None for None."""
    return None if permutation is None else permutation.argsort()


def _checked_batch_sizes(caller: str, sequence: PackedSequence) -> np.ndarray:
    sizes, rows = np.array(sequence.batch_sizes.tolist(), np.int64), len(sequence.data)
    if sizes.ndim != 1 or not sizes.size or sizes[-1] <= 0 or (np.diff(sizes) > 0).any():
        raise RuntimeError(f"{caller}: batch_sizes must be positive and never grow, got {sizes}")
    if sizes.sum() != rows:
        raise RuntimeError(
            f"{caller}: batch_sizes must add up to the data's {rows} rows, got {sizes.sum()}"
        )
    return sizes


def _checked_lengths(caller: str, lengths: Any, padded: Tensor, batch_first: bool) -> np.ndarray:
    if not isinstance(padded, Tensor):
        raise TypeError(f"{caller}: the sequences must be a tensor, not {describe(padded)}")
    check_min_rank(f"{caller}: the padded sequences", padded, 2)
    steps, batch = padded.shape[1::-1] if batch_first else padded.shape[:2]
    given = lengths if isinstance(lengths, Tensor) else tensor(lengths, device="cpu")
    values = np.array(given.tolist())
    if values.shape != (batch,):
        raise RuntimeError(f"{caller}: lengths must have shape {(batch,)}, got {values.shape}")
    if not ((values >= 0) & (values <= steps)).all():
        raise RuntimeError(f"{caller}: lengths must be from 0 to the {steps} steps, got {values}")
    return values.astype(np.int64)


def _runs(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For runs of these lengths laid end to end: each element's run, and its place within it."""
    run = np.repeat(np.arange(len(counts)), counts)
    return run, np.arange(len(run)) - (np.cumsum(counts) - counts)[run]


def _index(places: Sequence[np.ndarray], like: Tensor, batch_first: bool) -> tuple[Tensor, ...]:
    """The index into a padded batch, from each packed row's step and sample."""
    pair = places[::-1] if batch_first else places
    return tuple(tensor(index, device=like.device) for index in pair)


def pack_padded_sequence(
    input: Tensor,
    lengths: Tensor | Sequence[int],
    batch_first: bool = False,
    enforce_sorted: bool = True,
) -> PackedSequence:
    """Pack a padded batch, (length, batch, ...) or with `batch_first` (batch, length, ...).

    Unless `enforce_sorted` is false, `lengths` must run from the longest to the shortest.

    >>> packed = pack_padded_sequence(flow.tensor([[1, 2, 3], [4, 0, 0]]), [3, 1], batch_first=True)
    >>> packed.data, packed.batch_sizes
    (tensor([1, 4, 2, 3]), tensor([2, 1, 1]))
    """
    name = "pack_padded_sequence"
    counts = _checked_lengths(name, lengths, input, batch_first)
    if not input.numel():
        raise RuntimeError(f"{name}: input must not be empty, got shape {tuple(input.shape)}")
    if not counts.all():
        raise RuntimeError(f"{name}: lengths must be positive, got {counts}")
    if enforce_sorted and (np.diff(counts) > 0).any():
        raise RuntimeError(
            f"{name}: lengths must not increase, got {counts}; enforce_sorted=False sorts them"
        )
    order, sizes = np.argsort(-counts, kind="stable"), np.bincount(_runs(counts)[1])
    step, slot = _runs(sizes)
    data = input[_index((step, order[slot]), input, batch_first)]
    sorted_indices = None if enforce_sorted else tensor(order, device=input.device)
    return PackedSequence(data, tensor(sizes, device="cpu"), sorted_indices)


def _padded(
    rows: Tensor,
    places: Sequence[np.ndarray],
    steps: int,
    batch: int,
    batch_first: bool,
    padding_value: Number,
) -> Tensor:
    shape = (batch, steps) if batch_first else (steps, batch)
    padded = rows.new_full((*shape, *rows.shape[1:]), padding_value)
    padded[_index(places, rows, batch_first)] = rows
    return padded


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: Number = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Undo `pack_padded_sequence`: the batch in its original order, and its lengths.

    It is padded to `total_length` steps, by default those of its longest sequence.
    """
    name = "pad_packed_sequence"
    if not isinstance(sequence, PackedSequence):
        raise TypeError(f"{name}: sequence must be a PackedSequence, not {describe(sequence)}")
    sizes = _checked_batch_sizes(name, sequence)
    steps = len(sizes) if total_length is None else as_int(f"{name}: total_length", total_length)
    if steps < len(sizes):
        raise ValueError(f"{name}: total_length must be at least {len(sizes)}, got {steps}")
    (step, sample), batch = _runs(sizes), int(sizes[0])
    if sequence.sorted_indices is not None:
        order = np.array(sequence.sorted_indices.tolist())
        if not np.array_equal(np.sort(order, None), np.arange(batch)):
            raise RuntimeError(f"{name}: sorted_indices must permute {batch} samples, got {order}")
        sample = order[sample]
    padded = _padded(sequence.data, (step, sample), steps, batch, batch_first, padding_value)
    return padded, tensor(np.bincount(sample), device="cpu")


def pad_sequence(
    sequences: Iterable[Tensor],
    batch_first: bool = False,
    padding_value: Number = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """Stack tensors that differ in their first dimension, padding each to the longest.

    >>> pad_sequence([flow.tensor([1, 2, 3]), flow.tensor([4])], batch_first=True)
    tensor([[1, 2, 3],
            [4, 0, 0]])
    """
    name = "pad_sequence"
    check_choice(f"{name}: padding_side", padding_side, ("left", "right"), RuntimeError)
    items = list(sequences) if isinstance(sequences, Iterable) else []
    if not items:
        raise RuntimeError(f"{name}: sequences must hold at least one tensor")
    for position, item in enumerate(items):
        if not isinstance(item, Tensor):
            raise TypeError(f"{name}: sequence {position} must be a tensor, not {describe(item)}")
        check_min_rank(f"{name}: sequence {position}", item, 1)
        if item.shape[1:] != items[0].shape[1:]:
            raise RuntimeError(
                f"{name}: shapes may differ only in length, but sequence 0 has"
                f" {tuple(items[0].shape)} and sequence {position} has {tuple(item.shape)}"
            )
    lengths = np.array([len(item) for item in items])
    (sample, step), steps = _runs(lengths), int(lengths.max())
    if padding_side == "left":
        step += steps - lengths[sample]
    rows = cat([item.to(items[0].dtype) for item in items])
    return _padded(rows, (step, sample), steps, len(items), batch_first, padding_value)


def unpad_sequence(
    padded_sequences: Tensor, lengths: Tensor | Sequence[int], batch_first: bool = False
) -> list[Tensor]:
    """Undo `pad_sequence`: a copy of each sequence, cut to its length."""
    counts = _checked_lengths("unpad_sequence", lengths, padded_sequences, batch_first).tolist()
    items = padded_sequences.unbind(0 if batch_first else 1)
    return [item[:count].clone() for item, count in zip(items, counts, strict=True)]


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """Pack a list of tensors that differ in their first dimension; see `pack_padded_sequence`."""
    padded = pad_sequence(sequences)
    return pack_padded_sequence(padded, [len(x) for x in sequences], enforce_sorted=enforce_sorted)


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    """Undo `pack_sequence`."""
    return unpad_sequence(
        *pad_packed_sequence(packed_sequences, batch_first=True), batch_first=True
    )
