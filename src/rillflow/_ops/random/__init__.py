"""Generators, and the operators that draw from them."""

from rillflow import _moved

__getattr__ = _moved.names_of(__name__)
