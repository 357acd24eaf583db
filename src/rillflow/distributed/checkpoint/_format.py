"""What the writer and the reader agree on: the files' names, and a state's branches and leaves."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from rillflow._core.annotations import Tensor

FORMAT, VERSION, INDEX = "rillflow-sharded", 2, "index.pt"
SHARD = re.compile(r"[0-9a-f]{16}-\d+\.pt")

Keys = tuple[Any, ...]
"""The keys and indices that lead to a part of a state."""


def spelled(keys: Keys) -> str:
    return "state_dict" + "".join(f"[{key!r}]" for key in keys)


def is_stateful(value: Any) -> bool:
    methods = (getattr(type(value), name, None) for name in ("state_dict", "load_state_dict"))
    return all(map(callable, methods))


def is_branch(value: Any) -> bool:
    """A list or tuple of plain values is one value, so its length is free to change."""
    if isinstance(value, list | tuple):
        return any(isinstance(x, Tensor) or is_stateful(x) or is_branch(x) for x in value)
    return isinstance(value, Mapping)


def entries_of(branch: Any) -> dict[Any, Any]:
    return dict(branch if isinstance(branch, Mapping) else enumerate(branch))


def sequence_like(model: Any, items: Iterable[Any]) -> Any:
    return type(model)(*items) if hasattr(model, "_fields") else type(model)(items)


def outlined(state: Any, leaf: Callable[[Keys, Any], Any], keys: Keys = ()) -> Any:
    """A state's branches as containers that any reader can make, with `leaf` of each leaf."""
    if is_stateful(state):
        state = state.state_dict()
    if not is_branch(state):
        return leaf(keys, state)
    parts = {k.item() if isinstance(k, np.generic) else k: x for k, x in entries_of(state).items()}
    entries = {key: outlined(part, leaf, (*keys, key)) for key, part in parts.items()}
    if not isinstance(state, Mapping):
        return (list if isinstance(state, list) else tuple)(entries.values())
    kinds = (x for x in (collections.OrderedDict, collections.Counter) if isinstance(state, x))
    result = next(kinds, dict)(entries)
    if isinstance(result, collections.OrderedDict) and hasattr(state, "_metadata"):
        vars(result)["_metadata"] = state._metadata  # The versions of a state dict's layers.
    return result
