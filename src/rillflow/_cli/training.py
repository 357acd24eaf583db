"""The training loop behind `rillflow train`. Several ranks share out each batch."""

from __future__ import annotations

import argparse
import contextlib
import math
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

import rillflow as flow
from rillflow import distributed
from rillflow._cli import digits, pictures
from rillflow._cli.classifier import MODELS, Checkpoint, Recipe
from rillflow._cli.destination import Destination
from rillflow._cli.messages import complain
from rillflow._cli.survey import survey
from rillflow._cli.train import DEFAULT_CHECKPOINT
from rillflow._core.checks import check_choice
from rillflow.nn import functional as F
from rillflow.utils.data import DataLoader, DistributedSampler

_DEFAULT_EPOCHS = {"digits": 6, "photographs": 10}
_WARM_UP_SHARE = 0.1
_RECIPE_FLAGS = ("model", "image_size", "batch_size", "lr", "seed")
_DEFAULTS: dict[str, dict[str, Any]] = {
    "digits": {"model": digits.MODEL, "image_size": digits.SIDE, "batch_size": 32, "lr": 0.1},
    "photographs": {"model": "resnet50", "image_size": 224, "batch_size": 16, "lr": 0.02},
}
_FINE_TUNING_LR = 0.01


def _kind(arguments: argparse.Namespace) -> str:
    return "digits" if arguments.folder is None else "photographs"


def _given(arguments: argparse.Namespace) -> dict[str, Any]:
    return {flag: x for flag in _RECIPE_FLAGS if (x := getattr(arguments, flag)) is not None}


def _new_recipe(arguments: argparse.Namespace, classes: list[str], pretrained: bool) -> Recipe:
    kind = _kind(arguments)
    if kind == "digits" and arguments.image_size not in (None, digits.SIDE):
        raise ValueError(f"the digits are {digits.SIDE} pixels wide; --image-size is for a FOLDER")
    choices: dict[str, Any] = _DEFAULTS[kind] | {"seed": 0, "pictures": kind, "classes": classes}
    if pretrained:
        choices["lr"] = _FINE_TUNING_LR
    recipe = Recipe(**choices | _given(arguments))
    check_choice("--model", recipe.model, MODELS)
    return recipe


def _check_resumable(recipe: Recipe, arguments: argparse.Namespace, classes: list[str]) -> None:
    if (recipe.pictures, recipe.classes) != (_kind(arguments), classes):
        known = ", ".join(recipe.classes)
        raise ValueError(f"give the FOLDER that the checkpoint was trained on, which had {known}")
    for flag, given in _given(arguments).items():
        if given != (stored := getattr(recipe, flag)):
            option = f"--{flag.replace('_', '-')}"
            raise ValueError(f"the checkpoint has {option} {stored}, so it cannot take {given}")


def _is_first() -> bool:
    """Whether this is rank 0, which alone reports, and reads and writes checkpoints."""
    return distributed.get_rank() == 0


def _say(text: str) -> None:
    if _is_first():
        print(text, flush=True)


def _warn(notes: Iterable[str]) -> None:
    if _is_first():
        for note in notes:
            complain("train", note)


def _progress(batches: Iterable[Any], title: str) -> tqdm:
    """A bar that shows on a terminal only, and vanishes when it is done."""
    return tqdm(batches, title, leave=False, unit="batch", disable=None if _is_first() else True)


def _sum_over_ranks(value: float) -> float:
    distributed.all_reduce(total := flow.tensor(value, dtype=flow.float64))
    return float(total)


def _rate(progress: float) -> float:
    """The share of the peak learning rate: a linear rise, then half a cosine."""
    if progress < _WARM_UP_SHARE:
        return progress / _WARM_UP_SHARE
    return (1 + math.cos(math.pi * (progress - _WARM_UP_SHARE) / (1 - _WARM_UP_SHARE))) / 2


