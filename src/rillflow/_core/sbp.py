"""How a primitive's operands and results may be sharded over the ranks of one mesh axis.

A signature holds if running the primitive on each rank's shards gives shards of the right
result. Two attributes become local there: `shape`, the result's shape, and `first`, the position
of its first element in row-major order. All-broadcast always holds, and is never listed.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Self, TypeAlias

from rillflow._core.dialect import qualified
from rillflow._core.spec import Shape


class Sbp:
    """How a tensor lies across the ranks of one mesh axis: split, broadcast or a partial sum."""

    __module__, __qualname__ = "rillflow.sbp", "sbp"

    def __call__(self) -> Self:
        return self


@dataclass(frozen=True, repr=False)
class Split(Sbp):
    """Each rank holds a slice along one dimension."""

    dim: int

    def __repr__(self) -> str:
        return qualified(f"sbp.split(dim={self.dim})")

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild_sbp, (self.dim,)


class Unsplit(Sbp, Enum):
    """Each rank holds the global shape: the value itself, or one term of it."""

    BROADCAST = "broadcast"
    PARTIAL_SUM = "partial_sum"

    def __repr__(self) -> str:
        return qualified(f"sbp.{self.value}")

    __str__ = __repr__

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _rebuild_sbp, (self.value,)


def _rebuild_sbp(key: int | str) -> Sbp:
    """Stored pickles name this function, so its signature is fixed."""
    return Split(key) if isinstance(key, int) else Unsplit(key)


_rebuild_sbp.__module__ = "rillflow.sbp"

Labels: TypeAlias = Sequence[Hashable | None]


@dataclass(frozen=True)
class Signature:
    operands: tuple[Sbp, ...]
    results: tuple[Sbp, ...]
    divides: int = 0
    """The signature holds only if the number of ranks divides this."""


def signatures(
    operands: Sequence[Labels], *results: Labels, linear: Iterable[Sequence[int]] = ()
) -> list[Signature]:
    """Derive signatures from labelled dimensions, as in einsum.

    Dimensions with one label are split together, and a result that lacks the label is a partial
    sum. A dimension labelled None cannot be split. `linear` lists the sets of operands in which
    the primitive is jointly linear, so that their partial sums pass through.
    """

    def sbps(tensors: Sequence[Labels], label: Hashable, otherwise: Unsplit) -> tuple[Sbp, ...]:
        return tuple(Split(x.index(label)) if label in x else otherwise for x in tensors)

    labels = dict.fromkeys(label for x in (*operands, *results) for label in x if label is not None)
    splits = [
        Signature(
            sbps(operands, label, Unsplit.BROADCAST), sbps(results, label, Unsplit.PARTIAL_SUM)
        )
        for label in labels
    ]
    sums = [
        Signature(
            tuple(
                Unsplit.PARTIAL_SUM if i in group else Unsplit.BROADCAST
                for i in range(len(operands))
            ),
            (Unsplit.PARTIAL_SUM,) * len(results),
        )
        for group in linear
    ]
    return splits + sums


def labels(ndim: int, without: Iterable[int] = ()) -> list[int | None]:
    """Label each dimension by its position, but for those that cannot be split."""
    unsplit = set(without)
    return [None if dim in unsplit else dim for dim in range(ndim)]


def broadcast_labels(shape: Shape, result: Shape) -> list[int | None]:
    """Label an operand's dimensions by the result's that they line up with."""
    dims = enumerate(shape, len(result) - len(shape))
    return [dim if size == result[dim] else None for dim, size in dims]
