"""Orders in which to visit a dataset."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence, Sized
from typing import Any, Generic, TypeVar

import numpy as np

from rillflow._core.checks import as_int, check_positive
from rillflow._core.dtype import float64, int64
from rillflow._core.tensor import Tensor
from rillflow._ops.creation.data import as_tensor
from rillflow._ops.creation.factories import empty
from rillflow._ops.random.draws import rand, randint, randperm
from rillflow._ops.random.generator import Generator, twisting

__all__ = [
    "BatchSampler", "RandomSampler", "Sampler", "SequentialSampler", "SubsetRandomSampler",
    "WeightedRandomSampler",
]  # fmt: skip

T = TypeVar("T", covariant=True)


def shuffled(count: int, generator: Generator | None) -> list[int]:
    return randperm(count, generator=generator, device="cpu").tolist()


def drawn_seed(generator: Generator | None) -> int:
    """A seed for another generator."""
    if twisting(generator):
        return int(empty((), dtype=int64, device="cpu").random_(generator=generator))
    return int(randint(2**62, (), generator=generator, device="cpu"))


def _check_count(name: str, count: int) -> None:
    check_positive(name, as_int(name, count), ValueError)


class Sampler(Generic[T]):
    """An iterable of indices. A subclass defines `__iter__`, and `__len__` if it can."""

    def __iter__(self) -> Iterator[T]:
        raise NotImplementedError(f"{type(self).__name__} defines no __iter__")


class SequentialSampler(Sampler[int]):
    """Every index, in order."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    """Indices in a new random order each time; `num_samples` of them, by default one for each."""

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        self.data_source, self.replacement, self.generator = data_source, replacement, generator
        self._num_samples = num_samples
        check_positive("RandomSampler: the dataset's length", len(data_source), ValueError)
        _check_count("RandomSampler: num_samples", self.num_samples)

    @property
    def num_samples(self) -> int:
        """How many indices one pass gives."""
        return len(self.data_source) if self._num_samples is None else self._num_samples

    def __iter__(self) -> Iterator[int]:
        size, count = len(self.data_source), self.num_samples
        if twisting(self.generator):
            return self._as_pytorch(size, count)
        if self.replacement:
            return iter(randint(size, (count,), generator=self.generator, device="cpu").tolist())
        rounds = (shuffled(size, self.generator) for _ in itertools.count())
        return itertools.islice(itertools.chain.from_iterable(rounds), count)

    def _as_pytorch(self, size: int, count: int) -> Iterator[int]:
        """PyTorch's order. It makes the same draws at the same times, even an unused last one."""
        generator = self.generator or Generator().manual_seed(drawn_seed(None))
        step = 32 if self.replacement else size
        for start in range(0, count + 1, step):
            length = min(count - start, step)
            if self.replacement:
                yield from randint(size, (length,), generator=generator, device="cpu").tolist()
            else:
                yield from shuffled(size, generator)[:length]

    def __len__(self) -> int:
        return self.num_samples


class SubsetRandomSampler(Sampler[int]):
    """The given indices, in a new random order each time."""

    def __init__(self, indices: Sequence[int], generator: Generator | None = None) -> None:
        self.indices, self.generator = indices, generator

    def __iter__(self) -> Iterator[int]:
        if twisting(self.generator):
            return self._as_pytorch()
        return (self.indices[i] for i in shuffled(len(self), self.generator))

    def _as_pytorch(self) -> Iterator[int]:
        """PyTorch's order. As there, the draw happens when the first index is taken."""
        yield from (self.indices[i] for i in shuffled(len(self), self.generator))

    def __len__(self) -> int:
        return len(self.indices)


class WeightedRandomSampler(Sampler[int]):
    """`num_samples` indices, each drawn with a probability in proportion to its weight.

    >>> list(flow.utils.data.WeightedRandomSampler([0, 0, 5], num_samples=3))
    [2, 2, 2]
    """

    def __init__(
        self,
        weights: Sequence[float] | Tensor,
        num_samples: int,
        replacement: bool = True,
        generator: Generator | None = None,
    ) -> None:
        _check_count("WeightedRandomSampler: num_samples", num_samples)
        self.weights = as_tensor(weights, float64, "cpu").detach()
        self.num_samples, self.replacement, self.generator = num_samples, replacement, generator
        values = self.weights.numpy()
        if values.ndim != 1 or not (0 < values.sum() < np.inf and values.min() >= 0):
            raise ValueError(
                "WeightedRandomSampler: weights must be a vector of finite numbers that are not"
                " negative and not all zero"
            )
        if not replacement and num_samples > len(values):
            raise ValueError(
                f"WeightedRandomSampler: without replacement, num_samples must be at most"
                f" {len(values)}, got {num_samples}"
            )

    def __iter__(self) -> Iterator[int]:
        if twisting(self.generator):
            return self._as_pytorch()
        count = self.num_samples if self.replacement else len(self.weights)
        uniform = rand(count, dtype=float64, generator=self.generator, device="cpu")
        if self.replacement:
            bounds = self.weights.numpy().cumsum()
            return iter(bounds.searchsorted(uniform.numpy() * bounds[-1], "right").tolist())
        arrivals = -uniform.log() / self.weights  # Exponential times, with the weights as rates.
        return iter(arrivals.numpy().argsort()[: self.num_samples].tolist())

    def _as_pytorch(self) -> Iterator[int]:
        """PyTorch's order. As there, the draw happens when the first index is taken."""
        count, generator = self.num_samples, self.generator
        yield from self.weights.multinomial(count, self.replacement, generator=generator).tolist()

    def __len__(self) -> int:
        return self.num_samples


class BatchSampler(Sampler[list[Any]]):
    """Another sampler's indices in lists of `batch_size`.

    >>> list(flow.utils.data.BatchSampler(range(5), 2, drop_last=False))
    [[0, 1], [2, 3], [4]]
    """

    def __init__(self, sampler: Any, batch_size: int, drop_last: bool) -> None:
        _check_count("BatchSampler: batch_size", batch_size)
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def __iter__(self) -> Iterator[list[Any]]:
        indices = iter(self.sampler)
        while batch := list(itertools.islice(indices, self.batch_size)):
            if len(batch) == self.batch_size or not self.drop_last:
                yield batch

    def __len__(self) -> int:
        whole, rest = divmod(len(self.sampler), self.batch_size)
        return whole + bool(rest and not self.drop_last)
