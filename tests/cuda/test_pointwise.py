"""Pointwise kernels and copies: each way of walking arrays, in each kind of dtype."""

import math
import operator

import numpy as np
import pytest

import rillflow as flow
from rillflow._backends.cuda import walks
from rillflow.nn import functional as F
from tests.settings import configured
from tests.table.running import assert_close

HALVES = flow.float16, flow.bfloat16


@pytest.fixture
def scale(request):
    """A factor for sizes."""
    return 37 if request.config.option.cuda else 1


def assert_same(actual, expected):
    """Also in the signs of zeros."""
    actual = actual.cpu()
    assert (actual.dtype, actual.stride()) == (expected.dtype, expected.stride())
    if expected.is_floating_point():
        actual, expected = actual.double(), expected.double()
        assert flow.equal(actual.signbit() & (actual == 0), expected.signbit() & (expected == 0))
    np.testing.assert_array_equal(actual.numpy(), expected.numpy())


def check(program, *inputs):
    assert_same(program(*(x.cuda() for x in inputs)), program(*inputs))


@pytest.mark.parametrize("size", [1, 2, 3, 7, 641, 2**15, 2**30 - 1])
def test_a_multiplication_divides(size):
    magic = walks.divisor(size)[1]
    last = (2**31 - 1) // size * size
    for index in 0, size - 1, size, last - 1, last, 2**31 - 1:
        assert index * (magic & 0xFFFFFFFF) >> (magic >> 32) == index // size


LAYOUTS = {
    "tail": lambda x: x.flatten()[:-3] + 1,
    "misaligned": lambda x: x.flatten()[1:] + x.flatten()[:-1],
    "rows": lambda x: x + x[0, 0],
    "odd rows": lambda x: x[..., :7] * x[:, :1, 1:2],
    "crossing": lambda x: flow.where(
        x.mT.contiguous().mT > 0, x, x.permute(2, 1, 0).contiguous().T
    ),
    "few rows": lambda x: x.view(-1, 180, 9).mT.contiguous(),
    "few columns": lambda x: x.view(-1, 3, 540).mT.contiguous(),
    "in place": lambda x: x.mT.contiguous().add_(x.mT),
    "flip": lambda x: x.flip(0, 2),
}


@pytest.mark.filterwarnings("ignore:.*reverse")
@pytest.mark.parametrize("dtype", [flow.float32, flow.bfloat16], ids=str)
@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(request, launches, scale, name, dtype):
    if dtype in HALVES:
        request.getfixturevalue("thorough")
    check(LAYOUTS[name], flow.randn(3 * scale, 45, 72).to(dtype))
    assert set(launches) == {"map"}


@pytest.mark.parametrize("name", ["tail", "odd rows", "in place"])
@pytest.mark.usefixtures("thorough")
def test_offsets_of_64_bits(launches, monkeypatch, name):
    monkeypatch.setattr(walks, "_NARROW", 0)
    check(LAYOUTS[name], flow.randn(3, 45, 72))


def test_more_elements_than_32_bits_count(request, gpu):
    if not request.config.option.cuda or flow.cuda.mem_get_info()[0] < 2**34:
        pytest.skip("it needs a real GPU with 16 GiB")
    x = flow.zeros(2**16 + 1, 2**16 - 1, dtype=flow.int8, device="cuda")
    x[-1, -2] = 5
    assert (x + 1)[-1, -3:].tolist() == (x.T.contiguous()[-3:, -1] + 1).tolist() == [1, 6, 1]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_precision_rounds_as_on_the_cpu(launches, dtype):
    ties = [1 + 2.0**-8, 1 + 3 * 2.0**-8, 1 + 2.0**-11, 65520.0, 3.4e38, 1e-40, 6e-8, -0.0]
    x = flow.cat([flow.tensor([*ties, math.inf, math.nan]), flow.randn(101)])
    check(lambda x: x.to(dtype), x)
    check(lambda x: x * 1e5, x.to(dtype))
    check(lambda x: x == 0.1, flow.full((3,), 0.1, dtype=dtype))
    check(lambda x: x.new_full((3,), 1 + 2.0**-11 + 2.0**-30), x.to(dtype))
    assert launches == ["map"] * 4


