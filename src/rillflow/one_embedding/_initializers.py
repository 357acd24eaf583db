"""The first values of rows. Each is a hash of the seed, the key and the column."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from rillflow import _lazy
from rillflow._backends.cpu.runtime.kernel import Floats, Int, Ints, Kernel, Task
from rillflow._codegen import vector_math
from rillflow._codegen.language import (
    F32,
    I32,
    I64,
    loop,
    target,
    vector_of,
    vectors,
    when,
    where,
)
from rillflow._core.checks import check_choice, check_not_negative, check_positive, describe
from rillflow.one_embedding._hashing import own_range, tasks_for, xxh64
from rillflow.one_embedding._rows import rows_per_task

Options: TypeAlias = dict[str, Any]

_NUMBERS = {
    "uniform": ("low", "high"),
    "normal": ("mean", "std"),
    "constant": ("value",),
    "trunc_normal": ("mean", "std", "a", "b"),
}
_LARGEST = float(np.finfo(np.float32).max)


def make_uniform_initializer(low: float = 0.0, high: float = 1.0) -> Options:
    """New rows are uniform between `low` and `high`."""
    return {"type": "uniform", "low": low, "high": high}


def make_normal_initializer(mean: float = 0.0, std: float = 1.0) -> Options:
    """New rows are normally distributed."""
    return {"type": "normal", "mean": mean, "std": std}


def make_constant_initializer(value: float) -> Options:
    """New rows are filled with one value."""
    return {"type": "constant", "value": value}


def make_trunc_normal_initializer(
    mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0
) -> Options:
    """New rows are normally distributed, but lie between `a` and `b`."""
    return {"type": "trunc_normal", "mean": mean, "std": std, "a": a, "b": b}


def make_column_options(initializer: Options) -> Options:
    """The options for one column of a table."""
    return {"initializer": initializer}


def make_table_options(param: Options | Sequence[Options]) -> Options:
    """The options for one table, from an initializer or from a list of `make_column_options`."""
    if not isinstance(param, Mapping | list | tuple):
        raise ValueError(
            "make_table_options: param must be an initializer or a list of columns, not"
            f" {describe(param)}"
        )
    return {"initializer" if isinstance(param, Mapping) else "columns": param}


make_table = make_table_options


def _checked(initializer: Any) -> tuple[str, list[float]]:
    """An initializer's type and its numbers."""
    if not isinstance(initializer, Mapping):
        raise TypeError(f"an initializer must be a dict, not {describe(initializer)}")
    check_choice("an initializer's type", kind := initializer.get("type", ""), _NUMBERS)
    for name in _NUMBERS[kind]:
        value, limit = initializer.get(name), math.inf if name in ("a", "b") else _LARGEST
        if not (isinstance(value, numbers.Real) and abs(float(value)) <= limit):
            raise ValueError(f"a {kind} initializer's {name} must be finite, got {describe(value)}")
    values = [float(initializer[name]) for name in _NUMBERS[kind]]
    if "normal" in kind:
        check = check_not_negative if kind == "normal" else check_positive
        check("an initializer's std", values[1], ValueError)
    if kind in ("uniform", "trunc_normal") and values[-2] > values[-1]:
        raise ValueError(f"a {kind} initializer's bounds must be in order, got {values[-2:]}")
    return kind, values


def _columns_of(table: Any, count: int) -> list[Any]:
    """A table's initializer for each of its columns."""
    if not isinstance(table, Mapping) or ("columns" in table) == ("initializer" in table):
        raise ValueError(f"each table must come from make_table_options, got {describe(table)}")
    columns = table.get("columns", [table] * count)
    if not all(isinstance(x, Mapping) and "initializer" in x for x in columns):
        raise ValueError("each column must come from make_column_options")
    if len(columns) != count:
        raise ValueError(f"each table must have {count} columns, got {len(columns)}")
    return [column["initializer"] for column in columns]


