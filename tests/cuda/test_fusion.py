"""A GPU's passes: fused programs must have few nodes, and eager mode's values."""

import copy

import pytest

import rillflow as flow
from rillflow import nn, optim
from rillflow.nn import functional as F
from tests.table.running import assert_close

pytestmark = pytest.mark.usefixtures("gpu")


def names(graph):
    """Those of its latest program's nodes that do work."""
    program = list(graph._steps.values())[-1].recording.program
    return [x.primitive.name for x in program.nodes if x.primitive.name != "window"]


CHAINS = {
    "half": lambda x, n: F.gelu(x.bfloat16() * 0.1 + 0.1) + x,
    "rounding": lambda x, n: ((x.half() + 1000) - 1000 > 0.1) * x.double() * 0.1,
    "integers": lambda x, n: ((n * 100).to(flow.int8) + 100).to(flow.int32) * 3 + (x > 0),
    "two results": lambda x, n: (y := (x * n).bfloat16(), y.float().exp()),
}


@pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)
def test_a_chain_is_one_kernel_with_eager_modes_bits(chain, request):
    shape = (1031, 264) if request.config.option.cuda else (5, 8)
    x, n = flow.randn(shape).cuda(), flow.randint(-9, 9, shape).cuda()
    graph = nn.Graph.trace(chain)
    assert_close(graph(x, n), chain(x, n), tolerance=0)
    assert names(graph) == ["fused"]


def test_a_linear_layer_keeps_its_bias_and_its_precision():
    layer, x = nn.Linear(8, 16).cuda().bfloat16(), flow.randn(2, 3, 8).cuda().bfloat16()
    graph = nn.Graph.trace(layer)
    assert_close(graph(x), layer(x).detach(), tolerance=0)
    assert names(graph) == ["linear"]


def chains(graph):
    program = list(graph._steps.values())[-1].recording.program
    return [str(x.attrs["expression"]) for x in program.nodes if x.primitive.name == "fused"]


class Regress(nn.Graph):
    def __init__(self, model, optimizer):
        super().__init__()
        self.model = model
        self.add_optimizer(optimizer)

    def build(self, x, slopes):
        (y := self.model(x)).backward(slopes)
        return y


def followed(model, shape, dtype, tolerance, order=flow.contiguous_format):
    """A graph that trains the model on the GPU, once it has followed eager mode there."""
    flow.manual_seed(0)
    models = model.cuda(), copy.deepcopy(model).cuda()
    fused, plain = (optim.SGD(x.parameters(), 1e-3 / shape[0], momentum=0.5) for x in models)
    graph = Regress(models[0], fused)
    for _ in range(2):
        x = flow.randn(shape).cuda().to(dtype).contiguous(memory_format=order)
        plain.zero_grad()
        (y := models[1](x)).backward(slopes := flow.randn_like(y))
        plain.step()
        assert_close(graph(x, slopes), y.detach(), tolerance=tolerance)
        assert_close(*(x.state_dict() for x in models), tolerance=tolerance)
    return graph


class Residual(nn.Module):
    """Its scale makes every gradient for an input matter, and a flip keeps chains apart."""

    def __init__(self, channels, **options):
        super().__init__()
        self.scale = nn.Parameter(flow.rand(channels, 1, 1) + 0.5)
        self.norms = nn.ModuleList(nn.BatchNorm2d(channels, **options) for _ in range(3))

    def forward(self, x):
        x = (x * self.scale.to(x.dtype)).flip(0)
        y = self.norms[1](self.norms[0](x).tanh().flip(0))
        y = (y + self.norms[2](x * x)).tanh()
        return y.flip(0) + y.flip(2)


BATCHES = {
    "small": ((2, 8, 3, 3), (1, 256, 14, 14), flow.float32, flow.channels_last, {}),
    "half": ((2, 16, 3, 3), (4, 512, 7, 7), flow.bfloat16, flow.channels_last, {}),
    "split": ((2, 4, 97, 97), (16, 64, 56, 56), flow.float32, flow.channels_last, {}),
    "planes": (
        (3, 3, 5, 3),
        (3, 13, 19, 23),
        flow.float32,
        flow.contiguous_format,
        {"affine": False, "track_running_stats": False},
    ),
}


