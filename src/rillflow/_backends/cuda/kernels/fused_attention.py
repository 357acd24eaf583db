"""Half-precision attention on cuDNN's fused kernels.

cuDNN takes (batch, heads, length, features) with any aligned strides, so heads that are views of
one projection are not copied. Three things are done round it.

Lengths. cuDNN compiles a kernel for each pair of lengths. Once a call has come with a few pairs,
further ones are copied into buffers whose lengths are powers of two, and cuDNN reads the true
lengths from memory.

Masks. A mask becomes a finite bias. A row that lies far from zero is shifted back, which changes no
weight, and the shift is the first term of its log-sum-exp. A row that hides every key gets a shift
of minus infinity, a result of zeros, and in the backward pass a log-sum-exp that leaves no weight.

Dropout. cuDNN draws its own mask, from a seed in memory that is made of the primitive's seeds. So
either both passes are cuDNN's, or neither.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rillflow._backends.cuda import cudnn
from rillflow._backends.cuda.buffers import Buffer
from rillflow._backends.cuda.commands import CommandList, Unsupported
from rillflow._backends.cuda.intrinsics import block_count, block_index, block_reduce, thread_index
from rillflow._backends.cuda.kernels import attention
from rillflow._backends.cuda.mapping import assign, laid_out, map_elements
from rillflow._backends.cuda.registry import builder
from rillflow._backends.elements import Elements
from rillflow._backends.loop_order import merged
from rillflow._codegen import vector_math
from rillflow._codegen.language import (
    F32,
    I64,
    Value,
    Variable,
    constant,
    larger,
    loop,
    smaller,
    when,
    where,
)
from rillflow._core.dtype import bool_, float32, int32, int64
from rillflow._core.modes import settings
from rillflow._core.spec import Shape, Spec, dense_strides
from rillflow._ops.nn.attention import attention_backward_p, attention_p

_SHORTEST, _WIDEST, _MOST_MATRICES = 16, 256, 65535
_TILE = 128
"""Without the true lengths, the backward kernels can make NaN of the rest of a partial tile."""
_EXACT_LENGTHS = 3
_FARTHEST_BIAS, _LOWEST_BIAS, _BLINDING_SUM = 64.0, -65504.0, 1e9
_LOWEST = float(np.finfo(np.float32).min)
_HEADS_INSIDE = 0, 2, 1, 3

lengths_seen: dict[Any, list[tuple[int, int]]] = collections.defaultdict(list)
"""For all else that describes a call, the first pairs of lengths. These get plans of their own."""


def _options(
    bias: Any, queries: Any, keys: Any, seed: Any, offset: Any, causal: bool, scale: float, p: float
) -> dict[str, Any]:
    options = {"attn_scale": scale, "bias": bias, "use_causal_mask": causal}
    if queries is not None:
        options |= {"use_padding_mask": True, "seq_len_q": queries, "seq_len_kv": keys}
    return options | ({"dropout": (p, seed, offset)} if p else {})


def _sdpa(graph: Any, q: Any, k: Any, v: Any, *extras: Any, **attrs: Any) -> Any:
    return graph.sdpa(q=q, k=k, v=v, generate_stats=True, **_options(*extras, **attrs))


def _sdpa_backward(graph: Any, *tensors: Any, deterministic: bool, **attrs: Any) -> Any:
    named = dict(zip(("q", "k", "v", "o", "dO", "stats"), tensors, strict=False))
    options = _options(*tensors[len(named) :], **attrs)
    return cudnn.call_as_package(
        graph.sdpa_backward, **named, **options, use_deterministic_algorithm=deterministic
    )


def _attention_bias(
    mask: Elements,
    bias: Elements,
    shifts: Elements,
    axes: list[list[Value]],
    sizes: list[Value],
    *,
    causal: bool,
    threads: int,
) -> None:
    rows, queries, keys, mask_step = sizes
    for row in loop(block_index(), rows, block_count()):
        mask_at, bias_at = attention.row_offsets(row, axes)
        seen = smaller(keys, row % queries + 1) if causal else keys
        highest = Variable(constant(-math.inf, F32))
        for key in loop(thread_index(), seen, threads):
            item = attention.additive(mask, mask_at + key * mask_step, F32)
            highest.value = vector_math.maximum(highest.value, item)
        peak = block_reduce(vector_math.maximum, highest.value, threads)
        shift = where(vector_math.abs(peak) > _FARTHEST_BIAS, peak, 0.0)
        for key in loop(thread_index(), keys, threads):
            item = attention.additive(mask, mask_at + key * mask_step, F32)
            counts = (key < seen) & (shift != -math.inf)
            bias.store(bias_at + key, where(counts, larger(item - shift, _LOWEST_BIAS), 0.0))
        with when(thread_index() == 0):
            shifts.store(row, shift)


def _unchanged(*values: Value) -> tuple[Value, ...]:
    return values


def _seed_and_offset(first: Value, last: Value) -> tuple[Value, Value]:
    return (first.to(I64) & 0x7FFFFFFF) << 32 | last.to(I64) & 0xFFFFFFFF, constant(0, I64)


def _zero_if_blind(x: Value, shift: Value) -> Value:
    return where(shift == -math.inf, 0.0, x)


def _two_terms(stats: Value, shift: Value | None) -> tuple[Value, Value]:
    if shift is None:
        return constant(0, stats.type), stats
    return larger(shift, _LOWEST), _zero_if_blind(stats, shift)


def _one_term(first: Value, rest: Value, shift: Value | None) -> Value:
    if shift is None:
        return first + rest
    return where(shift == -math.inf, _BLINDING_SUM, first - shift + rest)


def _batch_rank(ndim: int) -> int:
    """How many leading dimensions make cuDNN's batch. Grouped heads are two dimensions."""
    return min(ndim - 2, max(ndim - 4, 1))


