"""The GPUs' default generator. It is the CPU's too, unless that one draws as PyTorch does."""

from __future__ import annotations

from collections.abc import Iterable

from rillflow._core.annotations import DeviceLike, Tensor
from rillflow._ops.random.generator import default_for, default_generator, gpu_generator
from rillflow.cuda._devices import chosen_gpu, device_count, is_available


def manual_seed(seed: int) -> None:
    """Seed the generator that the GPUs draw from. Without a GPU it does nothing."""
    if is_available():
        gpu_generator.manual_seed(number := int(seed))
        if not default_generator._has_twister():
            default_generator.manual_seed(number)


def manual_seed_all(seed: int) -> None:
    """`manual_seed`, since all GPUs have one generator."""
    manual_seed(seed)


def get_rng_state(device: DeviceLike = "cuda") -> Tensor:
    """The state of a GPU's generator."""
    return default_for(chosen_gpu("get_rng_state", device)).get_state()


def set_rng_state(new_state: Tensor, device: DeviceLike = "cuda") -> None:
    """Restore a GPU's generator."""
    default_for(chosen_gpu("set_rng_state", device)).set_state(new_state)


def get_rng_state_all() -> list[Tensor]:
    """The state of each GPU's generator."""
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    """Restore each GPU's generator. Without a GPU there is nothing to restore."""
    for index, state in zip(range(device_count()), new_states, strict=False):
        set_rng_state(state, index)
