"""How builders are registered, and become a call's kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from rillflow._backends.array.registry import has_empty_tensor
from rillflow._backends.cuda.buffers import Buffer, Number
from rillflow._backends.cuda.commands import ALIGNMENT, Allocation, CommandList, Unsupported
from rillflow._backends.cuda.launcher import launcher_for
from rillflow._backends.cuda.mapping import assign
from rillflow._backends.cuda.memory import DeviceArray
from rillflow._core.backend import ArrayLayout
from rillflow._core.dispatch.call import Call, Kernel
from rillflow._core.dispatch.primitive import Primitive
from rillflow._core.dtype import from_numpy_dtype
from rillflow._core.modes import caches, modes, refuse_capture, settings
from rillflow._core.spec import Spec, make_spec
from rillflow._core.symbolic import SymbolicScalar

if TYPE_CHECKING:
    from rillflow._backends.cuda.backend import CudaBackend

Builder: TypeAlias = Callable[..., Any]
"""See `commands`."""
Signature: TypeAlias = tuple[Any, ...]
"""For each operand and then each target: a layout and an alignment, a number's type, or None."""

F = TypeVar("F", bound=Builder)

_MOST_LAYOUTS = 16

BUILDERS: dict[Primitive[Any], list[tuple[Builder, bool]]] = {}
"""Each builder, the most preferred first, and whether it takes empty tensors."""


def builder(*primitives: Primitive[Any], takes_empty: bool = False) -> Callable[[F], F]:
    """Register a builder. It is tried before the earlier ones, and they before the array kernel."""

    def register(function: F) -> F:
        for primitive in primitives:
            BUILDERS.setdefault(primitive, []).insert(0, (function, takes_empty))
        caches.clear()
        return function

    return register


def builders_of(call: Call) -> list[Builder]:
    is_empty = has_empty_tensor(call)
    known = BUILDERS.get(call.primitive, ()) if settings.jit else ()
    return [build for build, takes_empty in known if takes_empty or not is_empty]


def _build(commands: CommandList, call: Call, operands: Sequence[Any], **into: Any) -> list[Buffer]:
    out, start = call.out if call.single else call.results, len(commands.commands)
    for build in builders_of(call):
        try:
            made = build(commands, out, *operands, **call.attrs, **into)
        except Unsupported:
            del commands.commands[start:]
        else:
            return [made] if call.single else list(made)
    raise Unsupported


def inline(
    commands: CommandList,
    primitive: Primitive[Any],
    *operands: Any,
    into: Sequence[Buffer] = (),
    **attrs: Any,
) -> Any:
    """Add another primitive's commands, and give its results. Its operands are not promoted."""
    device = commands.backend.device

    def spec(x: Any) -> Any:
        if type(x) is Buffer:
            return make_spec(x.shape, x.dtype).on(device).restrided(x.shape, x.strides)
        return x.type(1) if type(x) is Number else x

    call = Call(primitive, [*map(spec, operands)], attrs)
    made = _build(commands, call, operands, **({"into": into} if into else {}))
    return made[0] if call.single else tuple(made)


def _as_result(commands: CommandList, x: Buffer, spec: Spec) -> Buffer:
    """A buffer that fills a slot of its own, with the spec's strides wherever they are as good."""
    assert x.shape == spec.shape, f"a builder gave the shape {x.shape} for {spec}"
    sizes = {c.slot: c.nbytes for c in commands.commands if isinstance(c, Allocation)}
    is_whole = sizes.get(x.slot) == max(x.numel * spec.dtype.itemsize, 1) and x.follows(x.order)
    is_taken = any(x.slot == other.slot for other in commands.results)
    if not is_whole or is_taken or x.dtype is not spec.dtype:
        x = assign(commands, commands.empty(x.shape, spec.dtype, x.order), x)
    reported = x.view(spec.shape, spec.strides)
    return reported if x.follows(reported.order) and spec.is_dense else x


def signature_entry(x: Any) -> Any:
    if type(x) is not DeviceArray:
        return x if x is None else type(x)
    is_aligned = not x.address % ALIGNMENT
    return ArrayLayout(x.shape, x.dtype, x.strides), ALIGNMENT if is_aligned else x.itemsize


def aligned_signature(operands: Sequence[Any]) -> Signature:
    """That of layouts and examples of numbers, if every address is aligned."""
    return tuple((x, ALIGNMENT) if type(x) is ArrayLayout else signature_entry(x) for x in operands)


def operands_of(signature: Signature) -> list[Any]:
    def operand(slot: int, entry: Any) -> Any:
        if type(entry) is not tuple:
            return entry and Number(slot, entry)
        (shape, dtype, strides), alignment = entry
        steps = tuple(n // dtype.itemsize for n in strides)
        return Buffer(slot, tuple(shape), steps, from_numpy_dtype(dtype), alignment)

    return [operand(*pair) for pair in enumerate(signature)]


class BuiltKernel:
    """A call's kernel, with a command list for each way in which its operands lie."""

    def __init__(self, backend: CudaBackend, call: Call, fallback: Callable[[], Kernel]) -> None:
        self._backend, self._call, self._bind_fallback = backend, call, fallback
        self._launchers: dict[Signature, Callable[..., Any] | None] = {}

    @functools.cached_property
    def fallback(self) -> Kernel:
        return self._bind_fallback()

    def commands_for(self, signature: Signature) -> CommandList | None:
        """None if no builder serves it."""
        call, given = self._call, operands_of(signature)
        operands, targets = given[: len(call.operands)], given[len(call.operands) :]
        commands = CommandList(self._backend, given)
        self._backend.enter()
        try:
            made = _build(commands, call, operands, **({"into": targets} if targets else {}))
            for position, x in enumerate(made):
                if not targets:
                    commands.results.append(_as_result(commands, x, call.results[position]))
                elif x != targets[position]:
                    assign(commands, targets[position], x)
        except Unsupported:
            return None
        return commands

    def _prepare(self, signature: Signature) -> Callable[..., Any] | None:
        if len(self._launchers) >= _MOST_LAYOUTS:
            self._launchers.clear()
        commands = self.commands_for(signature)
        launch = None if commands is None else launcher_for(commands, self._call.single, None)
        return self._launchers.setdefault(signature, launch)

    def _captured(self, given: Sequence[Any], capture: Any) -> Callable[..., Any] | None:
        if self._backend is not capture.backend:
            refuse_capture("work on another GPU")
        values = (x.value if type(x) is SymbolicScalar else x for x in given)
        commands = self.commands_for(tuple(map(signature_entry, values)))
        return None if commands is None else capture.launcher(commands, given, self._call.single)

    def __call__(self, *operands: Any, into: Sequence[Any] = ()) -> Any:
        given = [*map(self._backend.own, (*operands, *into))]
        if modes.capture is not None:
            launch = self._captured(given, modes.capture.work)
        else:
            signature = tuple(map(signature_entry, given))
            try:
                launch = self._launchers[signature]
            except KeyError:
                launch = self._prepare(signature)
        if launch is None:
            return self.fallback(*operands, **({"into": into} if into else {}))
        words: list[Any] = []
        for x in given:
            words += (x, 0) if type(x) is DeviceArray else (x,)
        return launch(*words)
