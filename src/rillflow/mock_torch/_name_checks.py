"""Loads the modules that refuse to go on unless `torch.__name__` is "torch".

It is "rillflow", by which programs tell the two apart. While one of these runs, it equals both.
"""

from __future__ import annotations

from importlib.machinery import SourceFileLoader
from types import ModuleType

import rillflow

NAME_CHECKERS = ("pyro.distributions.torch_patch",)


class _EitherName(str):
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return other in ("torch", "rillflow")


class NameCheckerLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        name, rillflow.__name__ = rillflow.__name__, _EitherName(rillflow.__name__)
        try:
            super().exec_module(module)
        finally:
            rillflow.__name__ = name
