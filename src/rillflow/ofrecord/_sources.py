"""What readers and random layers share: their layout over ranks, and their seeds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from rillflow import _system
from rillflow._comm import world
from rillflow._core.annotations import DeviceLike
from rillflow._core.checks import as_int, check_positive
from rillflow._core.device import CPU
from rillflow._core.modes import modes
from rillflow._core.sbp import Split
from rillflow._distributed.conversion import checked_placement
from rillflow._distributed.placement import BROADCAST, Placement, SbpLike, Sharding
from rillflow._ops.random.generator import Generator, default_generator
from rillflow._transforms.tracing import current_tracer, graph_break
from rillflow.nn.modules._layer import Layer
from rillflow.ofrecord import _host
from rillflow.ofrecord._buffer import check_cpu

reading = _system.fork_safe_lock()
"""Held while a reader moves on, so that threads take turns and a forked child finds it whole."""


def positive_int(name: str, value: Any) -> int:
    check_positive(name, number := as_int(name, value), ValueError)
    return number


def generator_for(name: str, seed: int | None) -> Generator | None:
    """None stands for the default generator."""
    return None if seed is None else Generator().manual_seed(as_int(name, seed))


class Shard(NamedTuple):
    """This rank's share of a dataset."""

    position: int
    total: int
    batch_size: int


class Source(Layer):
    """A layer that makes batches from nothing, as local values or as global ones."""

    def __init__(
        self,
        batch_size: int,
        device: DeviceLike | None,
        placement: Placement | None,
        sbp: SbpLike | None,
    ) -> None:
        super().__init__()
        self.batch_size = positive_int("batch_size", batch_size)
        check_cpu(device)
        if (placement is None) != (sbp is None):
            raise ValueError("placement and sbp must be given together")
        self.placement, self.sbp = placement, None
        if placement is not None and sbp is not None:
            if device is not None:
                raise ValueError("device and placement must not both be given")
            self.sbp = checked_placement(placement)._sharding(sbp).sbp
            if not set(self.sbp) <= {Split(0), BROADCAST}:
                raise ValueError(f"sbp must be split(0) or broadcast, got {self.sbp}")

    @property
    def _sharding(self) -> Sharding | None:
        return self.placement._sharding(self.sbp) if self.placement and self.sbp else None

    def _shard(self) -> Shard:
        """Local readers share the data among all ranks. Replicas of a broadcast read the same."""
        if (sharding := self._sharding) is None:
            return Shard(world.rank(), world.size(), self.batch_size)
        mesh, position, total = sharding.placement, 0, 1
        coordinates = mesh._coordinates.get(world.rank(), (0,) * len(mesh._shape))
        for sbp, count, index in zip(sharding.sbp, mesh._shape, coordinates, strict=True):
            if sbp is not BROADCAST:
                position, total = position * count + index, total * count
        if self.batch_size < total:
            raise ValueError(
                f"batch_size must be at least the {total} ranks that split it, or some would never"
                f" read their share; got {self.batch_size}"
            )
        return Shard(position, total, sharding.shard_shape((self.batch_size,))[0])

    def _check_shard(self, made_for: Shard) -> None:
        """A reader that was unpickled on another rank would repeat one share, and miss others."""
        if made_for[:2] != (own := self._shard())[:2]:
            raise RuntimeError(
                f"{type(self).__name__}: it was made to read share {made_for.position} of"
                f" {made_for.total}, but this rank has share {own.position} of {own.total}; let"
                " each rank make its own reader"
            )

    def _drawn_seed(self) -> str:
        """A seed from the default generator, which the placement's ranks have in common."""
        return str(default_generator._next_draw(self.placement or CPU))


def next_items(name: str, read: Callable[[], list[Any]]) -> Any:
    if modes.backward is not None:
        raise RuntimeError(
            f"{name}: a backward pass would read another batch; keep readers out of checkpoints"
        )
    return _host.call(name, read)


def check_not_traced() -> None:
    if current_tracer() is not None:
        graph_break("a reader must be made outside `build`, or each trace would start it again")
