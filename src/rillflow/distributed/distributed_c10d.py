"""The names of `distributed`, in the module where libraries written for PyTorch look for them."""

from typing import Any

from rillflow import distributed
from rillflow._comm import job
from rillflow._comm.process_group import ProcessGroup, world_group
from rillflow._comm.stores.store import Store

__all__ = ["ProcessGroup", "Store"]


def __getattr__(name: str) -> Any:
    if name.startswith("_") or name not in vars(distributed):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return vars(distributed)[name]


def _get_default_group() -> ProcessGroup:
    if not distributed.is_initialized():
        raise ValueError("there is no default group; call init_process_group() first")
    return world_group()


def _get_default_store() -> Store:
    _get_default_group()
    if (store := job.store()) is None:
        raise RuntimeError("ranks that a launcher introduced to MPI have no store; make a TCPStore")
    return store


def _rank_not_in_group(group: ProcessGroup | None) -> bool:
    return distributed.get_rank(group) < 0
