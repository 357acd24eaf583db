"""A function of single elements over strided, broadcast arrays, and the copies made with it.

`walks` and `tiles` have the ways in which threads share the elements.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from rillflow._backends.cuda.buffers import Buffer, Number
from rillflow._backends.cuda.commands import ALIGNMENT, THREADS, CommandList, Unsupported
from rillflow._backends.cuda.intrinsics import block_count, block_index, global_array
from rillflow._backends.cuda.jobs import TableShape, launch_jobs
from rillflow._backends.cuda.tiles import Tiling, tiling_for
from rillflow._backends.cuda.walks import Walk, axes_of, index_type, walk_for
from rillflow._backends.elements import REAL_DTYPES, Elements
from rillflow._backends.formulas import Attrs
from rillflow._backends.loop_order import Axis
from rillflow._codegen.language import I64, Pointer, Value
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
    *shared: Any,
    shape: TableShape,
    function: Callable[..., Any],
    settings: Attrs,
    form: _Form,
) -> None:
    """A row has the distinct arrays' addresses, and then the walk's words."""
    (row, block, blocks), distinct = shape.share(table), sorted(set(form.sources))
    arrays = [
        global_array(row[distinct.index(source)], dtype)
        for source, dtype in zip(form.sources, form.dtypes, strict=True)
    ]
    results, operands = arrays[: form.results], [*arrays[form.results :], *shared]
    bound = functools.partial(function, **dict(settings))
    form.walk.run(bound, results, operands, row[len(distinct) :], block, blocks)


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
    launch_jobs(commands, _map_many, rows, blocks, *shared, form=form, **constants)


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
