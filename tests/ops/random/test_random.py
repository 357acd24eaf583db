"""Random numbers: the generator's stream, its state, and the distribution of each sampler."""

import copy
import itertools
import math
import multiprocessing
import pickle
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import rillflow as flow
from rillflow._core import dialect
from rillflow._ops.random.draws import philox
from tests.settings import configured, threads

N = 20_000
UNLIKELY = 1e-4  # The seeds are fixed, so a p-value below this is a fault, not bad luck.

CONTINUOUS = {
    "rand": (lambda x, **g: flow.rand(x.shape, dtype=x.dtype, **g), stats.uniform()),
    "rand_like": (flow.rand_like, stats.uniform()),
    "randn": (lambda x, **g: flow.randn(x.shape, dtype=x.dtype, **g), stats.norm()),
    "randn_like": (flow.randn_like, stats.norm()),
    "uniform_": (lambda x, **g: x.uniform_(-3, 5, **g), stats.uniform(-3, 8)),
    "normal_": (lambda x, **g: x.normal_(2, 3, **g), stats.norm(2, 3)),
    "normal": (lambda x, **g: flow.normal(x + 2, x + 3, **g), stats.norm(2, 3)),
    "log_normal_": (lambda x, **g: x.log_normal_(1, 0.5, **g), stats.lognorm(0.5, scale=math.e)),
    "exponential_": (lambda x, **g: x.exponential_(4, **g), stats.expon(scale=0.25)),
    "cauchy_": (lambda x, **g: x.cauchy_(1, 2, **g), stats.cauchy(1, 2)),
}
WEIGHTS = flow.tensor([1.0, 0.0, 3.0, 4.0])
WEIGHTED = stats.rv_discrete(values=(range(4), WEIGHTS.numpy() / 8))
DISCRETE = {
    "randint": (lambda x, **g: flow.randint(-3, 4, x.shape, **g), stats.randint(-3, 4)),
    "randint_like": (lambda x, **g: flow.randint_like(x, 5, **g), stats.randint(0, 5)),
    "random_": (lambda x, **g: x.random_(2, 9, **g), stats.randint(2, 9)),
    "random_ of int8": (lambda x, **g: x.char().random_(**g), stats.randint(0, 128)),
    "random_ of bool": (lambda x, **g: x.bool().random_(**g), stats.bernoulli(0.5)),
    "bernoulli": (lambda x, **g: flow.bernoulli(x + 0.3, **g), stats.bernoulli(0.3)),
    "bernoulli_": (lambda x, **g: x.bernoulli_(0.8, **g), stats.bernoulli(0.8)),
    "geometric_": (lambda x, **g: x.geometric_(0.3, **g), stats.geom(0.3)),
    "multinomial": (lambda x, **g: WEIGHTS.multinomial(len(x), True, **g), WEIGHTED),
    "multinomial rows": (lambda x, **g: WEIGHTS.expand(len(x), 4).multinomial(1, **g), WEIGHTED),
}
SAMPLERS = {name: sample for name, (sample, _) in (CONTINUOUS | DISCRETE).items()} | {
    "randperm": lambda x, **g: flow.randperm(len(x), **g),
    "dropout": lambda x, **g: flow.nn.functional.dropout(x + 1, **g),
}
each_sampler = pytest.mark.parametrize("sample", SAMPLERS.values(), ids=SAMPLERS)


each_dialect = pytest.mark.parametrize("package", ["rillflow", "torch"])
STORED = Path(__file__).parents[2] / "serialization" / "stored"


def assert_frequencies(values, probabilities):
    """Values occur as often as they should. Those that are rare count as one kind."""
    counts, total = Counter(values), len(values)
    assert all(probabilities(value) > 0 for value in counts)
    common = [value for value in counts if probabilities(value) * total >= 20]
    seen, due = [counts[v] for v in common], [probabilities(v) * total for v in common]
    if total - sum(due) > 1e-3 * total:
        seen, due = [*seen, total - sum(seen)], [*due, total - sum(due)]
    assert stats.chisquare(seen, np.multiply(due, sum(seen) / sum(due))).pvalue > UNLIKELY


@pytest.mark.parametrize(
    ("counter", "draw", "seed", "words"),
    [
        ((0, 0), 0, 0, "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ((2**32 - 1,) * 2, 2**64 - 1, 2**64 - 1, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        (
            (0x243F6A88, 0x85A308D3),
            0x03707344_13198A2E,
            0x299F31D0_A4093822,
            "d16cfe09 94fdcceb 5001e420 24126ea1",
        ),
    ],
)
def test_philox_gives_its_published_answers(counter, draw, seed, words):
    assert philox(counter, draw, seed) == [int(word, 16) for word in words.split()]


