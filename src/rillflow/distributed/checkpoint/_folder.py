"""What a sharded checkpoint of any version holds, and reading its leaves."""

from __future__ import annotations

import copy
import itertools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rillflow import cuda, serialization
from rillflow._comm import world
from rillflow._comm.communicator import Communicator
from rillflow._core.annotations import Tensor
from rillflow._core.device import CPU
from rillflow._core.pytree import tree_map
from rillflow._core.sbp import Split
from rillflow._core.spec import make_spec
from rillflow._distributed.placement import BROADCAST, Box, Placement, Sharding, sharding_of
from rillflow._distributed.reshard_plan import intersection, within
from rillflow._distributed.shards import spec_of, wrap_shard
from rillflow._ops.creation.factories import empty
from rillflow.distributed.checkpoint._format import (
    FORMAT,
    INDEX,
    SHARD,
    VERSION,
    Keys,
    entries_of,
    is_branch,
    is_stateful,
    outlined,
    sequence_like,
    spelled,
)
from rillflow.distributed.checkpoint._ranks import is_whole_job
from rillflow.distributed.checkpoint._values import unpickled
from rillflow.distributed.tensor._layout import layout_of


@dataclass
class Leaf:
    """A stored tensor or other value, with its entry in the index."""

    entry: dict[str, Any]
    number: int = -1
    differs_at: Keys | None = None
    """Its place, if the ranks stored different values there and none of them is this rank's."""

    @property
    def shape(self) -> tuple[int, ...] | None:
        """None if it is no tensor."""
        if isinstance(value := self.entry.get("value"), Tensor):
            return value._spec.shape
        return tuple(self.entry["shape"]) if "shape" in self.entry else None


