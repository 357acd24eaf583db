"""The format's version, and the steps that bring an older file up to it.

When an operation or an attribute changes: raise `VERSION`, list the steps under the old version,
and store a new file and a new list of names in tests/serialization/stored.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

VERSION = 1

Step: TypeAlias = Callable[[dict[str, Any]], None]
"""It rewrites one node, as the file has it."""

MIGRATIONS: dict[int, list[Step]] = {}
"""By the version that they start from."""


def renamed(old: str, new: str, **attrs: str) -> Step:
    """An operation's new name, and those of its attributes by their old ones."""

    def step(node: dict[str, Any]) -> None:
        is_update = node["op"] == "update"
        if (node["attrs"].get("view") if is_update else node["op"]) == old:
            node["attrs"] = {attrs.get(key, key): x for key, x in node["attrs"].items()}
            (node["attrs"] if is_update else node)["view" if is_update else "op"] = new

    return step


def migrate(node: dict[str, Any], version: int) -> None:
    for older in range(version, VERSION):
        for step in MIGRATIONS.get(older, ()):
            step(node)
