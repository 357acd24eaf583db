"""Normal distributions over vectors."""

from __future__ import annotations

import math
from typing import Any

import rillflow as flow
from rillflow._core.annotations import Size, Tensor
from rillflow.distributions import constraints
from rillflow.distributions._base import Parametric, Sizes
from rillflow.distributions._location_scale import LOG_TAU
from rillflow.distributions._parameters import _standard_normal, lazy_property


def _identity(like: Tensor) -> Tensor:
    return flow.eye(like.shape[-1], dtype=like.dtype, device=like.device)


def _solved(lower: Tensor, columns: Tensor) -> Tensor:
    return flow.linalg.solve_triangular(lower, columns, upper=False)


def log_diagonal_sum(matrix: Tensor) -> Tensor:
    return matrix.diagonal(0, -2, -1).log().sum(-1)


class Gaussian(Parametric):
    """A subclass keeps its covariance in a factored form, which is not repeated over the batch.

    The covariance is `_factor @ _factor.mT`, plus `_diagonal` if there is one.
    """

    support = constraints.real_vector
    has_rsample = True
    loc: Tensor
    _factor: Tensor
    _diagonal: Tensor | None = None

    def _define_vectors(self, validate_args: bool | None, **parameters: Tensor) -> None:
        """The first parameter after `loc` sets the size of an event."""
        shapes = {}
        for name, x in parameters.items():
            self._check_rank(name, x, rank := self.arg_constraints[name].event_dim)
            shapes[name] = x.shape[:-rank], x.shape[-rank:]
        batch = self._reporting(flow.broadcast_shapes, *(outer for outer, _ in shapes.values()))
        size = [*shapes.values()][1][1][0]
        for name, (_, inner) in shapes.items():
            if inner[0] != size:
                raise self._refusal(f"{name} must be for vectors of {size}, got {inner[0]}")
            vars(self)[name] = parameters[name].expand(batch + inner)
        super().__init__(batch, (size,), validate_args)

    def _half_log_det(self) -> Tensor:
        raise NotImplementedError

    def _squared_lengths(self, columns: Tensor) -> Tensor:
        """The squared Mahalanobis length of each column of a matrix."""
        raise NotImplementedError

    def _precision_diagonal(self) -> Tensor:
        raise NotImplementedError

    def _squared_distance(self, value: Tensor) -> Tensor:
        """The squared Mahalanobis distance. Vectors that share a covariance are solved at once."""
        offsets = value - self.loc
        shared = offsets.ndim - max(self._factor.ndim - 1, getattr(self._diagonal, "ndim", 0))
        count = math.prod(offsets.shape[:shared])
        columns = offsets.reshape(count, *offsets.shape[shared:]).movedim(0, -1)
        return self._squared_lengths(columns).movedim(-1, 0).reshape(offsets.shape[:-1])

    def _matrices(self, matrix: Tensor) -> Tensor:
        return matrix.expand(self._batch_shape + self._event_shape * 2)

    def _noise(self, shape: Size) -> Tensor:
        return _standard_normal(shape, self.loc.dtype, self.loc.device)

    @property
    def mean(self) -> Tensor:
        return self.loc

    mode = mean

    @property
    def variance(self) -> Tensor:
        variances = self._factor.square().sum(-1)
        if self._diagonal is not None:
            variances = variances + self._diagonal
        return variances.expand(self.loc.shape)

    def rsample(self, sample_shape: Sizes = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        noise = self._noise(shape[:-1] + self._factor.shape[-1:])
        values = self.loc + (noise.unsqueeze(-2) @ self._factor.mT).squeeze(-2)
        if self._diagonal is None:
            return values
        return values + self._diagonal.sqrt() * self._noise(shape)

    def log_prob(self, value: Tensor) -> Tensor:
        distance = self._squared_distance(self._checked(value))
        return -0.5 * (distance + self._event_shape[0] * LOG_TAU) - self._half_log_det()

    def entropy(self) -> Tensor:
        entropies = self._half_log_det() + self._event_shape[0] * (1 + LOG_TAU) / 2
        return entropies.expand(self._batch_shape)


class MultivariateNormal(Gaussian):
    """A normal distribution, given its covariance, the inverse of that, or its Cholesky factor.

    >>> factor = flow.tensor([[2.0, 0.0], [1.0, 1.0]])
    >>> flow.distributions.MultivariateNormal(flow.zeros(2), scale_tril=factor).variance
    tensor([4., 2.])
    """

    arg_constraints = {
        "loc": constraints.real_vector,
        "covariance_matrix": constraints.positive_definite,
        "precision_matrix": constraints.positive_definite,
        "scale_tril": constraints.lower_cholesky,
    }

    def __init__(
        self,
        loc: Tensor,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        name, matrix = self._only_one(
            covariance_matrix=covariance_matrix,
            precision_matrix=precision_matrix,
            scale_tril=scale_tril,
        )
        self._check_rank("loc", loc, 1)
        self._check_rank(name, matrix, 2)
        if matrix.shape[-2] != matrix.shape[-1]:
            raise self._refusal(f"{name} must be square, got shape {tuple(matrix.shape)}")
        self._define_vectors(False, loc=loc, **{name: matrix})
        self._validate_args = Gaussian._validate_args if validate_args is None else validate_args
        if self._validate_args:  # As given: a check of the whole batch would repeat factorisations.
            for key, x in ("loc", loc), (name, matrix):
                self._require(key, x, self.arg_constraints[key])
        if covariance_matrix is not None:
            matrix = flow.linalg.cholesky(matrix)
        elif precision_matrix is not None:
            # Reversed, the factor is an upper triangle U with U @ U.mT the precision.
            upper = flow.linalg.cholesky(matrix.flip(-2, -1)).flip(-2, -1)
            matrix = _solved(upper.mT, _identity(upper))
        self._unbroadcasted_scale_tril = matrix

    @property
    def _factor(self) -> Tensor:  # type: ignore[override]
        return self._unbroadcasted_scale_tril  # Subclasses compute this one lazily.

    @lazy_property
    def scale_tril(self) -> Tensor:
        """The lower Cholesky factor of the covariance."""
        return self._matrices(self._factor)

    @lazy_property
    def covariance_matrix(self) -> Tensor:
        """The covariance."""
        return self._matrices(self._factor @ self._factor.mT)

    @lazy_property
    def precision_matrix(self) -> Tensor:
        """The inverse of the covariance."""
        inverse = _solved(self._factor, _identity(self._factor))
        return self._matrices(inverse.mT @ inverse)

    def _half_log_det(self) -> Tensor:
        return log_diagonal_sum(self._factor)

    def _squared_lengths(self, columns: Tensor) -> Tensor:
        return _solved(self._factor, columns).square().sum(-2)

    def _precision_diagonal(self) -> Tensor:
        return self._squared_lengths(_identity(self._factor))


class LowRankMultivariateNormal(Gaussian):
    """A normal distribution whose covariance is `cov_factor @ cov_factor.mT + diag(cov_diag)`.

    By Woodbury's identity, densities and divergences take time linear in the size of a vector.
    """

    arg_constraints: dict[str, Any] = {
        "loc": constraints.real_vector,
        "cov_factor": constraints.independent(constraints.real, 2),
        "cov_diag": constraints.independent(constraints.positive, 1),
    }
    cov_factor: Tensor
    cov_diag: Tensor
    _diagonal: Tensor

    def __init__(
        self, loc: Tensor, cov_factor: Tensor, cov_diag: Tensor, validate_args: bool | None = None
    ) -> None:
        self._define_vectors(validate_args, loc=loc, cov_factor=cov_factor, cov_diag=cov_diag)
        self._factor, self._diagonal = cov_factor, cov_diag
        scaled = cov_factor.mT / cov_diag.unsqueeze(-2)
        self._capacitance_tril = flow.linalg.cholesky(_identity(cov_factor) + scaled @ cov_factor)
        # The precision is diag(1 / cov_diag) less this matrix's product with itself.
        self._correction = _solved(self._capacitance_tril, scaled)

    def _covariance(self) -> Tensor:
        return self._factor @ self._factor.mT + self._diagonal.diag_embed()

    @lazy_property
    def scale_tril(self) -> Tensor:
        """The lower Cholesky factor of the covariance."""
        return self._matrices(flow.linalg.cholesky(self._covariance()))

    @lazy_property
    def covariance_matrix(self) -> Tensor:
        """The covariance."""
        return self._matrices(self._covariance())

    @lazy_property
    def precision_matrix(self) -> Tensor:
        """The inverse of the covariance."""
        correction = self._correction.mT @ self._correction
        return self._matrices((1 / self._diagonal).diag_embed() - correction)

    def _half_log_det(self) -> Tensor:
        return log_diagonal_sum(self._capacitance_tril) + self._diagonal.log().sum(-1) / 2

    def _squared_lengths(self, columns: Tensor) -> Tensor:
        plain = (columns.square() / self._diagonal.unsqueeze(-1)).sum(-2)
        return plain - (self._correction @ columns).square().sum(-2)

    def _precision_diagonal(self) -> Tensor:
        return 1 / self._diagonal - self._correction.square().sum(-2)
