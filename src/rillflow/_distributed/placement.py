"""Meshes of ranks, and the part of a tensor that each rank holds."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from rillflow._backends.cuda import gpus, runtime
from rillflow._comm import world
from rillflow._comm.process_group import communicator_of
from rillflow._core.checks import describe
from rillflow._core.device import CPU, NO_BACKEND, Device
from rillflow._core.dialect import qualified
from rillflow._core.sbp import Sbp, Split, Unsplit
from rillflow._core.spec import Shape
from rillflow._core.tensor import Tensor

T = TypeVar("T")

Box: TypeAlias = tuple[range, ...]
"""A block of a tensor: a range for each dimension."""

SbpLike: TypeAlias = Sbp | Sequence[Sbp]

BROADCAST, PARTIAL_SUM = Unsplit.BROADCAST, Unsplit.PARTIAL_SUM


def _checked_ranks(ranks: Any) -> np.ndarray:
    try:
        mesh = np.array(ranks)
    except ValueError:
        raise ValueError(
            f"placement: the rows of ranks must be equally long, got {ranks}"
        ) from None
    if not mesh.size or not mesh.ndim or mesh.dtype.kind not in "iu":
        raise ValueError(f"placement: ranks must be a list of integers, or of lists; got {ranks!r}")
    if len(np.unique(mesh)) != mesh.size:
        raise ValueError(f"placement: ranks must name each rank at most once, got {mesh.tolist()}")
    if not 0 <= mesh.min() <= mesh.max() < world.size():
        raise ValueError(
            f"placement: ranks must be from 0 to {world.size() - 1}, got {mesh.tolist()}"
        )
    return mesh


def _device_of_this_rank(type: str) -> Device:
    if type == "cpu":
        return CPU
    if obstacle := runtime.probe().obstacle:
        raise RuntimeError(f"placement: type 'cuda' is not available: {obstacle}")
    return gpus.find(gpus.of_this_rank())


class Placement(Device):
    """The ranks that hold a global tensor. Nested lists make a mesh of several axes.

    It is also such a tensor's `device`: a tensor that is made on it, or moved to it, is broadcast.
    With the type "cuda", each rank's shard is on the GPU that its local rank numbers. If a host has
    more ranks than GPUs, they take them in turns.

    >>> flow.placement("cpu", ranks=[0])
    rillflow.placement(type="cpu", ranks=[0])
    """

    __module__, __qualname__ = "rillflow", "placement"
    __slots__ = ("_coordinates", "_local", "_members", "_shape")
    _kind = "global"
    _backend = NO_BACKEND
    _local: Device
    _shape: Shape
    _members: tuple[int, ...]
    _coordinates: dict[int, Shape]

    def __new__(cls, type: str, ranks: Any) -> Placement:
        if type not in ("cpu", "cuda"):
            raise ValueError(f"placement: type must be 'cpu' or 'cuda', got {describe(type)}")
        local, mesh = _device_of_this_rank(type), _checked_ranks(ranks)
        return _interned(local, mesh.shape, tuple(mesh.ravel().tolist()))

    def __init__(self, type: str, ranks: Any) -> None:
        pass

    @classmethod
    def all(cls, type: str) -> Placement:
        """Every rank of the job, on one axis."""
        return cls(type, range(world.size()))

    @property
    def ranks(self) -> np.ndarray:
        """The mesh."""
        return np.reshape(self._members, self._shape)

    def __repr__(self) -> str:
        return qualified(f'placement(type="{self.type}", ranks={self.ranks.tolist()})')

    __str__ = __repr__
    __eq__, __hash__ = object.__eq__, object.__hash__  # Equal placements are one object.

    def __reduce__(self) -> tuple[object, ...]:
        return Placement, (self.type, self.ranks.tolist())

    def _on(self, device: Device) -> Placement:
        """The same ranks, on the type of a local device."""
        return _interned(_device_of_this_rank(device.type), self._shape, self._members)

    def _broadcast_object(self, value: T) -> T:
        group = communicator_of(self._members)
        return value if group.position < 0 else group.broadcast_object("a random draw", value)

    def _from_data(self, tensor: Tensor) -> Tensor:
        return tensor._replicate(self)

    def _sharding(self, sbp: SbpLike) -> Sharding:
        given = tuple(sbp) if isinstance(sbp, list | tuple) else (sbp,)
        for one in given:
            if not isinstance(one, Sbp):
                raise TypeError(f"sbp must come from {qualified('sbp')}, not be {describe(one)}")
        if len(given) != len(self._shape):
            raise ValueError(
                f"sbp must have one entry for each of the placement's {len(self._shape)} axes,"
                f" got {given}"
            )
        return sharding_of(self, given)

    @property
    def _replicated(self) -> Sharding:
        return sharding_of(self, (BROADCAST,) * len(self._shape))

    @property
    def _callers(self) -> Placement:
        """The ranks that run the operations on its tensors: all of the job's."""
        return self if len(self._members) == world.size() else Placement.all(self.type)

    def _box(self, shape: Shape, sbps: Sequence[Sbp], coordinates: Shape) -> Box:
        box = [range(size) for size in shape]
        for sbp, count, index in zip(sbps, self._shape, coordinates, strict=True):
            if isinstance(sbp, Split):
                box[sbp.dim] = _split_range(box[sbp.dim], count, index)
        return tuple(box)

    def _along(self, axes: Sequence[int], rank: int) -> tuple[int, ...]:
        """The ranks whose coordinates differ from one's only on some axes."""
        index = [slice(None) if i in axes else at for i, at in enumerate(self._coordinates[rank])]
        return tuple(self.ranks[tuple(index)].ravel().tolist())


