"""Sharded checkpoints: each rank writes its own shards, and a job of any size can read them.

`docs/formats.md` describes the folder. The ranks must see it, and must call these together.
"""

from rillflow.distributed.checkpoint import stateful as stateful
from rillflow.distributed.checkpoint._load import load
from rillflow.distributed.checkpoint._save import save

__all__ = ["load", "save"]
