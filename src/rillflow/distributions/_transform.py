"""The base of the transforms, and those that are made of others."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Self

import rillflow as flow
from rillflow._core.annotations import Size, Tensor
from rillflow._core.checks import check_choice, describe
from rillflow.distributions import constraints
from rillflow.distributions._parameters import _sum_rightmost


def widened(constraint: constraints.Constraint, dims: int) -> constraints.Constraint:
    """The constraint on events that have up to `dims` more dimensions."""
    return constraints.independent(constraint, dims) if dims > 0 else constraint


def _same(a: object, b: object) -> bool:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return a is b or bool((a == b).all())  # type: ignore[attr-defined]
    return a == b


class Transform:
    """A function from `domain` to `codomain`, with its inverse and its change of volume.

    A subclass defines `_call`, `_inverse` and, if it is `bijective`, `log_abs_det_jacobian`. With
    `cache_size=1`, the last pair of tensors is kept, so undoing the last call is exact and free.
    """

    bijective: Any = False
    domain: Any
    codomain: Any
    _settings: ClassVar[tuple[str, ...] | None] = None
    """The attributes that make two transforms of a class equal. If None, no two are."""

    def __init__(self, cache_size: int = 0) -> None:
        self._reset_cache(cache_size)
        super().__init__()

    def _reset_cache(self, size: int) -> None:
        check_choice(f"{type(self).__name__}: cache_size", size, (0, 1))
        self._cache_size = size
        self._cached_x_y: tuple[Any, Any] = None, None

    @property
    def event_dim(self) -> int:
        """The number of dimensions that the transform acts on together."""
        if self.domain.event_dim != self.codomain.event_dim:
            raise ValueError(f"{self} changes event_dim; ask its domain or its codomain")
        return self.domain.event_dim

    @property
    def inv(self) -> Transform:
        """The inverse transform, which shares this one's cache."""
        return _InverseTransform(self)

    @property
    def sign(self) -> Any:
        """1 for an increasing function of numbers, and -1 for a decreasing one."""
        raise NotImplementedError(f"{type(self).__name__} does not define sign")

    def with_cache(self, cache_size: int = 1) -> Self:
        """This transform, with a cache of another size."""
        if cache_size == self._cache_size:
            return self
        other = copy.copy(self)
        other._reset_cache(cache_size)
        return other

    def __call__(self, x: Tensor) -> Tensor:
        if not self._cache_size:
            return self._call(x)
        if (pair := self._cached_x_y)[0] is not x:
            pair = self._cached_x_y = x, self._call(x)
        return pair[1]

    def _inv_call(self, y: Tensor) -> Tensor:
        if not self._cache_size:
            return self._inverse(y)
        if (pair := self._cached_x_y)[1] is not y:
            pair = self._cached_x_y = self._inverse(y), y
        return pair[0]

    def _call(self, x: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} does not define _call")

    def _inverse(self, y: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} does not define _inverse")

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        """For each event, the logarithm of the factor by which volumes grow on the way to `y`."""
        raise NotImplementedError(f"{type(self).__name__} does not define log_abs_det_jacobian")

    def forward_shape(self, shape: Sequence[int]) -> Size:
        """The shape of the result, for an argument of this shape."""
        return Size(shape)

    def inverse_shape(self, shape: Sequence[int]) -> Size:
        """The shape of the argument, for a result of this shape."""
        return Size(shape)

    def __eq__(self, other: object) -> bool:
        if self._settings is None or type(other) is not type(self):
            return self is other
        return all(_same(getattr(self, name), getattr(other, name)) for name in self._settings)

    def __hash__(self) -> int:
        return id(self) if self._settings is None else hash(type(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class _InverseTransform(Transform):
    _settings = ("inv",)

    def __init__(self, transform: Transform) -> None:
        super().__init__()
        self._inv = transform

    inv = property(lambda self: self._inv)
    domain = property(lambda self: self._inv.codomain)
    codomain = property(lambda self: self._inv.domain)
    bijective = property(lambda self: self._inv.bijective)
    sign = property(lambda self: self._inv.sign)

    def with_cache(self, cache_size: int = 1) -> Any:
        return self._inv.with_cache(cache_size).inv

    def _call(self, x: Tensor) -> Tensor:
        return self._inv._inv_call(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self._inv(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -self._inv.log_abs_det_jacobian(y, x)

    def forward_shape(self, shape: Sequence[int]) -> Size:
        return self._inv.inverse_shape(shape)

    def inverse_shape(self, shape: Sequence[int]) -> Size:
        return self._inv.forward_shape(shape)

    def __repr__(self) -> str:
        return f"{self._inv}.inv"


class _Composite(Transform):
    """A transform that is made of others. It leaves the caching to them."""

    def __init__(self, parts: Iterable[Transform], cache_size: int) -> None:
        super().__init__()
        self.parts = list(parts)
        for part in self.parts:
            if not isinstance(part, Transform):
                raise TypeError(f"{type(self).__name__}: expected transforms, got {describe(part)}")
        check_choice(f"{type(self).__name__}: cache_size", cache_size, (0, 1))
        if cache_size:
            self.parts = [part.with_cache(cache_size) for part in self.parts]

    bijective = property(lambda self: all(part.bijective for part in self.parts))

    def with_cache(self, cache_size: int = 1) -> Self:
        other = copy.copy(self)
        other.parts = [part.with_cache(cache_size) for part in self.parts]
        return other


class ComposeTransform(_Composite):
    """Applies its `parts` in turn.

    >>> D = flow.distributions
    >>> D.ComposeTransform([D.ExpTransform(), D.AffineTransform(1, 2)])(flow.zeros(1))
    tensor([3.])
    """

    _settings = ("parts",)

    def __init__(self, parts: Iterable[Transform], cache_size: int = 0) -> None:
        super().__init__(parts, cache_size)

    @property
    def domain(self) -> constraints.Constraint:
        """The values that the first part takes."""
        rank = 0  # Of the smallest events that all the later parts can take.
        for part in reversed(self.parts):
            rank = part.domain.event_dim + max(rank - part.codomain.event_dim, 0)
        first = self.parts[0].domain if self.parts else constraints.real
        return widened(first, rank - first.event_dim)

    codomain = property(lambda self: self.inv.domain, doc="The values that the last part gives.")
    sign = property(lambda self: math.prod(part.sign for part in self.parts))
    inv = property(lambda self: ComposeTransform(part.inv for part in reversed(self.parts)))

    def _call(self, x: Tensor) -> Tensor:
        for part in self.parts:
            x = part(x)
        return x

    def _inverse(self, y: Tensor) -> Tensor:
        return self.inv(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        rank, terms = self.domain.event_dim, []
        for i, part in enumerate(self.parts, 1):
            step, spare = y if i == len(self.parts) else part(x), rank - part.domain.event_dim
            terms.append(_sum_rightmost(part.log_abs_det_jacobian(x, step), spare))
            x, rank = step, spare + part.codomain.event_dim
        return sum(terms[1:], terms[0]) if terms else flow.zeros_like(x)

    def forward_shape(self, shape: Sequence[int]) -> Size:
        for part in self.parts:
            shape = part.forward_shape(shape)
        return Size(shape)

    def inverse_shape(self, shape: Sequence[int]) -> Size:
        return self.inv.forward_shape(shape)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.parts})"


class IndependentTransform(_Composite):
    """Another transform, for events of more dimensions. Volumes are those of whole events."""

    _settings = ("parts", "reinterpreted_batch_ndims")

    def __init__(
        self, base_transform: Transform, reinterpreted_batch_ndims: int, cache_size: int = 0
    ) -> None:
        super().__init__([base_transform], cache_size)
        self.reinterpreted_batch_ndims = dims = reinterpreted_batch_ndims
        self.domain = constraints.independent(base_transform.domain, dims)
        self.codomain = constraints.independent(base_transform.codomain, dims)

    base_transform = property(lambda self: self.parts[0], doc="The transform that it wraps.")
    sign = property(lambda self: self.base_transform.sign)

    def _call(self, x: Tensor) -> Tensor:
        self.domain._check_rank(x)
        return self.base_transform(x)

    def _inverse(self, y: Tensor) -> Tensor:
        self.codomain._check_rank(y)
        return self.base_transform.inv(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        terms = self.base_transform.log_abs_det_jacobian(x, y)
        return _sum_rightmost(terms, self.reinterpreted_batch_ndims)

    def forward_shape(self, shape: Sequence[int]) -> Size:
        return self.base_transform.forward_shape(shape)

    def inverse_shape(self, shape: Sequence[int]) -> Size:
        return self.base_transform.inverse_shape(shape)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base_transform}, {self.reinterpreted_batch_ndims})"


class _Piecewise(_Composite):
    dim: int
    transforms = property(lambda self: self.parts, doc="The transform of each piece.")

    def _split(self, x: Tensor) -> Sequence[Tensor]:
        raise NotImplementedError

    def _join(self, pieces: Sequence[Tensor]) -> Tensor:
        raise NotImplementedError

    def _call(self, x: Tensor) -> Tensor:
        return self._join([f(piece) for f, piece in zip(self.parts, self._split(x), strict=True)])

    def _inverse(self, y: Tensor) -> Tensor:
        pairs = zip(self.parts, self._split(y), strict=True)
        return self._join([part.inv(piece) for part, piece in pairs])

    def _terms(self, x: Tensor, y: Tensor) -> list[Tensor]:
        triples = zip(self.parts, self._split(x), self._split(y), strict=True)
        return [part.log_abs_det_jacobian(a, b) for part, a, b in triples]


class CatTransform(_Piecewise):
    """A transform for each consecutive stretch, of the given `lengths`, along a dimension."""

    _settings = ("parts", "dim", "lengths")

    def __init__(
        self,
        tseq: Iterable[Transform],
        dim: int = 0,
        lengths: Iterable[int] | None = None,
        cache_size: int = 0,
    ) -> None:
        super().__init__(tseq, cache_size)
        self.domain = constraints.cat((part.domain for part in self.parts), dim, lengths)
        self.dim, self.lengths, self.length = dim, self.domain.lengths, sum(self.domain.lengths)
        self.codomain = constraints.cat((part.codomain for part in self.parts), dim, self.lengths)

    def _split(self, x: Tensor) -> Sequence[Tensor]:
        return x.split(self.lengths, self.dim)

    def _join(self, pieces: Sequence[Tensor]) -> Tensor:
        return flow.cat(pieces, self.dim)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        pairs = zip(self.parts, self._terms(x, y), strict=True)
        terms = [_sum_rightmost(term, self.event_dim - part.event_dim) for part, term in pairs]
        dim = self.dim % x.ndim
        return flow.cat(terms, dim) if dim < x.ndim - self.event_dim else sum(terms[1:], terms[0])


class StackTransform(_Piecewise):
    """A transform for each position along a dimension."""

    _settings = ("parts", "dim")

    def __init__(self, tseq: Iterable[Transform], dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(tseq, cache_size)
        self.dim = dim
        self.domain = constraints.stack((part.domain for part in self.parts), dim)
        self.codomain = constraints.stack((part.codomain for part in self.parts), dim)

    def _split(self, x: Tensor) -> Sequence[Tensor]:
        if len(pieces := x.unbind(self.dim)) != len(self.parts):
            raise ValueError(
                f"StackTransform: dimension {self.dim} must have size {len(self.parts)}, "
                f"got shape {tuple(x.shape)}"
            )
        return pieces

    def _join(self, pieces: Sequence[Tensor]) -> Tensor:
        return flow.stack(pieces, self.dim)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self._join(self._terms(x, y))
