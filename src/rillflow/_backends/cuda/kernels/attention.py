"""Attention for every dtype and size, where cuDNN's fused kernels do not serve.

A block of queries at a time gets its scores from one product. One kernel turns those into weights,
a block of threads to a row, and another product gives the results. The backward pass finds the
weights anew. All of it is in at least single precision.

A few queries, as in generating text, take a single kernel that reads each key and value once.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rillflow._backends.cuda.buffers import Buffer
from rillflow._backends.cuda.commands import ALIGNMENT, CommandList, Unsupported
from rillflow._backends.cuda.intrinsics import (
    WARP,
    barrier,
    block_count,
    block_index,
    block_reduce,
    shared,
    thread_index,
    warp_reduce,
)
from rillflow._backends.cuda.mapping import assign, laid_out, map_elements
from rillflow._backends.cuda.registry import builder, inline
from rillflow._backends.elements import Elements
from rillflow._backends.formula_math import DoubleMath
from rillflow._backends.loop_order import Axis, merged
from rillflow._codegen import vector_math
from rillflow._codegen.language import (
    BOOL,
    F32,
    I32,
    I64,
    Type,
    Value,
    Variable,
    constant,
    fold_lanes,
    larger,
    loop,
    rounded,
    smaller,
    when,
    where,
)
from rillflow._core.dtype import computing_dtype, float64
from rillflow._core.spec import Shape, Spec, stride_order
from rillflow._ops.linalg.matmul import matmul_p
from rillflow._ops.nn.attention import attention_backward_p, attention_p, dropout_terms, survives

SCORE_BYTES = 256 << 20
"""The most that a block's scores take, unless those of one query take more."""
_FEW_QUERIES = 4
_KEYS_IN_FLIGHT = 4


def row_axes(rows: Shape, *arrays: Buffer | None) -> list[Axis]:
    """For `row_offsets`: the arrays' strides in the leading dimensions that number the rows."""
    steps = [x.expand((*rows, x.shape[-1])).strides if x else (0,) * len(rows) for x in arrays]
    return merged(zip(rows, *steps, strict=False)) or [(1, *[0] * len(arrays))]


