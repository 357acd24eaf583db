"""Collections of samples."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from rillflow._core.tensor import Tensor
from rillflow._ops.random.draws import randperm
from rillflow._ops.random.generator import Generator

__all__ = [
    "ChainDataset", "ConcatDataset", "Dataset", "IterableDataset", "StackDataset", "Subset",
    "TensorDataset", "random_split",
]  # fmt: skip

T = TypeVar("T", covariant=True)


class Dataset(Generic[T]):
    """Samples that are fetched by index. A subclass defines `__getitem__` and `__len__`."""

    def __getitem__(self, index: Any) -> T:
        raise NotImplementedError(f"{type(self).__name__} defines no __getitem__")

    def __add__(self, other: Dataset[T]) -> Dataset[T]:
        return ConcatDataset([self, other])


class IterableDataset(Dataset[T]):
    """Samples that come as a stream. A subclass defines `__iter__`."""

    def __iter__(self) -> Iterator[T]:
        raise NotImplementedError(f"{type(self).__name__} defines no __iter__")

    def __add__(self, other: Dataset[T]) -> Dataset[T]:
        return ChainDataset([self, other])


def samples_at(dataset: Any, indices: Sequence[Any]) -> Any:
    """Several samples: in one call if the dataset has `__getitems__`."""
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(indices)
    return [dataset[index] for index in indices]


def _check_one_length(owner: str, parts: Iterable[Any]) -> None:
    if len(lengths := {len(part) for part in parts}) != 1:
        raise ValueError(f"{owner}: the parts must have one length, got {sorted(lengths)}")


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """The rows of equally long tensors, side by side."""

    def __init__(self, *tensors: Tensor) -> None:
        _check_one_length("TensorDataset", tensors)
        self.tensors = tensors

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(tensor[index] for tensor in self.tensors)

    def __len__(self) -> int:
        return len(self.tensors[0])


class StackDataset(Dataset[Any]):
    """Equally long datasets side by side: tuples of their samples, or dicts if they are named.

    >>> flow.utils.data.StackDataset(word=["one", "two"], number=[1, 2])[1]
    {'word': 'two', 'number': 2}
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if bool(args) == bool(kwargs):
            raise ValueError("StackDataset: give datasets either by position or by name")
        self.datasets, self._parts = args or kwargs, args or tuple(kwargs.values())
        _check_one_length("StackDataset", self._parts)

    def __getitem__(self, index: Any) -> Any:
        samples = tuple(part[index] for part in self._parts)
        if isinstance(self.datasets, dict):
            return dict(zip(self.datasets, samples, strict=True))
        return samples

    def __len__(self) -> int:
        return len(self._parts[0])


class Subset(Dataset[T]):
    """The samples of a dataset at some indices."""

    def __init__(self, dataset: Dataset[T], indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __getitem__(self, index: Any) -> T:
        if isinstance(index, list):
            return self.dataset[[self.indices[i] for i in index]]
        return self.dataset[self.indices[index]]

    def __getitems__(self, indices: Sequence[int]) -> Any:
        if type(self).__getitem__ is not Subset.__getitem__:  # A subclass must see every sample.
            return [self[i] for i in indices]
        return samples_at(self.dataset, [self.indices[i] for i in indices])

    def __len__(self) -> int:
        return len(self.indices)


class ConcatDataset(Dataset[T]):
    """Datasets, one after another."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if not self.datasets:
            raise ValueError("ConcatDataset: datasets is empty")
        if any(isinstance(dataset, IterableDataset) for dataset in self.datasets):
            raise TypeError("ConcatDataset: streams have no indices; use ChainDataset for them")
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __getitem__(self, index: int) -> T:
        if not -len(self) <= index < len(self):
            raise IndexError(
                f"ConcatDataset: index {index} is out of range for {len(self)} samples"
            )
        part = bisect.bisect_right(self.cumulative_sizes, index := index % len(self))
        return self.datasets[part][index - (self.cumulative_sizes[part - 1] if part else 0)]

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]


class ChainDataset(IterableDataset[Any]):
    """Streams, one after another."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = datasets

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self.datasets)

    def __len__(self) -> int:
        return sum(map(len, self.datasets))


def random_split(
    dataset: Any, lengths: Sequence[float], generator: Generator | None = None
) -> list[Subset[Any]]:
    """Disjoint random subsets, of the given sizes or of fractions that add up to one.

    >>> [len(part) for part in flow.utils.data.random_split(range(10), [0.75, 0.25])]
    [8, 2]
    """
    total, sizes = len(dataset), [int(length) for length in lengths]
    if math.isclose(sum(lengths), 1):
        sizes = [math.floor(total * fraction) for fraction in lengths]
        for i in range(total - sum(sizes)):
            sizes[i % len(sizes)] += 1
    if sum(sizes) != total or min(sizes) < 0:
        raise ValueError(
            f"random_split: lengths must add up to {total} or to 1, and none may be negative;"
            f" got {list(lengths)}"
        )
    order = randperm(total, generator=generator, device="cpu")
    return [Subset(dataset, part.tolist()) for part in order.split(sizes)]
