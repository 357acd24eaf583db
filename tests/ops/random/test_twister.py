"""In PyTorch's dialect, a seed gives PyTorch's values, and leaves the stream where PyTorch does."""

import copy
import pickle
import random
import weakref

import numpy as np
import pytest
import torch

import rillflow as flow
from rillflow._backends.cpu import twister
from rillflow._core import dialect
from rillflow.utils.checkpoint import checkpoint
from tests.settings import configured
from tests.twins import both

FLOATS = ["float32", "float64", "float16", "bfloat16"]


@pytest.fixture(autouse=True)
def pytorchs_dialect():
    with dialect.selected("torch"):
        yield


def assert_same(ours, theirs):
    """Floats may differ by the roundings of a logarithm or a sine. Anything else is exact."""
    if isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif not isinstance(theirs, torch.Tensor):
        assert ours == theirs
    else:
        assert (ours.dtype.itemsize, ours.shape) == (theirs.dtype.itemsize, tuple(theirs.shape))
        if theirs.is_floating_point() or theirs.is_complex():
            slack = torch.finfo(theirs.dtype).eps * (1 if theirs.dtype.itemsize == 2 else 32)
            np.testing.assert_allclose(ours.tolist(), theirs.tolist(), rtol=slack, atol=slack)
        else:
            assert ours.tolist() == theirs.tolist()


def assert_draws_alike(draw, *args):
    """The stream starts at an odd word, and with a spare normal value."""

    def program(fw):
        fw.manual_seed(2**40 + 7)
        results = [fw.rand(1), fw.randn(1), draw(fw, *args)]
        state = fw.get_rng_state().tolist()
        return results, bytes(state[:5024] + state[5032:]), fw.randn(2)

    assert_same(*both(program))


def assert_expression_alike(expression, **names):
    def draw(fw):
        given = {name: make(fw) for name, make in names.items()}
        return eval(expression, {"fw": fw, "nn": fw.nn, "F": fw.nn.functional, **given})

    assert_draws_alike(draw)


LAYOUTS = [
    lambda make: make(()),
    lambda make: make((0, 3)),
    lambda make: make((15,)),
    lambda make: make((4, 4)),
    lambda make: make((7, 101)),
    lambda make: make((7, 5)).T,
    lambda make: make((8, 9))[::2, 1:],
    lambda make: make((2, 3, 4, 5)).permute(0, 3, 1, 2),
]
FILLS = [
    "fw.rand(x.shape, dtype=x.dtype)", "fw.randn(x.shape, dtype=x.dtype)", "fw.rand_like(x)",
    "fw.randn_like(x)", "fw.randint_like(x, -3, 90)", "x.uniform_(-0.3, 5)", "x.normal_(2, 0.3)",
    "x.log_normal_(0.5, 0.2)", "x.exponential_(3)", "x.geometric_(0.3)", "x.random_()",
    "x.cauchy_(1, 2).float()", "x.bernoulli_(0.3)", "x.bernoulli(0.6)", "(x * 0.3).bernoulli()",
    "x.bernoulli_(fw.rand(x.shape))", "F.dropout(x, 0.2)", "F.dropout(x, 1.0)",
]  # fmt: skip


@pytest.mark.parametrize("expression", FILLS)
def test_fills_in_each_dtype_and_layout(expression):
    for name in FLOATS:
        for layout in LAYOUTS:

            def x(fw, name=name, layout=layout):
                return layout(lambda shape: fw.ones(shape, dtype=getattr(fw, name)))

            assert_expression_alike(expression, x=x)


@pytest.mark.parametrize("jit", [True, False])
def test_long_draws(jit):
    def draw(fw):
        x = fw.empty(70_001)
        floats = fw.rand_like(x), fw.randn_like(x), x.repeat(2)[::2].normal_()
        integers = fw.randperm(20_000), fw.randint(2**40, (20_000,)), x.bool().bernoulli_(0.9)
        return [part[::97] for part in floats], integers

    with configured(jit=jit):
        assert_draws_alike(draw)


@pytest.mark.parametrize("jit", [True, False])
def test_small_draws_that_repeat_and_mix(jit):
    """They come from tables, which must serve every alignment, and a state that was set back."""
    expressions = [
        "fw.rand(3)", "fw.rand(500, dtype=fw.float64)", "fw.randn(5)", "fw.randn(48)",
        "fw.randn(21)", "fw.randint(7, (9,))", "fw.randint(2**40, (2,))", "fw.randperm(6)",
        "fw.randperm(70)", "fw.ones(11).bernoulli_(0.3)", "fw.ones(4).uniform_(-1, 3)",
    ]  # fmt: skip
    chosen = [compile(x, x, "eval") for x in random.Random(0).choices(expressions, k=60)]

    def draw(fw):
        def run(count):
            return [eval(code, {"fw": fw}) for code in chosen[:count]]

        first = run(60)
        with fw.random.fork_rng():
            forked = run(60)
        return first, forked, run(20)

    with configured(jit=jit):
        assert_draws_alike(draw)


