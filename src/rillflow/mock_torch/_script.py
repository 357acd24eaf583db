"""Which framework the running script is written for."""

from __future__ import annotations

import ast
import os
import sys
import warnings
from pathlib import Path

from rillflow._core import dialect
from rillflow.mock_torch._settings import DIALECTS


def _imported_packages() -> set[str]:
    """The packages that the main module imports, if its source can be read."""
    try:
        source = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "").read_bytes()
        with warnings.catch_warnings(action="ignore"):  # Python has given them already.
            tree = ast.parse(source)
    except (OSError, SyntaxError, ValueError):
        return set()
    names: list[str] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
    return {name.partition(".")[0] for name in names}


def dialect_of_script() -> str | None:
    """The dialect that the script imports. If it imports none or both, the parent process's."""
    named = {DIALECTS[name] for name in _imported_packages() if name in DIALECTS}
    if len(named) == 1:
        return named.pop()
    return DIALECTS.get(os.environ.get(dialect.VARIABLE, ""))
