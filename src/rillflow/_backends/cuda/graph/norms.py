"""A norm's reduction and the pointwise steps round it, as one kernel.

The norm's own kernel runs unchanged, on arrays that lie in no memory: loading from one computes the
steps before the norm, and storing to one computes those after it. A batch norm's later steps need
a second pass over each channel. They join the kernel only where that is short, as in a small batch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rillflow._backends.cuda.buffers import Buffer
from rillflow._backends.cuda.commands import Unsupported
from rillflow._backends.cuda.graph.chains import (
    Key,
    Registers,
    Step,
    Steps,
    evaluate,
    inputs_of,
    made_by,
)
from rillflow._backends.cuda.kernels import batch_norm, row_norms
from rillflow._backends.cuda.row_math import rsqrt
from rillflow._backends.cuda.row_tiling import Rows
from rillflow._backends.cuda.rows import SUM, Array, Piece, Row
from rillflow._backends.elements import as_stored, register_type
from rillflow._codegen.language import F32, Type, Value
from rillflow._core.dispatch.primitive import Primitive
from rillflow._ops.nn.normalization import all_but_channels, batch_affine_grads_p, batch_moments_p
from rillflow._ops.nn.row_norms import row_norm_backward_p, row_norm_p

_MOST_ELEMENTS = 16
"""Of each array, for a thread in one turn. With several arrays, more would spill registers."""
_MOST_TURNS = 2
"""A longer second pass, on the few blocks of a reduction, costs more than a launch."""
_RESIDENT_THREADS = 384
"""Of a multiprocessor, in the fused gradient of a layer norm, which takes up to 168 registers."""


class _Fusion(NamedTuple):
    """What a kernel is specialised to."""

    before: Steps
    core: Step
    after: Steps
    arrays: tuple[Key, ...]
    others: tuple[Key, ...]
    """The numbers, and the operands that are None."""
    stored: tuple[int, ...]
    """The results with an element for each of the norm's, that go to memory."""


class _Computed(NamedTuple):
    """An array whose elements a function gives for each piece."""

    register: Type
    load: Callable[[Piece], Any]


class _Frame:
    """A fusion, in a kernel. It is also the array that the norm's result is stored to."""

    def __init__(self, row: Row, fusion: _Fusion, arrays: Sequence[Array], others: Any) -> None:
        self.row, self._fusion, self.core = row, fusion, fusion.core
        self.arrays: dict[Key, Any] = dict(zip(fusion.arrays, arrays, strict=True))
        self.others = dict(zip(fusion.others, others, strict=True))
        self._reduced: dict[Key, Value] = {}
        self._known = _Computed(F32, self._load)

    def __getitem__(self, key: Key) -> Any:
        return self.arrays[key] if key in self.arrays else self.others[key]

    def _gather(self, piece: Piece, steps: Steps, known: dict[Key, Any]) -> None:
        for key in inputs_of(steps):
            if key in self.others:
                known[key] = (
                    None if self.others[key] is None else self.others[key].splat(piece.lanes)
                )
            elif key not in known and max(key, ~key) not in self.core.results:
                known[key] = piece.load(self.arrays[key])

    def _load(self, piece: Piece) -> dict[Key, Any]:
        """The later steps' operands come too, since a load cannot pass a store."""
        known: dict[Key, Any] = {}
        self._gather(piece, self._fusion.before, known)
        self._gather(piece, self._fusion.after, evaluate(self._fusion.before, known))
        return known

    def source(self, key: Key) -> Any:
        """One of the norm's operands, with an element for each of its own."""
        dtypes = {
            x: d for s in self._fusion.before for x, d in zip(s.results, s.dtypes, strict=True)
        }

        def load(piece: Piece) -> Value:
            known = piece.load(self._known)
            return known[key] if key in known else piece.load(self.arrays[key])

        is_made = key in dtypes
        return _Computed(register_type(dtypes[key]._numpy) if is_made else self[key].register, load)

    def store(self, piece: Piece, value: Value | None = None) -> None:
        known = piece.load(self._known) | {
            k: x.splat(piece.lanes) for k, x in self._reduced.items()
        }
        if value is not None:
            known[self.core.results[0]] = as_stored(value, self.core.dtypes[0])
        evaluate(self._fusion.after, known)
        for register in self._fusion.stored:
            piece.store(self.arrays[register], known[register])

    @property
    def has_second_pass(self) -> bool:
        return bool(self._fusion.after)

    def second_pass(self, vectors: Sequence[Value]) -> None:
        self._reduced = {~x: value for x, value in zip(self.core.results, vectors, strict=False)}
        for turn in self.row.turns(self._known):
            for piece, _ in turn:
                self.store(piece)


