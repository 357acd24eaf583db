"""Between sharded checkpoints and single files. One process does it alone."""

from __future__ import annotations

import os

from rillflow import serialization
from rillflow.distributed.checkpoint._load import load
from rillflow.distributed.checkpoint._save import save

__all__ = ["dcp_to_torch_save", "torch_save_to_dcp"]


def dcp_to_torch_save(
    dcp_checkpoint_dir: str | os.PathLike[str], torch_save_path: str | os.PathLike[str]
) -> None:
    """Write a folder's state, with whole tensors, to a file that `rillflow.load` reads."""
    serialization.save(load(checkpoint_id=dcp_checkpoint_dir, no_dist=True), torch_save_path)


def torch_save_to_dcp(
    torch_save_path: str | os.PathLike[str], dcp_checkpoint_dir: str | os.PathLike[str]
) -> None:
    """Write a file's state to a folder that a job of any size can load."""
    save(serialization.load(torch_save_path), checkpoint_id=dcp_checkpoint_dir, no_dist=True)
