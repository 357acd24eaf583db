"""Sharing a dataset among processes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sized

from rillflow._comm import world
from rillflow._core.checks import check_positive
from rillflow._ops.random.generator import Generator
from rillflow.utils.data.sampler import Sampler, shuffled

__all__ = ["DistributedSampler"]


class DistributedSampler(Sampler[int]):
    """One rank's share of the indices. Call `set_epoch` before each pass, for a new order.

    All shares are equally long: some indices come twice or, with `drop_last`, are left out.
    `num_replicas` and `rank` default to the job's size and this process's rank.

    >>> list(flow.utils.data.DistributedSampler(range(5), num_replicas=2, rank=1, shuffle=False))
    [1, 3, 0]
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        count = world.size() if num_replicas is None else num_replicas
        rank = world.rank() if rank is None else rank
        check_positive("DistributedSampler: num_replicas", count, ValueError)
        if not 0 <= rank < count:
            raise ValueError(f"DistributedSampler: rank must be from 0 to {count - 1}, got {rank}")
        self.dataset, self.num_replicas, self.rank = dataset, count, rank
        self.shuffle, self.seed, self.drop_last, self.epoch = shuffle, seed, drop_last, 0
        self.num_samples = (len(dataset) + (0 if drop_last else count - 1)) // count
        self.total_size = self.num_samples * count

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. All ranks must give the same number."""
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        size, generator = len(self.dataset), Generator().manual_seed(self.seed + self.epoch)
        order = itertools.cycle(shuffled(size, generator) if self.shuffle else range(size))
        return itertools.islice(order, self.rank, self.total_size, self.num_replicas)

    def __len__(self) -> int:
        return self.num_samples
