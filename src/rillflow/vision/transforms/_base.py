"""The base class of transforms, which are dataclass modules, and their random numbers."""

from __future__ import annotations

import dataclasses
import numbers
import random
from typing import Any, Self, TypeVar, dataclass_transform

from rillflow import float64, nn, tensor
from rillflow._backends.cpu.twister import Twister, draw
from rillflow._core.checks import check_not_negative
from rillflow._ops.random.draws import randperm
from rillflow._ops.random.generator import default_generator, twisting
from rillflow._ops.random.variates import _sample_dirichlet

T = TypeVar("T")
Range = tuple[float, float]


def philox_rng() -> random.Random:
    """Random numbers that count as one draw of the default generator, so `manual_seed` rules them.

    A tensor for each number would take longer than most transforms do.
    """
    seed, draw = default_generator._next_draw()
    return random.Random(seed % 2**64 << 64 | draw + 1)


class TwisterRandom(random.Random):
    """Takes each number from the default generator's twister, as torchvision's transforms do."""

    def random(self) -> float:
        return draw(default_generator, Twister.next_word) % 2**24 / 2**24

    def randrange(self, start: int, stop: int | None = None, step: int = 1) -> int:
        return self.choice(range(start) if stop is None else range(start, stop, step))

    def choice(self, seq: Any) -> Any:
        return seq[draw(default_generator, Twister.next_word) % len(seq)]

    def sample(self, population: Any, k: int, *, counts: Any = None) -> list[Any]:
        return [population[i] for i in randperm(len(population), device="cpu").tolist()[:k]]

    def betavariate(self, alpha: float, beta: float) -> float:
        return float(_sample_dirichlet(tensor([alpha, beta], dtype=float64, device="cpu"))[0])


_TWISTER_RNG = TwisterRandom()


def follows_torchvision() -> bool:
    """Whether transforms must draw what torchvision's do, in the same order."""
    return twisting(None) is not None


def current_rng() -> random.Random:
    return _TWISTER_RNG if follows_torchvision() else philox_rng()


class Transform(nn.Module):
    """A module whose subclasses are declared with `@transform`.

    One may have `_on_packed`, which does to a picture's pixels what `forward` does to the picture,
    with the same draws. `Compose` then makes no picture between such steps.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        nn.Module.__init__(self)  # A generated `__init__` would not call it.
        return self

    def extra_repr(self) -> str:
        names = [field.name for field in dataclasses.fields(self)]  # type: ignore[arg-type]
        return ", ".join(f"{name}={vars(self)[name]!r}" for name in names if name in vars(self))

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _range(self, field: str, centre: float = 0) -> Range:
        """A field that is (low, high), or one number for how far both lie from a centre."""
        value: Any = getattr(self, field)
        if isinstance(value, numbers.Real):
            check_not_negative(f"{self._name}: {field}", reach := float(value), ValueError)
            return centre - reach, centre + reach
        if not isinstance(value, list | tuple):
            raise TypeError(f"{self._name}: {field} must be a number or a pair, got {value!r}")
        if len(value) != 2 or value[0] > value[1]:
            raise ValueError(f"{self._name}: {field} must be (low, high), got {value}")
        return float(value[0]), float(value[1])


@dataclass_transform(eq_default=False)
def transform(cls: type[T]) -> type[T]:
    """Give a transform an `__init__` that takes its fields."""
    return dataclasses.dataclass(eq=False, repr=False)(cls)
