"""Turns a child's aliases on if it asks for PyTorch's version before it imports PyTorch.

Python imports this as it starts, in place of any other `sitecustomize`, which is then run too.
"""

import importlib.machinery
import importlib.util
import os
import sys

_SHIMS = os.path.dirname(__file__)


class _Versions:
    """A finder of package metadata, and of no module."""

    def find_spec(self, *query):
        return None

    def find_distributions(self, context=None):
        name = (getattr(context, "name", None) or "").lower()
        is_alias = name in ("torch", "torchvision", "oneflow", "flowvision")
        if is_alias and _SHIMS in sys.path and importlib.util.find_spec("rillflow"):
            from rillflow.mock_torch import _switch

            _switch.follow_environment()
            if aliaser := _switch.current():
                return aliaser.find_distributions(context)
        return iter(())


def _run_the_hidden_one():
    others = [folder for folder in sys.path if folder != _SHIMS]
    if spec := importlib.machinery.PathFinder.find_spec(__name__, others):
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.meta_path.insert(0, _Versions())
_run_the_hidden_one()
