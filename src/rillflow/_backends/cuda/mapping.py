"""A function of single elements over strided, broadcast arrays, and the copies made with it.

`walks` and `tiles` have the ways in which threads share the elements.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from rillflow._backends.cuda.buffers import Buffer, Number, Table
from rillflow._backends.cuda.commands import (
    ALIGNMENT,
    MOST_WORDS,
    THREADS,
    CommandList,
    Unsupported,
)
from rillflow._backends.cuda.intrinsics import block_count, block_index, global_array
from rillflow._backends.cuda.tiles import Tiling, tiling_for
from rillflow._backends.cuda.walks import Walk, axes_of, index_type, walk_for
from rillflow._backends.elements import REAL_DTYPES, Elements
from rillflow._backends.formulas import Attrs
from rillflow._backends.loop_order import Axis
from rillflow._codegen.language import I64, Pointer, Value, constant, where
from rillflow._core.dtype import DType

Operand: TypeAlias = Buffer | Number | float | None

_TURNS = 4
"""Among many jobs, a block makes this many, which pay for its search."""
_LARGE_TRANSPOSITION = 2**22
"""The elements from which a job is worth a tiled launch of its own."""


def _map(
    results: list[Elements],
    operands: list[Any],
    words: list[Value],
    *,
    function: Callable[..., Any],
    settings: Attrs,
    way: Walk | Tiling,
) -> None:
    bound = functools.partial(function, **dict(settings))
    if isinstance(way, Tiling):
        way.run(bound, results, operands, words)
    else:
        way.run(bound, results, operands, words, block_index(), block_count())


def _arrays(results: Sequence[Buffer], operands: Sequence[Any]) -> list[Buffer]:
    arrays = [*results, *(x.expand(results[0].shape) for x in operands if type(x) is Buffer)]
    if any(x.dtype not in REAL_DTYPES for x in arrays):
        raise Unsupported
    return arrays


def map_elements(
    commands: CommandList,
    function: Callable[..., Any],
    results: Sequence[Buffer],
    /,
    *operands: Operand,
    **settings: Any,
) -> None:
    """Fill `results`, of one shape, with `function(*values, **settings)`, a value or a tuple.

    The values are scalars or vectors, in their dtypes' register types. Numbers are I64 or F64.
    The function may run more than once for an element.
    """
    arrays, count = _arrays(results, operands), results[0].numel
    if not count:
        return
    way: Walk | Tiling
    if tiled := tiling_for(axes := axes_of(arrays), len(results), index_type(arrays)):
        way, blocks, words = tiled
    else:
        way = walk_for(axes, arrays)
        blocks = commands.blocks_for(-(-count // way.lanes))
        words = way.words(axes, count, len(arrays))
    commands.launch(
        _map, blocks, THREADS, results, operands, words,
        function=function, settings=tuple(settings.items()), way=way,
    )  # fmt: skip


class Job(NamedTuple):
    """The arrays of one among many maps."""

    results: Sequence[Buffer]
    operands: Sequence[Buffer]


class _Form(NamedTuple):
    """What the jobs of one launch have in common."""

    walk: Walk
    dtypes: tuple[DType, ...]
    sources: tuple[int, ...]
    """For each array, the first that is the same. A target is often an operand too."""
    results: int


def _map_many(
    table: Pointer,
    shared: list[Any],
    *,
    function: Callable[..., Any],
    settings: Attrs,
    form: _Form,
    jobs: int,
    row_words: int,
) -> None:
    """The table has each job's first block and the last one's end, and then a row for each job.

    A row has the distinct arrays' addresses, and the walk's words.
    """
    block, job = block_index(), constant(0, I64)
    for step in (1 << i for i in reversed(range((jobs - 1).bit_length()))):
        later = where(job + step < jobs, job + step, jobs)
        job = where(table[later] <= block, later, job)
    first, row = table[job], table + (job * row_words + (jobs + 1))
    distinct = sorted(set(form.sources))
    arrays = [
        global_array(row[distinct.index(source)], dtype)
        for source, dtype in zip(form.sources, form.dtypes, strict=True)
    ]
    form.walk.run(
        functools.partial(function, **dict(settings)),
        arrays[: form.results],
        [*arrays[form.results :], *shared],
        [row[i] for i in range(len(distinct), row_words)],
        block - first,
        table[job + 1] - first,
    )


def _launch_many(
    commands: CommandList,
    form: _Form,
    members: Sequence[tuple[list[Buffer], list[Axis]]],
    shared: Sequence[Operand],
    **constants: Any,
) -> None:
    if form.walk.rank:
        form = form._replace(walk=form.walk._replace(rank=max(len(axes) for _, axes in members)))
    walk, distinct = form.walk, sorted(set(form.sources))
    rows = [
        [*(arrays[i] for i in distinct), *walk.words(axes, arrays[0].numel, len(arrays))]
        for arrays, axes in members
    ]
    blocks = [commands.blocks_for(x[0].numel, THREADS * walk.lanes * _TURNS) for x, _ in members]
    width = len(rows[0])
    most = (MOST_WORDS - len(shared) - 1) // (width + 1)
    if not most:
        raise Unsupported
    jobs = min(
        most, 1 << 2 * -(-(len(rows) - 1).bit_length() // 2)
    )  # A power of 4 seldom compiles.
    for start in range(0, len(rows), jobs):
        part = slice(start, start + jobs)
        idle = jobs - len(rows[part])
        firsts = [0, *itertools.accumulate([*blocks[part], *[0] * idle])]
        table = Table([*firsts, *itertools.chain(*rows[part]), *[0] * (idle * width)])
        commands.launch(
            _map_many, firsts[-1], THREADS, table, shared,
            form=form, jobs=jobs, row_words=width, **constants,
        )  # fmt: skip


def map_many(
    commands: CommandList,
    function: Callable[..., Any],
    jobs: Iterable[Job],
    /,
    *shared: Number | float | None,
    **settings: Any,
) -> None:
    """`map_elements` for each job, in few launches. The `shared` operands follow a job's own.

    The jobs run in any order, so none may write what another uses.
    """
    groups = collections.defaultdict(list)
    for results, operands in jobs:
        arrays, count = _arrays(results, operands), results[0].numel
        axes = axes_of(arrays)
        if count >= _LARGE_TRANSPOSITION and tiling_for(axes, len(results), I64):
            map_elements(commands, function, results, *operands, *shared, **settings)
        elif count:
            walk = walk_for(axes, arrays, among_many=True)
            form = _Form(
                walk._replace(rank=int(walk.rank > 0 or walk.steps is None)),
                tuple(x.dtype for x in arrays),
                tuple(map(arrays.index, arrays)),
                len(results),
            )
            groups[form].append((arrays, axes or [(1, *[0] * len(arrays))]))
    for form, members in groups.items():
        options = tuple(settings.items())
        _launch_many(commands, form, members, shared, function=function, settings=options)


def _identity(x: Value) -> Value:
    return x


def assign(commands: CommandList, target: Buffer, source: Buffer | Number | float) -> Buffer:
    """Broadcast and convert `source` into `target`."""
    if type(source) is Buffer and source.dtype is target.dtype:
        bits = source.expand(target.shape).as_bits()
        map_elements(commands, _identity, [target.as_bits()], bits)
    else:
        map_elements(commands, _identity, [target], source)
    return target


def assign_many(commands: CommandList, pairs: Iterable[tuple[Buffer, Buffer]]) -> None:
    """`assign` for each target and its source, in few launches."""
    jobs = [
        Job([x.as_bits()], [y.expand(x.shape).as_bits()]) if x.dtype is y.dtype else Job([x], [y])
        for x, y in pairs
    ]
    map_many(commands, _identity, jobs)


def laid_out(
    commands: CommandList, x: Buffer, order: Iterable[int] | None = None, dtype: DType | None = None
) -> Buffer:
    """`x` or a copy: aligned, of `dtype`, and without gaps in `order`, by default its shape's."""
    dims, dtype = tuple(range(x.ndim) if order is None else order), dtype or x.dtype
    if x.follows(dims) and x.dtype is dtype and x.alignment >= ALIGNMENT:
        return x
    return assign(commands, commands.empty(x.shape, dtype, dims), x)
