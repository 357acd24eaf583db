"""How a `DTensor` lies along one dimension of its mesh."""

from __future__ import annotations

from dataclasses import dataclass, field

from rillflow._core.checks import as_int, check_choice

__all__ = ["Partial", "Placement", "Replicate", "Shard"]


class Placement:
    """The base class of `Shard`, `Replicate` and `Partial`."""

    def is_shard(self, dim: int | None = None) -> bool:
        """Whether it is a `Shard`, of any dimension or of `dim`."""
        return isinstance(self, Shard) and dim in (None, self.dim)

    def is_replicate(self) -> bool:
        """Whether it is `Replicate`."""
        return isinstance(self, Replicate)

    def is_partial(self, reduce_op: str | None = None) -> bool:
        """Whether it is `Partial`, with any reduction or with `reduce_op`."""
        return isinstance(self, Partial) and reduce_op in (None, self.reduce_op)


@dataclass(frozen=True)
class Shard(Placement):
    """Each rank holds a slice along `dim`, cut as by `chunk`: 10 over 4 ranks is 3, 3, 3, 1."""

    dim: int

    def __post_init__(self) -> None:
        as_int("Shard: dim", self.dim)

    def __str__(self) -> str:
        return f"S({self.dim})"

    @staticmethod
    def local_shard_size_and_offset(
        curr_local_size: int, num_chunks: int, rank: int
    ) -> tuple[int, int]:
        """The length and the start of one rank's slice."""
        length = -(-curr_local_size // num_chunks)
        start = min(rank * length, curr_local_size)
        return min(length, curr_local_size - start), start


@dataclass(frozen=True)
class _StridedShard(Placement):
    """A `Shard` that cuts each of the `split_factor` slices that later mesh dimensions make."""

    dim: int
    split_factor: int = field(kw_only=True)

    def __repr__(self) -> str:
        return f"_StridedShard(dim={self.dim}, sf={self.split_factor})"

    def __str__(self) -> str:
        return f"_S({self.dim}, {self.split_factor})"


@dataclass(frozen=True)
class Replicate(Placement):
    """Each rank holds the whole value."""

    def __str__(self) -> str:
        return "R"


@dataclass(frozen=True)
class Partial(Placement):
    """Each rank holds a term of the whole shape, which `reduce_op` has yet to combine.

    A tensor stays partial only as a "sum". `DTensor.from_local` turns an "avg" into one, and
    reduces a "max", a "min" or a "product" at once.
    """

    reduce_op: str = "sum"

    def __post_init__(self) -> None:
        check_choice("Partial: reduce_op", self.reduce_op, ("sum", "avg", "max", "min", "product"))

    def __repr__(self) -> str:
        return f"Partial({self.reduce_op})"

    def __str__(self) -> str:
        return f"P({self.reduce_op})"
