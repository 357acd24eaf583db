"""Iterating over a dataset in batches."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from rillflow import _system
from rillflow._core.checks import as_int, check_not_negative, check_positive
from rillflow._core.device import current_accelerator
from rillflow._ops.random.generator import Generator, twisting
from rillflow.utils.data._collate import default_collate, default_convert
from rillflow.utils.data._fetcher import EndOfStream, Fetcher
from rillflow.utils.data._pinning import pinned
from rillflow.utils.data._worker_pool import WorkerPool
from rillflow.utils.data.dataset import IterableDataset
from rillflow.utils.data.sampler import BatchSampler, RandomSampler, SequentialSampler, drawn_seed

__all__ = ["DataLoader", "default_collate"]

T = TypeVar("T", covariant=True)


class _Endless:
    """The sampler of an iterable dataset: it yields None for ever, since there are no indices."""

    def __iter__(self) -> Iterator[None]:
        return itertools.repeat(None)


def _check_workers(count: int, prefetch: int | None, persistent: bool, timeout: float) -> None:
    name = "DataLoader: num_workers"
    check_not_negative(name, as_int(name, count), ValueError)
    check_not_negative("DataLoader: timeout", timeout, ValueError)
    if prefetch is not None:
        check_positive("DataLoader: prefetch_factor", prefetch, ValueError)
    if not count and (prefetch or persistent or timeout):
        raise ValueError("DataLoader: prefetch_factor, persistent_workers and timeout need workers")


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, int) and isinstance(b, int) and a == b)


class _DatasetKind:
    """The values of a loader's `_dataset_kind`."""

    Map, Iterable = 0, 1


class _BaseDataLoaderIter(Iterator[Any]):
    """A loader's iterator for one epoch. It supports `len`.

    Libraries resume an epoch by reading `_num_yielded`, and by wrapping this constructor to advance
    `_sampler_iter`. So no request is taken before it returns.
    """

    _batches: Iterator[Any]

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader, self._dataset, self._num_yielded = loader, loader.dataset, 0
        self._index_sampler, self._num_workers = loader._index_sampler, loader.num_workers
        self._pins = loader.pin_memory and current_accelerator() is not None
        self._base_seed, self._sampler_iter = loader._start()
        self._fetcher = Fetcher(
            loader.dataset, loader.collate_fn, loader._auto_collation, loader.drop_last
        )

    def __next__(self) -> Any:
        try:
            batch = next(self._batches)
        except EndOfStream:
            raise StopIteration from None
        self._num_yielded += 1
        return pinned(batch) if self._pins else batch

    def __len__(self) -> int:
        return len(self._loader)

    def __getstate__(self) -> Any:
        raise NotImplementedError("DataLoader: its iterator cannot be pickled; pickle the loader")


class _SingleProcessDataLoaderIter(_BaseDataLoaderIter):
    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self._batches = map(self._fetcher, self._sampler_iter)


class _MultiProcessingDataLoaderIter(_BaseDataLoaderIter):
    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        pool, persistent = loader._pool, loader.persistent_workers
        if pool is None or not pool.stop.alive:
            options = loader.worker_init_fn, loader.multiprocessing_context, persistent
            pool = WorkerPool(self._fetcher, loader.num_workers, self._base_seed, *options)
        loader._pool = pool if persistent else None
        prefetch = loader.prefetch_factor or 1
        self._batches = pool.batches(self._sampler_iter, prefetch, loader.timeout, loader.in_order)


