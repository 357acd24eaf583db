"""`torch.ops`: the custom operators by their namespaces, and placeholders for PyTorch's own."""

from __future__ import annotations

import os
from functools import cache, partial
from typing import Any

from rillflow.mock_torch import _index, _probes, _torchaudio
from rillflow.mock_torch._placeholders import ValuePlaceholder
from rillflow.profiler import _labels

_LOADERS = ("import_module",)


class _Operator(ValuePlaceholder):
    """It equals its name, such as "aten.mm", by which `FlopCounterMode` keeps its counts."""

    def __str__(cls) -> str:
        return cls._lacking.removeprefix("torch.ops.")

    def __eq__(cls, other: object) -> bool:
        return cls is other or (isinstance(other, str) and other == str(cls))

    def __hash__(cls) -> int:
        return hash(str(cls))


@cache
def _lacking(path: str) -> Any:
    return _Operator._at(path, partial(_overload, path))


def _overload(path: str, name: str) -> Any:
    if name.startswith("__") or _probes.tests_attribute(is_listed=False):
        raise AttributeError(f"{path}, which rillflow lacks, has no {name!r}")
    return _lacking(f"{path}.{name}")


class Namespace:
    """Its attributes are its operators."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name not in _index.names_in(self._path):
            raise AttributeError(f"this namespace has no operator {name!r}")
        if _probes.tests_attribute():
            raise AttributeError(f"rillflow lacks {self._path}.{name}")
        return _lacking(f"{self._path}.{name}")


class Namespaces:
    """As in PyTorch, any namespace can be named, and is empty until an operator is put in it."""

    def load_library(self, path: str | os.PathLike[str]) -> None:
        """Publish what stands for one of torchaudio's libraries. No other can be loaded."""
        if not _torchaudio.is_its_library(path):
            raise NotImplementedError(f"rillflow lacks torch.ops.load_library, for {path}")
        for (namespace, name), function in _torchaudio.OPERATORS.items():
            register(namespace, name, function)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or _probes.tests_submodule():
            raise AttributeError(f"torch.ops has no operators in {name!r}")
        return _lacking(f"torch.ops.{name}") if name in _LOADERS else Namespace(f"torch.ops.{name}")


def register(namespace: str, name: str, op: object) -> None:
    """Make an operator `torch.ops.<namespace>.<name>`."""
    setattr(vars(ops).setdefault(namespace, Namespace(f"torch.ops.{namespace}")), name, op)


ops = Namespaces()
register("profiler", "_record_function_enter", _labels._record_function_enter)
register("profiler", "_record_function_exit", _labels._record_function_exit)
