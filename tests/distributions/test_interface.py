"""Refusals, import paths, and subclasses that programs define."""

import importlib
import subprocess
import sys

import pytest
import torch

import rillflow as flow
from tests.distributions.cases import Maker, assert_agree

D = flow.distributions


@pytest.mark.parametrize(
    ("message", "misuse"),
    [
        ("Normal: scale .* GreaterThan.*got -1", lambda m: m.Normal(0, m.constant([1, -1]))),
        ("Normal: loc must be in Real.*nan", lambda m: m.Normal(float("nan"), 1)),
        ("Normal: .*tensor or a number, not list", lambda m: m.Normal([0.0], 1)),
        ("Normal: .*broadcast", lambda m: m.Normal(m.real(2), m.positive(3))),
        ("must be a tensor, not 0.5", lambda m: m.Normal(0, 1).log_prob(0.5)),
        (r"got shape \(3,\)", lambda m: m.Normal(m.real(2), 1).log_prob(m.real(3))),
        ("sample_shape must be a sequence", lambda m: m.Normal(0, 1).sample(3)),
        ("sample_shape must not be negative", lambda m: m.Normal(0, 1).sample((-1,))),
        ("cannot expand", lambda m: m.Normal(m.real(2), 1).expand((1,))),
        ("^LogNormal: scale", lambda m: m.LogNormal(0, 0)),
        ("^HalfNormal: a value", lambda m: m.HalfNormal(1).log_prob(m.constant(-1))),
        ("Chi2: df", lambda m: m.Chi2(-1)),
        ("Uniform: low", lambda m: m.Uniform(1, 1)),
        ("exactly one of probs, logits; got 0", lambda m: m.Bernoulli()),
        ("exactly one of probs, logits; got 2", lambda m: m.Categorical(m.chance(2), m.real(2))),
        ("Boolean.*0.5", lambda m: m.Bernoulli(0.5).log_prob(m.constant(0.5))),
        ("does not define rsample", lambda m: m.Bernoulli(0.5).rsample()),
        ("Geometric: probs", lambda m: m.Geometric(0.0)),
        ("total_count", lambda m: m.Binomial(1.5, m.chance())),
        ("must not vary", lambda m: m.Binomial(m.constant([1, 2]), 0.5).entropy()),
        ("one integer", lambda m: m.Multinomial(m.constant(2), m.chance(2))),
        ("1 or more dimensions", lambda m: m.Categorical(m.chance())),
        ("Simplex", lambda m: m.Categorical(m.constant([2, -1]))),
        ("got 2", lambda m: m.Categorical(m.chance(2)).log_prob(m.constant(2))),
        (r"event shape \(3,\)", lambda m: m.Dirichlet(m.chance(3)).log_prob(m.constant([1]))),
        ("PositiveDefinite", lambda m: m.MultivariateNormal(m.real(3), -m.definite())),
        ("LowerCholesky", lambda m: m.MultivariateNormal(m.real(3), scale_tril=m.definite())),
        ("must be square", lambda m: m.MultivariateNormal(m.real(3), m.real(3, 2))),
        ("vectors of 3", lambda m: m.LowRankMultivariateNormal(m.real(2), m.real(3, 1), m.real(2))),
        ("from 0 to 1, got 2", lambda m: m.Independent(m.Normal(m.real(2), 1), 2)),
        ("must be a Categorical", lambda m: m.MixtureSameFamily(m.Normal(0, 1), m.Normal(0, 1))),
        (
            "end in the same size",
            lambda m: m.MixtureSameFamily(m.Categorical(m.chance(2)), m.Normal(m.real(3), 1)),
        ),
        ("must be a Transform", lambda m: m.TransformedDistribution(m.Normal(0, 1), [abs])),
        ("take 1 dim", lambda m: m.TransformedDistribution(m.Normal(0, 1), m.SoftmaxTransform())),
        ("cache_size", lambda m: m.ExpTransform(2)),
        ("equally many", lambda m: m.ReshapeTransform((2,), (3,))),
        ("no square matrix", lambda m: m.CorrCholeskyTransform()(m.real(2))),
        ("no transform", lambda m: m.biject_to(m.constraints.boolean)),
        ("for Normal and Poisson", lambda m: m.kl_divergence(m.Normal(0, 1), m.Poisson(1))),
        ("classes of distributions", lambda m: m.register_kl(1, m.Normal)),
    ],
)  # fmt: skip
def test_refusals(message, misuse):
    with pytest.raises((ValueError, TypeError, RuntimeError)) as theirs:
        misuse(Maker(torch))
    with pytest.raises(theirs.type, match=message):
        misuse(Maker(flow))