class DataLoader(Generic[T]):
    """Batches of a dataset's samples, made here or by `num_workers` processes.

    A worker's `random`, NumPy and rillflow generators are seeded from `generator` when it starts.
    Its batches come in shared memory, which is reused once nothing refers to the batch.
    Where there is a GPU, `pin_memory` pins each batch. `pin_memory_device` is only a hint.

    >>> [batch.tolist() for batch in flow.utils.data.DataLoader(range(5), batch_size=2)]
    [[0, 1], [2, 3], [4]]
    """

    _pool: WorkerPool | None = None

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        is_stream = isinstance(dataset, IterableDataset)
        has_order, has_batches = bool(shuffle) or sampler is not None, batch_sampler is not None
        if is_stream and (has_order or has_batches):
            raise ValueError("DataLoader: an iterable dataset takes no shuffle and no sampler")
        if shuffle and sampler is not None:
            raise ValueError("DataLoader: give shuffle or sampler, not both")
        if has_batches and (batch_size != 1 or has_order or drop_last):
            raise ValueError(
                "DataLoader: batch_sampler excludes batch_size, shuffle, sampler and drop_last"
            )
        if batch_size is None and drop_last:
            raise ValueError("DataLoader: drop_last needs a batch_size")
        _check_workers(num_workers, prefetch_factor, persistent_workers, timeout)
        if is_stream:
            sampler = _Endless()
        elif shuffle:
            sampler = RandomSampler(dataset, generator=generator)
        elif sampler is None:
            sampler = SequentialSampler(dataset)
        if has_batches:
            batch_size = None
        elif batch_size is not None:
            batch_sampler = BatchSampler(sampler, batch_size, drop_last)
        if collate_fn is None:
            collate_fn = default_convert if batch_sampler is None else default_collate
        self.dataset, self.batch_size, self.drop_last = dataset, batch_size, drop_last
        self.sampler, self.batch_sampler, self.generator = sampler, batch_sampler, generator
        self.num_workers, self.worker_init_fn, self.timeout = num_workers, worker_init_fn, timeout
        self.prefetch_factor = prefetch_factor or (2 if num_workers else None)
        self.persistent_workers, self.collate_fn = persistent_workers, collate_fn
        self.multiprocessing_context, self.in_order = multiprocessing_context, in_order
        self.pin_memory, self.pin_memory_device = pin_memory, pin_memory_device

    def __setattr__(self, name: str, value: Any) -> None:
        is_built_in = name in ("batch_size", "drop_last", "sampler") and "in_order" in vars(self)
        if (
            is_built_in
            and self.batch_sampler is not None
            and not _is_same(value, getattr(self, name))
        ):
            raise ValueError(f"DataLoader: {name} cannot change; make a new loader")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pool": None}  # A copy starts workers of its own.

    # Libraries that rebuild or resume a loader read the next three.

    @property
    def _dataset_kind(self) -> int:
        is_stream = isinstance(self.dataset, IterableDataset)
        return _DatasetKind.Iterable if is_stream else _DatasetKind.Map

    @property
    def _auto_collation(self) -> bool:
        return self.batch_sampler is not None

    @property
    def _index_sampler(self) -> Any:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def __len__(self) -> int:
        if not isinstance(self.dataset, IterableDataset):
            return len(self._index_sampler)
        return len(BatchSampler(self.dataset, self.batch_size or 1, self.drop_last))

    def _start(self) -> tuple[int, Iterator[Any]]:
        """The workers' seed and a pass's requests. The shuffling depends on the order of draws."""
        if not twisting(self.generator):
            return drawn_seed(self.generator), iter(self._index_sampler)
        requests = iter(self._index_sampler)
        if self._pool is not None and self._pool.stop.alive:
            return 0, requests
        seed = drawn_seed(self.generator)
        return seed, iter(self._index_sampler) if self.num_workers else requests

    def _get_iterator(self) -> _BaseDataLoaderIter:
        if self.num_workers and _system.can_send_descriptors():
            return _MultiProcessingDataLoaderIter(self)
        if self.num_workers:
            warnings.warn(
                "DataLoader: this system cannot share memory with workers, so batches are made in"
                " this process, as with num_workers=0",
                stacklevel=3,
            )
        return _SingleProcessDataLoaderIter(self)

    def __iter__(self) -> Iterator[Any]:
        return self._get_iterator()
