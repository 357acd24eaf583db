"""Sparse tensors. Their operators compute on the stored values, which are dense tensors."""

from rillflow import _moved

__getattr__ = _moved.names_of(__name__)