@functools.cache
def _kernel(body: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(body)
    def kernel(row: Row, leader: Array, *given: Any, fusion: _Fusion, **constants: Any) -> None:
        count = len(fusion.arrays)
        frame = _Frame(row, fusion, given[:count], given[count])
        body(frame, *given[count + 1 :], **constants)

    return kernel


class _Launcher:
    """Allocates a fusion's results, and has its `rows` and the arguments of `_kernel`."""

    def __init__(
        self, registers: Registers, before: Steps, core: Step, after: Steps, over_channels: bool
    ) -> None:
        steps, chain = (*before, core, *after), registers.chain
        vectors = core.results if over_channels else ()
        wanted = {*chain.outputs, *(x for s in chain.steps if s not in steps for x in s.arguments)}
        made = (*made_by(before), *(() if over_channels else core.results[:1]), *made_by(after))
        stored = tuple(x for x in made if x in wanted)
        given = {key: registers[key] for key in inputs_of(steps) if ~key not in vectors}
        arrays = {key: x for key, x in given.items() if type(x) is Buffer}
        registers.allocate((*stored, *vectors), list(arrays.values()))
        arrays |= {key: registers[key] for key in (*stored, *(~x for x in vectors))}
        if not stored:
            raise Unsupported
        others = {key: x for key, x in given.items() if key not in arrays}
        self.fusion = _Fusion(before, core, after, tuple(arrays), tuple(others), stored)
        self.others = list(others.values())
        leader = max((arrays[x] for x in stored), key=lambda x: x.dtype.itemsize)
        dims = all_but_channels(leader.ndim) if over_channels else [leader.ndim - 1]
        self.rows = Rows(
            registers.commands, dims, [leader, *arrays.values()], most_elements=_MOST_ELEMENTS
        )

    def launch(self, body: Callable[..., None], *others: Any, **constants: Any) -> None:
        self.rows.launch(_kernel(body), self.others, *others, fusion=self.fusion, **constants)


def _fused_batch_moments(frame: _Frame) -> None:
    (x, *old, momentum), results = frame.core.arguments, [frame[~x] for x in frame.core.results]
    running = [*(frame[key] for key in old), frame[momentum]] if len(results) > 2 else []
    frame.second_pass(batch_norm.batch_moments(frame.row, frame.source(x), *results, *running))


def _fused_batch_affine_grads(frame: _Frame, eps: Value) -> None:
    row, (g, x, mean, variance) = frame.row, frame.core.arguments
    g, x = frame.source(g), frame.source(x)
    centre, factor = row.load(frame[mean]), rsqrt(row.load(frame[variance]) + eps.to(x.register))

    def terms(x: Value, g: Value, piece: Any) -> tuple[Value, Value]:
        if type(piece) is Piece and not frame.has_second_pass:
            frame.store(piece)
        return g * (x - centre), g

    products, total = row.reduce(SUM, terms, x, g, _Computed(F32, lambda piece: piece))
    grads = products * factor, total
    row.store(*zip((frame[~x] for x in frame.core.results), grads, strict=True))
    if frame.has_second_pass:
        frame.second_pass(grads)


def _build_batch_norm(registers: Registers, before: Steps, core: Step, after: Steps) -> None:
    is_forward, attrs = core.primitive is batch_moments_p, dict(core.attrs).values()
    body: Any = _fused_batch_moments if is_forward else _fused_batch_affine_grads
    launcher = _Launcher(registers, before, core, after, True)
    if not after:
        launcher.rows.reduce(
            _kernel(body), launcher.others, *attrs, parts=2, fusion=launcher.fusion
        )
    elif launcher.rows.turns <= _MOST_TURNS:
        launcher.launch(body, *attrs)
    else:
        raise Unsupported


def _fused_row_norm(frame: _Frame, eps: Value, *, centred: bool) -> None:
    x, weight, bias = frame.core.arguments
    result: Any = frame
    row_norms.row_norm(
        frame.row, frame.source(x), frame[weight], frame[bias], result, eps, centred=centred
    )


def _build_row_norm(registers: Registers, before: Steps, core: Step, after: Steps) -> None:
    attrs = dict(core.attrs)
    launcher = _Launcher(registers, before, core, after, False)
    launcher.launch(_fused_row_norm, attrs["eps"], centred=attrs["centred"])


def _fused_row_norm_backward(frame: _Frame, *rest: Any, centred: bool) -> None:
    g, x, weight = frame.core.arguments
    arrays: Any = frame.source(x), frame.source(g), frame[weight], frame
    row_norms.row_norm_backward(frame.row, *arrays, *rest, centred=centred)


def _build_row_norm_backward(registers: Registers, before: Steps, core: Step, after: Steps) -> None:
    launcher = _Launcher(registers, before, core, after, False)
    if not row_norms.holds_rows(launcher.rows):
        raise Unsupported
    registers.allocate(core.results[1:], [])
    grads = [registers[x] for x in core.results[1:]]
    launch = functools.partial(launcher.launch, _fused_row_norm_backward)
    row_norms.launch_backward(
        registers.commands,
        launcher.rows,
        launch,
        grads,
        resident_threads=_RESIDENT_THREADS,
        **dict(core.attrs),
    )


class Core(NamedTuple):
    build: Callable[[Registers, Steps, Step, Steps], None]
    takes_earlier_steps: bool
    """Whether they may compute its first operand."""
    vectors: tuple[int, ...] = ()
    """The operands that have an element for each channel."""


CORES: dict[Primitive[Any], Core] = {
    batch_moments_p: Core(_build_batch_norm, False, (1, 2)),
    batch_affine_grads_p: Core(_build_batch_norm, True, (2, 3)),
    row_norm_p: Core(_build_row_norm, True),
    row_norm_backward_p: Core(_build_row_norm_backward, True),
}
