"""Python's `multiprocessing`, with `spawn` and the ways to share tensors.

Every name of the standard module is here too. A queue, a pipe or a pool sends a shared tensor's
memory, not its values. In a program that imports `torch`, sending a tensor makes it shared.
"""

import multiprocessing as _standard
from typing import Any as _Any

from rillflow import _lazy
from rillflow._core.checks import check_choice as _check_choice
from rillflow._tensor import shared_memory as _shared_memory
from rillflow.multiprocessing.spawn import (
    ProcessContext,
    ProcessException,
    ProcessExitedException,
    ProcessRaisedException,
    SpawnContext,
    spawn,
    start_processes,
)

_STRATEGIES = "file_descriptor", "file_system"
_submodules = _lazy.submodules(__name__)


def get_all_sharing_strategies() -> set[str]:
    """The names that `set_sharing_strategy` takes."""
    return set(_STRATEGIES)


def get_sharing_strategy() -> str:
    """The name of the way in which this process shares tensors."""
    return _STRATEGIES[_shared_memory.has_names()]


def set_sharing_strategy(new_strategy: str) -> None:
    """Choose how the tensors that this process shares from now on reach other processes.

    With "file_descriptor" no file is left behind, but a sender must live until its tensor is
    received. With "file_system" it need not: the files are in a temporary folder, which lasts until
    the first process that chose this strategy exits.
    """
    _check_choice("set_sharing_strategy: new_strategy", new_strategy, _STRATEGIES)
    _shared_memory.use_names(new_strategy == "file_system")


def __getattr__(name: str) -> _Any:
    if name == "__all__":  # For `import *`.
        return [*(x for x in globals() if not x.startswith("_")), *_standard.__all__]
    return getattr(_standard, name) if name in _standard.__all__ else _submodules(name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_standard.__all__})
