"""Distributions over matrices of covariances and of correlations."""

from __future__ import annotations

import math
from typing import Any

import rillflow as flow
from rillflow._core.annotations import Operand, Tensor
from rillflow._core.checks import as_int
from rillflow.distributions import constraints
from rillflow.distributions._base import ExponentialFamily, Parametric, Sizes
from rillflow.distributions._gamma import Beta, Chi2, log_beta
from rillflow.distributions._gaussian import MultivariateNormal, log_diagonal_sum
from rillflow.distributions._parameters import _standard_normal, broadcast_all, tril_matrix_to_vec
from rillflow.distributions.transforms import CorrCholeskyTransform


def _of_normal(name: str) -> Any:
    return property(lambda self: getattr(self._normal, name), doc="That of the normal vectors.")


def _half_steps(count: int, like: Tensor) -> Tensor:
    return flow.arange(count, dtype=like.dtype, device=like.device) / 2


class Wishart(Parametric, ExponentialFamily):
    """The sum of the outer products of `df` normal vectors, whose covariance is given."""

    support = constraints.positive_definite
    has_rsample = True
    covariance_matrix, precision_matrix, scale_tril = map(
        _of_normal, ["covariance_matrix", "precision_matrix", "scale_tril"]
    )

    def __init__(
        self,
        df: Operand,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        forms = covariance_matrix, precision_matrix, scale_tril
        matrix = next((x for x in forms if isinstance(x, Tensor)), flow.zeros(1))
        origin = matrix.new_zeros(matrix.shape[-1:])
        normal = self._reporting(MultivariateNormal, origin, *forms, validate_args)
        _, self.df = self._reporting(broadcast_all, matrix.new_zeros(normal.batch_shape), df)
        self._normal, self._size = normal.expand(self.df.shape), len(origin)
        super().__init__(self.df.shape, (self._size, self._size), validate_args=False)
        self._validate_args = normal._validate_args
        if self._validate_args:
            self._require("df", self.df, self.arg_constraints["df"])

    @property
    def arg_constraints(self) -> dict[str, Any]:
        matrices = dict(MultivariateNormal.arg_constraints)
        del matrices["loc"]
        return matrices | {"df": constraints.greater_than(self._size - 1)}

    @property
    def mean(self) -> Tensor:
        return self.df[..., None, None] * self.covariance_matrix

    @property
    def mode(self) -> Tensor:
        excess = self.df[..., None, None] - self._size - 1
        return excess.masked_fill(excess <= 0, math.nan) * self.covariance_matrix

    @property
    def variance(self) -> Tensor:
        diagonal = self._normal.variance
        products = diagonal.unsqueeze(-1) * diagonal.unsqueeze(-2)
        return self.df[..., None, None] * (self.covariance_matrix.square() + products)

    def _halves(self) -> Tensor:
        """Half the degrees of freedom that are left for each row of a Cholesky factor."""
        return self.df.unsqueeze(-1) / 2 - _half_steps(self._size, self.df)

    def rsample(self, sample_shape: Sizes = ()) -> Tensor:
        """By Bartlett's decomposition. With `df` near its least, a draw may round to singular."""
        shape = self._extended_shape(sample_shape)
        squares = Chi2(2 * self._halves(), validate_args=False).rsample(sample_shape)
        below = _standard_normal(shape, squares.dtype, squares.device).tril(-1)
        factor = self._normal._factor @ (below + squares.sqrt().diag_embed())
        return factor @ factor.mT

    _bartlett_sampling = rsample  # peft calls it by PyTorch's private name.

    def _log_area(self) -> Tensor:
        half_log_det = self._normal._half_log_det() + self._size * math.log(2) / 2
        return self.df * half_log_det + (self.df / 2).mvlgamma(self._size)

    def log_prob(self, value: Tensor) -> Tensor:
        factor = flow.linalg.cholesky(self._checked(value))
        trace = self._normal._squared_lengths(factor).sum(-1)
        return (self.df - self._size - 1) * log_diagonal_sum(factor) - trace / 2 - self._log_area()

    def _mean_log_det(self) -> Tensor:
        return (self._halves().digamma() + math.log(2)).sum(-1) + 2 * self._normal._half_log_det()

    def entropy(self) -> Tensor:
        exponent = self.df - self._size - 1
        return self._log_area() + (self.df * self._size - exponent * self._mean_log_det()) / 2


class LKJCholesky(Parametric):
    """Cholesky factors of matrices of correlations M, weighted by `det(M) ** (concentration - 1)`.

    The partial correlations are independent beta variables (Lewandowski et al., 2009).
    """

    arg_constraints = {"concentration": constraints.positive}
    support = constraints.corr_cholesky

    def __init__(
        self, dim: int, concentration: Operand = 1.0, validate_args: bool | None = None
    ) -> None:
        if (dim := as_int("LKJCholesky: dim", dim)) < 2:
            raise self._refusal(f"dim must be 2 or more, got {dim}")
        self.dim, (self.concentration,) = dim, self._reporting(broadcast_all, concentration)
        super().__init__(self.concentration.shape, (dim, dim), validate_args)

    def _partial_concentrations(self) -> Tensor:
        """A concentration for each element below the diagonal; each column's is 0.5 lower."""
        steps = self.dim / 2 - 1 - _half_steps(self.dim, self.concentration)
        return self.concentration.unsqueeze(-1) + tril_matrix_to_vec(steps.expand(self.dim, -1), -1)

    def sample(self, sample_shape: Sizes = ()) -> Tensor:
        shapes = self._partial_concentrations().detach()
        draws = Beta(shapes, shapes, validate_args=False).sample(sample_shape)
        return CorrCholeskyTransform()(draws.logit() / 2)

    def log_prob(self, value: Tensor) -> Tensor:
        logs = self._checked(value).diagonal(0, -2, -1)[..., 1:].log()
        halves = (
            self.concentration.unsqueeze(-1) + self.dim / 2 - 2 - _half_steps(self.dim - 1, logs)
        )
        shapes = self._partial_concentrations()
        return (2 * halves * logs).sum(-1) - log_beta(shapes, shapes.new_tensor(0.5)).sum(-1)
