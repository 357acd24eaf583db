"""Putting a batch's tensors in page-locked memory."""

import copy
from collections.abc import Mapping, MutableMapping
from typing import Any


def pinned(batch: Any) -> Any:
    """The same containers, with `pin_memory()` of each thing that has such a method."""
    if hasattr(batch, "pin_memory"):
        return batch if getattr(batch, "is_cuda", False) else batch.pin_memory()
    if isinstance(batch, MutableMapping):
        (result := copy.copy(batch)).update({key: pinned(x) for key, x in batch.items()})
        return result
    if isinstance(batch, Mapping):
        return {key: pinned(x) for key, x in batch.items()}
    if isinstance(batch, tuple) and hasattr(batch, "_fields"):
        return type(batch)(*map(pinned, batch))
    return type(batch)(map(pinned, batch)) if type(batch) in (list, tuple) else batch