@Kernel
def _draw(
    task: Task,
    matrix: Floats,
    lines: Ints,
    keys: Ints,
    tables: Ints,
    count: Int,
    width: Int,
    stride: Int,
    each: Int,
    seed: Int,
    forms: Floats,
    has_normal: Int,
) -> None:
    """`forms` has three rows for each table: a shift, a factor, and whether a value is normal."""
    for i in loop(*own_range(task, count, each)):
        row, form = matrix + lines[i] * stride, forms + tables[i] * 3 * width
        state = xxh64(keys[i], seed)
        for column, lanes in vectors(0, width):
            bits = xxh64(vector_of(range(target().lanes), I64) + column, state)
            first, second = (
                (((bits >> shift) & 0x7FFFFF).to(I32).to(F32) + 0.5) * 2.0**-23 for shift in (0, 32)
            )
            shift, factor, is_normal = (form.load(k * width + column, lanes) for k in range(3))
            row.store(column, first, lanes)
            with when(has_normal != 0):
                radius = vector_math.sqrt(vector_math.log(first) * -2.0)
                normal = radius * vector_math.cos_turns(second)
                row.store(column, where(is_normal != 0.0, normal, first), lanes)
            row.store(column, shift + factor * row.load(column, lanes), lanes)
        for column, lanes in vectors(width, stride):
            row.store(column, vector_of([0] * target().lanes).reinterpret(F32), lanes)


class Initializer:
    """All tables' initializers, for rows whose columns have some widths."""

    def __init__(self, tables: Any, widths: Sequence[int], seed: int) -> None:
        if not isinstance(tables, list | tuple) or not tables:
            raise ValueError(f"tables must be None or a list of tables, got {describe(tables)}")
        self.table_count, self.width, self._seed = len(tables), sum(widths), seed
        self._forms = np.zeros((len(tables), 3, self.width), np.float32)
        self._truncated: list[tuple[int, slice, list[float]]] = []
        for number, table in enumerate(tables):
            for i, initializer in enumerate(_columns_of(table, len(widths))):
                self._add(number, slice(sum(widths[:i]), sum(widths[: i + 1])), initializer)
        self._has_normal = bool(self._forms[:, 2].any())

    def _add(self, table: int, columns: slice, initializer: Any) -> None:
        kind, values = _checked(initializer)
        forms = {
            "uniform": (values[0], values[-1] - values[0], 0),
            "normal": (values[0], values[-1], 1),
            "constant": (values[0], 0, 0),
            "trunc_normal": (0, 1, 0),
        }
        self._forms[table, :, columns] = np.array(forms[kind])[:, None]
        if kind == "trunc_normal":
            self._truncated.append((table, columns, values))

    def fill(
        self, matrix: np.ndarray, lines: np.ndarray, keys: np.ndarray, tables: np.ndarray
    ) -> None:
        """Write new rows into some lines of a matrix. Their optimizer state is zero."""
        count, stride = len(keys), matrix.shape[1]
        each = rows_per_task(4 * stride)
        _draw(
            tasks_for(count, each), matrix, lines, keys, tables, count, self.width, stride, each,
            self._seed, self._forms, self._has_normal,
        )  # fmt: skip
        for table, columns, values in self._truncated:
            if len(own := lines[tables == table]):
                matrix[own, columns] = _truncated_quantiles(matrix[own, columns], *values)


def _truncated_quantiles(
    shares: np.ndarray, mean: float, std: float, a: float, b: float
) -> np.ndarray:
    """In logarithms and in the lower tail, where even a distant interval keeps its precision."""
    special, shares = _lazy.module("scipy.special"), shares.astype(np.float64)
    step = -std if a > mean else std
    low, high = special.log_ndtr(sorted([(a - mean) / step, (b - mean) / step]))
    logs = np.logaddexp(low + np.log1p(-shares), high + np.log(shares))
    return np.clip(mean + step * special.ndtri_exp(logs), a, b)