def _joined(x: Buffer) -> Buffer | None:
    """As (batch, heads, length, features), if that needs no copy."""
    split, (shape, strides) = _batch_rank(x.ndim), (x.shape[-2:], x.strides[-2:])
    for dims in slice(split, -2), slice(split):
        axes = merged(zip(x.shape[dims], x.strides[dims], strict=True))
        if len(axes) > 1:
            return None
        size, step = axes[0] if axes else (1, max(map(int.__mul__, shape, strides)))
        shape, strides = (size, *shape), (step, *strides)
    return x.view(shape, strides)


def _split(x: Buffer, shape: Shape) -> Buffer:
    """The inverse of `_joined`."""
    parts = shape[: _batch_rank(len(shape))], shape[_batch_rank(len(shape)) : -2]
    strides = [
        step * outer
        for sizes, outer in zip(parts, x.strides, strict=False)
        for step in dense_strides(sizes, range(len(sizes)))
    ]
    return x.view(shape, (*strides, *x.strides[2:]))


def _joined_shape(shape: Shape) -> Shape:
    split = _batch_rank(len(shape))
    return math.prod(shape[:split]), math.prod(shape[split:-2]), *shape[-2:]


def _order(x: Buffer) -> Shape:
    return (*x.view(x.shape[:3], x.strides[:3]).order, 3)


def _dense(x: Buffer, features: int) -> cudnn.Layout:
    shape = (*x.shape[:3], features)
    return cudnn.Layout(shape, dense_strides(shape, _order(x)), x.dtype)


def _layouts(*buffers: Buffer | None) -> tuple[cudnn.Layout | None, ...]:
    return tuple(x and cudnn.Layout.of(x) for x in buffers)


def _rounded_up(length: int) -> int:
    return max(_TILE, 1 << (length - 1).bit_length())