def test_validation_can_be_turned_off():
    assert D.Normal(0, -1, validate_args=False).expand((2,)).log_prob(0.5).isnan().all()
    D.Distribution.set_default_validate_args(False)
    try:
        assert D.LogNormal(0, -1).scale == -1
        with pytest.raises(ValueError, match="scale"):
            D.LogNormal(0, -1, validate_args=True)
    finally:
        D.Distribution.set_default_validate_args(True)


def test_classes_are_where_pytorch_has_them():
    for name in set(D.__all__) & set(torch.distributions.__all__) - {"biject_to", "transform_to"}:
        path = getattr(torch.distributions, name).__module__.replace("torch", "rillflow")
        assert getattr(importlib.import_module(path), name) is getattr(D, name)


@pytest.mark.slow
def test_the_paths_work_under_the_alias():
    program = """
import sys, rillflow, rillflow.mock_torch
assert "rillflow.distributions" not in sys.modules
rillflow.mock_torch.enable()
from torch.distributions.normal import Normal
from torch.distributions.utils import broadcast_all
import torch.distributions.kl
assert Normal is rillflow.distributions.Normal is torch.distributions.normal.Normal
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_derived_parameter_has_gradients_though_first_read_without():
    coin = D.Bernoulli(logits=flow.zeros(2, requires_grad=True))
    with flow.no_grad():
        coin.sample()
    assert coin.probs.requires_grad


def test_a_squashed_policy_with_its_own_transform():
    def compute(m):
        class Squash(m.Transform):
            domain, codomain = m.constraints.real, m.constraints.interval(-1, 1)
            bijective = True

            def _call(self, x):
                return x.tanh()

            def log_abs_det_jacobian(self, x, y):
                return -2 * x.cosh().log()

        class Policy(m.TransformedDistribution):
            def __init__(self, loc):
                self.loc = loc
                super().__init__(m.Normal(loc, 1.0), [Squash(cache_size=1)])

            def expand(self, batch_shape, _instance=None):
                return super().expand(batch_shape, self._get_checked_instance(Policy, _instance))

        policy = Policy(m.real(3)).expand((2, 3))
        return policy.log_prob(policy.transforms[0](m.real(3)))

    assert_agree(compute)


def test_an_exponential_family_of_ones_own():
    def family(m):
        class Waiting(m.ExponentialFamily):
            arg_constraints = {"rate": m.constraints.positive}  # noqa: RUF012
            _mean_carrier_measure = 0
            _natural_params = property(lambda self: (-self.rate,))

            def __init__(self, rate):
                self.rate = rate
                super().__init__(rate.shape)

            def _log_normalizer(self, x):
                return -(-x).log()

        return Waiting

    ours, maker = family(D), Maker(flow)
    a, b = maker.positive(3), maker.positive(3)
    results = [(cls(a).entropy(), D.kl_divergence(cls(a), cls(b))) for cls in (ours, D.Exponential)]
    for got, expected in zip(*results, strict=True):
        assert flow.allclose(got, expected)
        assert flow.allclose(*(flow.autograd.grad(x.sum(), a)[0] for x in (got, expected)))
    with pytest.raises(ValueError, match="Waiting: rate"):
        ours(-a)


def test_a_normals_subclass_may_report_other_shapes_and_factor_lazily():
    class Tasks(D.MultivariateNormal):
        event_shape = flow.Size([2, 2])
        _unbroadcasted_scale_tril = property(lambda self: 2 * flow.eye(4))

        def __init__(self):
            self.loc = flow.zeros(4)
            super(D.MultivariateNormal, self).__init__((), (4,), validate_args=False)

    plain, x = D.MultivariateNormal(flow.zeros(4), 4 * flow.eye(4)), flow.arange(4.0)
    assert flow.equal(Tasks().covariance_matrix, plain.covariance_matrix)
    assert Tasks().log_prob(x) == plain.log_prob(x) and Tasks().entropy() == plain.entropy()


def test_a_divergence_may_name_a_base_that_is_no_distribution():
    mixin = type("Mixin", (), {})
    mixed = type("Mixed", (D.Poisson, mixin), {})
    D.register_kl(D.Normal, mixin)(lambda p, q: "mixed")
    assert D.kl_divergence(D.Normal(0, 1), mixed(1.0)) == "mixed"


def test_an_expand_that_was_written_for_another_constructor_is_refused():
    assert type(D.Normal(0, 1)._get_checked_instance(D.Normal)) is D.Normal
    with pytest.raises(NotImplementedError, match="another constructor than Gamma"):
        D.Chi2(1.0)._get_checked_instance(D.Gamma)


def test_the_most_specific_divergence_wins():
    class Special(D.Normal):
        pass

    p, q = Special(0, 1), D.Normal(0, 1)
    assert D.kl_divergence(p, q) == 0
    D.register_kl(Special, D.Distribution)(lambda p, q: "special")
    assert D.kl_divergence(p, q) == "special" and D.kl_divergence(q, p) == 0
