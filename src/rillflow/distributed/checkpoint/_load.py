"""Filling a program's state from a sharded checkpoint."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from rillflow._comm.process_group import ProcessGroup
from rillflow._core import dialect
from rillflow._core.annotations import Tensor
from rillflow._core.dispatch.errors import reporting
from rillflow._core.modes import no_grad
from rillflow.distributed.checkpoint._folder import Folder, Leaf
from rillflow.distributed.checkpoint._format import (
    Keys,
    entries_of,
    is_branch,
    is_stateful,
    sequence_like,
    spelled,
)
from rillflow.distributed.checkpoint._ranks import taking_part
from rillflow.distributed.checkpoint._storage import FileSystemReader, folder_of
from rillflow.distributed.checkpoint.default_planner import DefaultLoadPlanner, check_planner
from rillflow.distributed.tensor._api import as_dtensor

Fill = Callable[[], Any]
"""Writes values that were read already, and gives what belongs at their place afterwards."""


def _prepare(folder: Folder, target: Any, keys: Keys, is_open: bool) -> Fill:
    """Check and read what a part of a state needs, and change nothing yet.

    If `is_open`, a container also gains the stored entries that it lacks.
    """
    if folder.may_lack_keys and folder.at(keys) is None:
        return lambda: target
    if is_stateful(target):
        if (state := target.state_dict()) and folder.branch_at(keys) is None:
            raise RuntimeError(f"{spelled(keys)} is an object whose state is not in {folder.path}")
        fill = _prepare(folder, state, keys, is_open=False)

        def restore() -> Any:
            target.load_state_dict(fill())
            return target

        return restore
    if isinstance(target, Tensor):
        return _prepare_tensor(folder, target, keys)
    if is_branch(target) and (stored := folder.branch_at(keys)) is not None:
        return _prepare_branch(folder, target, stored, keys, is_open)
    for key, part in entries_of(target).items() if is_branch(target) else ():
        _prepare(folder, part, (*keys, key), is_open)  # It raises for the first that is needed.
    # The schedules and optimizers of version 1's time had fewer attributes.
    if (stored := folder.at(keys)) is None and not is_branch(target) and folder.version > 1:
        raise RuntimeError(f"{spelled(keys)} is missing from {folder.path}")
    value = target if stored is None else folder.read(stored, target)
    return lambda: value


def _prepare_tensor(folder: Folder, target: Tensor, keys: Keys) -> Fill:
    stored, shape = folder.at(keys), target._spec.shape
    if (found := stored.shape if isinstance(stored, Leaf) else None) != shape:
        held = "no tensor" if found is None else f"shape {found}"
        raise RuntimeError(f"{spelled(keys)} has shape {shape}, but {folder.path} has {held} there")
    value = as_dtensor(folder.read(stored, target))
    return lambda: value.to(target.dtype) if target.is_meta else target.copy_(value)


def _prepare_branch(folder: Folder, target: Any, stored: Any, keys: Keys, is_open: bool) -> Fill:
    is_counter = isinstance(target, Counter)  # Its keys are data, as a schedule's milestones are.
    entries = {} if is_counter else entries_of(target)
    # An optimizer makes its state at its first step, so a new one has no tensors to fill.
    is_open = is_open or not entries or {"state", "param_groups"} <= entries.keys()
    fills = {key: _prepare(folder, part, (*keys, key), is_open) for key, part in entries.items()}
    grows = is_open and isinstance(target, Mapping) == isinstance(stored, Mapping)
    lacking = {key: x for key, x in entries_of(stored).items() if grows and key not in entries}
    gained = folder.read(lacking)

    def fill() -> Any:
        filled = {key: fill() for key, fill in fills.items()} | gained
        if is_counter:
            target.clear()
        if isinstance(target, MutableMapping):
            for key, value in filled.items():
                if key not in entries or value is not entries[key]:
                    target[key] = value
        elif isinstance(target, list):
            target[:] = filled.values()
        elif any(key not in entries or x is not entries[key] for key, x in filled.items()):
            return filled if isinstance(target, Mapping) else sequence_like(target, filled.values())
        return target

    return fill


@reporting
@no_grad()
def load(
    state_dict: Any = None,
    *,
    checkpoint_id: str | os.PathLike[str] | None = None,
    storage_reader: FileSystemReader | None = None,
    planner: DefaultLoadPlanner | None = None,
    process_group: ProcessGroup | None = None,
    no_dist: bool = False,
    weights_only: bool | None = None,
) -> Any:
    """The state in a folder that `save` wrote. Each rank reads only the files that it needs.

    `state_dict` is filled in place, at every depth: tensors whatever their layout, other values in
    their containers, and objects through `load_state_dict`. A dict also gets the entries that it
    lacks; under the name `torch` and in an object's state, only an empty one or an optimizer's
    does. A tensor that has none to fill is laid out as it was; after a change of world size, over
    all ranks. Where ranks stored different values, each gets its own; after a change of world
    size, the first rank's.

    Stored objects must be of plain classes, or of those in `state_dict`. `weights_only=False`
    accepts any pickle, which can then run code.

    Only the ranks of `process_group` take part, or with `no_dist` only this one. If those are not
    all, a global tensor that has none to fill is loaded in full, as a local one. So is a `DTensor`.

    A `storage_reader` may name the folder instead, and a `planner` may allow missing keys.
    """
    path = folder_of(checkpoint_id, storage_reader, FileSystemReader)
    check_planner(planner, DefaultLoadPlanner)
    ranks = taking_part(process_group, no_dist)

    def prepare() -> Fill:
        folder = Folder(path, state_dict, weights_only, ranks)
        folder.may_lack_keys = planner is not None and planner.allow_partial_load
        if isinstance(state_dict, dict) and not state_dict and not is_stateful(state_dict):
            return _prepare_branch(folder, state_dict, folder.everything(), (), is_open=True)
        if state_dict is not None:
            return _prepare(folder, state_dict, (), is_open=dialect.current().adds_stored_entries)
        state = folder.read(folder.everything())
        return lambda: state

    return ranks.fail_together("load", ranks.fail_together("load", prepare))
