"""Operators, one family to a file. Importing a family publishes its operators."""

from rillflow import _lazy

_lazy.import_all(__name__)
