"""Generators: their states, and the default ones.

A generator has two streams. Philox's needs only a seed and a count of draws, and serves every
device, global tensors and graphs. Where a seed must give PyTorch's values, eager draws on the CPU
come from a Mersenne Twister instead.
"""

from __future__ import annotations

import functools
import os
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rillflow import _system
from rillflow._core import dialect
from rillflow._core.annotations import Device, DeviceLike, Tensor
from rillflow._core.checks import as_int, describe
from rillflow._core.device import CPU, META, usable_device
from rillflow._core.dispatch import keys
from rillflow._core.dispatch.errors import named
from rillflow._core.dispatch.operator import FLOW, operator
from rillflow._core.dtype import uint8
from rillflow._core.modes import modes, refuse_capture
from rillflow._ops.creation.data import from_numpy
from rillflow._ops.random.snapshot import KEY_WORDS, Snapshot, engine

_PHILOX_STATE = struct.Struct("<QQ")
_TWISTER_STATE = struct.Struct(f"<QiiQ{8 * KEY_WORDS}sQd8xi12x")
"""PyTorch's layout, which docs/formats.md gives."""

_PYTORCH_FIRST_SEED = 67280421310721

lock = _system.fork_safe_lock()
"""Held while a generator's state is read and replaced."""


class State(NamedTuple):
    seed: int
    draws: int = 0
    """How many of Philox's draws were taken."""
    has_twister: bool | None = None
    """A state that was loaded stays of its kind. For one that was seeded, the dialect decides."""
    snapshot: Snapshot | None = None
    """The twister's, at or shortly before `taken`. None while it is still at the seed."""
    taken: int = 0
    """How many of the twister's words were taken."""
    spare: float | None = None
    """The unused half of the twister's last pair of normal values."""

    def advanced(self) -> State:
        return state_of((self.seed, self.draws + 1, *self[2:]))

    def signed_seed(self) -> int:
        return self.seed - 2**64 * (self.seed >> 63)

    def signed_draws(self) -> int:
        return self.draws - 2**64 * (self.draws >> 63)

    def packed(self, with_twister: bool) -> bytes:
        if not with_twister:
            return _PHILOX_STATE.pack(self.seed, self.draws)
        with lock:
            first = engine().seeded(self.seed)
            data = engine().state_after(self.snapshot or first, self.taken)
        words = np.frombuffer(data, np.uint32)
        position, key = int(words[-1]), words[:-1].astype("<u8").tobytes()
        places = KEY_WORDS + 1 - position, 1, 0 if data == first.data else position
        spare = self.spare or 0.0, self.spare is not None
        return _TWISTER_STATE.pack(self.seed, *places, key, self.draws, *spare)


state_of: Callable[[tuple[Any, ...]], State] = functools.partial(tuple.__new__, State)
"""`State(*fields)`, in a third of the time."""


def _unpacked(data: bytes) -> State:
    if len(data) == _PHILOX_STATE.size:
        return State(*_PHILOX_STATE.unpack(data), has_twister=False)  # type: ignore[misc]
    seed, left, is_seeded, taken, key, draws, spare, has_spare = _TWISTER_STATE.unpack(data)
    if not (is_seeded and 0 < left <= KEY_WORDS and taken <= KEY_WORDS):
        raise RuntimeError("set_state: the state must come from get_state(), but is damaged")
    words = np.append(np.frombuffer(key, "<u8").astype(np.uint32), np.uint32(KEY_WORDS + 1 - left))
    return State(
        seed, draws, True, Snapshot(words.tobytes(), 0, {}), 0, spare if has_spare else None
    )


