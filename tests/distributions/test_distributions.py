"""Every distribution of the table, against PyTorch."""

import contextlib
import copy
import functools
import itertools
import pickle

import numpy as np
import pytest
import torch
from scipy import stats

import rillflow as flow
from tests.distributions.cases import CASES, Maker, array, assert_agree

D = flow.distributions

pytestmark = pytest.mark.filterwarnings("ignore:Singular sample")  # From PyTorch's Wishart.

STATISTICS = ["mean", "mode", "variance", "stddev", "entropy", "perplexity", "enumerate_support"]
DERIVED = ["probs", "logits", "scale_tril", "covariance_matrix", "precision_matrix"]


def only(wanted):
    names = list(filter(wanted, CASES))
    return pytest.mark.parametrize("build", [CASES[name] for name in names], ids=names)


@pytest.fixture(params=CASES)
def build(request):
    return CASES[request.param]


def read(distribution, name):
    value = getattr(distribution, name)
    return value() if callable(value) else value


@functools.cache
def built_by_pytorch(name):
    return CASES[name](Maker(torch))


def draws_of_pytorch(build, *shape):
    return array(build(Maker(torch)).sample(shape))


def test_the_table_has_every_distribution():
    classes = [x for x in vars(D).values() if isinstance(x, type) and issubclass(x, D.Distribution)]
    built = {type(build(Maker(flow))) for build in CASES.values()}
    assert set(classes) - built == {D.Distribution, D.ExponentialFamily, D.VonMises}


def test_shapes_and_flags(build):
    def facts(d):
        flags = d.has_rsample, d.has_enumerate_support, d.support.is_discrete, d.support.event_dim
        draws = [array(d.sample(shape)) for shape in [(), (2, 1)]]
        shapes = d.batch_shape, d.event_shape, *(x.shape for x in draws)
        return flags, list(map(tuple, shapes)), draws[0].dtype, list(d.arg_constraints)

    assert facts(build(Maker(flow))) == facts(build(Maker(torch)))


def test_statistics_and_parameters(build):
    theirs = build(Maker(torch))
    parameters = [name for name in (*theirs.arg_constraints, *DERIVED) if name in dir(theirs)]
    for name in STATISTICS + parameters:
        if (type(theirs).__name__, name) != ("Kumaraswamy", "mode"):  # PyTorch's is not the peak.
            assert_agree(lambda m, name=name: read(build(m), name))


def test_kumaraswamy_mode_is_the_peak():
    peak = (d := D.Kumaraswamy(2.0, 3.0)).mode.requires_grad_()
    assert flow.autograd.grad(d.log_prob(peak), peak)[0].abs() < 1e-5


def has(method):
    """Chooses the cases for which PyTorch implements a function of values."""

    def is_implemented(name):
        d = built_by_pytorch(name)
        try:
            getattr(d, method)(d.sample())
        except NotImplementedError:
            return False
        return True

    return is_implemented


@pytest.mark.parametrize(
    ("name", "method"), [(x, m) for m in ("log_prob", "cdf") for x in filter(has(m), CASES)]
)
def test_functions_of_values(name, method):
    build = CASES[name]
    values = draws_of_pytorch(build, 4)

    def compute(m):
        d, x = build(m), m.framework.tensor(values)
        if not d.support.is_discrete:
            m.leaves.append(x.requires_grad_())
        return getattr(d, method)(x)

    assert_agree(compute)


@only(has("icdf"))
def test_icdf(build):
    assert_agree(lambda m: (d := build(m)).icdf(m.chance(4, *d.batch_shape, *d.event_shape)))


@only(lambda name: not built_by_pytorch(name).event_shape)
def test_without_validation_a_number_serves_as_a_value(build, monkeypatch):
    monkeypatch.setattr(D.Distribution, "_validate_args", False)
    d = build(Maker(flow))
    for method in d.log_prob, d.cdf, d.icdf:
        with contextlib.suppress(NotImplementedError):
            expected = method(flow.tensor(1.0, dtype=flow.float64))
            np.testing.assert_allclose(array(method(1.0)), array(expected), 1e-6)


def test_gamma_cdf():
    assert_agree(lambda m: m.Gamma(m.constant([0.5, 4.0]), m.positive(2)).cdf(m.positive(3, 1)))


