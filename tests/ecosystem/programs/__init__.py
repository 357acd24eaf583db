"""Ordinary PyTorch programs on other people's libraries, one field to a module.

A program takes no arguments, imports its library itself, and returns a dict of tensors, arrays or
numbers to compare. It starts in an empty folder, with the seed 0. A module names its programs in
any of three dicts: `QUICK`, which CI runs, `SLOW`, and `HUB`, for those that download weights.

Its libraries are pinned in `../requirements/FIELD.txt`, or in `FIELD-no-deps.txt` if they name
PyTorch as a dependency. Programs in `QUICK` have only `quick.txt` and `quick-no-deps.txt`.
"""

import importlib
import pkgutil

PARTS = "QUICK", "SLOW", "HUB"


def fields():
    return [found.name for found in pkgutil.iter_modules(__path__) if found.name[0] != "_"]


def parts(field):
    module = importlib.import_module(f"{__name__}.{field}")
    return {part: getattr(module, part, {}) for part in PARTS}
