"""Tensors print as PyTorch's do, but for the package's name."""

import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rillflow as flow
from tests.twins import both, evaluated

DTYPES = ["bool", "uint8", "int64", "float16", "bfloat16", "float32", "float64", "complex64"]


@pytest.fixture(autouse=True)
def default_options():
    yield
    both(lambda fw: fw.set_printoptions(profile="default"))


def assert_same_text(function, *args):
    ours, theirs = both(function, *args)
    # The name's length decides where a line of remarks breaks.
    joined = (re.sub(r",\s+(?=[a-z_]+=)", ", ", text) for text in (ours, theirs))
    assert next(joined).replace("rillflow", "torch") == next(joined)
    assert "rillflow" in ours or ours == theirs


@pytest.mark.slow
@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    shape=st.lists(st.sampled_from([1, 2, 3, 7, 13]), max_size=3),
    dtype=st.sampled_from(DTYPES),
    scale=st.sampled_from([1e-6, 1e-3, 1, 1, 50, 1e4, 1e9]),
    whole=st.booleans(),
    special=st.sampled_from([None, None, 0.0, -0.0, np.nan, np.inf, -np.inf]),
    options=st.fixed_dictionaries(
        {},
        optional={
            "precision": st.integers(0, 8),
            "threshold": st.sampled_from([0, 5, 100]),
            "edgeitems": st.integers(1, 4),
            "linewidth": st.integers(20, 120),
            "sci_mode": st.booleans(),
        },
    ),
)
def test_values(shape, dtype, scale, whole, special, options):
    rng = np.random.default_rng(0)
    array = np.array(rng.normal(size=shape) * scale)
    array = array.round() if whole else array
    if special is not None:
        array = np.where(rng.random(shape) < 0.3, special, array)
    if dtype == "complex64":
        array = array + 1j * rng.normal(size=shape)
    values = torch.tensor(array).to(getattr(torch, dtype))

    def text(fw):
        fw.set_printoptions(profile="default", **options)
        return repr(fw.from_dlpack(values))

    assert_same_text(text)


@pytest.mark.parametrize(
    "expression",
    [
        "repr(fw.arange(2000))",
        "repr(fw.arange(8000.0).view(20, 20, 20))",
        "str(fw.arange(6).view(2, 3).T)",
        "repr(fw.ones(1).expand(10**6, 10**6))",
        "repr(fw.zeros(3))",
        "repr(fw.tensor([float('nan'), float('inf')]))",
        "repr(fw.tensor([1e300, 1e-300], dtype=fw.float64))",
        "repr(fw.tensor([2**63 - 1, -(2**63)]))",
        "repr(fw.tensor([1.5, 2]).to(fw.float8_e4m3fn))",
        "repr(fw.tensor([1, 2]).to(fw.uint32))",
        "repr([fw.empty(0), fw.empty(0, 3), fw.empty(0).long(), fw.empty(2, 0).bool()])",
        "repr([fw.empty(2, 3, device='meta'), fw.empty(0, dtype=fw.int64, device='meta')])",
        "repr([fw.ones(n, requires_grad=True) for n in range(30)])",
        "repr(fw.nn.Parameter(fw.ones(2, 2)))",
        "repr(fw.nn.Parameter(fw.ones(2), requires_grad=False))",
        "repr(type('Tagged', (fw.Tensor,), {'__module__': 'm'})([[1, 2], [3, 4]]))",
        "repr(fw.ones(2, 3).shape)",
        "repr((fw.finfo(fw.float32), fw.finfo(fw.bfloat16), fw.iinfo(fw.int8)))",
        "f'{fw.tensor(1.5)} {fw.tensor(1 / 3):.2f} {fw.tensor(3):04d} {fw.ones(2)}'",
        "'%.1f %d %s' % ((fw.tensor(1.5),) * 3)",
    ],
)
def test_expressions(expression):
    assert_same_text(evaluated, expression)


@pytest.mark.parametrize("profile", ["short", "full"])
def test_profiles(profile):
    def text(fw):
        fw.set_printoptions(profile=profile)
        return repr(fw.arange(1200).view(30, 40) / 8)

    assert_same_text(text)


def test_the_default_dtype_goes_unsaid():
    def text(fw):
        fw.set_default_dtype(fw.float64)
        try:
            return repr([fw.ones(1), fw.ones(1).float(), fw.ones(1).cdouble(), fw.ones(1).cfloat()])
        finally:
            fw.set_default_dtype(fw.float32)

    assert_same_text(text)


def test_a_result_names_its_operation():
    x = flow.ones(1, requires_grad=True)
    assert re.fullmatch(r"tensor\(\[2\.\], grad_fn=<MulBackward\d?>\)", repr(x * 2))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"profile": "long"}, ValueError, "profile must be"),
        ({"precision": -1}, ValueError, "precision must not be negative"),
        ({"precision": 2.5}, TypeError, "precision must be an integer"),
        ({"threshold": "all"}, TypeError, "threshold must be a number"),
    ],
)
def test_bad_options_change_nothing(options, error, message):
    with pytest.raises(error, match=f"set_printoptions: {message}"):
        flow.set_printoptions(**options)
    assert repr(flow.tensor(0.5)) == "tensor(0.5000)"


def test_a_format_needs_a_single_value():
    with pytest.raises(TypeError, match="suits only a 0-d tensor"):
        format(flow.ones(1), ".2f")
