"""`nn.OFRecordReader`."""

from __future__ import annotations

import os
import random

from rillflow._core.annotations import DeviceLike
from rillflow._core.checks import as_int, describe
from rillflow._core.dispatch.errors import reporting
from rillflow._distributed.placement import Placement, SbpLike, _split_range
from rillflow.ofrecord._buffer import TensorBuffer, record
from rillflow.ofrecord._messages import Record, message_type
from rillflow.ofrecord._parts import as_path, next_record, size_of
from rillflow.ofrecord._sources import (
    Shard,
    Source,
    check_not_traced,
    next_items,
    positive_int,
    reading,
)


class _Stream:
    """One shard's records, without end. It keeps an offset and no open file, so it can be copied.

    It has slots so that a graph, whose first run may fail, does not restore half of its state.
    """

    __slots__ = (
        "_batch", "_capacity", "_epoch", "_offset", "_paths", "_permutes", "_pool", "_queue",
        "_random", "_shard", "_size",
    )  # fmt: skip

    def __init__(
        self, paths: list[str], shard: Shard, permutes: bool, capacity: int, seed: object
    ) -> None:
        self._paths, self._shard, self._permutes, self._capacity = paths, shard, permutes, capacity
        self._random = random.Random(f"{seed} {shard.position}")
        self._epoch = self._offset = self._size = 0
        self._queue: list[str] = []
        """The parts that are left of this epoch, the current one last."""
        self._pool: list[Record] = []
        self._batch: list[Record] = []

    def _start_epoch(self) -> None:
        paths, (position, total, _) = self._paths.copy(), self._shard
        if self._permutes and self._epoch:
            random.Random(self._epoch).shuffle(paths)  # No rank's seed enters, so all agree.
        own = [paths[i] for i in _split_range(range(len(paths)), total, position)]
        if not self._epoch:  # A missing part is better found now than after hours.
            for path in paths if self._permutes else own:
                size_of(path)
        self._queue, self._epoch = own[::-1], self._epoch + 1

    def _add(self, item: Record) -> None:
        pool = self._pool
        if len(pool) < self._capacity:
            pool.append(item)
            return
        if pool:
            slot = self._random.randrange(len(pool))
            item, pool[slot] = pool[slot], item
        self._batch.append(item)

    def _read_part(self) -> None:
        """Read until the batch is full or the part ends."""
        size = size_of(path := self._queue[-1])
        if self._offset and size != self._size:
            raise RuntimeError(
                f"{path} changed at byte {self._offset} of its reading, from {self._size} bytes to"
                f" {size}"
            )
        self._size = size
        with open(path, "rb") as file:
            file.seek(self._offset)
            while self._offset < size and len(self._batch) < self._shard.batch_size:
                item = next_record(file, size)
                self._offset = file.tell()
                self._add(item)
        if self._offset == size:
            self._queue, self._offset = self._queue[:-1], 0

    def next_batch(self) -> list[Record]:
        """After an error it stays where it is, and has lost no record."""
        if len(self._paths) < self._shard.total:
            raise RuntimeError(
                f"data_part_num must be at least the {self._shard.total} ranks that share the"
                f" parts, got {len(self._paths)}"
            )
        with reading:
            while len(self._batch) < self._shard.batch_size:
                if not self._queue:
                    self._start_epoch()
                self._read_part()
            batch, self._batch = self._batch, []
        return batch


class OFRecordReader(Source):
    """Gives the next batch of records at each call, without end, also inside an `nn.Graph`.

    The parts' names are the prefix and a number, which zeros pad to `part_name_suffix_length`.
    Ranks take equal runs of parts. With a placement `batch_size` is global, and else each rank's.

    `random_shuffle` swaps each record with a random one of `shuffle_buffer_size` earlier ones. A
    `random_seed` of -1 follows `manual_seed`. `shuffle_after_epoch` permutes the parts after each
    pass, alike on all ranks. `name` is only a label.
    """

    @reporting(name="OFRecordReader")
    def __init__(
        self,
        ofrecord_dir: str | os.PathLike[str],
        batch_size: int = 1,
        data_part_num: int = 1,
        part_name_prefix: str = "part-",
        part_name_suffix_length: int = -1,
        random_shuffle: bool = False,
        shuffle_buffer_size: int = 1024,
        shuffle_after_epoch: bool = False,
        random_seed: int | None = -1,
        device: DeviceLike | None = None,
        placement: Placement | None = None,
        sbp: SbpLike | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(batch_size, device, placement, sbp)
        check_not_traced()
        message_type()
        if not isinstance(part_name_prefix, str):
            raise TypeError(f"part_name_prefix must be a string, not {describe(part_name_prefix)}")
        self.ofrecord_dir, self.name = as_path("ofrecord_dir", ofrecord_dir), name
        self.data_part_num = positive_int("data_part_num", data_part_num)
        self.random_shuffle, self.shuffle_after_epoch = random_shuffle, shuffle_after_epoch
        digits = as_int("part_name_suffix_length", part_name_suffix_length)
        names = (part_name_prefix + str(i).zfill(digits) for i in range(self.data_part_num))
        paths = [os.path.join(self.ofrecord_dir, x) for x in names]
        capacity = positive_int("shuffle_buffer_size", shuffle_buffer_size) if random_shuffle else 0
        seed: object = -1 if random_seed is None else as_int("random_seed", random_seed)
        if random_shuffle and seed == -1:
            seed = self._drawn_seed()
        self._stream = _Stream(paths, self._shard(), shuffle_after_epoch, capacity, seed)

    def forward(self) -> TensorBuffer:
        self._check_shard(self._stream._shard)
        items = next_items("OFRecordReader", self._stream.next_batch)
        return TensorBuffer(items, (self.batch_size,), self._sharding, record)


OfrecordReader = OFRecordReader
