"""Sizes that are negative, overflow or cannot be allocated are refused at once, and clearly."""

import numpy as np
import pytest

import rillflow as flow
from rillflow import nn
from rillflow._backends.cpu.runtime import allocator
from tests.table.running import assert_clear

X = flow.ones(1)

OF_A_SHAPE = {
    "Tensor": lambda shape: flow.Tensor(*shape),
    "Tensor(Size)": lambda shape: flow.Tensor(flow.Size(shape)),
    "LongTensor": lambda shape: flow.LongTensor(*shape),
    "empty": flow.empty,
    "zeros": flow.zeros,
    "ones": flow.ones,
    "zeros(size=)": lambda shape: flow.zeros(size=shape),
    "zeros(out=)": lambda shape: flow.zeros(shape, out=flow.empty(0)),
    "ones(bool)": lambda shape: flow.ones(shape, dtype=flow.bool),
    "full": lambda shape: flow.full(shape, 2.5),
    "empty_strided": lambda shape: flow.empty_strided(shape, [shape[-1] % 2**62, 1][-len(shape) :]),
    "rand": flow.rand,
    "rand(float64)": lambda shape: flow.rand(shape, dtype=flow.float64),
    "randn": flow.randn,
    "randn(complex64)": lambda shape: flow.randn(shape, dtype=flow.complex64),
    "randint": lambda shape: flow.randint(5, shape),
    "normal": lambda shape: flow.normal(0, 1, shape),
    "new": lambda shape: X.new(*shape),
    "new_empty": X.new_empty,
    "new_zeros": X.new_zeros,
    "new_ones": X.new_ones,
    "new_full": lambda shape: X.new_full(shape, 3),
    "resize_": lambda shape: X.clone().resize_(shape),
    "repeat": X.repeat,
    "tile": X.tile,
}
OF_A_SIZE = {
    "eye": flow.eye,
    "arange": flow.arange,
    "linspace": lambda n: flow.linspace(0, 1, n),
    "logspace": lambda n: flow.logspace(0, 1, n),
    "randperm": flow.randperm,
    "UntypedStorage": flow.UntypedStorage,
    "Linear(in)": lambda n: nn.Linear(n, 2),
    "Linear(out)": lambda n: nn.Linear(2, n),
    "Embedding(rows)": lambda n: nn.Embedding(n, 2),
    "Embedding(width)": lambda n: nn.Embedding(2, n),
    "EmbeddingBag": lambda n: nn.EmbeddingBag(n, 2),
    "Conv1d(in)": lambda n: nn.Conv1d(n, 2, 1),
    "Conv2d(out)": lambda n: nn.Conv2d(2, n, 1),
    "Conv3d(kernel)": lambda n: nn.Conv3d(2, 2, n),
    "ConvTranspose1d(kernel)": lambda n: nn.ConvTranspose1d(2, 2, n),
    "ConvTranspose2d(in)": lambda n: nn.ConvTranspose2d(n, 2, 1),
    "ConvTranspose3d(out)": lambda n: nn.ConvTranspose3d(2, n, 1),
    "BatchNorm2d": nn.BatchNorm2d,
    "InstanceNorm1d": lambda n: nn.InstanceNorm1d(n, affine=True),
    "GroupNorm": lambda n: nn.GroupNorm(1, n),
    "LayerNorm": nn.LayerNorm,
    "RMSNorm": nn.RMSNorm,
    "PReLU": nn.PReLU,
    "Bilinear": lambda n: nn.Bilinear(2, n, 2),
    "RNN(input)": lambda n: nn.RNN(n, 2),
    "LSTM(hidden)": lambda n: nn.LSTM(2, n),
    "GRUCell": lambda n: nn.GRUCell(2, n),
    "MultiheadAttention": lambda n: nn.MultiheadAttention(n, 1),
    "TransformerEncoderLayer": lambda n: nn.TransformerEncoderLayer(2, 1, n),
    "Upsample": lambda n: nn.Upsample(n)(X.view(1, 1, 1)),
    "AdaptiveAvgPool1d": lambda n: nn.AdaptiveAvgPool1d(n)(X.view(1, 1, 1)),
    "AdaptiveMaxPool2d": lambda n: nn.AdaptiveMaxPool2d(n)(X.view(1, 1, 1)),
    "hann_window": flow.hann_window,
    "one_hot": lambda n: nn.functional.one_hot(flow.tensor([0]), n - 1),
}

