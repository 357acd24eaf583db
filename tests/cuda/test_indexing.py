"""Gathering, scattering, sorting and searching, against the CPU's float64."""

import math

import pytest

import rillflow as flow
from rillflow._backends.cuda import positions
from rillflow._core.modes import caches
from rillflow.nn import functional as F
from tests.settings import configured
from tests.table.running import assert_close

pytestmark = pytest.mark.usefixtures("gpu")

TOLERANCES = {flow.float32: 1e-5, flow.float64: 1e-12, flow.bfloat16: 1e-2, flow.float16: 2e-3}


@pytest.fixture
def is_real(request):
    return request.config.option.cuda


def compare(function, *inputs, dtype=flow.float32):
    """Its values, and the gradients of its floating-point inputs."""

    def outcome(device, kind):
        given = [
            x.to(dtype).to(device, kind, copy=True).requires_grad_()
            if x.is_floating_point()
            else x.to(device)
            for x in inputs
        ]
        result = function(*given)
        slopes = flow.randn(result.shape, generator=flow.Generator().manual_seed(1)).to(dtype)
        leaves = [x for x in given if x.requires_grad]
        grads = flow.autograd.grad(result, leaves, slopes.to(device, kind))
        return [x.detach().cpu().to(dtype) for x in (result, *grads)]

    actual, expected = outcome("cuda", dtype), outcome("cpu", flow.float64)
    assert_close(actual, expected, tolerance=TOLERANCES[dtype])


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("dtype", [flow.float32, flow.bfloat16], ids=str)
@pytest.mark.usefixtures("thorough")
def test_embedding(is_real, launches, dtype, deterministic):
    for rows, width, count in (
        [(20011, 768, 4099), (3, 1031, 5000)] if is_real else [(90, 8, 9), (3, 5, 50)]
    ):
        index = flow.randint(rows, (count,))
        index[::3] = 2
        with configured(deterministic=deterministic):
            compare(lambda w, i: F.embedding(i, w, 1), flow.randn(rows, width), index, dtype=dtype)
    assert "gather" in launches and ("scatter" in launches) != deterministic


def test_deterministic_writes_are_the_cpus_bit_for_bit(is_real):
    count = 200_003 if is_real else 2100
    index, values = flow.randint(-7, 7, (count,)), flow.randn(count, 2)

    def program(index, values):
        x = values.new_zeros(7, 2)
        return x.index_put((index,), values), x.index_put((index,), values, accumulate=True)

    with configured(deterministic=True):
        actual = program(index.cuda(), values.cuda())
    with configured(jit=False):
        assert all(map(flow.equal, [x.cpu() for x in actual], program(index, values)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i[:, :1], :, i[0] - 5],
        lambda x, i: x.transpose(0, 2).index_select(1, i[0].int()),
        lambda x, i: x[0].t().gather(0, i[:, :5]),
        lambda x, i: x[0].scatter_add(1, i[:5], x[1].flip(0)),
        lambda x, i: x[0].scatter_reduce(0, i[:5, :1].expand(-1, 8), x[1], "amax"),
    ],
)
@pytest.mark.usefixtures("thorough")
def test_subscripts_and_their_gradients(is_real, function):
    size = 131 if is_real else 8
    compare(function, flow.randn(size, size, size), flow.randint(5, (size, size)))


@pytest.mark.usefixtures("thorough")
def test_offsets_of_64_bits(monkeypatch):
    monkeypatch.setattr(positions, "_NARROW_OFFSET", 0)
    caches.clear()
    compare(lambda x, i: x[:, i], flow.randn(3, 7, 4), flow.randint(7, (2, 5)))
    compare(lambda x: F.max_pool2d(x, 3, 2, 1), flow.randn(2, 3, 7, 6))
    compare(lambda x: F.interpolate(x, 9, mode="linear"), flow.randn(2, 3, 7))


def test_a_target_may_be_its_own_source():
    x, index = flow.arange(600.0).cuda(), flow.randperm(600)
    assert flow.equal(x.scatter_(0, index.cuda(), x).cpu(), index.argsort().float())


@pytest.mark.usefixtures("thorough")
def test_a_graph_scatters_into_its_state(replays):
    def step(state, other, index):
        state.index_add_(0, index, state[:2] + 1)
        other.copy_(state.index_fill(0, index, 7))

    graph, index = flow.nn.Graph.trace(step), flow.tensor([3, 1])
    here = [flow.zeros(5, 2), flow.zeros(5, 2), index]
    there = [x.cuda() for x in here]
    for _ in range(4):
        step(*here), graph(*there)
        assert_close(there, here)
    assert replays


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("bad", [5, -1, 2**32, -(2**63)])
def test_a_bad_index_is_raised_late_and_touches_nothing(bad, deterministic):
    memory, index = flow.zeros(7, 4, device="cuda"), flow.tensor([1, bad], device="cuda")
    ones = flow.ones(5, 4, device="cuda")
    with configured(deterministic=deterministic):
        memory[1:6].index_add_(0, index, ones[:2])
    with pytest.raises(IndexError, match=f"^index_add_: index {bad} .* dimension 0, of size 5"):
        memory.cpu()
    assert memory.sum(1).tolist() == [0, 0, 4, 0, 0, 0, 0]
    rows = F.embedding(index, ones)
    with pytest.raises(IndexError, match=f"^embedding: index {bad} "):
        flow.cuda.synchronize()
    assert rows.tolist() == [[1] * 4, [0] * 4]


@pytest.mark.parametrize("shape", [(), (3,), (1, 3), (4, 3), (4, 1)])
@pytest.mark.usefixtures("thorough")
def test_assignment_through_a_mask_does_not_wait(gpu_only, shape):
    def assigned(x, values, mask):
        x = x.clone()
        with gpu_only:
            x[mask] = values
        return x

    mask = flow.tensor([[1, 0, 1], [0, 1, 1]]).bool()
    compare(assigned, flow.randn(2, 3, 3), flow.randn(shape), mask)


@pytest.mark.usefixtures("thorough")
def test_too_few_values_for_a_mask_write_nothing():
    x = flow.zeros(4, device="cuda")
    x[x == 0] = flow.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="4 true elements, but there are values for 3"):
        x.tolist()
    assert x.tolist() == [0] * 4


@pytest.mark.parametrize("dtype", [flow.float32, flow.int64], ids=str)
@pytest.mark.usefixtures("thorough")
def test_sorting(is_real, dtype):
    for shape in [(4, 50257), (3001, 65), (1, 2**20 + 1)] if is_real else [(2, 4100), (9, 3)]:
        x = (flow.randn(shape) * 50).round().to(dtype)
        if dtype.is_floating_point:
            x[0, :3] = flow.tensor([math.nan, -0.0, -math.inf])
        assert_close(x.cuda().sort(1), x.sort(1))
        assert_close(x.cuda().t().topk(3, 0), x.t().topk(3, 0))
        row = x[-1].sort().values
        assert_close(flow.searchsorted(row.cuda(), x.cuda()), flow.searchsorted(row, x))