def test_a_draw_keeps_no_generator_alive():
    flow.rand(3, generator=(generator := flow.Generator()))
    reference = weakref.ref(generator)
    del generator
    assert reference() is None


def test_uniform_values_are_exact():
    def draw(fw):
        return fw.rand(999).tolist(), fw.rand(99, dtype=fw.float64).tolist()

    assert_draws_alike(draw)


@pytest.mark.parametrize("count", [1, 10_001])
def test_a_flip_compares_all_53_bits(count):
    level = torch.rand((), dtype=torch.float64, generator=torch.Generator().manual_seed(1)).item()
    for p, expected in (level, 0), (level + 2**-53, 1):
        flow.manual_seed(1)
        assert flow.ones(count).bernoulli_(p)[0] == expected


def test_a_very_long_permutation_holds_each_integer(monkeypatch):
    monkeypatch.setattr(twister, "_LONG_PERMUTATION", 10)
    assert flow.randperm(50).tolist() != sorted(flow.randperm(50).tolist()) == list(range(50))


@pytest.mark.parametrize(
    "expression",
    [
        "[fw.randint(-5, n - 5, (9,)) for n in (1, 10, 2**28 - 1, 2**28, 2**32, 2**63)]",
        "[fw.randint(100, (9,), dtype=d) for d in (fw.uint8, fw.int32, fw.float32)]",
        "[fw.empty(9, dtype=d).random_() for d in (fw.bool, fw.int8, fw.uint8, fw.short, fw.int)]",
        "[fw.empty(9, dtype=fw.int64).random_(*x) for x in ((), (9,), (3, None), (-2**63, None))]",
        "fw.empty(9, dtype=fw.int32).random_(0, None)",
        "[fw.randperm(n) for n in (0, 1, 2, 700)], fw.randperm(9, dtype=fw.float32)",
        "[f(n, dtype=fw.complex64) for f in (fw.rand, fw.randn) for n in (3, 9)]",
        "[(z := fw.empty(5, 4, dtype=fw.complex128)).normal_(1, 2), z.clone().T.uniform_(1, 2)]",
        "fw.normal(1.0, 2.0, (3, 7)), fw.normal(fw.rand(20), 0.5), fw.normal(1.0, fw.rand(3))",
        "fw.normal(fw.rand(5, 1), fw.rand(4)), fw.normal(fw.rand(5, 4).T, 2.0)",
        "[fw.rand(3, 40).multinomial(n, r) for n in (1, 7) for r in (False, True)]",
        "fw.rand(40, 3).T.multinomial(2), fw.rand(9).double().multinomial(50, True)",
        "fw.rand(50_000).multinomial(500, True)",
        "[fw.rand(3, generator=g) for g in (fw.Generator(), fw.Generator().manual_seed(-2))]",
        "fw.rand(3, device='meta').shape, fw.rand(2, out=fw.empty(2))",
        "F.dropout2d(fw.ones(3, 4, 2, 2)), F.dropout1d(fw.ones(9, 2)), F.dropout(fw.ones(4), 0.0)",
        "F.alpha_dropout(fw.ones(30), 0.3, True)",
        "F.feature_alpha_dropout(fw.ones(3, 4, 2), 0.3, True)",
        "F.dropout(fw.ones(3, 1, 5).expand(3, 4, 5)), fw.randn_like(fw.ones(5).expand(4, 5))",
        "F.rrelu(fw.randn(5, 6), training=True), F.gumbel_softmax(fw.ones(3, 4))",
        "fw.poisson(fw.tensor([0, 0.5, 4, 9.9, 10, 30, 1e4]).repeat(99))",
        "fw.binomial(*fw.cartesian_prod(fw.arange(0.0, 300, 7), fw.linspace(0, 1, 21)).T)",
        "fw._standard_gamma(fw.tensor([0.1, 0.9, 1, 2.5, 300]).repeat(99))",
        "F.fractional_max_pool2d(fw.rand(2, 2, 9, 9), 2, 4)",
        "F.scaled_dot_product_attention(*fw.rand(3, 2, 2, 70, 4), dropout_p=0.1).shape",
        "nn.TransformerEncoderLayer(8, 2, 16)(fw.rand(5, 2, 8)).shape",
        "nn.LSTM(3, 4, 3, dropout=0.5)(fw.rand(5, 2, 3))[0]",
    ],
)
def test_other_draws(expression):
    assert_expression_alike(expression)


