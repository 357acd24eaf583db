"""Batching rules: how to fold a batch into one call of a primitive.

A rule takes an `Examples` and gives a `Fold`, or None to leave the call to the next of these:

1. the record's `batch`;
2. `broadcasting` for a pointwise primitive, and `leading` for one with a `dim` or `dims`;
3. `by_labels`, from the signatures for sharding;
4. the record's `decompose`;
5. a loop.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from rillflow._core.sbp import Signature, Split, Unsplit
from rillflow._core.spec import Shape, Spec


class Place(NamedTuple):
    """Where the batch goes in a tensor whose examples are seen with `shape`."""

    shape: Shape
    dim: int = 0
    merges: bool = False
    """Whether it becomes the outer part of that dimension, and not a new one before it."""

    def apart(self, size: int) -> Shape:
        return (*self.shape[: self.dim], size, *self.shape[self.dim :])

    def folded(self, size: int) -> Shape:
        if not self.merges:
            return self.apart(size)
        return (*self.shape[: self.dim], size * self.shape[self.dim], *self.shape[self.dim + 1 :])


class Fold(NamedTuple):
    """One call for all examples. An operand that has a place is repeated if it is not batched."""

    operands: Sequence[Place | None]
    results: Sequence[Place]
    attrs: dict[str, Any]
    function: Callable[..., Any] | None = None
    """What to call in the primitive's place."""


class Examples(NamedTuple):
    """A call under `vmap`, with the specs of one example."""

    size: int
    operands: Sequence[Any]
    batched: Sequence[bool]
    results: Sequence[Spec]
    attrs: dict[str, Any]

    def fold(
        self,
        operands: Sequence[Place | None],
        results: Sequence[Place] | None = None,
        function: Callable[..., Any] | None = None,
        **attrs: Any,
    ) -> Fold:
        """By default the results have the batch in front. `attrs` are those that change."""
        results = results or [Place(x.shape) for x in self.results]
        return Fold(operands, results, self.attrs | attrs, function)


BatchRule: TypeAlias = Callable[[Examples], Fold | None]


def aligned(x: Spec, rank: int, dim: int = 0) -> Place:
    """The place in an operand that is broadcast to some rank."""
    return Place((1,) * (rank - x.ndim) + x.shape, dim)


def shifted(dims: Shape) -> Shape:
    return tuple(dim + 1 for dim in dims)


def _behind_the_batch(call: Examples) -> dict[str, Any]:
    changes: dict[str, Callable[[Any], Any]] = {
        "dim": lambda dim: dim + 1,
        "dims": shifted,
        "order": lambda order: None if order is None else (0, *shifted(order)),
        "shape": lambda shape: (call.size, *shape),
    }
    return {name: changes[name](x) for name, x in call.attrs.items() if name in changes}


def leading(call: Examples, **attrs: Any) -> Fold:
    """For a primitive whose tensors may all have one more dimension in front."""
    places = [Place(x.shape) if x and not x.is_number else None for x in call.operands]
    return call.fold(places, **_behind_the_batch(call) | attrs)


def leading_in_first(call: Examples) -> Fold | None:
    """For a primitive whose first operand may have any leading dimensions."""
    if any(call.batched[1:]):
        return None
    return call.fold([Place(call.operands[0].shape), *[None] * (len(call.operands) - 1)])


def broadcasting(call: Examples, **attrs: Any) -> Fold:
    """For a primitive that broadcasts its operands."""
    rank, pairs = call.results[0].ndim, zip(call.operands, call.batched, strict=True)
    places = [aligned(x, rank) if is_batched else None for x, is_batched in pairs]
    return call.fold(places, **attrs)


def merged(
    call: Examples, operands: Sequence[int | None], results: Sequence[int], **attrs: Any
) -> Fold:
    """Merge the batch into these dimensions of the operands and the results."""
    places = [
        None if dim is None or x is None else Place(x.shape, dim, merges=True)
        for x, dim in zip(call.operands, operands, strict=True)
    ]
    outputs = [Place(x.shape, dim, True) for x, dim in zip(call.results, results, strict=True)]
    return call.fold(places, outputs, **attrs)


def by_labels(call: Examples, signatures: Sequence[Signature]) -> Fold | None:
    """Examples are shards of a larger call, if some signature splits all that is batched."""

    def suits(signature: Signature) -> bool:
        needed = [x for x, wanted in zip(signature.operands, call.batched, strict=True) if wanted]
        is_split = all(isinstance(x, Split) for x in (*needed, *signature.results))
        return is_split and Unsplit.PARTIAL_SUM not in signature.operands

    def copied(signature: Signature) -> int:
        """The elements that are repeated or moved."""
        specs = *call.operands, *call.results
        batched = *call.batched, *[True] * len(call.results)
        triples = zip(specs, (*signature.operands, *signature.results), batched, strict=True)
        return sum(
            x.numel for x, at, own in triples if x and isinstance(at, Split) and (at.dim or not own)
        )

    if (best := min(filter(suits, signatures), key=copied, default=None)) is None:
        return None
    dims: Any = [getattr(x, "dim", None) for x in (*best.operands, *best.results)]
    return merged(call, dims[: len(call.operands)], dims[len(call.operands) :])
