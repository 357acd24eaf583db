"""Products of strided arrays, written as for einsum, and how they are cut into tasks."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rillflow._backends.cpu import gemm
from rillflow._backends.cpu.axes import Run, tables
from rillflow._backends.cpu.blocks import FEW_ROWS, Block, has_adjacent_columns, multiply_transposed
from rillflow._backends.cpu.elementwise import evaluate, in_order
from rillflow._backends.cpu.gemm import Packing
from rillflow._backends.cpu.registry import FLOAT32, tuned
from rillflow._backends.cpu.runtime import pool, replay
from rillflow._backends.cpu.runtime.kernel import Floats, Int, Kernel, Task
from rillflow._backends.cpu.tiles import Ending, Reach, tile_vectors
from rillflow._backends.loop_order import merged
from rillflow._codegen.language import smaller
from rillflow._codegen.target import host
from rillflow._core.dispatch.call import Call
from rillflow._core.spec import Shape, Spec
from rillflow._ops.linalg.matmul import linear_p, linear_weight_grad_p, matmul_p

# A long sum is cut into shares that tasks add up apart. Their number depends on sizes alone, so
# the result does not depend on the number of threads.
_SHORTEST_SHARE, _MOST_SHARES, _SHARED_FLOATS = 768, 32, 2**19
_LANEWISE_DEPTH = 64
_DOTS_PER_TASK = 64

# Rough costs in cycles, for choosing among ways to cut: of bringing in one element of each
# operand, of starting a task, and of involving other cores at all. One cycle does two vectors of
# multiply-adds.
_PACKING_COST = {
    Packing.BY_ROWS: 0.6,
    Packing.BY_COLUMNS: 0.8,
    Packing.GATHERED: 1.5,
    Packing.PACKED: 0.3,
}
_READING_COST, _TASK_COST, _SHARING_COST = 0.5, 2000, 20_000


class _Plan(NamedTuple):
    kernel: Kernel
    tasks: int
    runs: list[Run]
    sizes: tuple[int, ...]
    shares: int
    variant: tuple[Packing, bool, int] | None
    """The arguments of `matrix_kernel`, if that is the kernel."""
    column_dims: list[int]
    """Those of the result."""


class Epilogue(NamedTuple):
    """`result[...] = formula(m, result, *others)`, where `result` is the product in any shape."""

    formula: Callable[..., Any]
    result: np.ndarray
    others: Sequence[Any]

    def part(self, index: tuple[slice, ...]) -> Epilogue:
        """For some of the result, where the other arrays have its shape."""
        others = [x[index] if isinstance(x, np.ndarray) else x for x in self.others]
        return Epilogue(self.formula, self.result[index], others)


def _count(run: Run) -> int:
    return math.prod(size for size, _ in run)


def _is_adjacent(run: Run) -> bool:
    return len(run) <= 1 and all(stride == 1 for _, stride in run)


def _block_size(total: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest near-equal blocks of at most `most`, rounded up to a multiple."""
    return -(-total // (-(-total // most) * multiple)) * multiple


def _packing(depth: Run, columns: Run) -> Packing:
    width = host().tile[1]
    if columns[-1:] == ((width, 1),) and depth == ((_count(depth), width),):
        return Packing.PACKED
    if _is_adjacent(columns) or (columns[-1][1] == 1 and columns[-1][0] % host().lanes == 0):
        return Packing.BY_ROWS
    return Packing.BY_COLUMNS if _is_adjacent(depth) else Packing.GATHERED


def _best_block(
    rows: int,
    columns: int,
    depth: int,
    width: int,
    widest: int,
    copies: int,
    packing_cost: float,
    threads: int,
) -> tuple[int, int]:
    """The rows and columns of a task. Each task packs its own B, so fewer tasks pack less."""
    height = host().tile[0]

    def duration(block: tuple[int, int]) -> float:
        m, n = block
        task = _TASK_COST + depth * (
            m * n / (2 * host().lanes) + n * packing_cost + m * _READING_COST
        )
        tasks = copies * -(-rows // m) * -(-columns // n)
        straggling = 0.1 if threads > 1 else 0  # Threads seldom run at quite the same speed.
        return task * (-(-tasks // threads) + straggling) + _SHARING_COST * (tasks > 1)

    cuts = sorted({1, *(threads * n for n in (1, 2, 3, 4, 8, 16)), *range(1, min(threads, 16) + 1)})
    heights = {-(-rows // (cut * height)) * height for cut in cuts}
    widths = {_block_size(columns, min(widest, -(-columns // cut)), width) for cut in cuts}
    return min(((m, n) for m in sorted(heights) for n in sorted(widths)), key=duration)


@functools.lru_cache(maxsize=512)
def _plan(
    equation: str, layouts: tuple[tuple[Shape, Shape], ...], divisible: bool, threads: int
) -> _Plan:
    names = equation.replace("->", ",").split(",")
    sizes = {
        label: n
        for name, (shape, _) in zip(names, layouts, strict=True)
        for label, n in zip(name, shape, strict=True)
    }
    a, b, c = (
        {label: stride // FLOAT32.itemsize for label, stride in zip(name, strides, strict=True)}
        for name, (_, strides) in zip(names, layouts, strict=True)
    )
    batch = [label for label in c if label in a and label in b]
    rows, columns = (
        [label for label in c if label not in b],
        [label for label in c if label not in a],
    )
    depth = sorted((label for label in b if label not in c), key=lambda label: -b[label])

    def run(strides: dict[str, int], labels: list[str]) -> Run:
        return tuple(
            (size, stride) for size, stride in merged((sizes[x], strides[x]) for x in labels)
        )

    lanewise = _count(run(c, columns)) == 1 and all(
        _is_adjacent(run(x, batch)) and run(x, batch) for x in (a, b, c)
    )
    if lanewise:
        batch, columns = [], batch
    assert _is_adjacent(run(c, columns))
    copies, m, n, k = (
        math.prod(sizes[label] for label in labels) for labels in (batch, rows, columns, depth)
    )
    most = (
        min(k // _SHORTEST_SHARE, _SHARED_FLOATS // (copies * m * n), _MOST_SHARES)
        if divisible
        else 1
    )
    task_depth = -(-k // (1 << max(most, 1).bit_length() - 1))
    shares = -(-k // task_depth)
    variant = None
    if lanewise:
        kernel, step, widest, cost = gemm.lanewise_kernel(), _LANEWISE_DEPTH, n, 0.0
        width = host().tile[1]
    else:
        packing = _packing(run(b, depth), run(b, columns))
        width = host().tile[1] if packing is Packing.PACKED else tile_vectors(n) * host().lanes
        packs_a = m > 1 and _is_adjacent(run(a, rows)) and not _is_adjacent(run(a, depth))
        variant = packing, packs_a, width // host().lanes
        kernel, step = (
            gemm.matrix_kernel(*variant),
            _block_size(task_depth, gemm.SHORT_DEPTH if packs_a else gemm.MAX_DEPTH, 16),
        )
        widest, cost = (
            gemm.PACKED_B_FLOATS // (step + gemm.PANEL_SLACK) // width * width,
            _PACKING_COST[packing],
        )
    task_rows, task_columns = _best_block(
        m, n, task_depth, width, widest, copies * shares, cost, threads
    )
    runs = [
        (a, batch),
        (a, rows),
        (a, depth),
        (b, batch),
        (b, depth),
        (b, columns),
        (c, batch),
        (c, rows),
    ]
    return _Plan(
        kernel,
        copies * shares * -(-m // task_rows) * -(-n // task_columns),
        [run(*pair) for pair in runs],
        (m, n, k, task_rows, task_columns, task_depth, step, copies * m * n),
        shares,
        variant,
        [names[2].index(label) for label in columns],
    )


def _total(m: Any, first: Any, *others: Any) -> Any:
    return sum(others, first)


def _reach(operand: Any, epilogue: Epilogue, out: np.ndarray, columns: list[int]) -> Reach | None:
    if not isinstance(operand, np.ndarray):
        return Reach.NUMBER
    try:
        aligned = np.reshape(np.broadcast_to(operand, epilogue.result.shape), out.shape, copy=False)
    except ValueError:
        return None
    moving = [dim for dim, size in enumerate(out.shape) if size > 1]
    for reach, dims in (Reach.ELEMENT, moving), (Reach.COLUMN, columns):
        if all(aligned.strides[dim] == out.strides[dim] * (dim in dims) for dim in moving):
            return reach if operand.dtype == FLOAT32 else None
    return None


def ending_of(epilogue: Epilogue, out: np.ndarray, columns: list[int]) -> Ending | None:
    """An epilogue as a kernel can apply it, if all its operands line up with the product."""
    reaches: Any = tuple(_reach(x, epilogue, out, columns) for x in epilogue.others)
    return None if None in reaches else (epilogue.formula, reaches)


def finish_apart(epilogue: Epilogue | None) -> None:
    if epilogue is not None:
        formula, result, others = epilogue
        evaluate(formula, [result, *others], result.shape, into=[result])


def sum_of_shares(shares: np.ndarray) -> np.ndarray:
    return shares[0] if len(shares) == 1 else evaluate(_total, list(shares), shares.shape[1:])[0]


def contract(
    equation: str, a: np.ndarray, b: np.ndarray, out: np.ndarray, epilogue: Epilogue | None = None
) -> None:
    """`out[...] = einsum(equation, a, b)`, for float32 arrays that are not empty.

    The dimensions that `out` shares with `b` alone are vectorised, and must be adjacent in `out`.
    An epilogue that the kernel cannot apply to each strip of rows gets a pass of its own.
    """
    layouts = (a.shape, a.strides), (b.shape, b.strides), (out.shape, out.strides)
    plan = _plan(equation, layouts, out.flags.c_contiguous, pool.thread_count())
    sums = out if plan.shares == 1 else replay.empty((plan.shares, *out.shape), FLOAT32)
    arguments = a, b, sums, *[tables[run] for run in plan.runs], *plan.sizes
    ending = ending_of(epilogue, out, plan.column_dims) if epilogue and sums is out else None
    if epilogue and ending and plan.variant:
        return gemm.matrix_kernel(*plan.variant, ending)(plan.tasks, *arguments, *epilogue.others)
    plan.kernel(plan.tasks, *arguments)
    if sums is not out:
        evaluate(_total, list(sums), out.shape, into=[out])
    finish_apart(epilogue)


@Kernel
def _dot_products(
    task: Task, a: Floats, b: Floats, c: Floats,
    a_step: Int, b_step: Int, rows: Int, depth: Int, columns: Int,
) -> None:  # fmt: skip
    """A linear layer on a few samples: both operands are read where they lie, along k."""
    first = task.index * _DOTS_PER_TASK
    blocks = Block(c + first, columns), Block(a, a_step), Block(b, b_step).at(first)
    multiply_transposed(*blocks, rows, depth, smaller(columns - first, _DOTS_PER_TASK))


def product_equation(ndim: int, both_batched: bool = True) -> str:
    batch = "".join(chr(ord("α") + dim) for dim in range(ndim - 2))  # Enough for any rank.
    return f"{batch}mk,{batch * both_batched}kn->{batch}mn"


def _product(
    a: np.ndarray, b: np.ndarray, result: np.ndarray, epilogue: Epilogue | None = None
) -> None:
    """Equal batches of matrices, or else rows in any shape and one matrix."""
    if a.ndim == 2 and len(a) <= FEW_ROWS and all(map(has_adjacent_columns, (a, b.T))):
        steps, columns = (x.strides[0] // FLOAT32.itemsize for x in (a, b.T)), b.shape[1]
        _dot_products(-(-columns // _DOTS_PER_TASK), a, b, result, *steps, *a.shape, columns)
        finish_apart(epilogue)
    else:
        contract(product_equation(a.ndim, b.ndim > 2), a, b, result, epilogue)


def _work(call: Call) -> float:
    return call.out.numel * call.operands[0].shape[-1] / 4


@tuned(matmul_p, _work, replay=True)
def _matmul(out: Spec, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    _product(a, b, result := replay.empty(out.shape, FLOAT32))
    return result


@tuned(linear_p, _work, replay=True)
def _linear(out: Spec, x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    rows = result = replay.empty(out.shape, FLOAT32)
    with contextlib.suppress(ValueError):
        x, rows = np.reshape(x, (-1, x.shape[-1]), copy=False), rows.reshape(-1, len(weight))
    _product(x, weight.T, rows, None if bias is None else Epilogue(_total, rows, [bias]))
    return result


def _gradient_work(call: Call) -> float:
    return call.operands[0].numel * call.out.shape[1] / 4


@tuned(linear_weight_grad_p, _gradient_work, replay=True)
def _linear_weight_grad(out: Spec, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    rows = (in_order(x, tuple(range(x.ndim))) if x.ndim > 2 else x for x in (a, b))
    a, b = (x.reshape(-1, x.shape[-1]) for x in rows)
    _product(a.T, b, result := replay.empty(out.shape, FLOAT32))
    return result
