"""Activation checkpointing: activations are dropped, and backward computes them again."""

from __future__ import annotations

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

from rillflow import cuda
from rillflow._core.autograd import graph
from rillflow._core.checks import as_int, check_choice
from rillflow._core.compiling import as_called_here
from rillflow._core.modes import flush, modes, switched
from rillflow._core.pytree import tree_leaves
from rillflow._core.tensor import Tensor
from rillflow._ops.random.generator import saved_defaults
from rillflow.amp.autocast_mode import as_now
from rillflow.autograd import Function, backward
from rillflow.autograd.function import as_tuple

__all__ = [
    "CheckpointError",
    "checkpoint",
    "checkpoint_sequential",
    "get_device_states",
    "noop_context_fn",
    "set_device_states",
]

_Contexts: TypeAlias = tuple[AbstractContextManager[Any], AbstractContextManager[Any]]


class CheckpointError(RuntimeError):
    """The function did something else when it ran again."""


class _Snapshot:
    """A snapshot of what a function depends on besides its arguments, to restore for its rerun."""

    def __init__(self, with_rng: bool) -> None:
        self._on_cpu, self._on_gpu, self._batches = as_now("cpu"), as_now("cuda"), modes.batches
        self._rewind = saved_defaults() if with_rng else None

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        flush("a checkpoint runs again")  # One graph would keep the first run's values.
        resume = saved_defaults()
        try:
            if self._rewind is not None:
                self._rewind()
            with self._on_cpu, self._on_gpu, switched(grad=True, batches=self._batches):
                yield
        finally:
            if self._rewind is not None:
                resume()


class _Reentrant(Function):
    """Records nothing inside the function, and runs a backward pass of its own through it."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Any], with_rng: bool, *args: Any) -> Any:
        ctx.function, ctx.snapshot = as_called_here(function), _Snapshot(with_rng)
        ctx.others = [None if isinstance(x, Tensor) else x for x in args]
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in args))
        return function(*args)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        if modes.backward is not None and modes.backward.wanted is not None:
            raise RuntimeError(
                "checkpoint: autograd.grad() and backward(inputs=...) need use_reentrant=False"
            )
        inputs = [x if x is None else _as_leaf(x) for x in ctx.saved_tensors]
        args = [other if x is None else x for x, other in zip(inputs, ctx.others, strict=True)]
        with ctx.snapshot.restored():
            outputs = as_tuple(ctx.function(*args))
        roots = [i for i, y in enumerate(outputs) if isinstance(y, Tensor) and y.requires_grad]
        if not roots:
            raise RuntimeError("checkpoint: none of the function's results requires gradients")
        backward([outputs[i] for i in roots], [grads[i] for i in roots])
        return None, None, *(None if x is None else x.grad for x in inputs)


def _as_leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_(x.requires_grad)


class _Argument:
    """A tensor that the function was called with. An enclosing checkpoint may drop it too."""

    def __init__(self, tensor: Tensor) -> None:
        self._saved, self._requires_grad = graph.save(tensor), tensor.requires_grad
        self._original = None if modes.saved_hooks else tensor

    def restored(self) -> Tensor:
        tensor = self._saved.unpack("a checkpoint")
        if self._original is not None:
            return self._original
        return tensor.requires_grad_(self._requires_grad)


class _Slot:
    """What the graph holds in place of a saved tensor."""

    def __init__(self) -> None:
        # By backward pass: a value dies with its pass or with its node, whichever goes first.
        self.values: weakref.WeakKeyDictionary[Any, graph.Saved] = weakref.WeakKeyDictionary()


class _StopRecomputing(Exception):
    """Ends the recomputation early, once every saved tensor has been computed again."""


class _Region:
    """One call whose graph is recorded as usual, but without the tensors that it saves."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        again: AbstractContextManager[Any],
        *,
        with_rng: bool,
        compare: bool,
        debug: bool,
        early_stop: bool,
    ) -> None:
        self._function, self._again = as_called_here(function), again
        self._snapshot = _Snapshot(with_rng)
        self._compare, self._debug, self._early_stop = compare, debug, early_stop
        kept = {id(x): _Argument(x) for x in args if isinstance(x, Tensor)}
        self._args = [kept.get(id(x), x) for x in args]
        self._slots: list[weakref.ref[_Slot]] = []
        self._kinds: list[str] = []
        self.is_complete = False

    def pack(self, tensor: Tensor) -> _Slot:
        slot = _Slot()
        self._slots.append(weakref.ref(slot))
        self._kinds.append(_kind_of(tensor))
        return slot

    def unpack(self, slot: _Slot) -> Tensor:
        reader = modes.backward or _Slot()  # Outside a pass, values last for this one call.
        if reader not in slot.values:
            for reference, saved in zip(self._slots, self._recomputed(), strict=False):
                if (waiting := reference()) is not None:
                    waiting.values[reader] = saved
        return slot.values[reader].unpack("a checkpoint")

    def _recomputed(self) -> list[graph.Saved]:
        found: list[graph.Saved] = []
        count, early_stop = len(self._slots), self._early_stop or not self.is_complete

        def collect(tensor: Tensor) -> Tensor:
            found.append(graph.kept(tensor))
            if early_stop and len(found) == count:
                raise _StopRecomputing
            return tensor

        # A tensor that came twice must still be one object: attention, for one, tests for that.
        restored = functools.cache(_Argument.restored)
        args = [restored(x) if isinstance(x, _Argument) else x for x in self._args]
        with (
            self._snapshot.restored(),
            switched(saved_hooks=(collect, lambda tensor: tensor)),
            self._again,
            contextlib.suppress(_StopRecomputing),
        ):
            self._function(*args)
        self._check([_kind_of(saved.tensor) for saved in found])
        return found

    def _check(self, kinds: list[str]) -> None:
        changes = [pair for pair in zip(self._kinds, kinds, strict=False) if pair[0] != pair[1]]
        if len(kinds) != len(self._kinds):
            before, after = f"{len(self._kinds)} tensors", str(len(kinds))
        elif changes and self._compare:
            before, after = changes[0]
        else:
            return
        detail = f"\nat first: {self._kinds}\nthen: {kinds}" if self._debug else ""
        raise CheckpointError(
            "checkpoint: the function must do the same when it runs again, but it saved"
            f" {before} at first and then {after}{detail}"
        )