def row_offsets(row: Value, axes: Sequence[Sequence[Value]]) -> list[Value]:
    offsets = [constant(0, I64)] * (len(axes[0]) - 1)
    for depth, (size, *strides) in reversed(list(enumerate(axes))):
        position, row = (row % size, row // size) if depth else (row, row)
        offsets = [at + position * step for at, step in zip(offsets, strides, strict=True)]
    return offsets


def threads_for_row(keys: int) -> int:
    return WARP if keys <= 256 else 128 if keys <= 2048 else 512


def key_step(mask: Buffer | None) -> int:
    return mask.strides[-1] if mask and mask.shape[-1] > 1 else 0


def additive(mask: Elements, offset: Value, real: Type) -> Value:
    item = mask.item(offset)
    return where(item, constant(0, real), -math.inf) if item.type == BOOL else item.to(real)


def _lowest(real: Type) -> Value:
    return constant(float(np.finfo(f"f{real.nbytes}").min), real)


def _attention_weights(
    scores: Elements,
    grads: Elements | None,
    mask: Elements | None,
    seeds: Elements | None,
    log_sum_exp: Elements | None,
    axes: list[list[Value]],
    sizes: list[Value],
    scale: Value,
    dropout: list[Value],
    *,
    causal: bool,
    threads: int,
) -> None:
    """Scores become weights after dropout. Those weights' `grads` become the scores' gradients."""
    (rows, queries, first, keys, mask_step), real = sizes, scores.register
    maths: Any = vector_math if real == F32 else DoubleMath(real)
    scale, lowest, factor = scale.to(real), dropout[0].to(I32), dropout[1].to(real)
    for row in loop(block_index(), rows, block_count()):
        mask_at, seed_at, sums_at = row_offsets(row, axes)
        start, position, seed = row * keys, first + row % queries, seeds and seeds.item(seed_at)

        def dropped(x: Value, key: Value, seed: Any = seed) -> Value:
            if seed is None:
                return x
            return x * where(survives(seed, key.to(I32), lowest), factor, 0.0)

        highest = Variable(_lowest(real))
        for key in loop(thread_index(), keys, threads):
            score = rounded(scores.item(start + key) * scale)
            if mask:
                score = score + additive(mask, mask_at + key * mask_step, real)
            if causal:
                score = where(key > position, -math.inf, score)
            scores.store(start + key, score)
            highest.value = larger(highest.value, score)
        peak = block_reduce(larger, highest.value, threads)
        powers, products = Variable(constant(0, real)), Variable(constant(0, real))
        for key in loop(thread_index(), keys, threads):
            scores.store(start + key, power := maths.exp(scores.item(start + key) - peak))
            powers.value += power
            if grads:
                products.value += power * dropped(grads.item(start + key), key)
        total = larger(block_reduce(operator.add, powers.value, threads), 1.0)  # Less: no key seen.
        inverse = 1.0 / total
        average = grads and block_reduce(operator.add, products.value, threads) * inverse
        for key in loop(thread_index(), keys, threads):
            weight = scores.item(start + key) * inverse
            scores.store(start + key, dropped(weight, key))
            if grads:
                grad = dropped(grads.item(start + key), key)
                grads.store(start + key, weight * (grad - average) * scale)  # type: ignore[operator]
        if log_sum_exp:
            with when(thread_index() == 0):
                log_sum_exp.store(sums_at, peak)
                log_sum_exp.store(sums_at + 1, maths.log(total))


def _stacked(commands: CommandList, x: Buffer) -> Buffer:
    """As one batch of matrices, in at least single precision."""
    wide = laid_out(commands, x, dtype=computing_dtype(x.dtype))
    return wide.view((math.prod(x.shape[:-2]), *x.shape[-2:]))


def _transposed(x: Buffer) -> Buffer:
    return x.permute((0, 2, 1))


def _product(commands: CommandList, a: Buffer, b: Buffer) -> Buffer:
    return laid_out(commands, inline(commands, matmul_p, a, b))


def _blocks(q: Buffer, k: Buffer, causal: bool) -> Iterator[tuple[int, int, int]]:
    """Each block's first query, its queries and its keys. The first block has all the keys."""
    (batch, queries, _), keys = q.shape, k.shape[1]
    size = max(1, SCORE_BYTES // (batch * keys * q.dtype.itemsize))
    size -= size % 8 if size > 8 else 0  # So that the products' rows stay aligned.
    for first in reversed(range(0, queries, size)):
        end = min(first + size, queries)
        yield first, end - first, min(end, keys) if causal and end < queries else keys


def _rows(x: Buffer | None, first: int, count: int) -> Any:
    return x.narrow(x.ndim - 2, first, count) if x and x.shape[-2] > 1 else x


def _weigh(
    commands: CommandList,
    batch: Shape,
    first: int,
    scores: Buffer,
    grads: Buffer | None,
    *per_query: Buffer | None,
    causal: bool,
    scale: float,
    p: float,
    **attrs: Any,
) -> None:
    (_, queries, keys), threads = scores.shape, threads_for_row(scores.shape[2])
    arrays, rows = [_rows(x, first, queries) for x in per_query], scores.numel // keys
    sizes = rows, queries, first, keys, key_step(per_query[0])
    commands.launch(
        _attention_weights, commands.blocks_for(rows, 1), threads, scores, grads, *arrays,
        row_axes((*batch, queries), *arrays), sizes, float(scale), dropout_terms(p),
        causal=causal, threads=threads,
    )  # fmt: skip


def _empty_like(commands: CommandList, spec: Spec) -> Buffer:
    return commands.empty(spec.shape, spec.dtype, stride_order(spec.strides))


def _place(commands: CommandList, target: Buffer, first: int, block: Buffer) -> None:
    part = _rows(target, first, block.shape[1])
    assign(commands, part, block.view(part.shape))


@builder(attention_p)
def _forward(
    commands: CommandList,
    out: Sequence[Spec],
    q: Buffer,
    k: Buffer,
    v: Buffer,
    mask: Buffer | None,
    seeds: Buffer | None,
    **attrs: Any,
) -> tuple[Buffer, Buffer]:
    result, sums = _empty_like(commands, out[0]), commands.empty(out[1].shape, out[1].dtype)
    batch, (q, k, v) = q.shape[:-2], (_stacked(commands, x) for x in (q, k, v))
    for first, count, keys in _blocks(q, k, attrs["causal"]):
        scores = _product(commands, q.narrow(1, first, count), _transposed(k.narrow(1, 0, keys)))
        _weigh(commands, batch, first, scores, None, mask, seeds, sums, **attrs)
        _place(commands, result, first, _product(commands, scores, v.narrow(1, 0, keys)))
    return result, sums


@builder(attention_backward_p)
def _backward(
    commands: CommandList,
    out: Sequence[Spec],
    g: Buffer,
    q: Buffer,
    k: Buffer,
    v: Buffer,
    mask: Buffer | None,
    seeds: Buffer | None,
    *saved: Buffer,
    **attrs: Any,
) -> tuple[Buffer, ...]:
    batch, (g, q, k, v) = q.shape[:-2], (_stacked(commands, x) for x in (g, q, k, v))
    q_grad, totals = _empty_like(commands, out[0]), list[Buffer]()
    for first, count, seen in _blocks(q, k, attrs["causal"]):
        queries, upstream = q.narrow(1, first, count), g.narrow(1, first, count)
        keys, values = k.narrow(1, 0, seen), v.narrow(1, 0, seen)
        weights = _product(commands, queries, _transposed(keys))
        grads = _product(commands, upstream, _transposed(values))
        _weigh(commands, batch, first, weights, grads, mask, seeds, None, **attrs)
        _place(commands, q_grad, first, _product(commands, grads, keys))
        pairs = (grads, queries), (weights, upstream)
        terms = [_product(commands, _transposed(a), b) for a, b in pairs]
        for total, term in zip(totals, terms, strict=False):
            map_elements(commands, operator.add, [part := total.narrow(1, 0, seen)], part, term)
        totals = totals or terms
    return q_grad, *(x.view(spec.shape) for x, spec in zip(totals, out[1:], strict=True))


def _attend_one_query(
    arrays: list[Any],
    axes: list[list[Value]],
    sizes: list[Value],
    steps: list[Value],
    scale: Value,
    *,
    causal: bool,
    team: int,
    threads: int,
) -> None:
    """A block takes a query. Each `team` of threads takes every so many keys, 16 bytes a thread.

    A team keeps its sums relative to its highest score so far, and at the end the teams join.
    """
    offsets = row_offsets(block_index(), axes)
    q, k, v, mask, result, log_sum_exp = (
        x and x.moved(at) for x, at in zip(arrays, offsets, strict=True)
    )
    (queries, keys, features, value_features), (k_step, v_step, mask_step) = sizes, steps
    lanes, teams, thread = ALIGNMENT // q.dtype.itemsize, threads // team, thread_index()
    column, scale = thread % team * lanes, scale.to(F32)
    has_features = column < features
    k_column, v_column = (where(column < n, column, 0) for n in (features, value_features))
    query = q.load(k_column, lanes=lanes) * scale
    keys = smaller(keys, block_index() % queries + 1) if causal else keys
    highest, powers = Variable(_lowest(F32)), Variable(constant(0, F32))
    sums = Variable(constant(0, F32 * lanes))
    for first in loop(0, keys, teams * _KEYS_IN_FLIGHT):
        wanted = [first + thread // team + i * teams for i in range(_KEYS_IN_FLIGHT)]
        taken = [smaller(key, keys - 1) for key in wanted]
        rows = [k.load(key * k_step + k_column, lanes=lanes) for key in taken]
        values = [v.load(key * v_step + v_column, lanes=lanes) for key in taken]
        biases = [additive(mask, key * mask_step, F32) if mask else 0.0 for key in taken]
        scores, peak = [], highest.value
        for key, row, bias in zip(wanted, rows, biases, strict=True):
            part = where(has_features, fold_lanes(operator.add, query * row), 0.0)
            score = warp_reduce(operator.add, part, team) + bias
            scores.append(where(key < keys, score, -math.inf))
            peak = larger(peak, scores[-1])
        decay = vector_math.exp(highest.value - peak)
        total, weighted = powers.value * decay, sums.value * decay
        for key, score, value in zip(wanted, scores, values, strict=True):
            power = vector_math.exp(score - peak)
            total, weighted = total + power, where(key < keys, weighted + value * power, weighted)
        highest.value, powers.value, sums.value = peak, total, weighted
    peak = block_reduce(larger, highest.value, threads)
    decay = vector_math.exp(highest.value - peak)
    own = where(column == 0, powers.value * decay, 0.0)
    total = larger(block_reduce(operator.add, own, threads), 1.0)
    slots, weighted = shared(F32, threads * lanes), sums.value * decay
    for lane in range(lanes):
        slots[thread * lanes + lane] = weighted.lane(lane)
    barrier()
    for feature in loop(thread, value_features, threads):
        joined = Variable(constant(0, F32))
        for other in loop(0, teams):
            joined.value += slots[other * (team * lanes) + feature]
        result.store(feature, joined.value / total)
    with when(thread == 0):
        log_sum_exp.store(0, peak)
        log_sum_exp.store(1, vector_math.log(total))


def has_aligned_rows(x: Buffer) -> bool:
    lanes = ALIGNMENT // x.dtype.itemsize
    steps = (step for n, step in zip(x.shape[:-1], x.strides, strict=False) if n > 1)
    is_even = not any(n % lanes for n in (x.shape[-1], *steps))
    return is_even and x.strides[-1] == 1 and x.alignment >= ALIGNMENT


@builder(attention_p)
def _forward_few_queries(
    commands: CommandList,
    out: Sequence[Spec],
    q: Buffer,
    k: Buffer,
    v: Buffer,
    mask: Buffer | None,
    seeds: Buffer | None,
    *,
    causal: bool,
    scale: float,
    **attrs: Any,
) -> tuple[Buffer, Buffer]:
    rows, keys, lanes = q.shape[:-1], k.shape[-2], ALIGNMENT // q.dtype.itemsize
    team = 1 << ((max(q.shape[-1], v.shape[-1]) - 1) // lanes).bit_length()
    if seeds or rows[-1] > _FEW_QUERIES or q.dtype is float64 or team > WARP:
        raise Unsupported
    if not all(map(has_aligned_rows, (q, k, v))):
        raise Unsupported
    result, sums = _empty_like(commands, out[0]), commands.empty(out[1].shape, out[1].dtype)
    axes = row_axes(rows, q, *(x.narrow(x.ndim - 2, 0, 1) for x in (k, v)), mask, result, sums)
    threads = 512 if keys * team > 128 * _KEYS_IN_FLIGHT else 128
    commands.launch(
        _attend_one_query, math.prod(rows), threads, (q, k, v, mask, result, sums), axes,
        (rows[-1], keys, q.shape[-1], v.shape[-1]), (k.strides[-2], v.strides[-2], key_step(mask)),
        float(scale), causal=causal, team=team, threads=threads,
    )  # fmt: skip
    return result, sums
