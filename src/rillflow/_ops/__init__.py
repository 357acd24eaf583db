"""Operators, one family to a file. Importing a family publishes its operators."""

import importlib
import pkgutil

from rillflow._core.operator import name_generated

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
name_generated()