@pytest.mark.parametrize(
    "call",
    [
        "uniform_(x)", "normal_(x)", "xavier_uniform_(x)", "xavier_normal_(x)", "sparse_(x, 0.4)",
        "kaiming_uniform_(x)", "kaiming_normal_(x)", "orthogonal_(x, 0.5)", "trunc_normal_(x)",
        "trunc_normal_(x, std=0.02)", "trunc_normal_(x, 1, 2, 0, 3)", "trunc_normal_(x, a=1, b=3)",
        "trunc_normal_(x, a=-0.1, b=0.2)",
    ],
)  # fmt: skip
def test_initialisers(call):
    for shape in (3, 4), (9, 20), (20, 9):
        assert_expression_alike(f"nn.init.{call}", x=lambda fw, shape=shape: fw.empty(shape))


def test_a_far_tail_does_not_take_rejection_sampling_for_ever():
    values = flow.nn.init.trunc_normal_(flow.empty(100), a=6, b=1e9)
    assert 6 <= values.min() < values.max() < 8


@pytest.mark.parametrize(
    "layer",
    [
        "Linear(5, 7)", "Bilinear(2, 3, 4)", "Conv1d(2, 4, 3)", "Conv2d(4, 6, 3, groups=2)",
        "ConvTranspose3d(2, 3, 2)", "Embedding(9, 4, padding_idx=1)", "EmbeddingBag(9, 4)",
        "RNN(3, 4, 2)", "GRU(3, 4, bidirectional=True)", "LSTM(3, 4, 2, proj_size=2)",
        "LSTMCell(3, 4)", "GRUCell(3, 4)", "MultiheadAttention(8, 2)",
        "MultiheadAttention(8, 2, add_bias_kv=True, kdim=3, vdim=5)", "Transformer(8, 2, 2, 2, 16)",
        "TransformerDecoderLayer(8, 2, 16)", "AdaptiveLogSoftmaxWithLoss(16, 9, [3, 6])",
        "utils.spectral_norm(nn.Linear(4, 20))", "Linear(5, 7, dtype=fw.bfloat16)",
        "utils.parametrizations.spectral_norm(nn.Linear(4, 20))",
        "utils.parametrizations.orthogonal(nn.Linear(4, 6))",
        "Sequential(m := nn.LazyLinear(3), nn.Linear(2, 2)).apply(lambda _: m(fw.ones(4)))",
    ],
)  # fmt: skip
def test_initial_weights(layer):
    assert_expression_alike(f"sorted(nn.{layer}.state_dict().items())")


@pytest.mark.parametrize(
    "distribution",
    [
        "Normal(x, 2)", "LogNormal(x, 0.5)", "HalfNormal(x)", "Uniform(x, 1)", "Exponential(x)",
        "Laplace(x, 2)", "Cauchy(x, 2)", "Gumbel(x, 2)", "StudentT(x + 4)", "Weibull(x, 2)",
        "Pareto(x, 3)", "Kumaraswamy(x + 1, 2)", "Gamma(x, 2)", "Chi2(x)", "Beta(x, 2)",
        "Dirichlet(x)", "FisherSnedecor(x, 9)", "Bernoulli(x)", "Geometric(x)", "Binomial(9, x)",
        "Poisson(x)", "NegativeBinomial(9, x)", "Categorical(x)", "OneHotCategorical(x)",
        "Multinomial(5, x)", "RelaxedBernoulli(x[0], x)", "RelaxedOneHotCategorical(x[0], x)",
        "ContinuousBernoulli(x)", "MultivariateNormal(x, x.diag())",
        "LowRankMultivariateNormal(x, x[:, None], x)",
    ],
)  # fmt: skip
def test_distributions(distribution):
    for sizes in (), (7,):
        sample = f"fw.distributions.{distribution}.sample({sizes})"
        assert_expression_alike(sample, x=lambda fw: fw.tensor([0.2, 0.3, 0.8]))


def test_a_gamma_draw_has_pytorchs_gradient():
    def gradient(fw):
        a = fw.tensor([0.01, 0.3, 2.0, 50.0], dtype=fw.float64, requires_grad=True)
        return fw.autograd.grad(fw._standard_gamma(a).log().sum(), a)[0].tolist()

    np.testing.assert_allclose(*both(gradient), rtol=2e-3)  # PyTorch's is a fitted approximation.


class Draws:
    def __init__(self, fw):
        self.rand = fw.rand

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return index, self.rand(()).item(), random.random(), np.random.rand()


