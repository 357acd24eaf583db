"""The image classifier that the commands train and run, and its checkpoint."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import rillflow as flow
from rillflow import nn
from rillflow._cli import digits
from rillflow._core.checks import check_choice
from rillflow.vision import models
from rillflow.vision import transforms as T
from rillflow.vision.datasets._levels import Range
from rillflow.vision.models._builders import load_weights

FORMAT, VERSION = "rillflow-classifier", 2

MODELS: dict[str, Callable[..., nn.Module]] = {
    digits.MODEL: digits.SmallResNet,
    **{name: getattr(models, name) for name in models.resnet.__all__ if name.islower()},
}

_MEAN, _STD, _CROPPED_SHARE = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 0.95
_LEVELS_OF_VERSION_1 = {"float32": (0, 255)} | dict.fromkeys(
    ("uint16", "int32", "uint32"), (0, 65535)
)


@dataclass(frozen=True)
class Recipe:
    """All that defines a training run, apart from its pictures and how long it lasts."""

    model: str
    classes: list[str]
    pictures: str  # "digits" or "photographs"
    image_size: int
    batch_size: int
    lr: float
    seed: int
    levels: dict[str, Range] = field(default_factory=dict)  # Black and white, by pictures' dtype.

    def build(self, weights: str | None = None) -> nn.Module:
        """The network. Pretrained `weights` keep all but their classifier."""
        if self.model == digits.MODEL and weights == "DEFAULT":
            raise ValueError(f"{self.model} has no pretrained weights; choose another --model")
        options = {} if self.model == digits.MODEL else {"zero_init_residual": True}
        network = MODELS[self.model](num_classes=len(self.classes), **options)
        if weights is not None:
            load_weights(network, self.model, weights, keep="fc.")
        return network

    def transform(self, *, training: bool) -> Callable[[Any], flow.Tensor]:
        """From a picture to the network's input."""
        if self.pictures == "digits":
            return T.Compose([digits.jittered if training else digits.like_mnist, T.ToTensor()])
        smooth = T.InterpolationMode.BICUBIC
        steps: list[Any]
        if training:
            crop = T.RandomResizedCrop(self.image_size, (0.35, 1.0), interpolation=smooth)
            steps = [crop, T.RandomHorizontalFlip()]
        else:
            side = int(self.image_size / _CROPPED_SHARE)
            steps = [T.Resize(side, smooth), T.CenterCrop(self.image_size)]
        return T.Compose([*steps, T.ToTensor(), T.Normalize(_MEAN, _STD, inplace=True)])


@dataclass(frozen=True)
class Checkpoint:
    """A run after some whole epochs."""

    recipe: Recipe
    epoch: int
    epochs: int
    accuracy: float
    model: dict[str, Any]
    optimizer: dict[str, Any]

    def network(self) -> nn.Module:
        """With its trained weights, in evaluation mode."""
        network = self.recipe.build()
        network.load_state_dict(self.model)
        return network.eval()

    def save(self, path: Path) -> None:
        entries = {**vars(self), "recipe": asdict(self.recipe)}
        flow.save({"format": FORMAT, "version": VERSION, **entries}, path)

    @classmethod
    def load(cls, path: Path) -> Checkpoint:
        if not path.exists():
            raise FileNotFoundError(
                f"the checkpoint {path} does not exist; `rillflow train` writes one"
            )
        try:
            stored = flow.load(path, map_location="cpu")
        except pickle.UnpicklingError:
            stored = None
        if not isinstance(stored, dict) or stored.get("format") != FORMAT:
            raise ValueError(f"{path} was not written by `rillflow train`")
        try:
            if (version := stored["version"]) > VERSION:
                raise ValueError(f"{path} has format version {version}; it needs a newer rillflow")
            entries = {entry.name: stored[entry.name] for entry in fields(cls)}
            implied: dict[str, Any] = {"levels": _LEVELS_OF_VERSION_1} if version == 1 else {}
            recipe = Recipe(**implied | stored["recipe"])
        except (KeyError, TypeError) as error:
            raise ValueError(f"{path} has a missing or wrong entry: {error}") from None
        check_choice(f"the model in {path}", recipe.model, MODELS)
        return replace(cls(**entries), recipe=recipe)
