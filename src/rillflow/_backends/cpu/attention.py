"""Attention in blocks that stay in cache, with an online softmax.

Scores are held transposed: a row for each key, and queries along the vectors. So the softmax
never reduces across lanes, and keys and values are only ever broadcast, never transposed. A block
of scores is worked through in panels of one register tile's width, each of which stops at the
last key that causality lets it see.

Forward, a task takes one block of queries. Backward, it takes a share of one head's blocks, and
sums their gradients for the keys and values in memory of its own. Shares depend on sizes alone,
so results do not depend on the number of threads.

A few queries, as in generating text, would leave those vectors nearly empty. Then a task takes one
query, and all of its scores lie along the vectors.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rillflow._backends.cpu import elementwise
from rillflow._backends.cpu.blocks import (
    FEW_ROWS,
    Block,
    batch_layout,
    batch_member,
    copy,
    has_adjacent_columns,
    multiply,
    multiply_transposed,
    transpose_in,
    transpose_out,
)
from rillflow._backends.cpu.contraction import sum_of_shares
from rillflow._backends.cpu.registry import FLOAT32, always, bound
from rillflow._backends.cpu.runtime import pool, replay
from rillflow._backends.cpu.runtime.kernel import Kernel, Task
from rillflow._backends.cpu.tiles import LINE_FLOATS
from rillflow._codegen import vector_math
from rillflow._codegen.language import (
    F32,
    I32,
    I64,
    Pointer,
    Value,
    Variable,
    blocks,
    constant,
    fold_lanes,
    larger,
    loop,
    only_first,
    smaller,
    target,
    vector_of,
    vectors,
    when,
    where,
)
from rillflow._core.dispatch.call import Call
from rillflow._core.dtype import float32
from rillflow._core.spec import Spec
from rillflow._ops.nn.attention import attention_backward_p, attention_p, dropout_terms, survives

_QUERY_BLOCK = 64
_KEY_BLOCKS = {128: 96, 256: 48}
"""For heads of up to so many features, the keys in a block. Then all fits in a scratch area."""
_WIDEST_HEAD = max(_KEY_BLOCKS)
_WANTED_TASKS, _FEWEST_BLOCKS_PER_SHARE = 16, 2

_LOWEST = float(np.finfo(FLOAT32).min)
_NEGLIGIBLE = -70.0  # Smaller powers would lead to subnormal products, which are slow.
_INPUTS = 5  # In both directions, operands start with `q`, `k`, `v`, the mask and the seeds.


class _Sizes(NamedTuple):
    queries: Value
    keys: Value
    features: Value
    value_features: Value
    key_block: Value
    lookahead: Value  # How many keys past its own position a query sees.
    shares: Value
    lowest_kept: Value
    kept_factor: Value
    scale: Value


def _filled(number: float) -> Value:
    return constant(number, F32 * target().lanes)


def _decay(x: Value) -> Value:
    return where(x < _NEGLIGIBLE, 0.0, vector_math.exp(larger(x, _NEGLIGIBLE)))


class _Scratch:
    """Hands out a task's scratch area."""

    def __init__(self, start: Pointer) -> None:
        self._next = start

    def _take(self, rows: Value | int, step: Value | int) -> Block:
        block, self._next = Block(self._next, step), self._next + rows * step
        return block

    def by_query(self, rows: Value | int) -> Block:
        """A column for each query of a block."""
        return self._take((rows + LINE_FLOATS - 1) // LINE_FLOATS * LINE_FLOATS, _QUERY_BLOCK)

    def by_feature(self, rows: Value | int, features: Value) -> Block:
        """Rows of whole tiles, and one line more so that they do not share a few cache sets."""
        width = target().tile[1]
        return self._take(rows, (features + width - 1) // width * width + LINE_FLOATS)


class _Panel(NamedTuple):
    """A tile's width of queries, and how many of a block's keys they see."""

    column: Value
    keys: Value
    horizon: Value  # The last of the block's keys that the first query sees.

    def multiply(self, c: Block, a: Block, b: Block, rows: Value, depth: Value, add: Any) -> None:
        c, b, width = c.at(0, self.column), b.at(0, self.column), target().tile[1]
        multiply(c, a, b, rows, depth, constant(width, I64), add)

    def columns(self) -> Iterator[Value]:
        return loop(self.column, self.column + target().tile[1], target().lanes)

    def visible(self, scores: Block, key: Value, column: Value) -> Value:
        """A vector of scores, with minus infinity for the queries that come before the key."""
        blind = (key - self.horizon - (column - self.column)).to(I32)
        return where(vector_of(range(target().lanes)) < blind, -math.inf, scores.load(key, column))


class _Sweep:
    """One block of queries on its way past the keys: what both directions share."""

    def __init__(self, scratch: _Scratch, n: _Sizes, operands: Sequence[Any]) -> None:
        self._n, (self._q, self._k, self._v, self._mask, self._seeds) = n, operands[:_INPUTS]
        self._queries, self.scores = scratch.by_query(n.features), scratch.by_query(n.key_block)
        self.keys = scratch.by_feature(n.key_block, n.features)
        self.values = scratch.by_feature(n.key_block, n.value_features)

    def key_blocks(self, first: Value, count: Value) -> Iterator[tuple[Value, Value]]:
        """Bring in each block of keys, values and mask that these queries see some of."""
        n = self._n
        transpose_in(self._queries, self._q.at(first), count, n.features, n.scale)
        for start, keys in blocks(0, smaller(n.keys, first + count + n.lookahead), n.key_block):
            copy(self.keys, self._k.at(start), keys, n.features)
            copy(self.values, self._v.at(start), keys, n.value_features)
            if self._mask is not None:
                transpose_in(self.scores, self._mask.at(first, start), count, keys)
            yield start, keys

    def panels(self, first: Value, count: Value, start: Value, keys: Value) -> Iterator[_Panel]:
        """Compute the scores of each panel in turn."""
        width, depth, masked = target().tile[1], self._n.features, self._mask is not None
        for column in loop(0, count, width):
            horizon = smaller(first + column + self._n.lookahead - start, keys)
            panel = _Panel(column, larger(smaller(horizon + width, keys), 0), horizon)
            panel.multiply(self.scores, self.keys, self._queries, panel.keys, depth, add=masked)
            yield panel

    def dropout(self, query: Value, start: Value) -> Callable[[Value], Value | float]:
        """For a vector of queries: the factors of their weights for one of a block's keys."""
        if self._seeds is None:
            return lambda key: 1.0
        n = self._n
        seeds = self._seeds.T.load(0, query, n.queries - query).reinterpret(I32)
        lowest, factor = n.lowest_kept.to(I32), n.kept_factor.splat(target().lanes)
        return lambda key: where(survives(seeds, (start + key).to(I32), lowest), factor, 0.0)


def _forward(task: Task, n: _Sizes, share: Value, operands: Sequence[Any]) -> None:
    (result, log_sum_exp), scratch = operands[_INPUTS:], _Scratch(task.scratch)
    sweep, lanes = _Sweep(scratch, n, operands), target().lanes
    sums, running = scratch.by_query(n.value_features), scratch.by_query(2)
    peaks, totals, powers = running, running.at(1), sweep.scores
    first = (n.shares - 1 - share) * _QUERY_BLOCK  # The longest causal tasks start first.
    count = smaller(n.queries - first, _QUERY_BLOCK)
    for column in loop(0, _QUERY_BLOCK, lanes):
        peaks.store(0, column, _filled(_LOWEST))
        totals.store(0, column, _filled(0.0))

    def absorb(panel: _Panel, column: Value, start: Value) -> None:
        """Turn scores into powers, and scale earlier sums down to the new largest score."""
        peak = Variable(earlier := peaks.load(0, column))
        for key in loop(0, panel.keys):
            peak.value = larger(peak.value, panel.visible(sweep.scores, key, column))
        shrink, total = _decay(earlier - peak.value), Variable(_filled(0.0))
        factor = sweep.dropout(first + column, start)
        for key in loop(0, panel.keys):
            power = _decay(panel.visible(sweep.scores, key, column) - peak.value)
            powers.store(key, column, power * factor(key))
            total.value += power
        peaks.store(0, column, peak.value)
        totals.store(0, column, totals.load(0, column) * shrink + total.value)
        with when(start > 0):
            for row in loop(0, n.value_features):
                sums.store(row, column, sums.load(row, column) * shrink)

    for start, keys in sweep.key_blocks(first, count):
        for panel in sweep.panels(first, count, start, keys):
            for column in panel.columns():
                absorb(panel, column, start)
            panel.multiply(sums, sweep.values.T, powers, n.value_features, panel.keys, start > 0)
    for column in loop(0, count, lanes):
        total = larger(totals.load(0, column), 1.0)  # It is less only if no key was seen.
        totals.store(0, column, vector_math.log(total))
        factor = 1.0 / total
        for row in loop(0, n.value_features):
            sums.store(row, column, sums.load(row, column) * factor)
    transpose_out(result.at(first), sums, n.value_features, count)
    transpose_out(log_sum_exp.at(first), running, constant(2, I64), count)


def _forward_one_query(task: Task, n: _Sizes, query: Value, operands: Sequence[Any]) -> None:
    q, k, v, mask, _, result, log_sum_exp = operands
    k, v = (x._replace(column_step=1) for x in (k, v))
    scaled, scores = Block(task.scratch, 0), Block(task.scratch + _WIDEST_HEAD, 0)
    keys, peaks = smaller(n.keys, query + 1 + n.lookahead), Variable(_filled(_LOWEST))
    copy(scaled, q.at(query), constant(1, I64), n.features, n.scale)
    multiply_transposed(scores, scaled, k, 1, n.features, keys)
    for key, count in vectors(0, keys):
        score = scores.load(0, key) + (0.0 if mask is None else mask.load(query, key, count))
        scores.store(0, key, score := only_first(count, score, -math.inf))
        peaks.value = larger(peaks.value, score)
    peak, totals = fold_lanes(larger, peaks.value), Variable(_filled(0.0))
    for key in loop(0, keys, target().lanes):
        scores.store(0, key, power := _decay(scores.load(0, key) - peak))
        totals.value += power
    total = larger(fold_lanes(Value.__add__, totals.value), 1.0).splat(target().lanes)
    log_sum_exp.at(query).data[0] = peak
    log_sum_exp.at(query, 1).data[0] = vector_math.log(total).lane(0)
    sums = scaled
    for feature in loop(0, n.value_features, target().lanes):
        sums.store(0, feature, _filled(0.0))
    for key in loop(0, keys):
        power = scores.data[key]
        for feature, count in vectors(0, n.value_features):
            sums.store(0, feature, sums.load(0, feature) + power * v.load(key, feature, count))
    for feature, count in vectors(0, n.value_features):
        result.store(query, feature, sums.load(0, feature) / total, count)


def _backward(task: Task, n: _Sizes, share: Value, operands: Sequence[Any]) -> None:
    q, (g, result, log_sum_exp, q_grad, k_grads, v_grads) = operands[0], operands[_INPUTS:]
    scratch, lanes = _Scratch(task.scratch), target().lanes
    sweep = _Sweep(scratch, n, operands)
    q_rows = scratch.by_feature(_QUERY_BLOCK, n.features)
    g_rows = scratch.by_feature(_QUERY_BLOCK, n.value_features)
    g_columns, terms = scratch.by_query(n.value_features), scratch.by_query(3)
    q_sums = scratch.by_query(larger(n.features, n.value_features))
    weights, slopes = sweep.scores, scratch.by_query(n.key_block)
    k_grad, v_grad = (x.at(share * n.keys) for x in (k_grads, v_grads))

    def bring_in(first: Value, count: Value) -> None:
        """The rows of `terms` are the log-sum-exp's two, and the mean gradient of the weights."""
        copy(q_rows, q.at(first), count, n.features, n.scale)
        copy(g_rows, g.at(first), count, n.value_features)
        transpose_in(g_columns, g_rows, count, n.value_features)
        transpose_in(terms, log_sum_exp.at(first), count, constant(2, I64))
        transpose_in(q_sums, result.at(first), count, n.value_features)
        for column in loop(0, count, lanes):
            mean = Variable(_filled(0.0))
            for row in loop(0, n.value_features):
                mean.value += g_columns.load(row, column) * q_sums.load(row, column)
            terms.store(2, column, mean.value)

    def differentiate(
        panel: _Panel, column: Value, first: Value, start: Value, keys: Value
    ) -> None:
        """Turn scores into weights, and the weights' gradients into the scores'."""
        peak, rest, mean = (terms.load(row, column) for row in range(3))
        factor = sweep.dropout(first + column, start)
        for key in loop(0, panel.keys):
            weight = _decay(panel.visible(weights, key, column) - peak - rest)
            weights.store(key, column, weight * (kept := factor(key)))
            slopes.store(key, column, weight * (slopes.load(key, column) * kept - mean))
        for key in loop(panel.keys, keys):
            weights.store(key, column, _filled(0.0))
            slopes.store(key, column, _filled(0.0))

    for first in loop(share * _QUERY_BLOCK, n.queries, n.shares * _QUERY_BLOCK):
        count = smaller(n.queries - first, _QUERY_BLOCK)
        bring_in(first, count)
        for start, keys in sweep.key_blocks(first, count):
            for panel in sweep.panels(first, count, start, keys):
                panel.multiply(slopes, sweep.values, g_columns, panel.keys, n.value_features, False)
                for column in panel.columns():
                    differentiate(panel, column, first, start, keys)
                panel.multiply(q_sums, sweep.keys.T, slopes, n.features, panel.keys, start > 0)
            multiply(v_grad.at(start), weights, g_rows, keys, count, n.value_features, add=True)
            multiply(k_grad.at(start), slopes, q_rows, keys, count, n.features, add=True)
        transpose_out(q_grad.at(first), q_sums, n.features, count, n.scale)


_Direction = Callable[[Task, _Sizes, Value, Sequence[Any]], None]


@functools.cache
def _kernel(direction: _Direction, kinds: tuple[str | None, ...]) -> Kernel:
    """It takes the sizes, then an array and its layout for each operand that has a kind."""

    def body(task: Task, *arguments: Any) -> None:
        rest = iter(arguments)
        n = _Sizes(*(next(rest) for _ in _Sizes._fields))
        head, share = task.index // n.shares, task.index % n.shares
        operands = [kind and batch_member(next(rest), next(rest), head) for kind in kinds]
        direction(task, n, share, operands)

    arrays = [name for kind in kinds if kind for name in (kind, "Ints")]
    return Kernel(body, [*["Int"] * (len(_Sizes._fields) - 2), "Float", "Float", *arrays])


def _launch(
    direction: _Direction,
    shares: int,
    *operands: Any,
    causal: bool,
    scale: float,
    p: float,
    fused: bool,
) -> None:
    q, k, v, mask, seeds, *others = operands
    (*batch, queries, features), (keys, value_features) = q.shape, v.shape[-2:]
    if mask is not None:
        mask = np.broadcast_to(mask, (*batch, queries, keys))
    arrays = q, k, v, mask, None if seeds is None else seeds.view(FLOAT32), *others
    kinds = tuple(None if x is None else "Bools" if x.dtype == bool else "Floats" for x in arrays)
    key_block = next(n for most, n in _KEY_BLOCKS.items() if max(features, value_features) <= most)
    sizes = queries, keys, features, value_features, key_block, 0 if causal else keys, shares
    pairs = [item for x in arrays if x is not None for item in (x, batch_layout(x))]
    _kernel(direction, kinds)(math.prod(batch) * shares, *sizes, *dropout_terms(p), scale, *pairs)


def _empty(spec: Spec) -> np.ndarray:
    return replay.empty(spec.shape, FLOAT32, spec.byte_strides)


def _attention(
    out: tuple[Spec, ...], *operands: np.ndarray, **attrs: Any
) -> tuple[np.ndarray, ...]:
    (q, k, v, _, seeds), results = operands, tuple(map(_empty, out))
    queries, fits = q.shape[-2], _WIDEST_HEAD + k.shape[-2] <= pool.SCRATCH_FLOATS
    if queries <= FEW_ROWS and fits and seeds is None and all(map(has_adjacent_columns, (k, v))):
        _launch(_forward_one_query, queries, *operands, *results, **attrs)
    else:
        _launch(_forward, -(-queries // _QUERY_BLOCK), *operands, *results, **attrs)
    return results


def _attention_backward(
    out: tuple[Spec, ...], g: np.ndarray, *operands: np.ndarray, **attrs: Any
) -> tuple[np.ndarray, ...]:
    *batch, queries, _ = g.shape
    most = max(1, queries // (_QUERY_BLOCK * _FEWEST_BLOCKS_PER_SHARE))
    shares, keys = min(-(-_WANTED_TASKS // math.prod(batch)), most), out[1].shape[-2]
    q_grad = _empty(out[0])
    partials = [replay.empty((*batch, shares * keys, x.shape[-1]), FLOAT32) for x in out[1:]]
    for partial in partials:
        elementwise.copy(partial, 0.0)
    inputs, saved = operands[:_INPUTS], operands[_INPUTS:]
    _launch(_backward, shares, *inputs, g, *saved, q_grad, *partials, **attrs)
    if shares > 1:
        pieces = (np.moveaxis(x.reshape(*batch, shares, keys, -1), -3, 0) for x in partials)
        partials = list(map(sum_of_shares, pieces))
    return q_grad, *partials


def _bind(kernel: Callable[..., Any], call: Call) -> Any:
    specs = dict(zip(call.primitive.operand_names, call.operands, strict=True))
    q, v = specs["q"], specs["v"]
    if q.dtype is not float32 or max(q.shape[-1], v.shape[-1]) > _WIDEST_HEAD:
        return None
    return bound(kernel, call, always(call), replay=True)


attention_p.register("cpu", functools.partial(_bind, _attention))
attention_backward_p.register("cpu", functools.partial(_bind, _attention_backward))