def _parts(outline: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    yield keys, outline
    for key, part in () if isinstance(outline, Leaf) else entries_of(outline).items():
        yield from _parts(part, (*keys, key))


def _union(outlines: list[Any], keys: Keys = ()) -> Any:
    """All that any of them holds. Where they differ, the first one counts."""
    first = outlines[0]
    if isinstance(first, Leaf):
        is_common = all(other is first for other in outlines)
        return first if is_common else Leaf(first.entry, first.number, keys)
    kind = dict if isinstance(first, dict) else list | tuple
    alike = [entries_of(other) for other in outlines if isinstance(other, kind)]
    entries = {
        key: _union([other[key] for other in alike if key in other], (*keys, key))
        for key in dict.fromkeys(itertools.chain(*alike))
    }
    if kind is not dict:
        return sequence_like(first, entries.values())
    result = copy.copy(first)
    for key, part in entries.items():
        result[key] = part
    return result


def _outline_of_version_1(index: dict[str, Any]) -> Any:
    """That index holds rank 0's state itself, with meta tensors in the places of its tensors."""
    entries = enumerate(index["tensors"])

    def outline(part: Any) -> Any:
        if isinstance(part, Tensor):
            number, entry = next(entries)
            return Leaf(entry | {"shape": part._spec.shape, "dtype": part.dtype}, number)
        if not isinstance(part, dict | list | tuple) or not is_branch(part):
            return Leaf({"value": part})
        if not isinstance(part, dict):
            return sequence_like(part, map(outline, part))
        for key, item in part.items():
            part[key] = outline(item)
        return part

    return outline(index["state"])


class Folder:
    """A checkpoint as this rank sees it: what it stored itself comes before what others did."""

    may_lack_keys = False

    def __init__(
        self, path: Path, target: Any, weights_only: bool | None, ranks: Communicator
    ) -> None:
        self.path, self._weights_only, self._ranks = path, weights_only, ranks
        self._files: dict[int, dict[int, Any]] = {}
        self._has_warned = False
        index = self._read_index(target)
        self.version, self._generation = index["version"], index["generation"]
        if self.version == 1:
            states, self._world_size = [_outline_of_version_1(index)], index["world_size"]
        else:
            leaves = [Leaf(entry, number) for number, entry in enumerate(index["leaves"])]
            distinct = {id(state): state for state in index["states"]}
            outlines = {key: tree_map(leaves.__getitem__, x) for key, x in distinct.items()}
            states = [outlines[id(state)] for state in index["states"]]
            self._world_size = len(states)
        self._all = _union(list({id(state): state for state in states}.values()))
        places = {world.size(): world.rank(), len(ranks.ranks): ranks.position}
        own = states[places[len(states)]] if len(states) in places else self._all
        self._parts = dict(_parts(self._all)) | dict(_parts(own))

    def _read_index(self, target: Any) -> dict[str, Any]:
        if not (path := self.path / INDEX).is_file():
            raise FileNotFoundError(
                f"load: {self.path} is no sharded checkpoint: it has no {INDEX}"
            )
        index = unpickled(path, target, self._weights_only)
        if not isinstance(index, dict) or index.get("format") != FORMAT:
            raise RuntimeError(f"{path} is not the index of a sharded checkpoint")
        if index["version"] > VERSION:
            raise RuntimeError(
                f"{self.path} has format version {index['version']}; upgrade rillflow"
            )
        return index

    def at(self, keys: Keys) -> Any:
        """The leaf or the container of leaves at a place, or None."""
        return self._parts.get(keys)

    def branch_at(self, keys: Keys) -> Any:
        """The container at a place, or None. Version 1 may hold a whole object there."""
        if isinstance(part := self.at(keys), Leaf) and is_stateful(part.entry.get("value")):
            outline = outlined(part.entry["value"], lambda _, value: Leaf({"value": value}))
            self._parts |= dict(_parts(outline, keys))
        return None if isinstance(part := self.at(keys), Leaf) else part

    def everything(self) -> Any:
        """This rank's state, with the outermost keys of the other ranks too."""
        if not isinstance(own := self.at(()), dict) or not isinstance(self._all, dict):
            return own
        result = copy.copy(own)
        for key, part in self._all.items():
            result.setdefault(key, part)
        return result

    def read(self, outline: Any, target: Any = None) -> Any:
        """The values of some leaves. A tensor gets the layout of a tensor that it is for."""
        if not isinstance(outline, Leaf):
            return tree_map(self.read, outline)
        if outline.differs_at is not None and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"load: the ranks stored different values as {spelled(outline.differs_at)}, and"
                " none is this rank's own, so it gets the first rank's",
                stacklevel=2,
            )
        if "value" in outline.entry:
            return outline.entry["value"]
        if outline.shape is None:
            data = self._file(outline.entry["rank"])[outline.number]
            return unpickled(data, target, self._weights_only)
        sharding = self._stored_sharding(outline.entry)
        if isinstance(target, Tensor):
            held = spec_of(target).sharding if target.is_global else layout_of(target._spec)
            sharding = held and held.summed
        if sharding is None:
            return self._assembled(outline, tuple(map(range, outline.shape)))
        shard = self._assembled(outline, sharding.box(outline.shape, world.rank()))
        return wrap_shard(
            shard.to(sharding._local), make_spec(outline.shape, shard.dtype), sharding
        )

    def _file(self, rank: int) -> dict[int, Any]:
        if not SHARD.fullmatch(name := f"{self._generation}-{rank}.pt"):
            raise RuntimeError("the index is damaged: it names a file that is no shard")
        if rank not in self._files:
            self._files[rank] = serialization.load(self.path / name, "cpu")
        return self._files[rank]

    def _stored_sharding(self, entry: dict[str, Any]) -> Sharding | None:
        """As it was, in a job of the same size. In another, over all ranks with its first split."""
        if entry["mesh"] is None or not is_whole_job(self._ranks):
            return None
        sbp = tuple(BROADCAST if dim is None else Split(dim) for dim in entry["splits"])
        kind = entry.get("type", "cpu") if cuda.is_available() else "cpu"
        if self._world_size == world.size():
            return sharding_of(Placement(kind, entry["mesh"]), sbp)
        first = next((one for one in sbp if one is not BROADCAST), BROADCAST)
        return sharding_of(Placement.all(kind), (first,))

    def _assembled(self, leaf: Leaf, box: Box | None) -> Tensor:
        shape = 0 if box is None else tuple(map(len, box))
        result, filled = empty(shape, dtype=leaf.entry["dtype"], device=CPU), 0
        for rank, bounds in leaf.entry["pieces"] if box is not None else ():
            held = tuple(range(*pair) for pair in bounds)
            if all(common := intersection(box or (), held)):
                shard = self._file(rank)[leaf.number]
                filled += result[within(common, box)].copy_(shard[within(common, held)]).numel()
        if filled != result.numel():
            raise RuntimeError("the index is damaged: its shards do not make up their tensor")
        return result
