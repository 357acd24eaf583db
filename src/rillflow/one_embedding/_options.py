"""Where a table's rows are kept: OneFlow's options, and what they come to on a CPU."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from rillflow._core.checks import as_int, check_choice, check_positive, describe, either
from rillflow._core.dtype import DType, float32, int32, int64, uint32, uint64
from rillflow.one_embedding._folder import Sizes
from rillflow.one_embedding._initializers import Options

Paths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_KEY_TYPES = (int32, int64, uint32, uint64)


def _amount(name: str, value: Any, *, may_be_zero: bool = False) -> Any:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a number that is not negative, got {describe(value)}")
    if not may_be_zero:
        check_positive(name, float(value), ValueError)
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def _lru(budget_mb: float, memory: str) -> Options:
    return {"policy": "lru", "cache_memory_budget_mb": budget_mb, "value_memory_kind": memory}


def _full(capacity: int, memory: str) -> Options:
    count = int(_amount("capacity", capacity))
    return {"policy": "full", "capacity": count, "value_memory_kind": memory}


def checked_path(name: str, path: Any) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{name} must be a path or a list of paths, not {describe(path)}")
    if not os.fspath(path):
        raise ValueError(f"{name} must not be empty")
    return os.fspath(path)


def _store_options(
    caches: list[Options], path: Any, capacity: Any, factor: int, storage_dim: int, block: int
) -> Options:
    is_list = isinstance(path, list | tuple)
    paths = [checked_path("persistent_path", one) for one in (path if is_list else [path])]
    table = {
        "path": paths if is_list else paths[0],
        "physical_block_size": block,
        "capacity_hint": 0 if capacity is None else int(_amount("capacity", capacity)),
    }
    store = {"caches": caches, "persistent_table": table}
    return {"kv_store": store, "size_factor": factor, "storage_dim": storage_dim}


def make_device_mem_store_options(
    persistent_path: Paths,
    capacity: int,
    size_factor: int = 1,
    storage_dim: int = -1,
    physical_block_size: int = 4096,
) -> Options:
    """Keep all rows in memory, and only snapshots on disk.

    `persistent_path` is a folder, or a list with one for each rank. `capacity` is a hint of how
    many rows all ranks will have. A row has `storage_dim` values, or else `size_factor` times the
    embedding's width: its weights, and then the optimizer's state.
    """
    rest = persistent_path, capacity, size_factor, storage_dim, physical_block_size
    return _store_options([_full(capacity, "device")], *rest)


def make_cached_host_mem_store_options(
    cache_budget_mb: float,
    persistent_path: Paths,
    capacity: int,
    size_factor: int = 1,
    storage_dim: int = -1,
    physical_block_size: int = 4096,
) -> Options:
    """As `make_device_mem_store_options`. The budget is a hint for a GPU, and does nothing."""
    caches = [_lru(_amount("cache_budget_mb", cache_budget_mb), "device"), _full(capacity, "host")]
    rest = persistent_path, capacity, size_factor, storage_dim, physical_block_size
    return _store_options(caches, *rest)


def make_cached_ssd_store_options(
    cache_budget_mb: float,
    persistent_path: Paths,
    capacity: int | None = None,
    size_factor: int = 1,
    storage_dim: int = -1,
    physical_block_size: int = 4096,
    host_cache_budget_mb: float = 0,
) -> Options:
    """Keep rows on disk, and those that were used last in memory.

    Each rank has one cache, of the two budgets' sum in MiB. That counts the keys too. See
    `make_device_mem_store_options` for the other arguments.
    """
    budgets = {
        "device": _amount("cache_budget_mb", cache_budget_mb, may_be_zero=True),
        "host": _amount("host_cache_budget_mb", host_cache_budget_mb, may_be_zero=True),
    }
    check_positive("the sum of the cache's budgets", sum(budgets.values()), ValueError)
    rest = persistent_path, capacity, size_factor, storage_dim, physical_block_size
    return _store_options([_lru(x, memory) for memory, x in budgets.items() if x], *rest)


def checked_sizes(key_type: DType, dtype: DType, storage_dim: Any, block: Any) -> Sizes:
    if key_type not in _KEY_TYPES:
        raise TypeError(f"key_type must be {either(_KEY_TYPES)}, got {key_type}")
    if dtype is not float32:
        raise TypeError(f"a table's values must be {float32}, got {dtype}")
    check_positive("storage_dim", storage_dim := as_int("storage_dim", storage_dim), ValueError)
    check_choice("physical_block_size", block := as_int("physical_block_size", block), (512, 4096))
    return Sizes(key_type.itemsize, storage_dim * dtype.itemsize, block)


class StorePlan(NamedTuple):
    """One rank's part of the store options."""

    path: Path
    storage_dim: int
    physical_block_size: int
    budget: int | None
    """The cache's bytes, or None to keep everything in memory."""
    expected_rows: int


def _own_path(path: Any, rank: int, ranks: int) -> Path:
    if not isinstance(path, list | tuple):
        folder = Path(checked_path("persistent_path", path))
        return folder / f"{rank:0{len(str(ranks))}}-{ranks}"
    if len(path) != ranks:
        raise ValueError(f"persistent_path must list {ranks} folders, one a rank, got {len(path)}")
    return Path(checked_path("persistent_path", path[rank]))


def plan_store(options: Any, width: int, rank: int, ranks: int) -> StorePlan:
    try:
        store, factor = options["kv_store"], options["size_factor"]
        path, caches = (table := store["persistent_table"])["path"], store["caches"]
        caches = [caches] if isinstance(caches, Mapping) else caches
        full = [cache["capacity"] for cache in caches if cache["policy"] == "full"]
        budgets = [x["cache_memory_budget_mb"] for x in caches if x["policy"] != "full"]
    except (KeyError, TypeError, IndexError):
        raise TypeError(
            f"store_options must come from a make_*_store_options, got {describe(options)}"
        ) from None
    for cache in caches:
        check_choice("a cache's policy", cache["policy"], ("lru", "full"))
    if (storage_dim := as_int("storage_dim", options.get("storage_dim", -1))) == -1:
        check_positive("size_factor", factor := as_int("size_factor", factor), ValueError)
        storage_dim = factor * width
    if storage_dim < width:
        raise ValueError(f"storage_dim must be at least the width, {width}, got {storage_dim}")
    budget = None if full else int(sum(_amount("a cache's budget", x) for x in budgets) * 2**20)
    rows = int(_amount("capacity", full[0])) // ranks if full else 0
    block = table.get("physical_block_size", 4096)
    # The hash gives some ranks a little more than their share.
    return StorePlan(_own_path(path, rank, ranks), storage_dim, block, budget, rows + rows // 16)
