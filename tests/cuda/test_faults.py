"""Bad values are found by kernels, and raised at the next wait."""

import gc

import pytest

import rillflow as flow
from rillflow._backends.cuda import faults
from rillflow._ops.pointwise.requirements import required
from rillflow.nn import functional as F

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize("wait", [lambda x: flow.cuda.synchronize(), flow.Tensor.cpu, repr])
def test_the_next_wait_raises_once_and_names_the_operator(wait):
    good, bad = flow.ones(8, device="cuda"), flow.tensor([1, 1, 1.5, 1] * 2, device="cuda")
    for _ in range(8):  # The later calls have a plan.
        flow.bernoulli(bad)
        with pytest.raises(RuntimeError, match=r"^bernoulli: .* 0 to 1, got 1.5\. .* found late"):
            wait(good)
        assert flow.bernoulli(good).tolist() == [1] * 8


@pytest.mark.parametrize(
    ("dtype", "value"),
    [(flow.int64, -(2**40)), (flow.int8, -3), (flow.float64, 0.1), (flow.float16, 0.5)],
    ids=str,
)
@pytest.mark.usefixtures("thorough")
def test_the_earliest_launch_wins(dtype, value):
    x, never = flow.full((1000,), value, dtype=dtype).cuda(), flow.zeros(1000).bool().cuda()
    copy = required(x, never, "first {}")
    required(x, never, "second {}")
    with pytest.raises(RuntimeError, match=f"first {value}\\."):
        flow.cuda.synchronize()
    assert flow.equal(copy, x)


def test_a_graph_reports_at_every_run(replays):
    graph = flow.nn.Graph.trace(lambda x: flow.bernoulli(x * 2))
    good, bad = flow.zeros(4, device="cuda"), flow.ones(4, device="cuda")
    for _ in range(4):
        assert graph(good).tolist() == [0] * 4
        with pytest.raises(RuntimeError, match=r"^bernoulli: .* got 2.0\. .* found late"):
            graph(bad).tolist()
    assert replays


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: F.one_hot(x, 2), IndexError, "one_hot: index 2 .* of size 2"),
        (lambda x: x // (x - 2), RuntimeError, "floor_divide: integers cannot be divided by zero"),
        (lambda x: F.binary_cross_entropy(x / 4, x / 1), RuntimeError, "binary.* target .* got 2"),
        (lambda x: F.nll_loss(x.diag() / 1, x, x / 1), IndexError, "nll_loss: .* to 1, got 2"),
        (lambda x: (x - 1.5).multinomial(1), RuntimeError, "multinomial: .* negative, got -0.5"),
        (lambda x: x.repeat_interleave(x, output_size=4), RuntimeError, "repeat_int.* size, 4"),
    ],
)
@pytest.mark.usefixtures("thorough")
def test_composites_check_values_without_waiting(gpu_only, function, error, message):
    x = flow.tensor([1, 2], device="cuda")
    with gpu_only:
        function(x)
    with pytest.raises(error, match=f"^{message}"):
        flow.cuda.synchronize()


def test_a_result_that_replaces_its_operand_is_not_checked_as_one():
    """Threads past the end must not read a remainder that another has written over the divisor."""
    x = flow.full((76, 140), 2, device="cuda")[:, ::2]
    assert not x.remainder_(x).any()


def test_a_fault_that_nobody_waited_for_is_reported_at_exit(capsys):
    x = flow.full((3,), 2.0, device="cuda")
    flow.bernoulli(x)
    (record := faults._records[x.device._backend])._report()
    assert "cuda:0 has an error at exit. RuntimeError: bernoulli:" in capsys.readouterr().err
    record._report()
    assert not capsys.readouterr().err


def test_checks_that_nothing_holds_are_forgotten():
    gc.collect()
    before = len(faults._checks)
    for number in range(3 * faults._RECENT_CHECKS):
        faults._check(RuntimeError, f"{number} {{}}")
    assert len(faults._checks) <= before + faults._RECENT_CHECKS