@pytest.mark.parametrize("has_generator", [False, True])
@pytest.mark.parametrize(
    "source",
    [
        "[x.indices for x in data.random_split(range(20), [0.7, 0.3], *[g][: g is not None])]",
        "data.RandomSampler(range(10), generator=g)",
        "data.RandomSampler(range(10), num_samples=25, generator=g)",
        "data.RandomSampler(range(10), True, 70, generator=g)",
        "data.DataLoader(range(10), 3, shuffle=True, generator=g)",
        "data.DataLoader(range(10), 5, shuffle=True, drop_last=True, generator=g)",
        "data.DataLoader(range(10), None, shuffle=True, generator=g)",
        "data.DataLoader(range(10), None, sampler=data.SubsetRandomSampler([1, 4, 5, 7], g))",
        "data.DataLoader(range(4), None, sampler=data.WeightedRandomSampler([1, 4], 9, True, g))",
        "data.WeightedRandomSampler([1, 4, 5, 2, 2], 4, False, g)",
        "data.DistributedSampler(range(11), 3, 1, seed=5)",
    ],
)
def test_splits_and_shuffles_over_epochs(source, has_generator):
    def epochs(fw):
        g = fw.Generator().manual_seed(3) if has_generator else None
        items = eval(source, {"data": fw.utils.data, "g": g})
        passes = [[(x, fw.dropout(fw.ones(3), 0.5, True)) for x in items] for _ in range(3)]
        return passes, next(iter(items)), fw.rand(1, generator=g)

    assert_draws_alike(epochs)


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_seeds(persistent):
    def epochs(fw):
        options = {"persistent_workers": persistent, "multiprocessing_context": "fork"}
        loader = fw.utils.data.DataLoader(Draws(fw), 3, True, num_workers=2, **options)
        return [list(loader) for _ in range(2)]

    assert_draws_alike(epochs)


@pytest.mark.parametrize("taken", [0, 3, 624, 700])
def test_states_interchange(taken):
    def continued(fw, generator):
        return fw.randn(3, generator=generator), fw.rand(700, generator=generator)

    for source, target in (flow, torch), (torch, flow):
        first = source.Generator().manual_seed(9)
        source.randn(int(taken == 3), generator=first), source.rand(taken, generator=first)
        state = first.get_state().tolist()
        second = target.Generator().set_state(target.tensor(state, dtype=target.uint8))
        assert (second.initial_seed(), second.get_state().tolist()) == (9, state)
        results = {source: continued(source, first), target: continued(target, second)}
        assert_same(results[flow], results[torch])


def test_a_generator_pickles_what_pytorchs_does():
    theirs = torch.Generator().manual_seed(9)
    torch.rand(5, generator=theirs)
    seed, offset, state = theirs.__reduce__()[2]
    (ours := flow.Generator()).__setstate__((seed, offset, flow.from_numpy(state.numpy())))
    assert_same(ours.__getstate__(), (seed, offset, state))
    assert flow.rand(3, generator=ours).tolist() == torch.rand(3, generator=theirs).tolist()


def test_a_damaged_state_is_refused():
    state = flow.get_rng_state()
    with pytest.raises(RuntimeError, match="is damaged"):
        flow.set_rng_state(flow.zeros_like(state))
    assert flow.equal(flow.get_rng_state(), state)


@pytest.mark.parametrize(("first", "second"), [("torch", "rillflow"), ("rillflow", "torch")])
def test_a_stream_continues_in_another_dialect_until_it_is_seeded(first, second):
    with dialect.selected(first):
        generator = flow.Generator().manual_seed(4)
        flow.randn(3, generator=generator)
        state, pickled, twin = generator.get_state(), pickle.dumps(generator), copy.copy(generator)
        expected = flow.randn(5, generator=generator)
    with dialect.selected(second):
        for loaded in flow.Generator().set_state(state), pickle.loads(pickled), twin:
            assert flow.equal(loaded.get_state(), state)
            assert flow.equal(flow.randn(5, generator=loaded), expected)
        flow.manual_seed(1)
        assert flow.equal(flow.rand(3, generator=loaded.manual_seed(1)), flow.rand(3))


def test_a_seed_from_before_the_dialect_was_chosen():
    with dialect.selected("rillflow"):
        flow.manual_seed(0)
    assert flow.rand(3).tolist() == torch.rand(3).tolist()


def test_a_state_holds_philoxs_stream_too():
    class Noise(flow.nn.Graph):
        def build(self, x):
            return x + flow.rand(3)

    graph, x = Noise(), flow.zeros(3)
    first, state = graph(x), flow.get_rng_state()
    with flow.random.fork_rng():
        expected = [graph(x).tolist(), flow.rand(3).tolist()]
    assert [graph(x).tolist(), flow.rand(3).tolist()] == expected and first.tolist() != expected[0]
    flow.set_rng_state(state)
    assert [graph(x).tolist(), flow.rand(3).tolist()] == expected


def test_a_checkpoint_draws_the_same_again():
    x = flow.ones(50, requires_grad=True)
    y = checkpoint(flow.nn.Dropout(), x, use_reentrant=False)
    flow.rand(1)
    state = flow.get_rng_state()
    y.sum().backward()
    assert flow.equal(x.grad, y) and flow.equal(flow.get_rng_state(), state)
