"""The cache of plans, and when a key earns one."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeAlias

from rillflow import _lazy
from rillflow._core.dispatch import keys
from rillflow._core.dispatch.isolation import isolated
from rillflow._core.dispatch.keys import OPAQUE, PLAN, Key, Tree
from rillflow._core.modes import Profiler, caches, modes, settings, switched
from rillflow._core.spec import Spec
from rillflow._core.storage import UNDECIDED

Arguments: TypeAlias = Any
Keywords: TypeAlias = dict[str, Any]
Plan: TypeAlias = Callable[[Arguments, Keywords], Any]

_MOST_PLANS = 4096
_STEPS_PER_PLAN = 8  # A longer plan counts as several.
_MOST_COUNTS = 16384
_MOST_VARIANTS = 4
_PLANS_PER_WAIT = 32

_NO_KEYWORDS: Keywords = {}

_counts: dict[int, int] = {}
"""How often keys have missed, by hash, so that the collector has nothing to walk."""
_recorded: Counter[str] = Counter()
"""How many plans each operator has had."""
_stored: list[Plans] = []
"""The table of each plan that exists."""


class Plans:
    """One function's plans. `composite` runs the call where there is none.

    Recording costs as much as tens of calls. So a key must come `settings.plan_after` times, and
    more often the more plans its operator has had: shapes that keep changing stop getting plans.

    A plan checks the few things that it assumes beyond its key. If one fails, it passes the call to
    the key's earlier plan, and the first one passes it to `miss`.
    """

    __slots__ = ("_composite", "_for_primitive", "_name", "_variants", "tree")

    def __init__(self, name: str, composite: Plan, for_primitive: bool = False) -> None:
        """In a primitive's plans, the operands that are numbers are inputs, and not in the key."""
        self._name, self._composite, self._for_primitive = name, composite, for_primitive
        self._variants: dict[Key, int] = {}
        self.tree: Tree = {}

    def run(self, args: Arguments, kwargs: Any = _NO_KEYWORDS) -> Any:
        if plan := keys.find(self.tree, modes.key, args, kwargs, self._for_primitive):
            return plan(args, kwargs)
        key = self.key_for(args, kwargs)
        return self.miss(key, args, kwargs) if key else self._composite(args, kwargs)

    def key_for(self, args: Arguments, kwargs: Keywords) -> Key | None:
        """None if a mode or an argument rules a plan out."""
        if modes.key is None:
            return None
        key = keys.key_of(modes.key, args, kwargs, self._for_primitive)
        return None if OPAQUE in key or (modes.queue is None and UNDECIDED in key) else key

    def miss(self, key: Key, args: Arguments, kwargs: Keywords) -> Any:
        if len(_counts) >= _MOST_COUNTS:
            _counts.clear()
        # A spec hashes by its address, which a spec of another shape may have had before.
        code = hash((self, key, *[x.shape for x in key if type(x) is Spec]))
        count = _counts[code] = _counts.get(code, 0) + 1
        if count <= settings.plan_after or not self._is_due(key, count):
            return self._composite(args, kwargs)
        _counts[code] = 0
        return self._record(key, args, kwargs)

    def _is_due(self, key: Key, count: int) -> bool:
        wait = settings.plan_after * (1 + _recorded[self._name] / _PLANS_PER_WAIT)
        is_allowed = settings.plans and settings.profiler is None
        return is_allowed and count > wait and self._variants.get(key, 0) < _MOST_VARIANTS

    def _record(self, key: Key, args: Arguments, kwargs: Keywords) -> Any:
        """Record on placeholders. Then make the call itself, which shows its results' layouts."""
        era = caches.era
        recorder = _lazy.module("rillflow._core.dispatch.recorder")  # Both import `call`.
        emitter = _lazy.module("rillflow._core.dispatch.emitter")
        record = recorder.Recorder(self._for_primitive).record
        recording = isolated(lambda: record(self._composite, args, kwargs))
        # Another thread may have rewritten an argument's layout since the key was made.
        if recording is None or self.key_for(args, kwargs) != key:
            return self._composite(args, kwargs)
        observed: list[Any] = []
        with switched(observed=observed):
            result = self._composite(args, kwargs)
        if len(_stored) >= _MOST_PLANS:
            forget_plans()
        leaf = functools.reduce(lambda node, token: node.setdefault(token, {}), key, self.tree)
        otherwise = leaf.get(PLAN) or functools.partial(self.miss, key)
        plan = emitter.emit(recording, observed, self._composite, otherwise)
        _stored.extend([self] * (1 + len(recording.steps) // _STEPS_PER_PLAN))
        if settings.jit:
            _look_up_natively()
        if caches.era == era:  # Another thread may have changed a setting.
            leaf[PLAN], self._variants[key] = plan, self._variants.get(key, 0) + 1
            _recorded[self._name] += 1
        return result


@functools.cache
def _look_up_natively() -> None:
    """A program with no plan need not load the compiler."""
    if _lazy.module("rillflow._codegen.cpython").HAS_GIL:
        keys.find = _lazy.module("rillflow._core.dispatch.native_lookup").compiled()


@caches.register
def forget_plans() -> None:
    while _stored:
        table = _stored.pop()
        table.tree.clear()
        table._variants.clear()
    _recorded.clear()


def set_profiler(profiler: Profiler | None) -> None:
    """While there is one, there are no plans, since they would pass it by."""
    settings.profiler = profiler
    caches.era += 1
    forget_plans()
