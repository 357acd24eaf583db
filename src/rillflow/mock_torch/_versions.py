"""Package metadata for the aliases, which libraries read to check versions."""

from __future__ import annotations

from importlib import metadata
from pathlib import Path
from typing import Any

import rillflow


class Distribution(metadata.Distribution):
    """The record of an installed package, for one that is only an alias."""

    def __init__(self, name: str, version: str) -> None:
        self._files = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            "Summary: An alias of rillflow\n",
            "top_level.txt": name,
        }

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(rillflow.__file__).parents[1] / path