@functools.cache
def _interned(local: Device, shape: Shape, members: tuple[int, ...]) -> Placement:
    placement = object.__new__(Placement)
    placement.type, placement.index, placement._local = local.type, None, local
    placement._shape, placement._members = shape, members
    placement._coordinates = dict(zip(members, np.ndindex(shape), strict=True))
    return placement


def on_device(device: Device, ranks: Sequence[int]) -> Placement:
    """A row of ranks, of which this one uses a given local device, as those of a mesh may."""
    return _interned(device, (len(ranks),), tuple(ranks))


def imagined_placement(shape: Shape, ranks: Iterable[int]) -> Placement:
    """A mesh of ranks that the job need not have, to plan for."""
    return _interned(CPU, shape, tuple(ranks))


def _split_range(positions: range, count: int, index: int) -> range:
    """One of `count` parts. The first ones take the remainder."""
    size, extra = divmod(len(positions), count)
    start = index * size + min(index, extra)
    return positions[start : start + size + (index < extra)]


class Sharding(Device):
    """A placement with an sbp for each axis. Factories take it as their device."""

    __slots__ = ("placement", "sbp")
    _kind = "global"
    _backend = NO_BACKEND

    def __init__(self, placement: Placement, sbp: tuple[Sbp, ...]) -> None:
        self.type, self.index, self.placement, self.sbp = placement.type, None, placement, sbp

    @property
    def _local(self) -> Device:
        return self.placement._local

    def on(self, device: Device) -> Sharding:
        """The same ranks and sbp, on the type of a local device."""
        return sharding_of(self.placement._on(device), self.sbp)

    @property
    def letters(self) -> str:
        letters: dict[Sbp, str] = {BROADCAST: "B", PARTIAL_SUM: "P"}
        short = (f"S({x.dim})" if isinstance(x, Split) else letters[x] for x in self.sbp)
        return ", ".join(short)

    def __repr__(self) -> str:
        return f"{self.letters} on {self.placement.ranks.tolist()}"

    __str__ = __repr__
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __reduce__(self) -> tuple[object, ...]:
        return Placement._sharding, (self.placement, self.sbp)

    def _broadcast_object(self, value: T) -> T:
        return self.placement._broadcast_object(value)

    def axes(self, kind: Unsplit) -> list[int]:
        return [axis for axis, sbp in enumerate(self.sbp) if sbp is kind]

    def with_sbp(self, axes: Sequence[int], sbp: Sbp) -> Sharding:
        changed = (sbp if axis in axes else old for axis, old in enumerate(self.sbp))
        return sharding_of(self.placement, tuple(changed))

    @property
    def summed(self) -> Sharding:
        """The same, with broadcast in place of each partial sum."""
        return self.with_sbp(self.axes(PARTIAL_SUM), BROADCAST)

    def check_fits(self, shape: Shape) -> None:
        for sbp in self.sbp:
            if isinstance(sbp, Split) and sbp.dim >= len(shape):
                raise ValueError(f"a tensor of shape {shape} has no dimension {sbp.dim} to split")

    def box(self, shape: Shape, rank: int) -> Box | None:
        """The box that a rank holds, or None outside the placement. Axes split in their order."""
        if (coordinates := self.placement._coordinates.get(rank)) is None:
            return None
        return self.placement._box(shape, self.sbp, coordinates)

    def shard_shape(self, shape: Shape) -> Shape:
        """The shape of this rank's shard. Outside the placement it is empty."""
        box = self.box(shape, world.rank())
        return (0,) if box is None else tuple(map(len, box))


sharding_of = functools.cache(Sharding)
world.on_move.append(_interned.cache_clear)  # What is cached for a placement depends on the rank.
