"""Finding a model's weights in a checkpoint, as training scripts and wrappers save them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from rillflow._core.tensor import Tensor

_USUAL_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net", "network", "module")
_WRAPPERS = ("module", "_orig_mod")  # What DDP and `compile` put in the names.


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _tensors(checkpoint: Mapping[Any, Any], prefix: str = "") -> dict[str, Tensor]:
    """All tensors in a checkpoint, by their dotted paths."""
    found = {}
    for key, value in checkpoint.items():
        if isinstance(value, Tensor):
            found[f"{prefix}{key}"] = value
        elif isinstance(value, Mapping):
            found |= _tensors(value, f"{prefix}{key}.")
    return found


def state_in(checkpoint: Mapping[Any, Any], names: Collection[str], source: object) -> Any:
    """The part of a checkpoint, at any depth and under any prefix, that has most of these names.

    Of several, such as a model and its average, it takes the one under a usual key, or refuses.
    """
    tensors = {_unwrapped(name): value for name, value in _tensors(checkpoint).items()}
    first = next(iter(names))
    prefixes = [x.removesuffix(first) for x in tensors if x == first or x.endswith(f".{first}")]
    if not prefixes:
        return checkpoint
    counts = {prefix: sum(prefix + name in tensors for name in names) for prefix in prefixes}
    best = [prefix for prefix in prefixes if counts[prefix] == max(counts.values())]
    usual = [prefix for prefix in best if set(prefix.split(".")[:-1]) <= set(_USUAL_KEYS)]
    if len(chosen := usual or best) > 1:
        places = ", ".join(repr(prefix.rstrip(".")) for prefix in chosen)
        raise ValueError(f"{source} holds several models, under {places}; save one on its own")
    (prefix,) = chosen
    others = tuple(other for other in best if other and not prefix.startswith(other))
    return {
        name.removeprefix(prefix): value
        for name, value in tensors.items()
        if name.startswith(prefix) and not name.startswith(others)
    }