def _kind_of(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"


def get_device_states(*args: Any) -> tuple[list[int], list[Tensor]]:
    """The GPUs that the tensors in `args` are on, and the states of their generators."""
    devices = [
        x.device.index or 0 for x in tree_leaves(args) if isinstance(x, Tensor) and x.is_cuda
    ]
    return devices, [cuda.get_rng_state(device) for device in devices]


def set_device_states(
    devices: Iterable[int], states: Iterable[Tensor], *, device_type: str | None = None
) -> None:
    """Take the generators back to what `get_device_states` gave."""
    for device, state in zip(devices, states, strict=True):
        cuda.set_rng_state(state, f"{device_type or 'cuda'}:{device}")


def noop_context_fn() -> _Contexts:
    """The default `context_fn`: two contexts that do nothing."""
    return nullcontext(), nullcontext()


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    context_fn: Callable[[], _Contexts] = noop_context_fn,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    **kwargs: Any,
) -> Any:
    """`function(*args, **kwargs)`, keeping only its arguments for backward, which runs it again.

    The second run has the same autocast and, with `preserve_rng_state`, the same random numbers.
    In forward mode the activations are kept, since a later run would not have the tangents.

    Prefer `use_reentrant=False`. It allows keywords, nested arguments, `autograd.grad` and higher
    derivatives, and the options that follow: `context_fn` gives a context for each of the two
    runs; `determinism_check="none"` lets them save tensors of other shapes; `debug` lists those
    if they differ; `early_stop` ends the second at the last tensor that backward needs.

    >>> from rillflow.utils.checkpoint import checkpoint
    >>> x = flow.tensor(0.0, requires_grad=True)
    >>> checkpoint(lambda x: x.sin().exp(), x, use_reentrant=False).backward()
    >>> x.grad
    tensor(1.)
    """
    check_choice("checkpoint: determinism_check", determinism_check, ("default", "none"))
    has_tangents = bool(modes.levels) and modes.forward_ad
    if use_reentrant or use_reentrant is None:
        given = {"context_fn": context_fn is not noop_context_fn, "debug": debug}
        if refused := [*kwargs, *filter(given.get, given)]:
            raise ValueError(f"checkpoint: the keyword {refused[0]} needs use_reentrant=False")
        if has_tangents:
            return function(*args)
        if modes.grad and not any(isinstance(x, Tensor) and x.requires_grad for x in args):
            advice = "so nothing inside gets any; pass use_reentrant=False"
            warnings.warn(f"checkpoint: no argument requires gradients, {advice}", stacklevel=2)
        return _Reentrant.apply(function, preserve_rng_state, *args)
    first, again = context_fn()
    with first:
        if has_tangents or not modes.grad:
            return function(*args, **kwargs)
        region = _Region(
            functools.partial(function, **kwargs),
            args,
            again,
            with_rng=preserve_rng_state,
            compare=determinism_check == "default",
            debug=debug,
            early_stop=early_stop,
        )
        with switched(saved_hooks=(region.pack, region.unpack)):
            result = function(*args, **kwargs)
        region.is_complete = True
        return result


def _in_turn(functions: Iterable[Callable[[Any], Any]], value: Any) -> Any:
    for function in functions:
        value = function(value)
    return value


def checkpoint_sequential(
    functions: Iterable[Callable[[Any], Any]],
    segments: int,
    input: Any,
    use_reentrant: bool | None = None,
    *,
    preserve_rng_state: bool = True,
) -> Any:
    """Call functions in turn, in `segments` runs. Each run but the last is a `checkpoint`.

    >>> from rillflow.utils.checkpoint import checkpoint_sequential
    >>> model = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))
    >>> checkpoint_sequential(model, 2, flow.ones(2), use_reentrant=False).shape
    rillflow.Size([1])
    """
    steps = list(functions)
    if not 1 <= as_int("checkpoint_sequential: segments", segments) <= len(steps):
        raise ValueError(
            f"checkpoint_sequential: segments must be from 1 to {len(steps)}, got {segments}"
        )
    length = len(steps) // segments
    last = length * (segments - 1)
    for start in range(0, last, length):
        run = functools.partial(_in_turn, steps[start : start + length])
        input = checkpoint(
            run, input, use_reentrant=use_reentrant, preserve_rng_state=preserve_rng_state
        )
    return _in_turn(steps[last:], input)
