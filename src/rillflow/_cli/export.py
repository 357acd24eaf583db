"""Write the model in a checkpoint of `rillflow train` as TOSA, in MLIR text, or as ONNX."""

from __future__ import annotations

import argparse
from pathlib import Path

import rillflow as flow
from rillflow._cli.messages import at_least
from rillflow._cli.train import DEFAULT_CHECKPOINT

_SUFFIXES = {"tosa": ".mlir", "onnx": ".onnx"}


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
        help="the file to write (default: the checkpoint's name, ending in .mlir or .onnx)",
    )
    parser.add_argument(
        "--format",
        choices=_SUFFIXES,
        help="what to write (default: onnx if the output ends in .onnx, and else tosa)",
    )
    parser.add_argument(
        "--batch-size",
        type=at_least(1),
        metavar="N",
        help="how many pictures the exported model takes at once (default: 1 in TOSA, any in ONNX)",
    )


def main(arguments: argparse.Namespace) -> int:
    from rillflow._cli.classifier import Checkpoint  # Brings in Pillow, which `run` has no use for.

    checkpoint = Checkpoint.load(arguments.checkpoint)
    is_named_onnx = arguments.output and arguments.output.suffix == ".onnx"
    kind = arguments.format or ("onnx" if is_named_onnx else "tosa")
    output = arguments.output or arguments.checkpoint.with_suffix(_SUFFIXES[kind])
    if output.exists() and output.samefile(arguments.checkpoint):
        raise ValueError(f"{output} is the checkpoint itself; choose another --output")
    recipe = checkpoint.recipe
    shape = arguments.batch_size or 1, 3, recipe.image_size, recipe.image_size
    network, example, text = checkpoint.network(), flow.zeros(()).expand(shape), str(shape)
    if kind == "tosa":
        flow.export.tosa(network, example).save(output)
    else:
        varying = None if arguments.batch_size else {0: "batch"}
        text = text.replace("(1,", "(batch,") if varying else text
        flow.export.onnx(
            network,
            example,
            dynamic_shapes=[varying],
            input_names=["pictures"],
            output_names=["logits"],
        ).save(output)
    print(f"{output}: from float32 pictures {text} to the logits of {len(recipe.classes)} classes")
    return 0
