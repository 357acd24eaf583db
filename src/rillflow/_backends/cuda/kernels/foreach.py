"""Kernels over lists of tensors: pointwise primitives, and norms."""

from __future__ import annotations

import collections
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from rillflow._backends.cuda.buffers import Buffer, Number
from rillflow._backends.cuda.commands import ALIGNMENT, THREADS, CommandList, Unsupported
from rillflow._backends.cuda.intrinsics import block_reduce, global_array, thread_index
from rillflow._backends.cuda.jobs import TableShape, launch_jobs
from rillflow._backends.cuda.kernels.elementwise import number_as, results_for, typed_formula
from rillflow._backends.cuda.mapping import Job, laid_out, map_many
from rillflow._backends.cuda.registry import builder
from rillflow._backends.elements import Elements
from rillflow._backends.formulas import Attrs, Formula
from rillflow._codegen import vector_math
from rillflow._codegen.language import Pointer, Value, Variable, constant, fold_lanes, loop, when
from rillflow._core.backend import Row
from rillflow._core.dtype import DType
from rillflow._core.spec import Spec
from rillflow._ops.reduce.many_norms import norms_p
from rillflow._ops.shape.conversion import assign_p

_TURNS = 8
"""Of a block of a norm, which pay for its search and its reduction."""


def _source(m: Any, target: Value, source: Value) -> Value:
    return source


def _evaluate(*values: Value, formula: Formula, attrs: Attrs, positions: tuple[int, ...]) -> Any:
    """The tensors' values come before the numbers. `positions` says where each belongs."""
    operands = [values[positions.index(i)] for i in range(len(values))]
    return formula(None, *operands, **dict(attrs))


def build_rows(commands: CommandList, rows: Sequence[Row]) -> None:
    """The calls of one pointwise primitive, whose rows have their numbers in common."""
    groups: dict[tuple[Formula, DType], list[Job]] = collections.defaultdict(list)
    attrs, slots = tuple(rows[0].call.attrs.items()), commands.operands
    is_number = [type(slots[i]) is Number for i in rows[0].operands]
    positions = tuple(sorted(range(len(is_number)), key=is_number.__getitem__))
    for call, operands, targets in rows:
        buffers = [x for i in operands if isinstance(x := slots[i], Buffer)]
        results: list[Any] = [slots[i] for i in targets]
        if not results:
            results = results_for(commands, call.results, buffers)
            commands.results += results
        if call.primitive is assign_p:
            groups[_source, call.out.dtype].append(Job(results, buffers))
        elif typed := typed_formula(call.primitive, call.operands, call.out.dtype, attrs):
            groups[typed, typed.numbers].append(Job(results, buffers))
        else:
            raise Unsupported
    numbers = [x for i in rows[0].operands if isinstance(x := slots[i], Number)]
    for (formula, dtype), jobs in groups.items():
        given = [number_as(x, dtype) for x in numbers]
        map_many(
            commands, _evaluate, jobs, *given, formula=formula, attrs=attrs, positions=positions
        )


def _total(
    x: Elements, count: Value, block: Value, blocks: Value, lanes: int, order: float, is_first: bool
) -> Value:
    """A block's share of the sum of powers, or of the largest size. Later passes take no power."""
    combine: Callable[..., Value] = vector_math.maximum if order == math.inf else operator.add

    def term(value: Value) -> Value:
        return value * value if is_first and order == 2 else vector_math.abs(value)

    thread, vector = thread_index(), Variable(constant(0, x.register * lanes))
    for index in loop(block * THREADS + thread, count // lanes, blocks * THREADS):
        vector.value = combine(vector.value, term(x.load(index * lanes, lanes=lanes)))
    total = Variable(fold_lanes(combine, vector.value) if lanes > 1 else vector.value)
    with when((block == 0) & (thread < count % lanes)):
        total.value = combine(total.value, term(x.item(count - 1 - thread)))
    return block_reduce(combine, total.value, THREADS)


def _norm_parts(
    table: Pointer, *, shape: TableShape, dtypes: tuple[DType, DType], lanes: int, order: float
) -> None:
    (source, parts, count), block, blocks = shape.share(table)
    total = _total(global_array(source, dtypes[0]), count, block, blocks, lanes, order, True)
    with when(thread_index() == 0):
        global_array(parts, dtypes[1]).store(block, total)


def _norms(table: Pointer, *, shape: TableShape, dtype: DType, order: float) -> None:
    (parts, result, count), block, blocks = shape.share(table)
    total = _total(global_array(parts, dtype), count, block, blocks, 1, order, False)
    with when(thread_index() == 0):
        global_array(result, dtype).store(0, vector_math.sqrt(total) if order == 2 else total)


@builder(norms_p)
def _build_norms(commands: CommandList, out: Spec, *tensors: Buffer, order: float) -> Buffer:
    """Blocks write their parts of each tensor's sum, and one block adds those up."""
    dense = [x if x.follows(x.order) else laid_out(commands, x, x.order) for x in tensors]
    lanes = [ALIGNMENT // x.dtype.itemsize if x.alignment >= ALIGNMENT else 1 for x in dense]
    blocks = [
        commands.blocks_for(x.numel, THREADS * _TURNS * n)
        for x, n in zip(dense, lanes, strict=True)
    ]
    memory, result = commands.empty((sum(blocks),), out.dtype), commands.empty(out.shape, out.dtype)
    parts = [*map(memory.narrow, itertools.repeat(0), [0, *itertools.accumulate(blocks)], blocks)]
    groups = collections.defaultdict(list)
    for x, part, width in zip(dense, parts, lanes, strict=True):
        groups[x.dtype, width].append((x, part, x.numel))
    for (dtype, width), rows in groups.items():
        counts, dtypes = [part.numel for _, part, _ in rows], (dtype, out.dtype)
        launch_jobs(commands, _norm_parts, rows, counts, dtypes=dtypes, lanes=width, order=order)
    rows = [(part, result.narrow(0, i, 1), part.numel) for i, part in enumerate(parts)]
    launch_jobs(commands, _norms, rows, [1] * len(rows), dtype=out.dtype, order=order)
    return result