@pytest.mark.parametrize("dtype", [flow.uint8, flow.int8, flow.int64], ids=str)
@pytest.mark.usefixtures("thorough")
def test_integers(launches, dtype):
    limits = flow.iinfo(dtype)
    x = flow.tensor([limits.min, limits.max, 0, 1, 2, 7, 8, 64, -1, -7]).to(dtype)
    for divisor in (3, -3, -1) if dtype.is_signed else (3,):
        for function in operator.floordiv, operator.mod, flow.fmod:
            check(lambda x, f=function, n=divisor: f(x, n), x)
    check(lambda x: (x[:, None] << x) ^ (x[:, None] >> x) ^ (x * 100).abs(), x)
    assert len(launches) == (15 if dtype.is_signed else 9)
    with pytest.raises(RuntimeError, match="divided by zero"):
        x.cuda() % 0


def test_booleans(launches):
    x = flow.tensor([True, False])
    check(lambda x: ~(x[:, None] + x) | (x * True), x)
    assert len(launches) == 4


@pytest.mark.parametrize("name", ["sin", "cos", "exp"])
def test_functions_keep_float32s_precision_at_any_size(launches, name):
    """The hardware's power of two is good to 2 units, and is squared for a subnormal result."""
    sizes = flow.cat([flow.logspace(-40, 38, 4000), flow.arange(4000) * 33 * math.pi / 2])
    x = flow.cat([sizes, -sizes, flow.linspace(-110, 90, 999), flow.tensor([math.inf, math.nan])])
    expected = getattr(x.double(), name)().float().numpy()
    np.testing.assert_allclose(
        getattr(x.cuda(), name)().cpu(), expected, rtol=7e-7 if name == "exp" else 4e-7, atol=3e-45
    )
    assert launches == ["map"]


@pytest.mark.parametrize("function", [flow.fmod, flow.remainder, flow.floor_divide])
@pytest.mark.usefixtures("thorough")
def test_remainders_are_exact(launches, function):
    sizes = flow.tensor([0, 1e-44, 1e-20, 0.1, 1, 3, 7e9, 3e38, math.inf, math.nan])
    x = flow.cat([sizes, -sizes])
    check(lambda x: function(x[:, None], x), x)
    assert launches == ["map"]


@pytest.mark.parametrize(("count", "most"), [(3, 1), (70, 2)])
@pytest.mark.parametrize("dtype", [flow.float16, flow.complex128], ids=str)
@pytest.mark.usefixtures("thorough")
def test_cat_takes_many_pieces_in_a_launch(launches, scale, count, most, dtype):
    pieces = [flow.randn(5 * scale, i % 3, 8).to(dtype) for i in range(count)]
    check(lambda *pieces: flow.cat(pieces, 1), *pieces)
    assert set(launches) == {"map_many"} and len(launches) <= most


@pytest.mark.usefixtures("thorough")
def test_cat_of_uneven_pieces(launches, scale):
    pieces = [flow.randn(n) for n in (1, 20000 * scale + 3, 4, 9000, 7)]
    check(lambda *pieces: flow.cat(pieces), *pieces)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular", "constant"])
@pytest.mark.usefixtures("thorough")
def test_pad(launches, scale, mode):
    check(lambda x: F.pad(x, (2, 1, 0, 3), mode), flow.randn(scale, 3, 5, 6))
    assert set(launches) <= {"map", "map_many"}


def test_factories(launches):
    assert_close(flow.arange(2, 700, device="cuda"), flow.arange(2, 700))
    assert flow.full((2,), 2**62 + 1, device="cuda").tolist() == [2**62 + 1] * 2
    assert flow.zeros(2, dtype=flow.bool, device="cuda").fill_(0.5).tolist() == [True] * 2
    assert set(launches) == {"count", "map"}


def test_a_conversion_keeps_a_private_layout(gpu):
    x = flow.randn(2, 8, 3, 3, device="cuda")
    y = x + x.contiguous(memory_format=flow.channels_last)
    assert y._storage.is_private and y.half()._storage.is_private
    assert flow.cat([y, y], 1)._storage.is_private


@pytest.mark.usefixtures("gpu")
@configured(jit=False)
def test_what_runs_on_cupy_has_the_cpus_values_where_cupys_own_differ():
    sizes = flow.tensor([0, 0.1, 1, 3, 7e9, math.inf, math.nan], dtype=flow.float64)
    integers = flow.tensor([2**62 + 1, -(2**62) - 1, 64, 2**32, 3, -3, -1])
    for x in flow.cat([sizes, -sizes]), integers:
        for function in flow.fmod, flow.remainder, flow.floor_divide:
            check(lambda x, f=function: f(x[:, None], x), x)
    for x in integers, integers.to(flow.uint8):
        check(lambda x: flow.stack([x[:, None] << x, x[:, None] >> x]), x)
    check(lambda x: x.nextafter(x + 1), flow.zeros(2))