def test_expand(build):
    d = build(Maker(flow))
    shape, value = (2, *d.batch_shape), build(Maker(flow)).sample()
    for _ in range(2):  # Before and after `d` has derived its lazy parameters.
        wide = d.expand(shape)
        assert type(wide) is type(d) and wide.batch_shape == shape
        draws = wide.sample((30,))
        assert draws.shape == (30, *shape, *d.event_shape)
        assert not flow.equal(draws[:, 0], draws[:, 1])
        assert wide.log_prob(value).shape == shape
        np.testing.assert_allclose(array(wide.log_prob(value)[1]), array(d.log_prob(value)))
    for name in "mean", "variance":
        assert_agree(lambda m, name=name: read(build(m).expand(shape), name))


@only(lambda name: name != "LKJCholesky")  # PyTorch's draws do not follow its own density.
def test_samples_follow_pytorchs(build):
    """Along each element of an event, and along their sum, which shows correlations."""
    ours, theirs = array(build(Maker(flow)).sample((3000,))), draws_of_pytorch(build, 3000)
    ours, theirs = (np.c_[y := x.reshape(3000, -1), y.sum(1).round(9)] for x in (ours, theirs))
    assert stats.ks_2samp(ours, theirs, method="asymp").pvalue.min() > 1e-4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_samples_keep_their_dtype_and_support(build, dtype):
    factored = D.MixtureSameFamily | D.MultivariateNormal | D.LowRankMultivariateNormal | D.Wishart
    if isinstance(build(Maker(flow)), factored):
        dtype = "float32"  # No factorisation takes half precision.
    d = build(Maker(flow, dtype=dtype))
    draws = d.sample((200,))
    assert draws.dtype in (getattr(flow, dtype), flow.int64) and not draws.requires_grad
    assert d.support.check(draws).all()
    assert d.sample((0,)).shape == (0, *d.batch_shape, *d.event_shape)


@only(lambda name: built_by_pytorch(name).has_rsample and name != "OneHot straight")
def test_rsample_is_differentiable_with_its_noise_held(build):
    def total(step):
        maker, make = Maker(flow), Maker.constant
        maker.constant = lambda x: make(maker, x + step * isinstance(x, np.ndarray))
        flow.manual_seed(1)
        return build(maker).rsample((3,)).asinh().sum(), maker.leaves

    slope = sum(grad.sum() for grad in flow.autograd.grad(*total(0))).item()
    assert slope == pytest.approx((total(1e-5)[0] - total(-1e-5)[0]).item() / 2e-5, 1e-5, 1e-6)


def test_straight_through_gradient():
    assert_agree(lambda m: (x := CASES["OneHot straight"](m).rsample()) - x.detach())


def test_copies_and_pickles(build):
    with flow.no_grad():
        d = build(Maker(flow))
    value = d.sample()
    for other in copy.copy(d), pickle.loads(pickle.dumps(d)):
        assert flow.equal(other.log_prob(value), d.log_prob(value))
        assert repr(other) == repr(d) and repr(d).startswith(type(d).__name__)


def test_shapes_follow_from_metadata(build):
    with flow.device("meta"):
        d = build(Maker(flow))
        assert d.log_prob(d.sample((2,))).shape == (2, *d.batch_shape)


def divergence(m, p, q):
    if m.framework is torch:  # Many of its formulas do not broadcast.
        shape = torch.broadcast_shapes(p.batch_shape, q.batch_shape)
        p, q = p.expand(shape), q.expand(shape)
    return m.kl_divergence(p, q)


def test_kl_divergence_of_wisharts():
    """PyTorch's mixes up the members of a batch, and has no gradient for p."""
    assert_agree(
        lambda m: m.kl_divergence(*(m.Wishart(m.between(4, 9), m.definite()) for _ in "pq")),
        gradients=False,
    )


@functools.cache
def has_divergence(p, q):
    try:
        divergence(Maker(torch), built_by_pytorch(p), built_by_pytorch(q))
    except RuntimeError:  # It has no formula, or the shapes do not fit.
        return False
    return True


@pytest.mark.parametrize(
    "p", [p for p in CASES if "Wishart" not in p and any(has_divergence(p, q) for q in [p, *CASES])]
)
def test_kl_divergence(p):
    for q in (q for q in CASES if has_divergence(p, q)):
        try:
            assert_agree(lambda m, q=q: divergence(m, CASES[p](m), CASES[q](m)))
        except AssertionError as error:
            raise AssertionError(f"from {q}") from error


@pytest.mark.parametrize("p", ["Gamma", "Weibull", "Pareto", "Laplace", "LowRank", "Wishart"])
def test_kl_divergence_from_itself_is_zero(p):
    assert D.kl_divergence(CASES[p](Maker(flow)), CASES[p](Maker(flow))).abs().max() < 1e-12


EDGES = [0.0, 0.3, 1.0]
INF = float("inf")


