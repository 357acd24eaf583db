"""Labelling pictures with a model, for `rillflow predict`."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

import rillflow as flow
from rillflow._cli import digits, pictures
from rillflow._cli.classifier import MODELS, Checkpoint, Recipe
from rillflow._cli.messages import complain, harmless
from rillflow._core.checks import check_choice
from rillflow.vision.datasets import _formats, _levels
from rillflow.vision.datasets._reading import examine
from rillflow.vision.models._hub import imagenet_classes


def _classifier(path: Path | None, name: str) -> tuple[Recipe, flow.nn.Module]:
    if path is None:
        check_choice("--model", name, [model for model in MODELS if model != digits.MODEL])
        model = MODELS[name](pretrained=True)
        recipe = Recipe(name, imagenet_classes(), "photographs", 224, batch_size=1, lr=0, seed=0)
        return recipe, model.eval()
    checkpoint = Checkpoint.load(path)
    return checkpoint.recipe, checkpoint.network()


def _expanded(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        if not path.is_dir():
            yield path
            continue
        found, others = pictures.find(path)
        notes = pictures.passed_over(filter(_formats.is_named_as_picture, others))
        if not found:
            raise FileNotFoundError("; ".join([f"the folder {path} has no pictures", *notes]))
        for note in notes:
            complain("predict", note)
        yield from map(Path, found)


def _check_levels(path: Path, levels: dict[str, _levels.Range]) -> None:
    """Say if a picture of more than 8 bits loses its contrast on the scale that the model knows."""
    if levels and (deep := examine(path)) and (span := levels.get(deep[0])):
        found = deep[1]
        if _levels.looks_blank(found, span) or _levels.is_clipped(found, span):
            complain(
                "predict",
                f"{path} has values from {found[0]:g} to {found[1]:g}, but the model takes"
                f" {span[0]:g} for black and {span[1]:g} for white",
            )


@flow.no_grad()
def label(arguments: argparse.Namespace, checkpoint: Path | None) -> int:
    """Print a line for each picture. A broken one is reported, and the rest are still labelled."""
    paths = list(_expanded(arguments.pictures))
    recipe, model = _classifier(checkpoint, arguments.model or "resnet50")
    transform, status = recipe.transform(training=False), 0
    for path in paths:
        try:
            image = transform(pictures.read(path, recipe.levels))
            _check_levels(path, recipe.levels)
        except OSError as error:
            complain("predict", error)
            status = 1
            continue
        best = model(image.unsqueeze(0))[0].softmax(0).topk(min(arguments.top, len(recipe.classes)))
        ranked = zip(best.indices.tolist(), best.values.tolist(), strict=True)
        labels = "; ".join(f"{recipe.classes[number]} ({share:.1%})" for number, share in ranked)
        print(harmless(f"{path}: {labels}"), flush=True)
    return status
