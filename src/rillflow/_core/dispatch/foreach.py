"""A pointwise primitive over lists of tensors, which a GPU runs in a few launches.

Each position in the lists is a *row*, and stands for one call. As with plans, what the calls need
is worked out once for the tensors' specs and layouts, and only when those come again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from rillflow._core.backend import Row
from rillflow._core.dispatch import mutation
from rillflow._core.dispatch.call import Call
from rillflow._core.dispatch.overrides import PLAIN_TENSORS
from rillflow._core.dispatch.primitive import Primitive
from rillflow._core.modes import caches, modes, settings
from rillflow._core.spec import Spec
from rillflow._core.storage import layout_lock
from rillflow._core.tensor import Tensor, adopt

_MOST_KEYS = 128
_WIDEST_LOAD = 16


class _Bound(NamedTuple):
    function: Callable[..., Any]
    offsets: list[int]
    """Each tensor's physical offset in its storage's array."""
    results: list[Spec]


_SEEN_ONCE: Any = object()
_bound: dict[tuple[Any, ...], _Bound | None] = {}
caches.register(_bound.clear)


def share_a_gpu(tensors: Sequence[Any]) -> bool:
    """Whether tensors are plain, real and on one GPU, and no mode must see each call on them."""
    if not tensors or not PLAIN_TENSORS.issuperset(map(type, tensors)):
        return False
    device = tensors[0]._spec.device
    if not device._backend.has_device_memory or modes.key is None or modes.queue is not None:
        return False
    if modes.grad and any(
        x._requires_grad or (x._view and x._view.base._requires_grad) for x in tensors
    ):
        return False
    return settings.profiler is None and not any(
        spec.kind or spec.device is not device or spec.dtype.is_complex
        for spec in {x._spec for x in tensors}
    )


def _overlap(tensors: Sequence[Tensor]) -> bool:
    """Whether any two may have memory in common."""
    address, spans = tensors[0]._spec.device._backend.address, []
    for x in tensors:
        storage = x._storage
        offset, size = (0, storage.nbytes) if storage.layout else (x._offset, x._spec.span)
        spans += [(address(storage.array) + offset, size)] if size else []
    spans.sort()
    return any(start + size > later for (start, size), (later, _) in pairwise(spans))


def _bind(
    primitive: Primitive[Any], attrs: dict[str, Any], slots: Sequence[Any], rows: list[list[int]]
) -> _Bound | None:
    """A row has the slots of its operands, and then those of its targets."""
    count, listed, results = len(primitive.operand_names), [], list[Spec]()
    for row in rows:
        try:
            call = primitive.call_for([slots[i] for i in row[:count]], attrs)
            if type(call) is not Call or call.redispatch is not None:
                return None
            for i, spec in zip(row[count:], call.results, strict=False):
                mutation.check_writable(slots[i], spec, False)
                if slots[i].dtype is not spec.dtype:
                    return None
        except (RuntimeError, TypeError):  # The row's own call will raise it.
            return None
        listed.append(Row(call, row[:count], row[count:]))
        results += () if row[count:] else call.results
    backend = slots[0]._spec.device._backend
    operands = [x._array() if isinstance(x, Tensor) else x for x in slots]
    offsets = [
        backend.address(array) - backend.address(x._storage.array) if x._spec.numel else 0
        for x, array in zip(slots, operands, strict=True)
        if isinstance(x, Tensor)
    ]
    function = backend.specialize_many(listed, operands)
    return function and _Bound(function, offsets, results)


class _Slots(NamedTuple):
    """The distinct tensors and the numbers among some arguments."""

    tensors: list[Any]
    numbers: list[float]
    places: list[tuple[type, int]]
    """For each argument: `list`, `Tensor` or its type of number, and its first index there."""

    @classmethod
    def of(cls, arguments: Sequence[Any]) -> _Slots:
        (tensors, numbers, places), starts = (slots := cls([], [], [])), dict[int, int]()
        for x in arguments:
            if type(x) in (int, float):
                places.append((type(x), len(numbers)))
                numbers.append(x)
                continue
            if id(x) not in starts:
                starts[id(x)] = len(tensors)
                tensors += x if type(x) is list else [x]
            places.append((list if type(x) is list else Tensor, starts[id(x)]))
        return slots

    def row(self, position: int) -> list[int]:
        """Each argument's index among the tensors and then the numbers."""
        shifts = {list: position, Tensor: 0}
        return [index + shifts.get(kind, len(self.tensors)) for kind, index in self.places]


def at_once(
    primitive: Primitive[Any], *operands: Any, out: Sequence[list[Tensor]] = (), **attrs: Any
) -> list[Tensor] | None:
    """`foreach` in a few launches, or else None, and then nothing was done."""
    if type(first := operands[0]) is list and not share_a_gpu(first[:1]):
        return None  # So that the CPU's calls do not pay for the rest.
    tensors, numbers, places = slots = _Slots.of((*operands, *out))
    lengths = {len(x) for x in (*operands, *out) if type(x) is list}
    if len(lengths) != 1 or (count := lengths.pop()) < 2 or not share_a_gpu(tensors):
        return None
    storages, address = [x._storage for x in tensors], tensors[0].device._backend.address
    with layout_lock:
        arrays, is_foreign = [x.array for x in storages], any(x.exported for x in storages)
        if out and (is_foreign or len(set(storages)) < len(storages)) and _overlap(tensors):
            return None
        if is_foreign and any(x._storage.is_read_only for targets in out for x in targets):
            return None
        key = (
            primitive, *attrs.items(), *places, *[x._spec for x in tensors],
            *[x._offset for x in tensors], *[x.layout for x in storages],
            is_foreign and tuple(address(x) % _WIDEST_LOAD for x in arrays),
        )  # fmt: skip
        if len(_bound) >= _MOST_KEYS:
            _bound.clear()
        if (bound := _bound.get(key)) is _SEEN_ONCE:
            rows = [*map(slots.row, range(count))]
            bound = _bound[key] = _bind(primitive, attrs, [*tensors, *numbers], rows)
        if bound is None:
            _bound.setdefault(key, _SEEN_ONCE)
            return None
        words = arrays * 2
        words[::2], words[1::2] = arrays, bound.offsets
        made = bound.function(*words, *numbers)
    for targets in out:
        for x in targets:
            x._versions[0] += 1
            x._storage.writes += 1
    return out[0] if out else [*map(adopt, made, bound.results)]


def foreach(
    primitive: Primitive[Any], *operands: Any, out: Sequence[list[Tensor]] = (), **attrs: Any
) -> list[Tensor]:
    """The primitive's first result for each row. An operand that is no list serves every row.

    `out` has a list of targets for each result, and is needed if there are several.
    """
    if (results := at_once(primitive, *operands, out=out, **attrs)) is not None:
        return results
    count = len(next(x for x in operands if type(x) is list))
    rows = zip(*(x if type(x) is list else [x] * count for x in operands), strict=True)
    if not out:
        return [primitive(*row, **attrs) for row in rows]
    for row, targets in zip(rows, zip(*out, strict=True), strict=True):
        primitive(*row, out=targets if len(out) > 1 else targets[0], **attrs)
    return out[0]
