"""Train an image classifier on a folder of class subfolders, or on handwritten digits."""

from __future__ import annotations

import argparse
import contextlib
from pathlib import Path

from rillflow._cli.messages import at_least

DEFAULT_CHECKPOINT = Path("checkpoint.pt")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "folder",
        nargs="?",
        type=Path,
        metavar="FOLDER",
        help="a subfolder of pictures for each class (default: MNIST digits)",
    )
    add("--model", help="such as resnet18 or resnet50 (default: resnet50; resnet8 for the digits)")
    add("--pretrained", action="store_true", help="start from ImageNet weights from Hugging Face")
    add(
        "--weights",
        metavar="SOURCE",
        help="start from the weights in this hub repository, folder or checkpoint",
    )
    add("--epochs", type=at_least(1), help="how many passes in all (default: 10; 6 for the digits)")
    add("--batch-size", type=at_least(2), help="pictures in a step (default: 16; 32 for digits)")
    add("--lr", type=at_least(0, float), help="the peak learning rate (default: suits the rest)")
    add("--image-size", type=at_least(8), help="the side that pictures are cut to (default: 224)")
    add("--seed", type=at_least(0), help="makes the run repeatable (default: 0)")
    add("--workers", type=at_least(0), default=0, help="processes that read pictures (default: 0)")
    add(
        "--checkpoint",
        type=Path,
        metavar="PATH",
        help=f"the file that each epoch is saved to (default: {DEFAULT_CHECKPOINT})",
    )
    add(
        "--resume",
        nargs="?",
        const=True,
        type=Path,
        metavar="PATH",
        help="continue from the checkpoint, or from another",
    )


def main(arguments: argparse.Namespace) -> int:
    from rillflow._cli.training import Run  # Brings in Pillow and tqdm, which `run` has no use for.

    resumed = arguments.resume if isinstance(arguments.resume, Path) else None
    if resumed and resumed.is_dir() and arguments.folder is None:  # As in `train --resume FOLDER`.
        arguments.folder, resumed = resumed, None
    path = arguments.checkpoint or resumed or DEFAULT_CHECKPOINT
    with contextlib.ExitStack() as held:
        Run(arguments, path, (resumed or path) if arguments.resume else None, held).train()
    return 0
