"""The GPUs' default generator. It is the CPU's too, unless that one draws as PyTorch does."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from rillflow._core.annotations import DeviceLike, Tensor
from rillflow._ops.random.generator import Generator, default_for, default_generator, gpu_generator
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


def seed() -> None:
    """`manual_seed` with an unpredictable number."""
    manual_seed(Generator().seed())


def seed_all() -> None:
    """`seed`, since all GPUs have one generator."""
    seed()


def initial_seed() -> int:
    """The seed of the generator that the GPUs draw from."""
    return default_for(chosen_gpu("initial_seed", None)).initial_seed()


class _Generators(Sequence[Generator]):
    """Each GPU's default generator."""

    def __len__(self) -> int:
        return device_count()

    def __getitem__(self, index: Any) -> Any:
        gpus = (chosen_gpu("default_generators", i) for i in range(len(self)))
        return tuple(map(default_for, gpus))[index]


default_generators = _Generators()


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