NEGATIVE = [(-1,), (2, -7), (-2, -3), (0, -1), (-(2**63),), (-(2**70), 1)]
OVERFLOWING = [(2**63,), (2**32, 2**32), (3, 2**62), (2**64 + 1, 1), (10**30, 2), (0, 2**63)]
UNALLOCATABLE = [(2**57,), (2**28, 2**28)]  # More than any address space of today holds.


def refusal(make, size):
    """The message with which `make(size)` is refused, having kept no memory."""
    in_use = allocator.usage()[0]
    with pytest.raises((RuntimeError, ValueError)) as caught:
        make(size)
    assert_clear(caught.value)
    assert allocator.usage()[0] <= in_use
    return str(caught.value)


@pytest.mark.parametrize("name", OF_A_SHAPE)
def test_bad_shapes(name):
    make = OF_A_SHAPE[name]
    for shape in NEGATIVE:
        assert "negative" in refusal(make, shape)
    for shape in OVERFLOWING:
        assert "would exceed" in refusal(make, shape)
    for shape in UNALLOCATABLE:
        assert "out of memory" in refusal(make, shape)


@pytest.mark.parametrize("name", OF_A_SIZE)
@pytest.mark.parametrize("size", [-1, -(2**63) - 1, 2**56, 2**63, 10**30])
def test_bad_sizes(name, size):
    assert refusal(OF_A_SIZE[name], size)


@pytest.mark.parametrize("name", sorted(OF_A_SHAPE.keys() - {"Tensor(Size)", "empty_strided"}))
def test_a_size_must_be_an_integer(name):
    for size in 2.0, "2", None:
        with pytest.raises(TypeError) as caught:
            OF_A_SHAPE[name]((2, size))
        assert_clear(caught.value)


@pytest.mark.parametrize("name", OF_A_SHAPE)
def test_good_shapes(name):
    for shape in (0,), (3, 0), (np.int32(2), flow.tensor(3)):
        assert OF_A_SHAPE[name](shape).shape == tuple(map(int, shape))


def test_the_message_gives_the_shape():
    assert refusal(flow.zeros, (2, -7)) == "zeros: sizes must not be negative, got (2, -7)"
    assert refusal(flow.ones, [1] * 65).endswith("at most 64 dimensions, not 65")


@pytest.mark.parametrize("name", ["empty", "zeros", "rand", "randn"])
def test_meta_tensors_need_no_memory_but_keep_the_limits(name):
    make = getattr(flow, name)
    assert make(2**28, 2**28, device="meta").numel() == 2**56
    for shape in NEGATIVE + OVERFLOWING:
        assert refusal(lambda shape: make(shape, device="meta"), shape)


@pytest.mark.parametrize("name", ["empty", "zeros", "ones", "rand", "randn"])
def test_copies_of_a_huge_view_are_refused(name):
    assert "out of memory" in refusal(getattr(flow, f"{name}_like"), X.expand(2**57))


def test_a_refused_size_changes_nothing():
    x, state = flow.ones(2), flow.get_rng_state()
    for shape in NEGATIVE + OVERFLOWING + UNALLOCATABLE:
        refusal(x.resize_, shape)
    for shape in NEGATIVE + OVERFLOWING:
        refusal(flow.randn, shape)
    assert x.tolist() == [1, 1]
    assert flow.equal(state, flow.get_rng_state())
