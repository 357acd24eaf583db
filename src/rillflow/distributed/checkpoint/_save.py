"""Writing a sharded checkpoint."""

from __future__ import annotations

import concurrent.futures
import contextlib
import hashlib
import os
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from rillflow import serialization
from rillflow._comm import world
from rillflow._comm.communicator import Communicator
from rillflow._comm.process_group import ProcessGroup
from rillflow._core.annotations import Tensor
from rillflow._core.dispatch.errors import reporting
from rillflow._core.dtype import uint8
from rillflow._core.pytree import tree_map
from rillflow._core.sbp import Split
from rillflow._distributed.shards import spec_of
from rillflow._ops.sparse.storage import is_sparse
from rillflow.distributed.checkpoint._format import (
    FORMAT,
    INDEX,
    SHARD,
    VERSION,
    Keys,
    outlined,
    spelled,
)
from rillflow.distributed.checkpoint._ranks import is_whole_job, taking_part
from rillflow.distributed.checkpoint._storage import FileSystemWriter, folder_of
from rillflow.distributed.checkpoint._values import pickled
from rillflow.distributed.checkpoint.default_planner import DefaultSavePlanner, check_planner
from rillflow.distributed.tensor._api import is_on_mesh

_LONGEST_IN_INDEX = 1000


def _digest(tensor: Tensor) -> bytes:
    """Of a copy, since memory that NumPy has seen counts as changed from then on."""
    if world.size() == 1 or not tensor.numel():
        return b""
    elements = tensor.detach().reshape(-1).to("cpu", copy=True).contiguous()
    return hashlib.sha256(elements.view(uint8).numpy().data).digest()


def _compact(tensor: Tensor) -> Tensor:
    """Without the rest of its storage. Tied weights keep theirs, and so are written once."""
    return tensor if tensor.nbytes == tensor._storage.nbytes else tensor.clone()


class _Leaf:
    """One rank's tensor or other value. Ranks whose leaves have one `identity` store it once."""

    def __init__(self, keys: Keys, value: Any, ranks: Communicator) -> None:
        self.keys, self.value, self._position = keys, value, ranks.position
        self.is_global = isinstance(value, Tensor) and value.is_global
        if self.is_global and not is_whole_job(ranks):
            raise RuntimeError(f"{spelled(keys)} is a global tensor, so all ranks must save it")
        self.is_small = type(value) in (type(None), bool, int, float) or (
            type(value) is str and len(value) <= _LONGEST_IN_INDEX
        )
        digest: Hashable
        if self.is_small:
            digest = repr(value)
        elif not isinstance(value, Tensor):
            self.value = pickled(value)
            digest = hashlib.sha256(self.value).digest()
        elif value.is_meta or is_sparse(value):
            kind = "a meta tensor" if value.is_meta else "a sparse one"
            raise RuntimeError(f"{spelled(keys)} must be a tensor with dense values, got {kind}")
        else:
            where = (str(value.placement), str(value.sbp)) if self.is_global else _digest(value)
            digest = value._spec.shape, str(value.dtype), where
        self.identity = keys, self.is_global, digest

    def store(self, number: int, holders: list[int], contents: dict[int, Any]) -> dict[str, Any]:
        """Its entry in the index. What this rank must write of it goes into `contents`."""
        value, first = self.value, holders[0]
        if self.is_small:
            return {"value": value}
        if not isinstance(value, Tensor):
            if self._position == first:
                contents[number] = value
            return {"rank": first}
        shape = value._spec.shape
        entry = {"shape": shape, "dtype": value.dtype}
        if self.is_global:
            return entry | self._store_global(number, holders, contents)
        if self._position == first:
            contents[number] = _compact(value.detach())
        return entry | {"mesh": None, "pieces": [(first, [(0, size) for size in shape])]}

    def _store_global(
        self, number: int, holders: list[int], contents: dict[int, Any]
    ) -> dict[str, Any]:
        spec, owners = spec_of(self.value), dict[Any, list[int]]()
        sharding = spec.sharding.summed
        for rank in sharding.placement._members:
            if (box := sharding.box(spec.shape, rank)) is not None and all(box):
                owners.setdefault(box, []).extend([rank] * (rank in holders))
        is_partial = sharding.sbp != spec.sharding.sbp
        lacking = set(sharding.placement._callers._members) - set(holders)
        if not all(owners.values()) or (is_partial and lacking):
            raise RuntimeError(
                f"the ranks disagree: {spelled(self.keys)} is a global tensor, and only the ranks"
                f" {holders} give it with this shape, dtype and layout"
            )
        shard = self.value.detach()
        shard = (shard.to_global(sbp=sharding.sbp) if is_partial else shard).to_local()
        writers = {ranks[number % len(ranks)]: box for box, ranks in owners.items()}
        if world.rank() in writers:
            contents[number] = _compact(shard.cpu())
        return {
            # A DTensor's mesh is the program's to make, so with none to fill it is read whole.
            "mesh": None if is_on_mesh(self.value) else sharding.placement.ranks.tolist(),
            **({} if sharding.type == "cpu" else {"type": sharding.type}),
            "splits": [sbp.dim if isinstance(sbp, Split) else None for sbp in sharding.sbp],
            "pieces": [(rank, [(x.start, x.stop) for x in box]) for rank, box in writers.items()],
        }


