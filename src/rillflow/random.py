"""The default generator's state."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from rillflow._core.annotations import DeviceLike
from rillflow._core.device import usable_device
from rillflow._ops.random.generator import (
    default_generator,
    get_rng_state,
    initial_seed,
    manual_seed,
    saved_defaults,
    seed,
    set_rng_state,
)

__all__ = [
    "default_generator",
    "fork_rng",
    "get_rng_state",
    "initial_seed",
    "manual_seed",
    "seed",
    "set_rng_state",
]


@contextlib.contextmanager
def fork_rng(
    devices: Iterable[DeviceLike] | None = None, enabled: bool = True, device_type: str = "cuda"
) -> Iterator[None]:
    """A block after which the default generators are back in the states that they had before.

    `devices` are accelerators of `device_type` whose generators are forked too.

    >>> with flow.random.fork_rng():
    ...     inside = flow.rand(2)
    >>> flow.equal(inside, flow.rand(2))
    True
    """
    for device in devices or () if enabled else ():
        usable_device(f"{device_type}:{device}" if isinstance(device, int) else device)
    restore = saved_defaults()
    try:
        yield
    finally:
        if enabled:
            restore()