@pytest.mark.parametrize(
    "compute",
    [
        lambda m: m.Bernoulli(m.constant(EDGES)).log_prob(m.constant([[0], [1]])),
        lambda m: m.Bernoulli(m.constant([0.2, 0.5, 1.0])).mode,
        lambda m: m.Binomial(3, m.constant(EDGES)).log_prob(m.constant([[0], [3]])),
        lambda m: m.Binomial(3, m.constant(EDGES)).mode,
        lambda m: m.Geometric(m.constant([0.5, 1.0])).log_prob(m.constant([[0], [2]])),
        lambda m: m.Poisson(m.constant([0, 2])).log_prob(m.constant([[0], [2]])),
        lambda m: m.NegativeBinomial(m.constant([0, 2]), 0.5).log_prob(m.constant([[0], [2]])),
        lambda m: m.Categorical(m.constant(EDGES)).entropy(),
        lambda m: m.Categorical(logits=m.real(3) + m.constant([0, -INF, 0])).entropy(),
        lambda m: m.Multinomial(2, logits=m.constant([0, -INF])).log_prob(m.constant([2, 0])),
        lambda m: divergence(
            m, m.Bernoulli(m.constant(EDGES)), m.Bernoulli(m.constant(EDGES)[:, None])
        ),
        lambda m: m.kl_divergence(
            m.Categorical(m.constant([[0, 1], [1, 1]])), m.Categorical(m.constant([0, 1]))
        ),
        lambda m: m.kl_divergence(m.Binomial(5, m.chance()), m.Binomial(3, m.chance())),
        lambda m: m.Beta(m.constant([0.5, 1, 2]), m.constant([[0.5], [1], [3]])).mode,
        lambda m: m.Beta(m.constant([0.5, 1, 2]), 1.0).log_prob(m.constant([[0], [1]])),
        lambda m: m.Gamma(m.constant([0.5, 1, 2]), 1.0).log_prob(m.constant(0)),
        lambda m: m.Uniform(m.constant(0), 1, False).log_prob(m.constant([-1, 0, 1, 2])),
        lambda m: m.HalfNormal(m.positive(), False).log_prob(m.constant([-1, 0])),
        *(
            lambda m, name=name, make=make: read(make(m, m.constant([0.5, 1, 1.5, 2, 3, 5])), name)
            for name, make in itertools.product(
                ["mean", "variance"],
                [
                    lambda m, x: m.StudentT(x),
                    lambda m, x: m.Pareto(1.0, x),
                    lambda m, x: m.InverseGamma(x, 1.0),
                    lambda m, x: m.FisherSnedecor(3.0, x),
                ],
            )
        ),
    ],
)
def test_edges_of_the_parameters(compute):
    assert_agree(compute)


@pytest.mark.parametrize("concentration", [1e-6, 0.7, 30.0, 1e5])
def test_von_mises(concentration):
    """Against SciPy, since PyTorch's Bessel functions are only approximate."""
    ours = D.VonMises(flow.tensor(0.5, dtype=flow.float64), concentration)
    theirs, angles = stats.vonmises(concentration, 0.5), ours.sample((3000,))
    np.testing.assert_allclose(array(ours.log_prob(angles)), theirs.logpdf(array(angles)), 0, 1e-9)
    assert angles.abs().max() <= np.pi
    assert stats.kstest(theirs.cdf(array(angles)) % 1, "uniform").pvalue > 1e-3
    assert ours.variance.item() == pytest.approx(1 - (angles - 0.5).cos().mean().item(), 0.1)


def test_the_series_of_continuous_bernoulli_meet_its_formulas():
    logits, x = flow.tensor([-3e-3, 3e-3], dtype=flow.float64), flow.tensor(0.3).double()
    results = [
        flow.stack([d.mean, d.variance, d.entropy(), d.log_prob(x), d.cdf(x), d.icdf(x)])
        for d in (D.ContinuousBernoulli(None, logits, (0.5 - w, 0.5 + w)) for w in (0, 1e-3))
    ]
    np.testing.assert_allclose(*map(array, results), 0, 1e-9)
    steep = D.ContinuousBernoulli(logits=flow.tensor([-900.0, 0.0, 900.0]))
    assert flow.allclose(steep.cdf(steep.icdf(x)), x.float(), atol=1e-4)


def test_lkj_correlations_have_their_known_marginal():
    factors = D.LKJCholesky(4, 1.5).sample((4000,))
    correlations = array(D.utils.tril_matrix_to_vec(factors @ factors.mT, -1))
    assert stats.kstest((correlations + 1) / 2, stats.beta(2.5, 2.5).cdf).pvalue.min() > 1e-3
