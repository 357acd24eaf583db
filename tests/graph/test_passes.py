"""Each pass alone: it must make its change, and keep the results."""

import functools

import numpy as np
import pytest

import rillflow as flow
from rillflow import nn
from rillflow._backends.cpu.graph.batch_norm import expand_batch_norm
from rillflow._backends.cpu.graph.epilogues import fuse_epilogues
from rillflow._backends.cpu.graph.packing import pack_weights
from rillflow._backends.cpu.graph.reduction_fusion import fuse_reductions
from rillflow._backends.fusion import fuse_pointwise
from rillflow._graph import interpreter
from rillflow._graph.memory import Buffer, plan_memory
from rillflow._graph.passes.batch_norm import fold_batch_norm
from rillflow._graph.passes.common_subexpressions import merge_common_subexpressions
from rillflow._graph.passes.constants import fold_constants
from rillflow._graph.passes.copies import drop_copies
from rillflow._graph.passes.hoisting import hoist
from rillflow.nn import functional as F
from tests.graph.programs import Traced


def normalized(*layers):
    model = nn.Sequential(*layers).eval()
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(0.5 if "var" in name else -1, 1)
    return model


def test_a_program_prints_as_it_reads():
    weight = flow.ones(3, 2)
    traced = Traced(lambda x: (x[:, 1:] @ weight.t()).add_(1), flow.ones(4, 3))
    assert str(traced.program).splitlines() == [
        "input %0: float32[4, 3]",
        "input %1: float32[3, 2]",
        "%2: float32[4, 2] = window(%0, slice[0:4, 1:3])",
        "%3: float32[2, 3] = window(%1, permute(1, 0))",
        "%4: float32[4, 3] = matmul(%2, %3)",
        "%5: float32[4, 3] = add(%4, 1)",
        "return %5",
    ]


def test_dead_code():
    traced = Traced(lambda x: (x.exp().sum(), x.sin())[1], flow.randn(3))
    assert traced.names == ["exp", "sum", "sin"]
    assert traced.after().names == ["sin"]


def test_copies_go_but_for_an_input_that_is_returned():
    traced = Traced(lambda x: (x.clone().sin().clone(), x.clone(), x.double()), flow.randn(3))
    assert traced.after(drop_copies).names == ["sin", "copy", "copy"]


def test_common_subexpressions():
    def function(x):
        return (
            x.exp() * 2 + x.exp() * 2,
            x.long() + 1,
            x.long() + 1.0,
            1 / (x * 0.0),
            1 / (x * -0.0),
        )

    counts = Traced(function, flow.rand(3) + 1).after(merge_common_subexpressions).counts
    assert (counts["exp"], counts["mul"], counts["add"]) == (1, 3, 3)


def test_constants_fold_unless_they_are_large():
    def function(x):
        mask = flow.ones(4, 4).tril() * flow.tensor(2.0).sqrt()
        return x * mask + flow.zeros(2**16, 4, 4)[0]

    assert Traced(function, flow.randn(4, 4)).after(fold_constants).names == ["mul", "full", "add"]


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("affine", [False, True])
def test_batch_norm_folds_into_a_convolution(bias, affine):
    model = normalized(nn.Conv2d(4, 6, 3, groups=2, bias=bias), nn.BatchNorm2d(6, affine=affine))
    traced = Traced(model, flow.randn(2, 4, 5, 5))
    traced.after(functools.partial(fold_batch_norm, weights=traced.weights))
    assert (traced.counts["conv"], traced.counts["batch_norm"]) == (1, 0)


def test_batch_norm_stays_where_the_convolution_has_another_use():
    conv, norm = normalized(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3))
    traced = Traced(lambda x: norm(y := conv(x)) + y, flow.randn(2, 2, 3, 3))
    traced.after(functools.partial(fold_batch_norm, weights=traced.weights))
    assert (traced.counts["conv"], traced.counts["batch_norm"]) == (1, 1)


def test_batch_norm_stays_in_half_precision():
    model = normalized(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3)).half()
    traced = Traced(model, flow.randn(2, 2, 3, 3).half())
    traced.after(functools.partial(fold_batch_norm, weights=traced.weights))
    assert (traced.counts["conv"], traced.counts["batch_norm"]) == (1, 1)


def test_batch_norm_shares_a_pass_with_the_residual_and_the_activation():
    norm = normalized(nn.BatchNorm2d(3))
    traced = Traced(lambda x: (norm(x) + x).relu(), flow.randn(2, 3, 4, 4))
    last = traced.after(expand_batch_norm, fuse_pointwise).program.nodes[-1]
    assert str(last.attrs["expression"]) == "batch_norm > add > relu"


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(5, 192, 3, 2, 1), (2, 5, 7, 9)),
        (lambda: nn.Conv1d(500, 192, 1), (1, 500, 3)),
        (lambda: nn.Linear(2000, 192), (7, 2000)),
    ],
)
def test_weights_are_packed_ahead(layer, shape):
    traced = Traced(layer(), flow.randn(shape))
    pack_weights(traced.program, traced.weights)
    preparation = hoist(traced.program, traced.weights)
    assert {x.primitive.name for x in preparation.nodes} == {"window", "copy"}
    assert "copy" not in traced.names and "packed=True" in str(traced.program)
    known = dict(zip(traced.program.inputs, traced.arrays(), strict=False))
    traced.check(interpreter.evaluate(preparation.nodes, known, preparation.outputs))


