"""Sharded checkpoints: each rank writes its own shards, and a job of any size can read them.

`docs/formats.md` describes the folder. The ranks must see it, and must call these together.
"""

from rillflow import _lazy
from rillflow.distributed.checkpoint import stateful as stateful
from rillflow.distributed.checkpoint._load import load
from rillflow.distributed.checkpoint._save import async_save, save
from rillflow.distributed.checkpoint._storage import FileSystemReader, FileSystemWriter
from rillflow.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner

__all__ = [
    "DefaultLoadPlanner", "DefaultSavePlanner", "FileSystemReader", "FileSystemWriter",
    "async_save", "load", "save",
]  # fmt: skip

__getattr__ = _lazy.submodules(__name__)
