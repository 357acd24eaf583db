"""Many jobs in one launch. A table among the parameters tells each block which job is its own.

The table has each job's first block, and the last one's end. A row of words for each job follows.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rillflow._backends.cuda.buffers import Table
from rillflow._backends.cuda.commands import MOST_WORDS, THREADS, CommandList, Unsupported
from rillflow._backends.cuda.intrinsics import block_index
from rillflow._codegen.language import I64, Pointer, Value, constant, smaller, where


class Share(NamedTuple):
    """A block's part in a job."""

    row: list[Value]
    block: Value
    blocks: Value


class TableShape(NamedTuple):
    jobs: int
    row_words: int

    def share(self, table: Pointer) -> Share:
        """This block's, by a binary search."""
        block, job = block_index(), constant(0, I64)
        for step in (1 << i for i in reversed(range((self.jobs - 1).bit_length()))):
            later = smaller(job + step, self.jobs)
            job = where(table[later] <= block, later, job)
        first, row = table[job], table + (job * self.row_words + (self.jobs + 1))
        return Share([row[i] for i in range(self.row_words)], block - first, table[job + 1] - first)


def launch_jobs(
    commands: CommandList,
    body: Callable[..., None],
    rows: Sequence[Sequence[Any]],
    blocks: Sequence[int],
    /,
    *shared: Any,
    **constants: Any,
) -> None:
    """Launch `body(table, *shared, shape=, **constants)`, with so many `blocks` for each row.

    Each `shared` argument takes one word.
    """
    width = len(rows[0])
    power_of_four = 4 ** -(
        -(len(rows) - 1).bit_length() // 2
    )  # So that a new count seldom compiles.
    if not (jobs := min(power_of_four, (MOST_WORDS - len(shared) - 1) // (width + 1))):
        raise Unsupported
    for start in range(0, len(rows), jobs):
        part = slice(start, start + jobs)
        idle = jobs - len(rows[part])
        firsts = [0, *itertools.accumulate([*blocks[part], *[0] * idle])]
        table = Table([*firsts, *itertools.chain(*rows[part]), *[0] * (idle * width)])
        shape = TableShape(jobs, width)
        commands.launch(body, firsts[-1], THREADS, table, *shared, shape=shape, **constants)
