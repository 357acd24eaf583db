"""Padding against PyTorch: every width around the limits, in every mode and rank."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rillflow as flow
from tests.twins import agree, both

EDGE_MODES = ["reflect", "replicate", "circular"]
MODES = ["constant", *EDGE_MODES]
LAYERS = {
    "ZeroPad": "constant",
    "ReflectionPad": "reflect",
    "ReplicationPad": "replicate",
    "CircularPad": "circular",
}


def counting(fw, *shape, dtype="float64"):
    return fw.arange(1, np.prod(shape) + 1).reshape(shape).to(getattr(fw, dtype))


def padded_with_gradient(fw, shape, widths, mode):
    x = counting(fw, *shape).requires_grad_()
    y = fw.nn.functional.pad(x, widths, mode)
    return y, fw.autograd.grad(y, x, counting(fw, *y.shape))


def is_unset_in_pytorch(size, before, after):
    """Circular padding that wraps further than what cropping leaves reads unset memory there."""
    return max(before, after) > size + min(before, 0) + min(after, 0) and min(before, after) < 0


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("size", [1, 2, 4])
def test_every_pair_of_widths(mode, size):
    for widths in itertools.product(range(-size - 1, size + 2), repeat=2):
        if mode == "circular" and is_unset_in_pytorch(size, *widths):
            with pytest.raises(RuntimeError, match=r"pad: padding .* must"):
                padded_with_gradient(flow, (2, size), widths, mode)
        else:
            agree(padded_with_gradient, (2, size), widths, mode)


@st.composite
def paddings(draw):
    sizes = draw(st.lists(st.integers(2, 4), min_size=1, max_size=3))
    widths = [draw(st.integers(low, n - 1)) for n in reversed(sizes) for low in (-1, 0)]
    batch = draw(st.sampled_from([(), (0,), (2,)]))
    return (*batch, 2, *sizes), widths


@pytest.mark.parametrize("mode", MODES)
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(paddings())
def test_several_dimensions_batched_or_not(mode, case):
    assert agree(padded_with_gradient, *case, mode) is not None


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_derivatives_up_to_the_third(mode, rank):
    def derivatives(fw):
        x = (counting(fw, 1, 2, *[3] * rank) / 10).requires_grad_()
        found = [fw.nn.functional.pad(x, (2, 1, -1, 1, 0, 2)[: 2 * rank], mode)]
        for _ in range(3):
            found += fw.autograd.grad(found[-1].sin().sum(), x, create_graph=True)
        return found

    assert agree(derivatives) is not None


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("ndim", range(7))
def test_which_ranks_take_how_many_widths(mode, ndim):
    for count in range(9):
        agree(
            lambda fw, n: fw.nn.functional.pad(fw.ones([2] * ndim), [1] * n, mode),
            count,
            kind=False,
        )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", ["uint8", "int64", "float16", "bfloat16", "complex64"])
def test_dtypes(mode, dtype):
    def padded(fw):
        return fw.nn.functional.pad(counting(fw, 2, 3, 3, dtype=dtype), (1, 2, 2, 0), mode)

    assert agree(padded) is not None


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("widths", [(0, 0), (-1, 0), (1, 1)])
def test_the_result_never_shares_the_input(mode, widths):
    x = flow.ones(2, 3)
    flow.nn.functional.pad(x, widths, mode).zero_()
    assert x.tolist() == [[1] * 3] * 2


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate"])
@pytest.mark.parametrize("memory_format", ["channels_last", "contiguous_format"])
def test_the_memory_format_is_kept(mode, memory_format):
    def strides(fw):
        x = counting(fw, 2, 3, 4, 4).contiguous(memory_format=getattr(fw, memory_format))
        return fw.nn.functional.pad(x, (1, 2, 1, 0), mode).stride()

    assert agree(strides) is not None


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("width", [2**40, 2**62, 2**63, -(2**62) - 3, -(2**64)])
def test_huge_widths_are_refused(mode, width):
    with pytest.raises(RuntimeError, match=r"^pad: "):
        flow.nn.functional.pad(flow.ones(1, 2, 3, 3), [width] * 4, mode)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_layers(name, rank):
    for padding, batch in itertools.product([1, -1, (2, 0, -1, 1, 0, 1)[: 2 * rank]], [(), (2,)]):
        ours, theirs = both(lambda fw, p: getattr(fw.nn, f"{name}{rank}d")(p), padding)
        assert (repr(ours), ours.padding) == (repr(theirs), theirs.padding)
        assert isinstance(ours, getattr(flow.nn, f"ConstantPad{rank}d")) == (name == "ZeroPad")
        x = counting(flow, *batch, 2, *[3] * rank)
        assert ours(x).tolist() == theirs(torch.from_numpy(x.numpy())).tolist()
        assert flow.equal(ours(x), flow.nn.functional.pad(x, ours.padding, LAYERS[name]))


@pytest.mark.parametrize("name", ["ReflectionPad", "ReplicationPad", "CircularPad"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_layers_refuse_other_ranks(name, rank):
    layer = getattr(flow.nn, f"{name}{rank}d")(1)
    for ndim in rank, rank + 3:
        with pytest.raises((RuntimeError, ValueError), match="dimensions"):
            layer(flow.ones([2] * ndim))


@pytest.mark.parametrize("mode", ["zeros", *EDGE_MODES])
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("padding", [1, "same", "valid", (2, 0, 1), 5])
@pytest.mark.filterwarnings("ignore:Using padding")
def test_convolutions_pad_in_their_mode(mode, rank, padding):
    def convolved(fw, batch):
        widths = padding[:rank] if isinstance(padding, tuple) else padding
        build = getattr(fw.nn, f"Conv{rank}d")
        layer = build(2, 1, 2, padding=widths, padding_mode=mode, bias=False, dtype=fw.float64)
        layer.weight.data.copy_(counting(fw, *layer.weight.shape))
        x = counting(fw, *batch, 2, *[4] * rank).requires_grad_()
        return (y := layer(x)), fw.autograd.grad(y.square().sum(), [x, layer.weight])

    for batch in (), (2,):
        agree(convolved, batch)