def _lock_folder(folder: Path, held: contextlib.ExitStack) -> None:
    """Parts of a job may save to one folder at once, and each would delete the other's shards."""
    import filelock  # Slow to import.

    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(OSError, NotImplementedError):  # Some file systems have no locks.
        held.enter_context(filelock.FileLock(folder / ".lock"))


def _refuse_existing(folder: Path) -> None:
    if (folder / INDEX).exists():
        raise RuntimeError(f"{folder} holds a checkpoint already, and overwrite is false")


@reporting
def save(
    state_dict: Any,
    *,
    checkpoint_id: str | os.PathLike[str] | None = None,
    storage_writer: FileSystemWriter | None = None,
    planner: DefaultSavePlanner | None = None,
    process_group: ProcessGroup | None = None,
    no_dist: bool = False,
) -> None:
    """Write every rank's nested state to a folder. What ranks have in common is stored once.

    An object with `state_dict` and `load_state_dict` is stored as its state. A checkpoint that the
    folder holds already stays whole until the new one is. Only the ranks of `process_group` take
    part, or with `no_dist` only this one. A `storage_writer` may name the folder instead.
    """
    folder = folder_of(checkpoint_id, storage_writer, FileSystemWriter)
    check_planner(planner, DefaultSavePlanner)
    ranks = taking_part(process_group, no_dist)
    if storage_writer is not None and not storage_writer.overwrite:
        ranks.fail_together("save", lambda: _refuse_existing(folder))
    own = ranks.position
    leaves: dict[Hashable, _Leaf] = {}

    def note(keys: Keys, value: Any) -> _Leaf:
        leaf = _Leaf(keys, value, ranks)
        return leaves.setdefault(leaf.identity, leaf)

    outline = ranks.fail_together("save", lambda: outlined(state_dict, note))
    holders: dict[Hashable, list[int]] = {}
    for rank, identities in enumerate(ranks.all_gather_object("save", list(leaves))):
        for identity in identities:
            holders.setdefault(identity, []).append(rank)
    numbers = {identity: number for number, identity in enumerate(holders)}
    generation = ranks.broadcast_object("save", os.urandom(8).hex())
    entries, contents = dict[int, Any](), dict[int, Any]()

    def collect_contents() -> None:
        """In one order on all ranks, since adding up partial sums takes them all."""
        for identity in sorted(leaves, key=lambda x: (-len(holders[x]), numbers[x])):
            entry = leaves[identity].store(numbers[identity], holders[identity], contents)
            if holders[identity][0] == own:
                entries[numbers[identity]] = entry

    def write_contents() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        serialization.save(contents, folder / f"{generation}-{own}.pt", pickle_protocol=4)

    def write_index() -> None:
        shards = (folder / f"{generation}-{rank}.pt" for rank in range(len(parts)))
        if unseen := [rank for rank, shard in enumerate(shards) if not shard.exists()]:
            raise RuntimeError(
                f"checkpoint_id must be one folder for all ranks, but {folder} lacks what the"
                f" ranks {unseen} wrote"
            )
        distinct: dict[str, Any] = {}
        known = {number: entry for _, some in parts for number, entry in some.items()}
        index = {"format": FORMAT, "version": VERSION, "generation": generation}
        index["states"] = [distinct.setdefault(repr(state), state) for state, _ in parts]
        index["leaves"] = [known[number] for number in range(len(known))]
        serialization.save(index, folder / INDEX)
        for path in folder.iterdir():
            if SHARD.fullmatch(path.name) and not path.name.startswith(generation):
                path.unlink()

    ranks.fail_together("save", collect_contents)
    numbered = tree_map(lambda leaf: numbers[leaf.identity], outline)
    parts = ranks.gather_object("save", (numbered, entries), 0)
    with contextlib.ExitStack() as held:
        if not is_whole_job(ranks):
            ranks.fail_together("save", lambda: None if own else _lock_folder(folder, held))
        ranks.fail_together("save", write_contents)
        ranks.fail_together("save", lambda: None if own else write_index())


def async_save(state_dict: Any, **options: Any) -> concurrent.futures.Future[None]:
    """`save`, which has finished by the time that its future is returned."""
    save(state_dict, **options)
    (done := concurrent.futures.Future[None]()).set_result(None)
    return done
