"""Poolings and transposed convolutions refuse bad geometry: in each rank, as functions and layers.

Every case is a good call with one thing spoiled.
"""

import itertools
from typing import NamedTuple

import pytest
import torch

import rillflow as flow
from rillflow.nn import functional as F
from tests.settings import configured
from tests.table.running import assert_clear, assert_close

SIDE = 4


class Kind(NamedTuple):
    function: str
    layer: str
    settings: dict
    """The arguments of a good call, each of them a size for every dimension."""


WINDOW = {"kernel_size": 2, "stride": 2}
KINDS = [
    Kind("max_pool", "MaxPool", WINDOW | {"padding": 0, "dilation": 1}),
    Kind("avg_pool", "AvgPool", WINDOW | {"padding": 0}),
    Kind("max_unpool", "MaxUnpool", WINDOW | {"padding": 0}),
    Kind("adaptive_avg_pool", "AdaptiveAvgPool", {"output_size": 2}),
    Kind("adaptive_max_pool", "AdaptiveMaxPool", {"output_size": 2}),
    Kind("conv_transpose", "ConvTranspose", WINDOW | {"padding": 0, "dilation": 1}),
]
MAX_POOL, AVG_POOL, UNPOOL, _, _, TRANSPOSED = KINDS


class Case(NamedTuple):
    kind: Kind
    rank: int
    as_layer: bool

    def __repr__(self):
        return f"{self.kind.layer if self.as_layer else self.kind.function}{self.rank}d"

    def last(self, name, size):
        """A setting that is spoiled in the last dimension alone."""
        return {name: (*[self.kind.settings.get(name, 0)] * (self.rank - 1), size)}

    def run(self, framework, shape=None, index=0, output_size=None, **changes):
        x = framework.ones((2, 3, *[SIDE] * self.rank) if shape is None else shape)
        settings, inputs, extras = self.kind.settings | changes, [x], {}
        if self.kind is UNPOOL:
            inputs.append(framework.zeros(x.shape, dtype=framework.int64))
            inputs[1].view(-1)[-1:] = index
        if output_size is not None:
            (settings if "output_size" in settings else extras)["output_size"] = output_size
        if self.as_layer:
            channels = (3, 2) if self.kind is TRANSPOSED else ()
            layer = getattr(framework.nn, repr(self))(*channels, **settings)
            return layer(*inputs, **extras)
        if self.kind is TRANSPOSED:
            kernel = settings.pop("kernel_size")
            kernel = [kernel] * self.rank if isinstance(kernel, int) else kernel
            inputs.append(framework.ones(3, 2, *kernel))
        return getattr(framework.nn.functional, repr(self))(*inputs, **settings, **extras)

    def assert_refused(self, pattern, **changes):
        with pytest.raises((RuntimeError, ValueError, IndexError), match=pattern) as ours:
            self.run(flow, **changes)
        assert_clear(ours.value)
        with pytest.raises((RuntimeError, ValueError, IndexError, AssertionError)):
            self.run(torch, **changes)


def cases(kinds=KINDS, having=None, forms=(False, True)):
    chosen = [kind for kind in kinds if having is None or having in kind.settings]
    product = itertools.product(chosen, (1, 2, 3), forms)
    return pytest.mark.parametrize("case", list(itertools.starmap(Case, product)), ids=repr)


@cases()
def test_the_unspoiled_call_is_good(case):
    for shape in None, (3, *[SIDE] * case.rank):
        assert_close(case.run(flow, shape), case.run(torch, shape), values=False)


@cases()
def test_wrong_rank(case):
    for ndim in {*range(7)} - {case.rank + 1, case.rank + 2}:
        expected = f"input must have {case.rank + 1} or {case.rank + 2} dimensions, got shape"
        case.assert_refused(expected, shape=(3,) * ndim)


@cases(having="stride")
def test_kernel_stride_and_dilation_must_be_positive(case):
    """PyTorch is not asked, since it leaves some of these unchecked."""
    names = {"kernel_size", "stride", "dilation"} & case.kind.settings.keys()
    for name, size in itertools.product(sorted(names), (0, -1, -(2**40))):
        if case.kind is TRANSPOSED and name == "kernel_size" and size < 0 and not case.as_layer:
            continue  # The kernel is the weight's shape.
        for changes in {name: size}, case.last(name, size):
            with pytest.raises(RuntimeError, match=f"{name} must be positive, got") as error:
                case.run(flow, **changes)
            assert_clear(error.value)


@cases([MAX_POOL, AVG_POOL, TRANSPOSED])
def test_negative_padding(case):
    case.assert_refused("padding must not be negative", **case.last("padding", -1))


@cases([MAX_POOL, AVG_POOL, TRANSPOSED])
def test_too_many_strides(case):
    case.assert_refused("stride must be one integer or", stride=(2,) * (case.rank + 1))


@cases([MAX_POOL, AVG_POOL])
def test_windows_that_do_not_fit(case):
    case.assert_refused("the kernel spans", **case.last("kernel_size", SIDE + 1))
    case.assert_refused("at most half of kernel_size", **case.last("padding", 2))
    case.assert_refused("empty only in its batch", shape=(2, 3, *[SIDE] * (case.rank - 1), 0))
    if case.kind is MAX_POOL:
        case.assert_refused("the kernel spans", **case.last("dilation", SIDE))


@cases(having="output_size")
def test_negative_adaptive_size(case):
    for size in -1, case.last("output_size", -3)["output_size"]:
        case.assert_refused("output_size must not be negative", output_size=size)


@cases(having="output_size")
def test_too_many_adaptive_sizes(case):
    case.assert_refused("output_size must be one size or", output_size=(2,) * (case.rank + 1))


@cases([UNPOOL, TRANSPOSED])
def test_padding_that_leaves_a_negative_size(case):
    case.assert_refused("the output's size must", **case.last("padding", SIDE + 1))


@cases([UNPOOL, TRANSPOSED], forms=[True])
@pytest.mark.parametrize("size", [-1, 2 * SIDE - 2, 2 * SIDE + 2])
def test_an_output_size_that_no_input_could_have(case, size):
    case.assert_refused("output_size must", output_size=(*[2 * SIDE] * (case.rank - 1), size))


@cases([TRANSPOSED])
def test_output_padding(case):
    case.assert_refused("must not be negative", **case.last("output_padding", -1))
    case.assert_refused("must be smaller than the stride", **case.last("output_padding", 2))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_weight_of_the_wrong_rank(rank):
    for ndim in {*range(7)} - {rank + 2}:
        with pytest.raises(RuntimeError, match=f"weight must have {rank + 2} dimensions"):
            getattr(F, f"conv_transpose{rank}d")(flow.ones([3] * (rank + 2)), flow.ones([3] * ndim))


@cases([UNPOOL])
@pytest.mark.parametrize("jit", [False, True])
def test_index_out_of_range(case, jit):
    area = (2 * SIDE) ** case.rank
    with configured(jit=jit, tune_small=jit):
        assert_close(case.run(flow, index=area - 1), case.run(torch, index=area - 1))
        for index in area, -1, 2**40, -(2**63):
            case.assert_refused(f"index {index} is out of range", index=index)


@pytest.mark.parametrize("jit", [False, True])
def test_indices_that_were_overwritten_cannot_send_a_gradient_astray(jit):
    with configured(jit=jit, tune_small=jit):
        x = flow.randn(2, 3, 4, 4, requires_grad=True)
        values, indices = F.max_pool2d(x, 2, return_indices=True)
        indices.data.fill_(16)
        with pytest.raises(RuntimeError, match="index 16 is out of range"):
            values.sum().backward()
