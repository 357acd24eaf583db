"""Leaves that are not tensors. Each is pickled by itself, and read only if it is asked for."""

from __future__ import annotations

import argparse
import collections
import contextlib
import datetime
import decimal
import fractions
import io
import pathlib
import pickle
import types
from pathlib import Path
from typing import Any

import numpy as np

from rillflow import serialization
from rillflow._core.annotations import Tensor
from rillflow._core.dialect import own_module
from rillflow._core.pytree import tree_leaves

_INERT: list[Any] = [
    argparse.Namespace, types.SimpleNamespace, collections.defaultdict, collections.deque,
    datetime.date, datetime.datetime, datetime.time, datetime.timedelta, datetime.timezone,
    decimal.Decimal, fractions.Fraction, pathlib.PosixPath, pathlib.WindowsPath,
    bool, dict, float, int, list, range, slice, str, tuple,
    (int, "builtins.long"), (range, "builtins.xrange"), (str, "builtins.unicode"),
]  # fmt: skip
"""Classes that only hold values. The last three are protocol 2's names."""


def _from_npy(data: bytes, is_scalar: bool) -> Any:
    array = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    return array[()] if is_scalar else array


class _Npy:
    """Pickles an array in NumPy's file format, since NumPy's own pickles are not safe to read."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __reduce__(self) -> tuple[Any, ...]:
        np.save(file := io.BytesIO(), self._array, allow_pickle=False)
        return _from_npy, (file.getvalue(), isinstance(self._array, np.generic))


def _is_plain_array(value: Any) -> bool:
    is_numpy = type(value) is np.ndarray or isinstance(value, np.generic)
    return is_numpy and not value.dtype.hasobject


def pickled(value: Any) -> bytes:
    def wrapped(x: Any) -> Any:
        if type(x) in (list, tuple):
            return type(x)(map(wrapped, x))
        return _Npy(x) if _is_plain_array(x) else x

    serialization.save(wrapped(value), file := io.BytesIO(), pickle_protocol=4)
    return file.getvalue()


class _GlobalsFinder(pickle.Pickler):
    """Finds the classes and functions that a pickle of some objects would name."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO(), 4)
        self.found: dict[str, Any] = {}

    def persistent_id(self, obj: Any) -> int | None:
        if not isinstance(obj, type | types.FunctionType):
            return 0 if isinstance(obj, Tensor | np.ndarray | np.generic | np.dtype) else None
        modules = str(obj.__module__), own_module(obj)
        self.found |= {f"{module}.{obj.__qualname__}": obj for module in modules}
        return 0


def unpickled(source: Path | bytes, target: Any, weights_only: bool | None) -> Any:
    """Read a file that names only inert classes, and those of the objects that it is to fill."""

    def load(allowed: list[Any]) -> Any:
        with serialization.safe_globals([*_INERT, _from_npy, *allowed]):
            file = source if isinstance(source, Path) else io.BytesIO(source)
            return serialization.load(file, weights_only=weights_only)

    with contextlib.suppress(pickle.UnpicklingError):
        return load([])
    finder = _GlobalsFinder()
    for part in target, *tree_leaves(target):
        with contextlib.suppress(Exception):  # What cannot be pickled was not stored.
            finder.dump(part)
    return load([(value, name) for name, value in finder.found.items()])