class _Pass:
    """What the two passes share: the operands as cuDNN takes them, and the problems."""

    def __init__(
        self,
        commands: CommandList,
        operands: Sequence[Any],
        is_forward: bool,
        *,
        causal: bool,
        scale: float,
        p: float,
        fused: bool,
    ) -> None:
        q, k, v, mask, seeds = operands
        self.commands, self.lengths, self._p = commands, (q.shape[-2], k.shape[-2]), p
        if not (fused and scale > 0 and p < 1 and self._suit(q, v, mask)):
            raise Unsupported
        self._attrs = ("causal", causal), ("scale", float(scale)), ("p", float(p))
        self.room = self._room(q, v, mask is not None)
        if is_forward and not p and q.ndim > 3 and k.strides[-3] == v.strides[-3] == 0:
            k, v = (x.narrow(x.ndim - 3, 0, 1) for x in (k, v))  # cuDNN shares them out itself.
        self.q = self.operand(q, self.room[0])
        self.k, self.v = (self.operand(x, self.room[1]) for x in (k, v))
        self.result = _dense(self.q, v.shape[-1])
        shape = (*self.q.shape[:3], 1)
        self.stats = cudnn.Layout(shape, dense_strides(shape, range(4)), float32)
        self.shifts: Buffer | None
        bias, self.shifts = self._bias(q, mask, causal) if mask else (None, None)
        has_partial_tile = any(n % _TILE for n in self.lengths)
        is_padded = self.room != self.lengths or (has_partial_tile and (p or not is_forward))
        lengths = self._true_lengths() if is_padded else (None, None)
        self.extras = bias, *lengths, *(self._random_state(seeds) if p else (None, None))

    def _suit(self, q: Buffer, v: Buffer, mask: Buffer | None) -> bool:
        return (
            q.dtype._is_half
            and self.commands.backend.facts.capability >= (8, 0)
            and min(self.lengths) >= _SHORTEST
            and max(_joined_shape(q.shape)[:2]) <= _MOST_MATRICES
            and all(x.shape[-1] % 8 == 0 and x.shape[-1] <= _WIDEST for x in (q, v))
            and (mask is None or mask.dtype in (bool_, q.dtype))
        )

    def _room(self, q: Buffer, v: Buffer, has_mask: bool) -> tuple[int, int]:
        """The lengths that the plan has. A pair always gets the same answer."""
        queries, keys = self.lengths
        rounded = _rounded_up(queries), _rounded_up(keys)
        if has_mask and (queries | keys) % 8:  # The bias needs aligned rows.
            return rounded
        seen = lengths_seen[q.shape[:-2], q.shape[-1], v.shape[-1], q.dtype, has_mask, self._attrs]
        if rounded != self.lengths and self.lengths not in seen and len(seen) < _EXACT_LENGTHS:
            seen.append(self.lengths)
        return self.lengths if self.lengths in seen else rounded

    def _with_margin(self, shape: Shape, like: Buffer, room: int, order: Shape) -> Any:
        """A buffer of `room` rows that are zeros past those of `shape`, and its first rows."""
        whole = self.commands.empty((*shape[:2], room, shape[3]), like.dtype, order)
        if room > shape[2]:
            assign(self.commands, whole.narrow(2, shape[2], room - shape[2]), 0.0)
        return whole, whole.narrow(2, 0, shape[2])

    def operand(self, x: Buffer, room: int, order: Shape | None = None) -> Buffer:
        """`x` or a copy, with `room` rows. With an `order`, it has no gaps."""
        joined = _joined(x)
        fits = joined and joined.shape[2] == room and attention.has_aligned_rows(joined)
        if joined and fits and all(joined.strides):
            return laid_out(self.commands, joined, order) if order else joined
        whole, part = self._with_margin(_joined_shape(x.shape), x, room, order or _HEADS_INSIDE)
        assign(self.commands, _split(part, x.shape), x)
        return whole

    def stats_of(self, log_sum_exp: Buffer) -> Buffer:
        shape = (*log_sum_exp.shape[:-1], 1)
        whole, part = self._with_margin(
            _joined_shape(shape), log_sum_exp, self.room[0], (0, 1, 2, 3)
        )
        terms = (log_sum_exp.narrow(len(shape) - 1, i, 1) for i in range(2))
        map_elements(self.commands, _one_term, [_split(part, shape)], *terms, self.shifts)
        return whole

    def _bias(self, q: Buffer, mask: Buffer, causal: bool) -> tuple[Buffer, Buffer]:
        """The bias, which the batch or the heads share if they share the mask, and its shifts."""
        commands, split, batch = self.commands, _batch_rank(q.ndim), list[int]()
        sizes = [n if step else 1 for n, step in zip(mask.shape, mask.strides, strict=True)]
        for dims in slice(split), slice(split, -2):
            batch += q.shape[dims] if math.prod(sizes[dims]) > 1 else sizes[dims]
        mask, (queries, keys) = mask.view(sizes, mask.strides), self.lengths
        bias = commands.empty(_joined_shape((*batch, *self.room)), q.dtype)
        if self.room != self.lengths:
            assign(commands, bias, 0.0)
        rows, threads = (*batch, queries), attention.threads_for_row(keys)
        shifts = commands.empty((*rows, 1), float32)
        axes = attention.row_axes(rows, mask, _split(bias, (*rows, keys)))
        commands.launch(
            _attention_bias, commands.blocks_for(shifts.numel, 1), threads, mask, bias, shifts,
            axes, (shifts.numel, queries, keys, attention.key_step(mask)),
            causal=causal, threads=threads,
        )  # fmt: skip
        return bias, shifts

    def _true_lengths(self) -> list[Buffer]:
        lengths = [self.commands.empty((self.q.shape[0], 1, 1, 1), int32) for _ in range(2)]
        map_elements(self.commands, _unchanged, lengths, *self.lengths)
        return lengths

    def _random_state(self, seeds: Buffer) -> list[Buffer]:
        state = [self.commands.empty((1, 1, 1, 1), int64) for _ in range(2)]
        last = sum((n - 1) * step for n, step in zip(seeds.shape, seeds.strides, strict=True))
        ends = (seeds.view((), start=at) for at in (0, last))
        map_elements(self.commands, _seed_and_offset, state, *ends)
        return state

    def forward(self) -> cudnn.Problem:
        inputs = _layouts(self.q, self.k, self.v, *self.extras)
        return cudnn.Problem(_sdpa, inputs, (self.result, self.stats), self._attrs)

    def backward(self, deterministic: bool) -> cudnn.Problem:
        operands, saved = (self.q, self.k, self.v), (self.result, self.result, self.stats)
        inputs = *_layouts(*operands), *saved, *_layouts(*self.extras)
        grads = tuple(_dense(x, x.shape[3]) for x in operands)
        options = *self._attrs, ("deterministic", deterministic)
        return cudnn.Problem(_sdpa_backward, inputs, grads, options)

    def run(self, problem: cudnn.Problem, *saved: Buffer) -> list[Buffer]:
        """Add the problem's command, and give its results."""
        backend = self.commands.backend
        both = (self.forward(), self.backward(False)) if self._p else ()
        if not all(cudnn.plan_for(backend, x) for x in both):
            raise Unsupported
        if (plan := cudnn.plan_for(backend, problem)) is None:
            if self._p:
                raise RuntimeError(
                    "scaled_dot_product_attention: cuDNN has no deterministic gradient with dropout"
                    " on this GPU; call it under sdpa_kernel(SDPBackend.MATH)"
                )
            raise Unsupported
        results = [
            self.commands.empty((math.prod(x.shape),), x.dtype).view(x.shape, x.strides)
            for x in problem.outputs
        ]
        plan.add_to(self.commands, self.q, self.k, self.v, *saved, *self.extras, *results)
        return results


@builder(attention_p)
def _forward(commands: CommandList, out: Sequence[Spec], *operands: Any, **attrs: Any) -> Any:
    call = _Pass(commands, operands, True, **attrs)
    result, stats = call.run(call.forward())
    result, stats = _split(result, out[0].shape), _split(stats, (*out[1].shape[:-1], 1))
    if call.shifts:
        map_elements(commands, _zero_if_blind, [result], result, call.shifts)
    sums = commands.empty(out[1].shape, float32)
    terms = [sums.narrow(sums.ndim - 1, i, 1) for i in range(2)]
    map_elements(commands, _two_terms, terms, stats, call.shifts)
    return result, sums


@builder(attention_backward_p)
def _backward(
    commands: CommandList, out: Sequence[Spec], g: Buffer, *operands: Any, **attrs: Any
) -> Any:
    *inputs, result, log_sum_exp = operands
    call = _Pass(commands, inputs, False, **attrs)
    result, g = (call.operand(x, call.room[0], _order(call.q)) for x in (result, g))
    grads = call.run(call.backward(settings.deterministic), result, g, call.stats_of(log_sum_exp))
    return [_split(x, spec.shape) for x, spec in zip(grads, out, strict=True)]