class Run:
    """Each epoch is seeded by its number, so a resumed run ends just as an unbroken one would."""

    def __init__(
        self,
        arguments: argparse.Namespace,
        path: Path,
        resume_from: Path | None,
        held: contextlib.ExitStack,
    ) -> None:
        self.destination = Destination(path, resume_from, held) if _is_first() else None
        self.path = self.destination.path if self.destination else path
        self.wanted, self.latest, self.workers = path, resume_from, arguments.workers
        folder = arguments.folder
        self.split = pictures.from_digits() if folder is None else pictures.from_folder(folder)
        self.ranks = distributed.get_world_size()
        if len(self.split.training) <= self.ranks:
            raise ValueError(f"{folder} has too few pictures to share among {self.ranks} ranks")
        if resume_from is None:
            weights = arguments.weights or ("DEFAULT" if arguments.pretrained else None)
            self._build(_new_recipe(arguments, self.split.classes, weights is not None), weights)
            self.epoch, self.epochs = 0, arguments.epochs or _DEFAULT_EPOCHS[_kind(arguments)]
        else:
            found: list[Any] = [Checkpoint.load(resume_from) if _is_first() else None]
            distributed.broadcast_object_list(found)
            (earlier,) = found
            _check_resumable(earlier.recipe, arguments, self.split.classes)
            self._build(earlier.recipe)
            self.model.load_state_dict(earlier.model)
            self.optimizer.load_state_dict(earlier.optimizer)
            self.epoch, self.epochs = earlier.epoch, arguments.epochs or earlier.epochs

    def _build(self, recipe: Recipe, weights: str | None = None) -> None:
        flow.manual_seed(recipe.seed)
        self.recipe, self.model = recipe, recipe.build(weights)
        wrap = flow.nn.parallel.DistributedDataParallel
        self.shared = wrap(self.model, broadcast_buffers=False) if self.ranks > 1 else self.model
        self.optimizer = flow.optim.SGD(
            self.model.parameters(), recipe.lr, momentum=0.9, weight_decay=5e-4, nesterov=True
        )

    def _loader(self, *, training: bool) -> DataLoader[pictures.Sample]:
        """A loader of this rank's share. Batches have two pictures or more, for batch norm."""
        share = slice(distributed.get_rank(), None, self.ranks)
        samples = self.split.training if training else self.split.validation[share]
        transform = self.recipe.transform(training=training)
        dataset = pictures.Pictures(samples, transform, self.recipe.levels)
        size, sampler = max(2, math.ceil(self.recipe.batch_size / self.ranks)), None
        if training and self.ranks > 1:
            sampler = DistributedSampler(dataset, seed=(self.recipe.seed << 32) % 2**64)
            sampler.set_epoch(self.epoch)
        lone = training and len(sampler or samples) % size == 1
        shuffle = training and sampler is None
        return DataLoader(dataset, size, shuffle, sampler, drop_last=lone, num_workers=self.workers)

    def _step(self, images: flow.Tensor, labels: flow.Tensor, progress: float) -> float:
        self.optimizer.param_groups[0]["lr"] = self.recipe.lr * _rate(progress)
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self.shared(images), labels)
        if not math.isfinite(value := _sum_over_ranks(loss.item()) / self.ranks):
            raise ValueError(f"the loss became {value} in epoch {self.epoch + 1}; lower --lr")
        loss.backward()
        self.optimizer.step()
        return value

    def _train_epoch(self) -> float:
        seed = self.recipe.seed << 32 | distributed.get_rank() << 20 | self.epoch + 1
        flow.manual_seed(seed % 2**64)
        self.model.train()
        loader, total = self._loader(training=True), 0.0
        with _progress(loader, f"epoch {self.epoch + 1}/{self.epochs}") as bar:
            for step, (images, labels) in enumerate(bar, 1):
                progress = (self.epoch + (step - 0.5) / len(loader)) / self.epochs
                total += self._step(images, labels, progress)
                bar.set_postfix_str(f"loss {total / step:.3f}", refresh=False)
        return total / len(loader)

    @flow.no_grad()
    def _validate(self) -> float:
        for buffer in self.model.eval().buffers():  # Every rank evaluates the model that is saved.
            distributed.broadcast(buffer, 0)
        with _progress(self._loader(training=False), "validating") as bar:
            hits = [(self.model(images).argmax(1) == labels).sum() for images, labels in bar]
        return _sum_over_ranks(sum(map(int, hits))) / len(self.split.validation)

    def _check_pictures(self) -> None:
        """Name all that is left out or broken, and choose the scale of deep pictures."""
        _warn(self.split.notes)
        found = survey(self.split.paths())
        if len(found.broken) == 1:
            raise OSError(found.broken[0])
        if found.broken:
            _warn(found.broken)
            distributed.barrier()  # The first rank to fail ends the others.
            raise OSError(f"{len(found.broken)} pictures cannot be read; mend or remove them")
        self.recipe = replace(self.recipe, levels=found.levels() | self.recipe.levels)
        _warn(found.check_levels(self.recipe.levels))

    def _epoch(self) -> None:
        start = time.monotonic()
        loss, accuracy = self._train_epoch(), self._validate()
        self.epoch += 1
        if self.destination:
            state = self.model.state_dict(), self.optimizer.state_dict()
            checkpoint = Checkpoint(self.recipe, self.epoch, self.epochs, accuracy, *state)
            self.destination.save(checkpoint)
        self.latest = self.path
        figures = f"loss {loss:.3f}, validation accuracy {accuracy:.1%}"
        seconds = time.monotonic() - start
        _say(f"epoch {self.epoch}/{self.epochs}: {figures}, {seconds:.0f} s")

    def train(self) -> None:
        if self.epoch >= self.epochs:
            _say(f"{self.latest} has finished {self.epoch} epochs; more --epochs continue it.")
            return
        self._check_pictures()
        split, ranks = self.split, f", on {self.ranks} ranks" * (self.ranks > 1)
        _say(
            f"Training {self.recipe.model} on {len(split.training)} pictures of"
            f" {len(split.classes)} classes, with {len(split.validation)} held out{ranks}."
        )
        if self.path != self.wanted:
            _say(f"Another run is using {self.wanted}, so this one saves to {self.path}.")
        try:
            while self.epoch < self.epochs:
                self._epoch()
        except KeyboardInterrupt:
            if self.latest is None:
                raise KeyboardInterrupt("no epoch had finished") from None
            option = "--resume" if self.latest == DEFAULT_CHECKPOINT else f"--resume {self.latest}"
            raise KeyboardInterrupt(f"{option} continues from {self.latest}") from None
        _say(f"Saved {self.path}.")