class Generator:
    """A stream of random numbers.

    In a program that imports `torch`, one on the CPU gives PyTorch's values for a seed.

    >>> first, second = flow.Generator().manual_seed(1), flow.Generator().manual_seed(1)
    >>> flow.equal(flow.rand(3, generator=first), flow.rand(3, generator=second))
    True
    """

    __module__ = "rillflow"

    def __init__(self, device: DeviceLike = "cpu") -> None:
        is_any = device == "auto" and dialect.current().has_oneflow_forms
        self.device = CPU if is_any else usable_device(device)
        self._state = State(_PYTORCH_FIRST_SEED if dialect.current().draws_as_pytorch else 0)
        self._restore(self._state)  # Each run of a graph that makes a generator starts it anew.

    def _saved(self) -> Any:
        """The state as this thread sees it. While it traces a graph, that is a symbolic value."""
        if modes.capture is not None:
            return modes.capture.draws.state_of(self)
        return self._state if modes.tracer is None else modes.tracer.state_of(self)

    def _restore(self, saved: Any) -> Generator:
        if modes.tracer is not None:
            modes.tracer.set_state(self, saved)
        elif modes.capture is not None and type(saved) is not State:
            modes.capture.draws.set_state(self, saved)
        else:
            if saved is not self._state:
                refuse_capture("a new seed or state of a generator")
            with lock:
                self._state = saved
        return self

    def _stream(self) -> bool | None:
        """Which stream a loaded state has chosen. Plans check it, as loading changes no setting."""
        return self._state.has_twister

    def _has_twister(self, state: State | None = None) -> bool:
        kind = (state or self._state).has_twister
        return self.device is CPU and dialect.current().draws_as_pytorch if kind is None else kind

    def _packed(self, state: State) -> bytes:
        return state.packed(self._has_twister(state))

    def _next_draw(self, device: Device = CPU) -> tuple[Any, Any]:
        """Take one of Philox's draws: its seed and its number, as signed 64-bit integers."""
        if modes.tracer is not None:
            return modes.tracer.next_draw(self, device)
        if device is not CPU and modes.capture is not None:
            return modes.capture.draws.next_draw(self, device)
        with lock:
            seed, draws, has_twister, snapshot, taken, spare = self._state
            if device is not META:  # This is `State.advanced`, whose call small draws would notice.
                self._state = state_of((seed, draws + 1, has_twister, snapshot, taken, spare))
        words = seed if seed < 2**63 else seed - 2**64, draws if draws < 2**63 else draws - 2**64
        return words if device is CPU else device._broadcast_object(words)

    def manual_seed(self, seed: int) -> Generator:
        """Restart the stream from a seed."""
        if not -(2**63) <= (seed := as_int("manual_seed: seed", seed)) < 2**64:
            raise named(ValueError(f"seed must fit in 64 bits, got {seed}"), "manual_seed")
        return self._restore(State(seed % 2**64))

    def seed(self) -> int:
        """Restart the stream from an unpredictable seed, and return that."""
        if modes.tracer is not None:
            modes.tracer.refuse("an unpredictable seed cannot be traced")
        self.manual_seed(seed := int.from_bytes(os.urandom(8)) >> 1)
        return seed

    def initial_seed(self) -> int:
        """The seed that the stream started from."""
        if modes.tracer is not None:
            return modes.tracer.tape.apply(lambda state: state.seed, self._saved())
        return self._state.seed

    def get_state(self) -> Tensor:
        """The state, as bytes: 16 of them, or PyTorch's 5056 where it draws as PyTorch does."""
        if modes.tracer is None:
            data = self._packed(self._state)
        else:
            data = modes.tracer.tape.apply(self._packed, self._saved(), fixed=True).value
        return from_numpy(np.frombuffer(data, np.uint8).copy())

    def set_state(self, new_state: Tensor) -> Generator:
        """Continue the stream of a state that `get_state` gave, here or on PyTorch's CPU."""
        if not isinstance(new_state, Tensor) or new_state.dtype is not uint8:
            raise TypeError("set_state: the state must be a uint8 tensor from get_state()")
        short, long = _PHILOX_STATE.size, _TWISTER_STATE.size
        if (shape := new_state._spec.shape) not in ((short,), (long,)):
            raise RuntimeError(
                f"set_state: state must have shape ({short},) or ({long},), got {shape}"
            )
        return self._restore(_unpacked(bytes(new_state.tolist())))

    def clone_state(self) -> Generator:
        """Another generator that continues from here."""
        return Generator(self.device)._restore(self._saved())

    def __getstate__(self) -> Any:
        """With a twister, what PyTorch's generators pickle."""
        attributes = dict(vars(self))
        state = attributes.pop("_state")
        if self._has_twister():
            return state.seed, None, self.get_state()
        return attributes | {"_seed": state.seed, "_draws": state.draws}

    def __setstate__(self, saved: Any) -> None:
        if isinstance(saved, dict):
            attributes = dict(saved)
            self._state = State(attributes.pop("_seed"), attributes.pop("_draws"), False)
            vars(self).update(attributes, device=usable_device(saved["device"]))
        else:
            self.device, self._state = getattr(self, "device", CPU), State(0)
            self.set_state(saved[2])


keys.ATOMS.add(Generator)  # Its plans read its state anew in each run.

default_generator, gpu_generator = Generator(), Generator()
gpu_generator.device = Device("cuda")
gpu_generator.manual_seed(default_generator.seed())


def default_for(device: Device) -> Generator:
    """As in PyTorch, GPUs leave the CPU's twister alone. Philox's stream is shared."""
    is_apart = device._local._backend.has_device_memory and default_generator._has_twister()
    return gpu_generator if is_apart else default_generator


def chosen(generator: Generator | None, device: Device) -> Generator:
    if generator is None:
        return default_for(device)
    if not isinstance(generator, Generator):
        raise TypeError(f"generator must be a rillflow.Generator, not {describe(generator)}")
    return generator


def twisting(generator: Generator | None, device: Device = CPU) -> Generator | None:
    """The generator, if a draw on this device comes from its twister."""
    source = chosen(generator, device)
    if device is not CPU:
        return None
    if modes.tracer is not None:
        if modes.tracer.kind != "recorded":
            return None
        recorder: Any = modes.tracer
        recorder.assume(source._stream)
    return source if source._has_twister() else None


def saved_defaults() -> Callable[[], None]:
    """A function that takes the default generators back to where they are now."""
    states = [(generator, generator._saved()) for generator in (default_generator, gpu_generator)]

    def restore() -> None:
        for generator, state in states:
            generator._restore(state)

    return restore


@operator(FLOW)
def manual_seed(seed: int) -> Generator:
    """Seed the default generators of all devices, and return the CPU's."""
    try:
        number = int(seed)  # Programs pass floats, tensors and strings from the environment.
    except (TypeError, ValueError, OverflowError) as error:
        raise type(error)(f"seed must convert to an integer, got {describe(seed)}") from None
    gpu_generator.manual_seed(number)
    return default_generator.manual_seed(number)


@operator(FLOW)
def seed() -> int:
    """Seed the default generators unpredictably, and return the seed."""
    gpu_generator.manual_seed(number := default_generator.seed())
    return number


@operator(FLOW)
def initial_seed() -> int:
    """The default generator's seed."""
    return default_generator.initial_seed()


@operator(FLOW)
def get_rng_state() -> Tensor:
    """The default generator's state."""
    return default_generator.get_state()


@operator(FLOW)
def set_rng_state(new_state: Tensor) -> None:
    """Restore the default generator's state."""
    default_generator.set_state(new_state)
