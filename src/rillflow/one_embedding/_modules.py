"""The embedding layers."""

from __future__ import annotations

import datetime
import json
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import numpy as np

from rillflow import _operators as flow
from rillflow._comm import world
from rillflow._comm.process_group import world_communicator
from rillflow._core.checks import as_int, as_ints, check_positive, describe
from rillflow._core.device import CPU, META
from rillflow._core.dispatch.errors import named
from rillflow._core.dtype import DType, Kind, float32
from rillflow._core.modes import flush, modes
from rillflow._core.sbp import Split
from rillflow._core.tensor import Tensor
from rillflow.nn.modules.module import Module
from rillflow.nn.parameter import Parameter
from rillflow.one_embedding import _primitives
from rillflow.one_embedding._hashing import as_keys
from rillflow.one_embedding._initializers import (
    Initializer,
    Options,
    make_normal_initializer,
    make_table_options,
)
from rillflow.one_embedding._optimizers import follow_optimizers
from rillflow.one_embedding._options import checked_sizes, plan_store
from rillflow.one_embedding._table import Table

_SNAPSHOT, _OPTIONS = "OneEmbeddingSnapshot", "OneEmbeddingKeyValueOptions"


def _padding_key(padding_idx: Any, key_type: DType) -> int | None:
    if padding_idx is None:
        return None
    limits = np.iinfo(key_type._numpy)
    if not limits.min <= (value := as_int("padding_idx", padding_idx)) <= limits.max:
        raise ValueError(f"padding_idx must fit {key_type}, got {value}")
    return int(as_keys(np.array([value], key_type._numpy))[0])


def _signed_seed(seed: Any) -> int:
    if not -(2**63) <= (value := as_int("seed", seed)) < 2**64:
        raise ValueError(f"seed must fit 64 bits, got {value}")
    return value - 2**64 * (value >= 2**63)


