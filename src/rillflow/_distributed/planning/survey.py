"""Noting a trace's calls on global tensors, and imposing strategies on another trace's."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from rillflow._core.callers import running_operator, user_line
from rillflow._core.modes import modes
from rillflow._core.sbp import Signature
from rillflow._core.spec import Spec
from rillflow._core.tensor import Tensor
from rillflow._distributed.placement import Placement, Sharding
from rillflow._distributed.propagation import Strategy
from rillflow._distributed.resharded_views import resharded_view
from rillflow._distributed.shards import GlobalSpec, spec_of


@dataclass(eq=False)
class Value:
    """A global tensor. One with no `maker` is a parameter or an argument, or else is fixed."""

    spec: GlobalSpec
    maker: Operation | None = None
    is_free: bool = False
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

    def __post_init__(self) -> None:
        self.is_backward = modes.backward is not None
        self.operator, self.line = running_operator(self.name), user_line()
        for position, value in enumerate(self.operands):
            if value is not None:
                value.uses.append((self, position))


class Choice(NamedTuple):
    strategy: Strategy
    shared: Sequence[Sharding | None]
    """For each operand, a sharding that it takes first, once for all its uses."""
    binds: bool = False


Choices: TypeAlias = Mapping[Hashable, Sequence[Choice]]


def _call_key(call: Any) -> Hashable:
    return call.primitive, call.out.device, *(x and x.shape for x in (*call.operands, call.out))


def _conversion_key(x: Tensor, target: Sharding) -> Hashable:
    return x.device, target.placement, x._spec.shape


class Planner:
    """What the handler of global tensors and the conversions ask of `modes.planner`."""

    is_trial = False
    """Whether the trace will be thrown away."""

    def choose(self, call: Any, operands: Sequence[Any]) -> tuple[Strategy | None, Sequence[Any]]:
        """A call's strategy, if not the usual one, and the operands to take the shards from."""
        return None, operands

    def note(
        self, call: Any, operands: Sequence[Any], results: Sequence[Tensor], writes: bool
    ) -> None:
        """Told after each call."""

    def destination(self, x: Tensor, target: Sharding) -> tuple[Tensor, Sharding]:
        """What a conversion should take its shards from, and what it should give."""
        return x, target

    def note_conversion(self, x: Tensor, result: Tensor, names_sbp: bool) -> None:
        """Told after each conversion. One that names no sbp asks only for a placement."""

    def note_local(self, x: Tensor) -> None:
        """Told when a rank's shard is taken, whose meaning depends on the sharding."""

    def note_gradient(self, parameter: Tensor, grad: Tensor) -> None:
        """Told when a backward pass reaches a parameter."""


class Survey(Planner):
    """Each result gets a spec of its own, by which aliases and saved tensors are known again."""

    is_trial = True

    def __init__(self, obeys_user: bool) -> None:
        self.operations: list[Operation] = []
        self.values: list[Value] = []
        self._obeys_user = obeys_user
        self._known: dict[Hashable, Value] = {}

    def value_of(self, x: Tensor) -> Value:
        if (value := self._known.get(key := (x._storage, x._spec, x._offset))) is None:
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

    def note_conversion(self, x: Tensor, result: Tensor, names_sbp: bool) -> None:
        target = spec_of(result).sharding
        operation = Operation(
            _conversion_key(x, target), target.placement, [x._spec], [self.value_of(x)]
        )
        operation.requested, operation.names_sbp = target, names_sbp
        operation.binds = names_sbp and self._obeys_user and not operation.is_backward
        operation.results = [self._result(result, operation)]
        self.operations.append(operation)

    def note_local(self, x: Tensor) -> None:
        value = self.value_of(x)
        if value.maker is not None and value.maker.names_sbp:
            value.maker.binds = True
        elif value.maker is not None or value.is_free:
            raise RuntimeError(
                "automatic parallelism chooses this tensor's sbp; fix it with to_global(sbp=...)"
            )

    def note_gradient(self, parameter: Tensor, grad: Tensor) -> None:
        self.value_of(parameter).gradients.append(self.value_of(grad))


class Guide(Planner):
    """Calls that look alike take their strategies in turn. One with none left takes the usual."""

    def __init__(self, choices: Choices) -> None:
        self._waiting = {key: collections.deque(some) for key, some in choices.items()}
        self._shared: dict[Hashable, Tensor] = {}

    def _next(self, key: Hashable) -> Choice | None:
        return waiting.popleft() if (waiting := self._waiting.get(key)) else None

    def _through(self, x: Any, sharding: Sharding | None) -> Any:
        if sharding is None or not (isinstance(x, Tensor) and x.is_global):
            return x
        if spec_of(x).sharding is sharding:
            return x
        if (key := (x._storage, x._spec, x._offset, sharding)) not in self._shared:
            self._shared[key] = resharded_view(x, sharding)  # It follows writes to `x`.
        return self._shared[key]

    def choose(self, call: Any, operands: Sequence[Any]) -> tuple[Strategy | None, Sequence[Any]]:
        choice = self._next(_call_key(call))
        if choice is None or not call.allows(choice.strategy):
            return None, operands
        return choice.strategy, list(map(self._through, operands, choice.shared))

    def destination(self, x: Tensor, target: Sharding) -> tuple[Tensor, Sharding]:
        if (choice := self._next(_conversion_key(x, target))) is None:
            return x, target
        planned = target if choice.binds else choice.strategy.results[0]
        return self._through(x, choice.shared[0]), planned
