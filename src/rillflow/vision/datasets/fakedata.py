"""Random pictures, for trying a program without data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rillflow import Generator, randint, randn
from rillflow.vision.datasets.vision import Step, VisionDataset
from rillflow.vision.transforms.functional import to_pil_image

__all__ = ["FakeData"]


class FakeData(VisionDataset):
    """Pictures of noise with random classes. Each follows from its index plus `random_offset`."""

    def __init__(
        self,
        size: int = 1000,
        image_size: Sequence[int] = (3, 224, 224),
        num_classes: int = 10,
        transform: Step = None,
        target_transform: Step = None,
        random_offset: int = 0,
    ) -> None:
        super().__init__(None, None, transform, target_transform)
        self.size, self.image_size = size, image_size
        self.num_classes, self.random_offset = num_classes, random_offset

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        if index >= self.size:
            raise IndexError(f"FakeData: index must be below {self.size}, got {index}")
        generator = Generator().manual_seed(int(index) + self.random_offset)
        noise = randn(*self.image_size, generator=generator, device="cpu")
        label = randint(self.num_classes, (1,), generator=generator, device="cpu")
        return self._transform_each(to_pil_image(noise), int(label))

    def __len__(self) -> int:
        return self.size
