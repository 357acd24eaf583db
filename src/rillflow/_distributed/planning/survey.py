"""Noting a trace's calls on global tensors, and imposing strategies on another trace's."""

from __future__ import annotations

import collections
import zlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from rillflow._core.callers import running_operator, user_line
from rillflow._core.modes import modes
from rillflow._core.sbp import Signature
from rillflow._core.spec import Spec
from rillflow._core.tensor import Tensor
from rillflow._distributed.placement import Placement, Sharding
from rillflow._distributed.propagation import Strategy
from rillflow._distributed.resharded_views import resharded_copy, resharded_view
from rillflow._distributed.shards import GlobalSpec, spec_of

T = TypeVar("T")


@dataclass(eq=False)
class Value:
    """A global tensor. One with no `maker` is a parameter or an argument, or else is fixed."""

    spec: GlobalSpec
    maker: Operation | None = None
    is_free: bool = False
    is_pinned: bool = False
    """Whether it must keep its sharding, since a local tensor shares its memory."""
    moved_to: Sharding | None = None
    """Where an earlier plan has put a parameter. `spec` is as it was before that."""
    owner: Value | None = None
    """The parameter whose `grad` this is."""
    uses: list[tuple[Operation, int]] = field(default_factory=list)
    gradients: list[Value] = field(default_factory=list)
    """Those of a parameter, which must end up sharded as it is."""


@dataclass(eq=False)
class Operation:
    """A call of a primitive, or else a conversion by `to_global`."""

    key: Hashable
    placement: Placement
    specs: Sequence[Spec | None]
    operands: list[Value | None]
    signatures: Sequence[Signature] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    name: str = "to_global"
    is_view: bool = False
    results: list[Value] = field(default_factory=list)
    writes: bool = False
    """Whether its results are existing tensors, which keep their shardings."""
    requested: Sharding | None = None
    names_sbp: bool = False
    binds: bool = False
    """Whether a conversion must give the sharding that was requested."""
    is_alias: bool = False
    """Whether a conversion would return its input if there were no plan."""

    def __post_init__(self) -> None:
        self.is_backward = modes.backward is not None
        self.operator, self.line = running_operator(self.name), user_line()
        for position, value in enumerate(self.operands):
            if value is not None:
                value.uses.append((self, position))


class Request(NamedTuple):
    """What a conversion is asked for. One that names no sbp asks only for a placement."""

    target: Sharding
    names_sbp: bool = True
    may_alias: bool = False
    is_grad_sbp: bool = False

    def is_met_by(self, x: Tensor) -> bool:
        return self.may_alias and spec_of(x).sharding is self.target


class Choice(NamedTuple):
    strategy: Strategy
    shared: Sequence[Sharding | None]
    """For each operand, a sharding that it takes first, once for all its uses."""
    binds: bool = False
    is_alias: bool = False


class Choices(NamedTuple):
    """What a guide hands out, in turn among those of one key."""

    calls: Mapping[Hashable, Sequence[Choice]]
    readings: Mapping[Hashable, Sequence[Sharding]]


def _call_key(call: Any) -> Hashable:
    shapes = (x and x.shape for x in (*call.operands, call.out))
    return call.primitive, call.out.device, user_line(), *shapes


def _conversion_key(x: Tensor, request: Request) -> Hashable:
    where = user_line(), modes.backward is None
    return x.device, request.target.placement, x._spec.shape, *request[1:], *where


def _reading_key(x: Tensor) -> Hashable:
    return x.device, x._spec.shape, user_line()


def _identity(x: Tensor) -> Hashable:
    return x._storage, x._spec, x._offset


def _converted(x: Tensor, target: Sharding, is_alias: bool) -> Tensor:
    if not is_alias:
        return resharded_copy(x, target)
    return x._alias() if spec_of(x).sharding is target else resharded_view(x, target)


