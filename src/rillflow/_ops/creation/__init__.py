"""Tensors from sizes, ranges and data."""

from rillflow import _moved

__getattr__ = _moved.names_of(__name__)