def test_pointwise_chains_fuse():
    def function(x, y):
        z = (x * y + 1).tanh()
        return flow.where(z > 0, z, x.sigmoid() * (x < y)), z

    assert Traced(function, flow.randn(5, 19), flow.randn(19)).after(fuse_pointwise).names == [
        "fused"
    ]


def test_a_chain_ends_where_something_else_needs_its_result():
    def function(x):
        y = (x + 1).exp()
        return (y / y.sum()).log()

    assert Traced(function, flow.randn(9)).after(fuse_pointwise).names == ["fused", "sum", "fused"]


@pytest.mark.parametrize("dims", [(0,), (1,), (0, 2), None])
def test_reductions_fuse_with_what_they_sum(dims):
    traced = Traced(lambda x, y: ((x - y) ** 2 * 0.5).sum(dims), *flow.randn(2, 3, 5, 11))
    assert traced.after(fuse_pointwise, fuse_reductions).names == ["fused_sum"]


@pytest.mark.parametrize(
    ("layer", "shape", "name"),
    [
        (lambda: nn.Linear(21, 21), (13, 21), "fused_matmul"),
        (lambda: nn.Linear(800, 800), (2, 7, 800), "fused_matmul"),
        (lambda: nn.Conv2d(9, 9, 3, padding=1), (2, 9, 5, 7), "fused_conv"),
        (lambda: nn.Conv2d(9, 9, 3, padding=1, groups=9), (2, 9, 5, 7), "fused_conv"),
        (lambda: nn.Conv2d(200, 200, 3, padding=1), (1, 200, 3, 3), "fused_conv"),
    ],
)
@pytest.mark.parametrize("lies_like_the_product", [False, True])
def test_bias_residual_and_activation_become_an_epilogue(layer, shape, name, lies_like_the_product):
    layer, x = layer(), flow.randn(shape)
    residual = (
        layer(x).detach()
        if lies_like_the_product
        else flow.randn(shape[::-1]).permute(*range(len(shape))[::-1])
    )
    traced = Traced(lambda x, residual: F.gelu(layer(x) + residual) * 2, x, residual)
    assert traced.after(fuse_pointwise, fuse_epilogues).names == [name]


@pytest.mark.parametrize(
    ("channels", "kernel", "stride", "groups"),
    [(16, 3, 1, 1), (18, 3, 2, 1), (18, 4, 2, 3), (18, 1, 2, 1), (18, 3, 2, 18), (3, 7, 2, 1)],
    ids=["winograd", "phases", "groups", "gaps", "depthwise", "scattered"],
)
def test_a_transposed_convolution_takes_an_epilogue(channels, kernel, stride, groups):
    layer = nn.ConvTranspose2d(144, channels, kernel, stride, kernel // 2, groups=groups)
    x = flow.randn(2, 144, 8, 12)
    traced = Traced(lambda x, residual: F.relu(layer(x) + residual), x, -layer(x).detach() / 2)
    assert traced.after(fuse_pointwise, fuse_epilogues).names == ["fused_conv"]


def test_each_update_follows_its_gradient_at_once():
    class Train(nn.Graph):
        def __init__(self):
            super().__init__()
            self.model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(3)))
            self.add_optimizer(flow.optim.SGD(self.model.parameters(), 0.1, momentum=0.9))

        def build(self, x):
            self.model(x).sum().backward()

    (graph := Train())(flow.randn(8, 8))
    names = [
        name for name in str(graph).replace("(", " ").split() if name in ("matmul", "sgd_momentum")
    ]
    assert "".join(name[0] for name in names) == "mm" + "mms" * 2 + "ms"


@pytest.mark.parametrize("rng", range(5), indirect=True)
def test_buffers_that_live_together_never_overlap(rng):
    spans = np.sort(rng.integers(0, 60, (80, 2)))
    buffers = [Buffer(int(rng.integers(0, 5000)), *span) for span in spans.tolist()]
    size = plan_memory(buffers, 64)
    busiest = 0
    for time in range(60):
        alive = sorted(
            (x.offset, x.nbytes) for x in buffers if x.first <= time <= x.last and x.nbytes
        )
        ends = [start + nbytes for start, nbytes in alive]
        assert all(
            end <= start for end, (start, _) in zip(ends, [*alive[1:], (size, 0)], strict=False)
        )
        busiest = max(busiest, sum(nbytes for _, nbytes in alive))
    assert size <= 1.25 * busiest


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ((x * x).mean(-1) - x.mean(-1) * x.mean(-1)).sqrt(),
        lambda x: (x * x - x.flip(0) * x.flip(0)).sum(-1),
        lambda x: (x.t() @ x[:, :1].expand(-1, 32)) * 0 * 0.3 + x.t()[:, :32] * 0.3 - 0.3 * x[0, 0],
    ],
    ids=["chain", "sum", "epilogue"],
)
def test_fusion_rounds_each_operators_result(function):
    x = flow.full((512, 32), 0.3)
    assert not function(x).any() and not nn.Graph.trace(function)(x).any()
