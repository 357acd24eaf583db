"""The usual operators keep a batch split, forward and backward, and move nothing of its size."""

import numpy as np
import pytest

import rillflow as flow
from rillflow import nn
from rillflow.distributed import record_redistributions
from rillflow.nn import functional as F
from tests.distributed.layouts import MESH, B, S, check, distribute

AXES, BATCH = MESH.ranks.ndim, 23  # The ranks' shares are uneven.
ROWS, SEQUENCES, IMAGES, VOLUMES = (6,), (5, 6), (4, 6, 6), (2, 4, 4, 4)


def classes(x):
    return (x.detach().abs() * 100).long() % 4


def each(shape, **functions):
    return {name: (shape, function) for name, function in functions.items()}


def layers(shape, *sources):
    return [(source, shape) for source in sources]


def pairwise(*names):
    def loss(name):
        return lambda x: getattr(F, name)(x.sigmoid(), x.detach().cos().abs())

    return {name: (ROWS, loss(name)) for name in names}


# fmt: off
CASES = each(
    SEQUENCES,
    unpacked=lambda x: sum(x.transpose(0, 1)),
    arithmetic=lambda x: (2 * x + 1) / (x * x + 1) - x.abs() ** 1.5,
    selection=lambda x: flow.where(x > 0, x.clamp(max=1), x.exp()).masked_fill(x > 1, 0),
    in_place=lambda x: x.clone().mul_(2).add_(x).relu_(),
    casts=lambda x: x.to(flow.complex128).real + flow.zeros_like(x) + x.new_ones(x.shape),
    sum=lambda x: x.sum(1), total=lambda x: x.sum(), mean=lambda x: x.mean(),
    batch_mean=lambda x: x - x.mean(0), var=lambda x: x.var(-1), batch_var=lambda x: x.var(0),
    amax=lambda x: x.amax(2), max=lambda x: x.max(1).values, prod=lambda x: x.prod(1),
    argmax=lambda x: x.argmax(1), logsumexp=lambda x: x.logsumexp(2), norm=lambda x: x.norm(),
    row_norm=lambda x: x.norm(dim=1), cumsum=lambda x: x.cumsum(1), any=lambda x: (x > 0).any(1),
    topk=lambda x: x.topk(2).values, sort=lambda x: x.sort().values,
    all=lambda x: x.isfinite().all(), batch_any=lambda x: (x > 2).any(0),
    softmax=lambda x: x.softmax(-1), log_softmax=lambda x: x.log_softmax(1),
    matvec=lambda x: x @ x.new_tensor([1, 2, 3, 4, 5, 6]),
    normalize=F.normalize, glu=F.glu, bmm=lambda x: x @ x.mT,
    einsum=lambda x: flow.einsum("bid,bjd->bij", x, x),
    flatten=lambda x: x.flatten(1), heads=lambda x: x.view(len(x), 5, 2, 3),
    permute=lambda x: x.permute(0, 2, 1).reshape(len(x), -1),
    squeeze=lambda x: x[:, None].squeeze(1), slices=lambda x: x[:, 1:, ::2] + x[:, 0, None, :3],
    cat=lambda x: flow.cat(x.chunk(2, -1), 1), stack=lambda x: flow.stack(x.unbind(1), 2),
    expand=lambda x: x[:, :1].expand(-1, 3, -1), repeat=lambda x: x.repeat(1, 2, 1),
    flip=lambda x: x.flip(1).roll(1, 2), tril=flow.tril,
    gather=lambda x: x.gather(2, classes(x)), one_hot=lambda x: F.one_hot(classes(x), 4),
    attention=lambda x: F.scaled_dot_product_attention(x, x, x),
    causal=lambda x: F.scaled_dot_product_attention(*[x[:, None]] * 3, is_causal=True),
    masked=lambda x: F.scaled_dot_product_attention(x, x, x, x[..., :5] > -9, dropout_p=0.2),
) | each(
    IMAGES,
    **{mode: lambda x, mode=mode: F.pad(x, (1, 2, 2, 0), mode)
       for mode in ("constant", "reflect", "replicate", "circular")},
    dense_labels=lambda x: F.cross_entropy(x, classes(x[:, 0])),
) | each(
    ROWS,
    cross_entropy=lambda x: F.cross_entropy(x, classes(x[:, 0])),
    smoothed=lambda x: F.cross_entropy(x, classes(x[:, 0]), ignore_index=1, label_smoothing=0.1),
    weighted=lambda x: F.cross_entropy(x, classes(x[:, 0]), x.new_tensor([1, 2, 3, 4, 5, 6])),
    soft_labels=lambda x: F.cross_entropy(x, x.detach().softmax(1)),
    nll_loss=lambda x: F.nll_loss(x, classes(x[:, 0]), reduction="none"),
    kl_div=lambda x: F.kl_div(x, x.detach().softmax(1), reduction="batchmean"),
    cosine=lambda x: F.cosine_similarity(x, x.exp()),
    triplet=lambda x: F.triplet_margin_loss(x, x.sin(), x.cos()),
) | pairwise(
    "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
)
LAYERS = layers(
    SEQUENCES, "Linear(6, 3)", "GELU()", "SiLU()", "PReLU(5)", "Dropout()", "LayerNorm(6)",
    "RMSNorm(6)", "BatchNorm1d(5)", "Conv1d(5, 2, 3)", "MaxPool1d(2)", "Embedding(4, 3)",
    "Embedding(4, 3, padding_idx=1)", "TransformerEncoderLayer(6, 2, 8, batch_first=True)",
    "Embedding(4, 3, scale_grad_by_freq=True)",
) + layers(
    IMAGES, "Conv2d(4, 2, 3, 2, 1)", "Conv2d(4, 4, 3, groups=4)", "ConvTranspose2d(4, 2, 3, 2)",
    "Conv2d(4, 2, 3, padding=1, padding_mode='reflect')", "MaxPool2d(3, 2, 1)", "AvgPool2d(2)",
    "AdaptiveAvgPool2d(1)", "AdaptiveAvgPool2d(4)", "AdaptiveMaxPool2d(4)", "BatchNorm2d(4)",
    "BatchNorm2d(4).eval()", "SyncBatchNorm(4)", "GroupNorm(2, 4)",
    "InstanceNorm2d(4, affine=True)",
    "LocalResponseNorm(2)", "Dropout2d()", "Upsample(scale_factor=2)", "PixelShuffle(2)",
    "Upsample(scale_factor=2, mode='bilinear')", "Unfold(2)",
) + layers(
    VOLUMES, "Conv3d(2, 2, 2)", "MaxPool3d(2)", "AvgPool3d(2)"
) + layers(ROWS, "Linear(6, 3)", "BatchNorm1d(6)", "EmbeddingBag(4, 3)")
# fmt: on


