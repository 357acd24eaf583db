"""Write the model in a checkpoint of `rillflow train` as TOSA, in MLIR text."""

from __future__ import annotations

import argparse
from pathlib import Path

import rillflow as flow
from rillflow._cli.messages import at_least
from rillflow._cli.train import DEFAULT_CHECKPOINT


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--checkpoint",
        type=Path,
        default=DEFAULT_CHECKPOINT,
        metavar="PATH",
        help=f"what `rillflow train` saved (default: {DEFAULT_CHECKPOINT})",
    )
    parser.add_argument(
        "--output",
        type=Path,
        metavar="PATH",
        help="the file to write (default: the checkpoint's name, ending in .mlir)",
    )
    parser.add_argument(
        "--batch-size",
        type=at_least(1),
        default=1,
        metavar="N",
        help="how many pictures the exported model takes at once (default: 1)",
    )


def main(arguments: argparse.Namespace) -> int:
    from rillflow._cli.classifier import Checkpoint  # Brings in Pillow, which `run` has no use for.

    checkpoint = Checkpoint.load(arguments.checkpoint)
    output = arguments.output or arguments.checkpoint.with_suffix(".mlir")
    if output.exists() and output.samefile(arguments.checkpoint):
        raise ValueError(f"{output} is the checkpoint itself; choose another --output")
    recipe = checkpoint.recipe
    shape = arguments.batch_size, 3, recipe.image_size, recipe.image_size
    flow.export.tosa(checkpoint.network(), flow.zeros(()).expand(shape)).save(output)
    print(f"{output}: from float32 pictures {shape} to the logits of {len(recipe.classes)} classes")
    return 0