class Planner:
    """What the handler of global tensors and the conversions ask of `modes.planner`.

    This base class notes and imposes nothing.
    """

    imagined: Placement | None = None
    """The placement that stands for a mesh, if this rank traces alone."""

    def __init__(self, is_trial: bool = False) -> None:
        self.is_trial = is_trial
        """Whether the trace will be thrown away."""

    def choose(self, call: Any, operands: Sequence[Any]) -> tuple[Strategy | None, Sequence[Any]]:
        """A call's strategy, if not the usual one, and the operands to take the shards from."""
        return None, operands

    def note(
        self, call: Any, operands: Sequence[Any], results: Sequence[Tensor], writes: bool
    ) -> None:
        """Told after each call."""

    def convert(self, x: Tensor, request: Request) -> tuple[Tensor, bool]:
        """A conversion's result, and whether that is an alias of `x`."""
        is_alias = request.is_met_by(x)
        return _converted(x, request.target, is_alias), is_alias

    def visible_sharding(self, x: Tensor, held: Sharding) -> Sharding:
        """What `x.sbp` shows: the same as without a plan, so that `build` takes the same path."""
        return held

    def local_sharding(self, x: Tensor) -> Sharding:
        """The sharding under which `to_local` takes this rank's shard."""
        return spec_of(x).sharding

    def note_gradient(self, parameter: Tensor, grad: Tensor) -> None:
        """Told after a backward pass has reached a parameter."""


def _pin(value: Value | None) -> None:
    """A write to a shard reaches what it is a view of only if nothing on the way is resharded."""
    while value is not None:
        value = value.owner or value
        if value.moved_to not in (None, value.spec.sharding):
            raise RuntimeError(
                "automatic parallelism has moved this parameter, so its shard can only be copied;"
                " use to_global(sbp=..., copy=True)"
            )
        value.is_pinned, value.is_free, maker = True, False, value.maker
        value = maker.operands[0] if maker and (maker.is_view or maker.is_alias) else None


class Survey(Planner):
    """Each result gets a spec of its own, by which aliases and saved tensors are known again."""

    def __init__(self, obeys_user: bool, imagined: Placement | None = None) -> None:
        super().__init__(is_trial=True)
        self.operations: list[Operation] = []
        self.values: list[Value] = []
        self._obeys_user, self.imagined = obeys_user, imagined
        self._readings: dict[Hashable, list[Sharding]] = {}
        self._known: dict[Hashable, Value] = {}

    def value_of(self, x: Tensor) -> Value:
        if (value := self._known.get(key := _identity(x))) is None:
            self.values.append(value := Value(spec_of(x)))
            self._known[key] = value
        return value

    def _result(self, x: Tensor, maker: Operation) -> Value:
        spec = spec_of(x)
        x._spec = GlobalSpec(spec, spec.sharding, spec.shard)
        (value := self.value_of(x)).maker = maker
        return value

    def note(
        self, call: Any, operands: Sequence[Any], results: Sequence[Tensor], writes: bool
    ) -> None:
        values = [
            self.value_of(x) if isinstance(x, Tensor) and x.is_global else None for x in operands
        ]
        operation = Operation(
            _call_key(call), call.out.device, call.operands, values, call.signatures, call.attrs,
            call.primitive.name, is_view=call.window is not None, writes=writes,
        )  # fmt: skip
        operation.results = [
            self.value_of(x) if writes else self._result(x, operation) for x in results
        ]
        self.operations.append(operation)

    def convert(self, x: Tensor, request: Request) -> tuple[Tensor, bool]:
        target, key = request.target, _conversion_key(x, request)
        operation = Operation(key, target.placement, [x._spec], [self.value_of(x)])
        operation.requested, operation.names_sbp = target, request.names_sbp
        is_users = request.is_grad_sbp or not operation.is_backward
        operation.binds = request.names_sbp and self._obeys_user and is_users
        operation.is_alias = request.is_met_by(x)
        result = _converted(x, target, operation.is_alias)
        operation.results = [self._result(result, operation)]
        self.operations.append(operation)
        return result, operation.is_alias

    def visible_sharding(self, x: Tensor, held: Sharding) -> Sharding:
        self._readings.setdefault(_reading_key(x), []).append(held)
        return held

    def local_sharding(self, x: Tensor) -> Sharding:
        value = self.value_of(x)
        value = value.owner or value
        if value.maker is not None and value.maker.names_sbp:
            value.maker.binds = True
        elif value.maker is not None or value.moved_to is not None:
            raise RuntimeError(
                "automatic parallelism chooses this tensor's sbp; fix it with to_global(sbp=...)"
            )
        value.is_free = False
        if value.maker is not None and value.maker.is_alias:
            _pin(value)
        return spec_of(x).sharding

    def note_gradient(self, parameter: Tensor, grad: Tensor) -> None:
        (owner := self.value_of(parameter)).gradients.append(self.value_of(grad))
        total = parameter._leaf_state().grad
        if total is not None and (kept := self.value_of(total)).maker is None:
            kept.owner = owner

    def checksum(self) -> int:
        """Equal on ranks that have made the same calls."""
        calls = [
            (x.name, x.placement._members, x.binds, [spec and spec.shape for spec in x.specs])
            for x in self.operations
        ]
        return zlib.crc32(repr(calls).encode())

    def choices(self, each: Sequence[Choice]) -> Choices:
        """Given a choice for each operation."""
        calls: dict[Hashable, list[Choice]] = {}
        for operation, choice in zip(self.operations, each, strict=True):
            calls.setdefault(operation.key, []).append(choice)
        return Choices(calls, self._readings)