def outcome(function, x, parameters):
    flow.manual_seed(1)
    y = function(x.requires_grad_())
    if not y.requires_grad:
        return [y]
    grads = flow.autograd.grad((y * y).sum(), [x, *parameters], allow_unused=True)
    return [y, *(grad for grad in grads if grad is not None)]


def check_keeps_split(make, shape, rng, batch=BATCH):
    """What moves, such as statistics and weights' gradients, is the same for a larger batch."""
    array = rng.standard_normal((batch, *shape))
    function, parameters = make(lambda layer: layer)
    expected = outcome(function, flow.tensor(array), parameters)
    function, parameters = make(lambda layer: layer.to_global(MESH, [B] * AXES))
    reports = []
    for data in np.concatenate([array, array]), array:
        x = distribute(data, [S(0)] * AXES)
        with record_redistributions() as moved:
            results = outcome(function, x, parameters)
        reports.append(moved)
    assert reports[0].bytes == reports[1].bytes, f"\n{reports[1]}"
    assert results[0].shape[:1] != (batch,) or results[0].sbp == (S(0),) * AXES
    for actual, local in zip(results, expected, strict=True):
        check(actual, local)


@pytest.mark.parametrize("name", CASES)
def test_operators(name, rng):
    shape, function = CASES[name]
    check_keeps_split(lambda place: (function, []), shape, rng)


@pytest.mark.parametrize(("source", "shape"), LAYERS, ids=str)
def test_layers(source, shape, rng):
    def make(place):
        flow.manual_seed(0)
        layer = place(eval(source, vars(nn)).double())

        def function(x):
            y = layer(classes(x) if source.startswith("Embedding") else x)
            return y[0] if isinstance(y, tuple) else y

        return function, list(layer.parameters())

    check_keeps_split(make, shape, rng)


def test_an_even_batch_stays_split_when_it_is_merged_with_the_next_dimension(rng):
    def function(x):
        return x.view(-1, 6).softmax(1).view(x.shape)

    check_keeps_split(lambda place: (function, []), SEQUENCES, rng, batch=12)