class Embedding(Module):
    """Rows of float32 for any ids of `key_type`, each made at its first use and held by one rank.

    All `tables` share one space of ids: a table only says how a new row starts. With None there is
    one table, which has `default_initializer` or else a normal one of deviation 0.05. A new row's
    values depend on `seed`, its id and its table alone. The id `padding_idx` gives zeros.

    The layer starts empty, even if its folder has snapshots. Its only parameter, `shadow`, stands
    for the rows in an optimizer. Every rank must make the layer, and must make each call of it.
    """

    def __init__(
        self,
        name: str,
        embedding_dim: int | Sequence[int],
        dtype: DType,
        key_type: DType,
        tables: Sequence[Options] | None,
        store_options: Options,
        default_initializer: Options | None = None,
        padding_idx: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        try:
            if not isinstance(name, str):
                raise TypeError(f"name must be a string, not {describe(name)}")
            widths = as_ints("embedding_dim", embedding_dim)
            check_positive("embedding_dim", widths or 0, ValueError)
            plan = plan_store(store_options, sum(widths), world.rank(), world.size())
            sizes = checked_sizes(key_type, dtype, plan.storage_dim, plan.physical_block_size)
            if tables is None:
                default = default_initializer or make_normal_initializer(std=0.05)
                tables = [make_table_options(default)]
            initializer = Initializer(tables, widths, _signed_seed(seed))
            padding, group = _padding_key(padding_idx, key_type), world_communicator()
            group.barrier("one_embedding", f"of {name} with {sizes}, {widths} and seed {seed}")
            self._table = Table(name, plan, sizes, initializer, padding, group)
        except (TypeError, ValueError, RuntimeError) as error:
            raise named(error, type(self).__name__) from None
        self.embedding_name, self.dtype, self.key_type = name, dtype, key_type
        self.embedding_dim, self.storage_dim = sum(widths), plan.storage_dim
        self.num_tables, self.padding_idx, self.seed = len(tables), padding_idx, seed
        facts = {"name": name, "key_type_size": sizes.key, "value_type_size": dtype.itemsize}
        facts |= {"value_type": "oneflow.float32", "storage_dim": plan.storage_dim}
        facts |= {"kv_store": store_options["kv_store"], "parallel_num": world.size()}
        self.key_value_store_options = json.dumps(facts, default=str)
        self.shadow = Parameter(flow.zeros(1, dtype=float32, device=CPU))
        self._number = _primitives.register(self._table)
        follow_optimizers(self)

    def extra_repr(self) -> str:
        return f"{self.embedding_name!r}, {self.embedding_dim}, tables={self.num_tables}"

    def _check_ids(self, ids: Tensor, table_ids: Tensor | None) -> None:
        for name, x in {"ids": ids, "table_ids": ids if table_ids is None else table_ids}.items():
            if not isinstance(x, Tensor):
                raise TypeError(f"{name} must be a tensor, not {describe(x)}")
            if x.device._local not in (CPU, META):
                raise RuntimeError(f"{name} must be on the CPU, as the table is, got {x.device}")
            if x._spec.kind not in (None, "global"):
                raise RuntimeError(f"{name} must not be sparse or under vmap")
        if ids.dtype is not self.key_type:
            raise RuntimeError(f"ids must have the key_type {self.key_type}, got {ids.dtype}")
        if ids.is_global and len(ids.placement._members) < world.size():
            raise RuntimeError(f"ids must be placed on all ranks, got {ids.placement}")
        shape, count = tuple(ids.shape), self.num_tables
        if table_ids is None:
            if count > 1 and shape[-1:] != (count,):
                raise RuntimeError(
                    f"without table_ids, ids must have a column for each of the {count} tables,"
                    f" got shape {shape}"
                )
        elif table_ids.dtype._kind is not Kind.INTEGER:
            raise RuntimeError(f"table_ids must be integers, got {table_ids.dtype}")
        elif table_ids.ndim > ids.ndim or any(
            own not in (1, size)
            for own, size in zip(table_ids.shape[::-1], shape[::-1], strict=False)
        ):
            own = tuple(table_ids.shape)
            raise RuntimeError(f"table_ids must broadcast to the shape {shape}, got {own}")
        elif table_ids.is_global != ids.is_global:
            raise RuntimeError("ids and table_ids must both be global, or both be local")

    def forward(self, ids: Tensor, table_ids: Tensor | None = None) -> Tensor:
        """Each id's row, in a new last dimension. A global result is split along dimension 0.

        `table_ids` broadcasts to `ids`, and gives their tables. By default column j has table j.
        """
        try:
            self._check_ids(ids, table_ids)
            return self._look_up(ids, table_ids)
        except (TypeError, IndexError, RuntimeError) as error:
            named(error, type(self).__name__)
            raise

    def _look_up(self, ids: Tensor, table_ids: Tensor | None) -> Tensor:
        if ids.is_global:
            if ids.ndim < 1 + (table_ids is None and self.num_tables > 1):
                return self._look_up(ids[None], table_ids)[0]
            rows = [Split(0)] * len(ids.sbp)
            if table_ids is not None:
                table_ids = table_ids.expand(ids.shape).to_global(ids.placement, rows)
            ids = ids.to_global(sbp=rows)
        return _primitives.look_up(self.shadow, self._number, ids, table_ids)

    def _outside_graphs(self, caller: str) -> None:
        if modes.tracer is not None:
            modes.tracer.refuse(f"{caller} cannot be traced; call it between a graph's steps")
        flush(caller)

    def save_snapshot(self, snapshot_name: str) -> None:
        """Store the rows and their optimizer state under a name.

        An older snapshot of that name stays whole until every rank has stored the new one.
        """
        self._outside_graphs("save_snapshot")
        self._table.shares.save(snapshot_name)

    def load_snapshot(self, snapshot_name: str) -> None:
        """Replace all rows by a snapshot's, which are read as they are used."""
        self._outside_graphs("load_snapshot")
        self._table.shares.load(snapshot_name)

    def delete_snapshot(self, snapshot_name: str) -> None:
        """Delete a snapshot, so that other rows can take its room on the disk."""
        self._outside_graphs("delete_snapshot")
        self._table.shares.delete(snapshot_name)

    def list_snapshots(self) -> list[str]:
        """The snapshots' names, sorted."""
        return self._table.shares.names()

    def close(self) -> None:
        """Free the memory, and let another writer have the folder. Only snapshots are kept."""
        self._table.shares.close()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The shadow stays float32, as the rows do."""

        def convert(x: Tensor) -> Tensor:
            new = fn(x)
            return new if new.dtype is float32 else x

        return super()._apply(convert, recurse)

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            f"{type(self).__name__} cannot be copied or pickled, since its folder has one writer;"
            " use state_dict()"
        )

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        now = datetime.datetime.now().strftime("%Y-%m-%d-%H-%M-%S-%f")
        self.save_snapshot(name := world_communicator().broadcast_object("state_dict", now))
        destination[prefix + _SNAPSHOT] = name
        destination[prefix + _OPTIONS] = self.key_value_store_options

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        key, reports = prefix + _SNAPSHOT, (missing_keys, unexpected_keys, error_msgs)
        tensors = {k: x for k, x in state_dict.items() if k not in (key, prefix + _OPTIONS)}
        super()._load_from_state_dict(tensors, prefix, local_metadata, strict, *reports)
        if key not in state_dict:
            missing_keys += [key] if strict else []
            return
        try:
            self.load_snapshot(state_dict[key])
        except (TypeError, ValueError, RuntimeError, OSError) as error:
            error_msgs.append(f"{key} could not be loaded: {error}")


class MultiTableEmbedding(Embedding):
    """An `Embedding` whose rows have `embedding_dim` values.

    >>> import tempfile
    >>> from rillflow import one_embedding
    >>> folder = tempfile.TemporaryDirectory()
    >>> store = one_embedding.make_cached_ssd_store_options(16, folder.name)
    >>> layer = one_embedding.MultiTableEmbedding("ads", 8, flow.float, flow.int64, None, store)
    >>> layer(flow.tensor([7, -1, 2**60])).shape
    rillflow.Size([3, 8])
    >>> layer.close()
    >>> folder.cleanup()
    """

    def __init__(
        self,
        name: str,
        embedding_dim: int,
        dtype: DType,
        key_type: DType,
        tables: Sequence[Options] | None,
        store_options: Options,
        default_initializer: Options | None = None,
        padding_idx: int | None = None,
        seed: int = 0,
    ) -> None:
        width = as_int("MultiTableEmbedding: embedding_dim", embedding_dim)
        options = tables, store_options, default_initializer, padding_idx, seed
        super().__init__(name, width, dtype, key_type, *options)


class MultiTableMultiColumnEmbedding(Embedding):
    """An `Embedding` whose rows join several columns, each with its width and its initializer."""