def _queues(lists: Mapping[Hashable, Sequence[T]]) -> dict[Hashable, collections.deque[T]]:
    return {key: collections.deque(some) for key, some in lists.items()}


def _next(queues: Mapping[Hashable, collections.deque[T]], key: Hashable) -> T | None:
    return waiting.popleft() if (waiting := queues.get(key)) else None


class Guide(Planner):
    """Calls that look alike take their strategies in turn. One with none left takes the usual.

    A later micro-batch may make other calls than the one that was surveyed, so no value may depend
    on a call getting its own choice.
    """

    def __init__(self, choices: Choices) -> None:
        super().__init__()
        self._calls, self._readings = _queues(choices.calls), _queues(choices.readings)
        self._shared: dict[Hashable, Tensor] = {}
        self._overruled: dict[Hashable, Sharding] = {}

    def _through(self, x: Any, sharding: Sharding | None) -> Any:
        if sharding is None or not (isinstance(x, Tensor) and x.is_global):
            return x
        if spec_of(x).sharding is sharding:
            return x
        if (key := (_identity(x), sharding)) not in self._shared:
            self._shared[key] = resharded_view(x, sharding)  # It follows writes to `x`.
        return self._shared[key]

    def choose(self, call: Any, operands: Sequence[Any]) -> tuple[Strategy | None, Sequence[Any]]:
        choice = _next(self._calls, _call_key(call))
        if choice is None or not call.allows(choice.strategy):
            return None, operands
        return choice.strategy, list(map(self._through, operands, choice.shared))

    def convert(self, x: Tensor, request: Request) -> tuple[Tensor, bool]:
        if (choice := _next(self._calls, _conversion_key(x, request))) is None:
            return super().convert(x, request)
        planned = request.target if choice.binds else choice.strategy.results[0]
        if not (choice.is_alias and spec_of(x).sharding is planned):
            x = self._through(x, choice.shared[0])
        result = _converted(x, planned, choice.is_alias)
        if request.names_sbp and planned is not request.target:
            self._overruled[_identity(result)] = request.target
        return result, choice.is_alias

    def visible_sharding(self, x: Tensor, held: Sharding) -> Sharding:
        return _next(self._readings, _reading_key(x)) or held

    def local_sharding(self, x: Tensor) -> Sharding:
        return self._overruled.get(_identity(x)) or spec_of(x).sharding
