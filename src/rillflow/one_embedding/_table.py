"""A table over all ranks, on arrays: lookups, the rows' gradient, and updates.

Each rank removes the repeats from its keys, and sends each key to its owner.

The rows' gradient is no tensor, since its size depends on the ids. The gradient of the module's
`shadow` stands for it, and is its Euclidean norm. So what scales, clips or clears that number does
the same to the rows, which learn of it when they are next needed.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rillflow import _system
from rillflow._backends.cpu.elementwise import in_order
from rillflow._backends.cpu.registry import FLOAT32
from rillflow._comm.communicator import Communicator
from rillflow.one_embedding import _rows
from rillflow.one_embedding._folder import Sizes
from rillflow.one_embedding._hashing import INT64, Distinct, as_keys, distinct, owners_of
from rillflow.one_embedding._initializers import Initializer
from rillflow.one_embedding._options import StorePlan
from rillflow.one_embedding._store import Shares, Store
from rillflow.one_embedding._updates import Rule, update_rows


class _Route(NamedTuple):
    """The way of one call's keys to their owners."""

    inverse: np.ndarray
    """Each id's place among the keys that this rank sends, or -1 for padding."""
    sent: list[int]
    received: list[int]
    owned: Distinct
    """The keys that this rank receives."""


class _Gradient(NamedTuple):
    """This rank's rows of the gradient, which is `factor` times their values."""

    keys: np.ndarray
    tables: np.ndarray
    rows: np.ndarray
    factor: float
    norm: float
    """What the shadow's gradient was set to."""

    def factor_at(self, norm: float) -> float:
        """The factor, now that the shadow's gradient is `norm`. It is 0 if that was cleared."""
        if norm == self.norm or not self.norm:
            return self.factor
        if not math.isfinite(self.norm):  # No factor makes these rows finite.
            return 0.0 if math.isfinite(norm) else self.factor
        return self.factor * norm / self.norm


class Table:
    def __init__(
        self,
        name: str,
        plan: StorePlan,
        sizes: Sizes,
        initializer: Initializer,
        padding: int | None,
        group: Communicator,
    ) -> None:
        self.name, self.width, self.storage_dim = name, initializer.width, plan.storage_dim
        self.table_count, self._padding, self._group = initializer.table_count, padding, group
        self.shares = Shares(
            lambda: [Store(plan.path, sizes, initializer.fill, plan.budget, plan.expected_rows)],
            group,
        )
        (self._store,) = self.shares.stores
        self.gradient: _Gradient | None = None
        self.accumulating = _system.fork_safe_lock()
        """Held while a thread changes both `gradient` and the shadow's."""

    def _distinct(self, ids: np.ndarray, table_ids: np.ndarray | None) -> Distinct:
        if table_ids is None:
            return distinct(as_keys(ids), np.arange(self.table_count), self._padding)
        tables = np.broadcast_to(table_ids, ids.shape).astype(INT64, order="C").reshape(-1)
        if len(wrong := tables[(tables < 0) | (tables >= self.table_count)]):
            raise IndexError(f"table_ids must be from 0 to {self.table_count - 1}, got {wrong[0]}")
        return distinct(as_keys(ids), tables, self._padding)

    def _exchange(self, array: np.ndarray, sent: list[int], received: list[int]) -> np.ndarray:
        """Send each rank its run of a matrix's rows, and join the runs that come back."""
        row = array.shape[1] * array.itemsize
        outgoing, sizes = np.split(array, np.cumsum(sent[:-1])), [n * row for n in received]
        parts = self._group.all_to_all(
            "one_embedding", outgoing, sizes, f"of {self.name}", compares_sizes=False
        )
        return np.concatenate(parts).view(array.dtype).reshape(-1, array.shape[1])

    def _route(self, ids: np.ndarray, table_ids: np.ndarray | None) -> _Route:
        group, ranks = self._group, len(self._group.ranks)
        own = group.fail_together("one_embedding", lambda: self._distinct(ids, table_ids))
        owners = owners_of(own.keys, ranks)
        order = np.argsort(owners.astype(np.min_scalar_type(ranks)), kind="stable")
        places = np.full(len(order) + 1, -1, INT64)
        places[order] = np.arange(len(order))
        sent = np.bincount(owners, minlength=ranks)
        received = self._exchange(sent[:, None], [1] * ranks, [1] * ranks)[:, 0].tolist()
        pairs = np.stack([own.keys[order], own.tables[order]], 1)
        keys, tables = self._exchange(pairs, sent.tolist(), received).T.copy()
        return _Route(places[own.inverse], sent.tolist(), received, distinct(keys, tables))

    def look_up(self, ids: np.ndarray, table_ids: np.ndarray | None) -> np.ndarray:
        """One row of weights for each id."""
        if len(self._group.ranks) == 1:
            return self._store.read(self._distinct(ids, table_ids), self.width)
        route = self._route(ids, table_ids)
        read = functools.partial(self._store.read, route.owned, self.width)
        rows = self._group.fail_together("one_embedding", read)
        rows = self._exchange(rows, route.received, route.sent)
        return _rows.gather(rows, route.inverse, self.width)

    def add_gradient(
        self,
        ids: np.ndarray,
        table_ids: np.ndarray | None,
        grad: np.ndarray,
        factor: float,
        norm: float,
    ) -> float:
        """Add `factor * grad` to the gradient, whose norm is now `norm`, and give the new norm."""
        terms = in_order(grad, tuple(range(grad.ndim))).reshape(-1, self.width)
        if len(self._group.ranks) == 1:
            keys, tables, inverse = self._distinct(ids, table_ids)
        else:
            route = self._route(ids, table_ids)
            terms = _rows.summed(terms, route.inverse, sum(route.sent))
            terms = self._exchange(terms, route.sent, route.received)
            keys, tables, inverse = route.owned
        rows = _rows.summed(terms, inverse, len(keys))
        if norm and (old := self.gradient) and (kept := old.factor_at(norm)):
            terms = np.concatenate([old.rows * FLOAT32.type(kept / factor), rows])
            keys, tables, inverse = distinct(
                np.append(old.keys, keys), np.append(old.tables, tables)
            )
            rows = _rows.summed(terms, inverse, len(keys))
        self._group.reduce(total := np.array([_rows.sum_of_squares(rows)]), name="one_embedding")
        norm = float(FLOAT32.type(factor * math.sqrt(total[0])))
        self.gradient = _Gradient(keys, tables, rows, factor, norm)
        return norm

    def step(self, rule: Rule, norm: float, sign: float, settings: Sequence[float]) -> None:
        """Update the rows that have a gradient, which uses that up."""
        if (gradient := self.gradient) is None:
            return
        self.gradient = None
        if not (factor := gradient.factor_at(norm)):
            return
        update = functools.partial(update_rows, rule, [sign * factor, *settings])
        change = functools.partial(self._store.change, *gradient[:3], update)
        self._group.fail_together("one_embedding", change)