@pytest.mark.parametrize("case", BATCHES)
@pytest.mark.usefixtures("thorough")
def test_batch_norm_joins_its_activation_and_its_residual_both_ways(case, request):
    *shapes, dtype, order, options = BATCHES[case]
    shape = shapes[bool(request.config.option.cuda)]
    model = Residual(shape[1], **options)
    graph = followed(model, shape, dtype, 3e-2 if dtype is flow.bfloat16 else 1e-4, order)
    assert "batch_moments > batch_norm > tanh" in chains(graph)
    assert any("> batch_affine_grads > batch_norm_input_grad" in x for x in chains(graph))
    assert "batch_norm" not in names(graph)


class Stream(nn.Module):
    """A transformer's residual stream under autocast."""

    def __init__(self, width):
        super().__init__()
        self.start = nn.Parameter(flow.randn(width))
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.RMSNorm(width)])

    def forward(self, x):
        x = x + self.start
        for norm in self.norms:
            x = x + norm(x).bfloat16().flip(0)
        return x


@pytest.mark.parametrize(("shape", "real"), [((3, 2, 16), (2, 131, 768)), ((2, 8200), (9, 20001))])
@pytest.mark.usefixtures("thorough")
def test_layer_norm_joins_its_casts_and_its_residual_both_ways(shape, real, request):
    shape = real if request.config.option.cuda else shape
    graph = followed(Stream(shape[-1]), shape, flow.float32, 2e-2)
    assert "copy > add > row_norm > copy" in chains(graph)
    assert any("copy > row_norm_backward > add" in x for x in chains(graph))


@pytest.mark.usefixtures("thorough")
def test_filters_are_laid_out_once_for_both_passes_and_not_at_all_in_inference():
    model = nn.Sequential(nn.Conv2d(4, 8, 1), nn.Conv2d(8, 8, 3, bias=False))
    assert names(followed(model, (2, 4, 5, 5), flow.float32, 1e-3)).count("copy") == 1
    graph, x = nn.Graph.trace(model), flow.randn(2, 4, 5, 5).cuda()
    assert_close(graph(x), model(x).detach())
    assert "copy" not in names(graph)


class Sliced(nn.Module):
    def __init__(self, pieces):
        super().__init__()
        self.layer, self.pieces = nn.Linear(4, 3 * 2**10), pieces

    def forward(self, x):
        pieces = self.pieces(self.layer(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4))
        return sum(piece.flip(0).sum(-1) * (i + 1) for i, piece in enumerate(pieces))


@pytest.mark.parametrize(
    ("pieces", "has_zeros"),
    [(list, False), (lambda x: [x[0], x[2]], True), (lambda x: [x[0], x[1], x[0]], True)],
    ids=["all", "some", "one twice"],
)
@pytest.mark.usefixtures("thorough")
def test_the_gradients_of_slices_are_written_once(pieces, has_zeros):
    graph = followed(Sliced(pieces), (2, 3, 4), flow.float32, 1e-4)
    (step,) = graph._steps.values()
    (fill,) = [x for x in step.recording.program.nodes if x.primitive.name == "full"]
    assert (fill.operands != [None]) == has_zeros
    assert fill.attrs["order"] == (1, 3, 0, 2, 4)


def test_small_updates_share_a_launch_unless_they_read_each_other():
    def function(x):
        for each in apart:
            each.mul_(0.5).add_(1)
        for each, other in zip(swapping, [y.clone() for y in swapping[::-1]], strict=True):
            each.add_(other * 2)
        return x + 1

    graph, results = nn.Graph.trace(function), []
    for run in graph, function:
        flow.manual_seed(0)
        apart = [flow.randn(n, 3).cuda() for n in (1, 5, 700)]
        swapping = [flow.randn(900).cuda() for _ in range(2)]
        run(apart[0].clone())
        results.append((apart, swapping))
    assert_close(*results, tolerance=0)
    assert names(graph).count("updates") == 1


class Head(nn.Linear):
    def forward(self, x):
        logits = super().forward(x * self.weight[0]).view(-1, self.out_features)
        return F.cross_entropy(logits, flow.arange(len(logits), device="cuda"), reduction="none")


@pytest.mark.usefixtures("thorough")
@pytest.mark.parametrize("rows", [(256,), (2, 128)])
def test_an_odd_vocabularys_logits_and_their_gradient_are_never_copied(rows):
    graph = followed(Head(256, 259).bfloat16(), (*rows, 256), flow.bfloat16, 2e-2)
    (step,) = graph._steps.values()
    products = [x for x in step.recording.program.nodes if x.primitive.name.startswith("linear")]
    assert not any(259 in x.spec.shape for node in products for x in node.values)
    (bound,) = step._executable._bound.values()
    weight_bytes = 2 * 256 * 264
    assert bound.copied_bytes < 2.5 * weight_bytes