@pytest.mark.parametrize("seed", [0, 2**63 + 5, -1])
@pytest.mark.parametrize("count", [3, 40_001])
def test_an_element_depends_on_seed_draw_and_position_alone(seed, count):
    flow.manual_seed(seed)
    for draw in range(2):
        values = flow.rand(count)
        for i in 0, 1, count // 2, count - 1:
            word = philox((i // 4, 0), draw, seed % 2**64)[i % 4]
            assert values[i].item() == (word >> 8) / 2**24


@pytest.mark.parametrize("name", CONTINUOUS)
@pytest.mark.parametrize("dtype", [flow.float32, flow.float64], ids=str)
def test_continuous_distributions(name, dtype):
    sample, distribution = CONTINUOUS[name]
    values = sample(flow.zeros(N, dtype=dtype))
    assert values.dtype is dtype
    assert stats.kstest(values.numpy(), distribution.cdf).pvalue > UNLIKELY


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_distributions(name):
    sample, distribution = DISCRETE[name]
    assert_frequencies(sample(flow.zeros(N)).long().flatten().tolist(), distribution.pmf)


@pytest.mark.parametrize("dtype", [flow.float16, flow.bfloat16], ids=str)
def test_half_precision_never_reaches_the_upper_bound(dtype):
    for values in flow.rand(N, dtype=dtype), flow.empty(N, dtype=dtype).uniform_():
        assert 0.99 < values.max() < 1
        assert abs(values.float().mean() - 0.5) < 0.01


@pytest.mark.parametrize(("low", "steps"), [(1.0, 1), (1.0, 3), (-(2.0**20), 2), (0.1, 5)])
def test_a_narrow_range_never_reaches_its_upper_bound(low, steps):
    high = float(np.float32(low) + steps * abs(np.spacing(np.float32(low))))
    assert flow.empty(1000).uniform_(low, high).max().item() < high


def test_complex_values_have_independent_parts():
    values = flow.randn(N, dtype=flow.complex64).numpy()
    for part in values.real, values.imag:
        assert stats.kstest(part, stats.norm(0, 0.5**0.5).cdf).pvalue > UNLIKELY
    assert stats.pearsonr(values.real, values.imag).pvalue > UNLIKELY


@pytest.mark.parametrize(("low", "high"), [(0, 3 * 2**61), (-(2**63), 2**63 - 1), (7, 2**41)])
def test_wide_ranges_of_integers_are_even(low, high):
    values = flow.randint(low, high, (N,)).tolist()
    assert low <= min(values) and max(values) < high
    assert_frequencies([(v - low) * 12 // (high - low) for v in values], lambda _: 1 / 12)
    assert_frequencies([v % 4 for v in values], lambda _: 1 / 4)


def test_every_permutation_is_as_likely():
    assert_frequencies([tuple(flow.randperm(4).tolist()) for _ in range(1200)], lambda _: 1 / 24)
    assert sorted(flow.randperm(N).tolist()) == list(range(N))


def test_draws_without_replacement_follow_the_remaining_weights():
    def probability(pair):
        first, second = WEIGHTS[list(pair)].tolist()
        return (pair[0] != pair[1]) * first / 8 * second / (8 - first)

    assert_frequencies([*map(tuple, WEIGHTS.expand(N, 4).multinomial(2).tolist())], probability)


def test_neighbours_draws_and_seeds_are_uncorrelated():
    first, second = flow.rand(N + 1), flow.rand(N)
    flow.manual_seed(1)
    streams = first[:-1], first[1:], second, flow.rand(N)
    for a, b in itertools.combinations(streams, 2):
        assert stats.pearsonr(a.numpy(), b.numpy()).pvalue > UNLIKELY


@each_sampler
def test_values_do_not_depend_on_threads_or_kernels(sample):
    def drawn():
        flow.manual_seed(3)
        return sample(flow.zeros(70_001))

    with threads(1):
        alone = drawn()
    with threads(3):
        assert flow.equal(drawn(), alone)
    with configured(jit=False):  # The vector math may round differently.
        assert flow.allclose(drawn(), alone, atol=1e-5)


@each_sampler
def test_a_given_generator_is_the_only_one_used(sample):
    state, generator = flow.get_rng_state(), flow.Generator().manual_seed(5)
    first, second = (sample(flow.zeros(99), generator=generator) for _ in range(2))
    assert not flow.equal(first, second)
    assert flow.equal(flow.get_rng_state(), state)
    flow.manual_seed(5)
    assert flow.equal(sample(flow.zeros(99)), first)
    with pytest.raises(TypeError, match=r"generator must be a rillflow\.Generator"):
        sample(flow.zeros(99), generator=np.random.default_rng())


def test_values_do_not_depend_on_layout():
    flow.manual_seed(1)
    strided = flow.empty(6, 4)[::2].T.normal_()
    flow.manual_seed(1)
    assert flow.equal(strided, flow.randn(4, 3))


def test_a_state_resumes_the_stream():
    flow.rand(2)
    generator, state = flow.default_generator, flow.get_rng_state()
    twins = [generator.clone_state(), copy.deepcopy(generator), flow.Generator().set_state(state)]
    twins.append(pickle.loads(pickle.dumps(generator)))
    expected = flow.rand(3)
    flow.set_rng_state(state)
    for twin in None, *twins:
        assert flow.equal(flow.rand(3, generator=twin), expected)


def test_seeds():
    for seed in np.int64(7), 7.5, "7", flow.tensor([7]):
        assert flow.manual_seed(seed) is flow.default_generator
        assert flow.initial_seed() == 7
    assert flow.Generator().manual_seed(-1).initial_seed() == 2**64 - 1
    assert flow.seed() == flow.initial_seed() != flow.seed()


def test_bad_seeds_and_states_change_nothing():
    state = flow.get_rng_state()
    for call, error, message in [
        (lambda: flow.manual_seed(2**64), ValueError, "^manual_seed: seed must fit in 64 bits"),
        (lambda: flow.manual_seed(None), TypeError, "^manual_seed: seed must convert to an"),
        (lambda: flow.Generator().manual_seed(1.5), TypeError, "seed must be an integer"),
        (lambda: flow.set_rng_state(state.float()), TypeError, "must be a uint8 tensor"),
        (lambda: flow.set_rng_state(state[:5]), RuntimeError, r"shape \(16,\) or \(5056,\)"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert flow.equal(flow.get_rng_state(), state)


def test_forking_restores_the_state_even_after_an_error():
    state = flow.get_rng_state()
    with pytest.raises(ZeroDivisionError), flow.random.fork_rng():
        flow.rand(1).item() / 0
    flow.rand(2, device="meta")
    assert flow.equal(flow.get_rng_state(), state)
    with flow.random.fork_rng(enabled=False):
        flow.rand(1)
    assert not flow.equal(flow.get_rng_state(), state)


@each_dialect
def test_stored_generators_continue_their_streams(package):
    def state(name):
        return flow.tensor(list((STORED / name).read_bytes()), dtype=flow.uint8)

    def unpickled(name):
        return pickle.loads((STORED / name).read_bytes())

    with dialect.selected(package):
        for generator, expected in [
            (flow.Generator().set_state(state("generator-1.bin")), [452, 138, 996, 953]),
            (unpickled("generator-1.pickle"), [452, 138, 996, 953]),
            (flow.Generator().set_state(state("generator-2.bin")), [300, 779, 87, 133]),
            (unpickled("generator-2.pickle"), [300, 779, 87, 133]),
        ]:
            assert generator.initial_seed() == 2026
            assert flow.randint(1000, (4,), generator=generator).tolist() == expected


class Noise(flow.nn.Graph):
    def __init__(self, while_tracing=lambda: None):
        super().__init__()
        self.while_tracing = while_tracing

    def build(self, x):
        values = x + flow.rand(x.shape, dtype=x.dtype)
        self.while_tracing()
        return values


@each_dialect
def test_threads_that_share_a_generator_repeat_no_draw(package):
    x, graph, interval = flow.zeros((), dtype=flow.float64), Noise(), sys.getswitchinterval()
    draws = [lambda: flow.rand_like(x), lambda: flow.rand_like(x), lambda: graph(x)]
    with dialect.selected(package), ThreadPoolExecutor(3) as pool:
        expected = [draw().item() for draw in draws for _ in range(300)]
        flow.manual_seed(0)
        sys.setswitchinterval(1e-6)
        try:
            runs = list(pool.map(lambda draw: [draw().item() for _ in range(300)], draws))
        finally:
            sys.setswitchinterval(interval)
    assert sorted(itertools.chain(*runs)) == sorted(expected)


@each_dialect
def test_another_thread_draws_while_a_graph_is_traced(package):
    x, drawn = flow.zeros((), dtype=flow.float64), []

    def draw_in_a_thread():
        (thread := threading.Thread(target=lambda: drawn.append(flow.rand_like(x).item()))).start()
        thread.join()

    with dialect.selected(package):
        graph = Noise(draw_in_a_thread)
        drawn += [graph(x).item(), flow.rand_like(x).item(), graph(x).item()]
        flow.manual_seed(0)
        assert drawn == [draw(x).item() for draw in [flow.rand_like, graph] * 2]


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_child_that_was_forked_during_a_draw_can_draw():
    started, ended = threading.Event(), threading.Event()

    def keep_drawing():
        while not ended.is_set():
            flow.rand(5000)
            started.set()

    with dialect.selected("torch"), ThreadPoolExecutor(1) as pool:
        pool.submit(keep_drawing)
        try:
            assert started.wait(60)
            for _ in range(3):
                child = multiprocessing.get_context("fork").Process(target=flow.rand, args=[3])
                child.start()
                child.join(60)
                child.kill()
                assert child.exitcode == 0
        finally:
            ended.set()
