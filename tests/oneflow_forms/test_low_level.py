"""`_C`, against the same formulas in PyTorch."""

import itertools
import math
import pickle
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as G

import rillflow as flow
from rillflow._C import _names
from rillflow._C._registry import FUNCTIONS
from tests.table.running import leaves

SHAPES = {
    "m": (3, 4), "n": (3, 4), "w": (6, 4), "sq": (4, 4), "b": (6,), "v": (4,), "u": (4,),
    "t": (2, 3, 4), "s": (2, 3, 4), "im": (2, 4, 4, 4), "k": (6, 3, 3, 4), "vol": (1, 2, 2, 2, 2),
    "qkv": (3, 2, 12), "offset": (2, 18, 2, 2),
}  # fmt: skip
MASKED = "(t * 2).masked_fill(keep == 0, -3).softmax(-1)"
PACKED = "qkv.view(3, 2, 2, 3, 2).permute(3, 1, 2, 0, 4)"
PAIRS = "(t @ t.mT)[:, [1, 2, 2], [0, 0, 1]]"

# Ours, after `_C.`, and then PyTorch's.
CASES = f"""
add([m, n, m]) ; m + n + m
add(m * 1, n, alpha=2, inplace=True) ; m + 2 * n
sub(m, n, alpha=2) ; m - 2 * n
mul(m * 1, 3, inplace=True) ; m * 3
floor_divide(m.detach(), 0.3) ; m.detach() // 0.3
fmod(m, 0.3) ; m.fmod(0.3)
trunc_divide(m, n) ; m.div(n, rounding_mode="trunc")
pow(m, 2) ; m**2
noncontiguous_binary_op(m, n, "mul") ; m * n
reciprocal_no_nan(m.relu()) ; torch.where(m > 0, 1 / m, 0)
sqrt_square_sum(m) ; m.norm()
batch_matmul(t, s, True, alpha=0.5) ; t.mT @ s / 2
bias_add(t, m[:, 0], axis=1) ; t + m[:, :1]
identity(m) ; m
amp_white_identity(m) ; m
amp_black_identity(m) ; m
cast(m, fw.float32) ; m.float()
copy(m, "cpu") ; m
transpose(t, perm=(2, 0, 1)) ; t.permute(2, 0, 1)
transpose(t, [1, 0, 2]) ; t.transpose(0, 1)
transpose(t, 0, 2) ; t.transpose(0, 2)
reshape_like(w, t) ; w.view(2, 3, 4)
broadcast_like(v, m, [0]) ; v.expand(3, 4)
reduce_sum_like(t, v, (0, 1)) ; t.sum((0, 1))
reduce_sum(t, 1) ; t.sum(1)
reduce_max(t, axis=[0, 1]) ; t.amax((0, 1))
split_like(w, [sq, t], 0) ; w.split([4, 2])
unfold_tensor(b, 0, 2, 2) ; b.view(3, 2)
slice(m, [0, 1], [2, 4], [1, 2]) ; m[:2, 1::2]
slice_update(b, v, [1], [5], [1]) ; torch.cat([b[:1], v, b[5:]])
gather(w, ids, axis=0) ; w[ids]
gather(t, ids, axis=-1) ; t[..., ids]
dim_gather(m, 1, ids) ; m.gather(1, ids)
unsorted_segment_sum(t, ids, 0, 4) ; m.new_zeros(4, 4).index_put((ids,), t, True)
unsorted_segment_sum_like(t, ids, sq, 0) ; m.new_zeros(4, 4).index_put((ids,), t, True)
scatterndlike(sq, m, labels[:, None]) ; m.new_zeros(4, 4).index_put((labels,), m)
tensor_scatter_nd_update(sq, labels[:, None], m) ; sq.index_put((labels,), m)
scatter(sq, 0, labels[None], m[:1, :3]) ; sq.scatter(0, labels[None], m[:1, :3])
scatter_add(sq * 1, 0, ids, m[:2, :3], inplace=True) ; sq.scatter_add(0, ids, m[:2, :3])
arg_sort(m, "DESCENDING") ; m.argsort(descending=True).int()
isclose(m, n, 1.0, 0.0) ; (m - n).abs() <= 1
allclose(m, m + 0.5, 1.0, 0.0) ; True
einsum("ij,kj", [m, w]) ; m @ w.T
tensordot(m, w, [1], [1]) ; m @ w.T
constant((2,), 3, dtype=fw.int8) ; torch.full((2,), 3, dtype=torch.int8)
eye_(m.detach().clone()) ; torch.eye(3, 4).double()
new_zeros(m) ; torch.zeros(3, 4).double()
new_full(m, (2,), 3, fw.int32) ; torch.full((2,), 3).int()
new_empty(m, (2, 0)) ; torch.empty(2, 0).double()
l1_loss(m, n, "sum") ; (m - n).abs().sum()
mse_loss(m, n, "none") ; (m - n) ** 2
smooth_l1_loss(m, n, 0.5, "sum") ; G.smooth_l1_loss(m, n, beta=0.5, reduction="sum")
kl_div_loss(m, n, True, "sum") ; (n.exp() * (n - m)).sum()
margin_ranking_loss(v, u, v.detach().sign(), 1, "none") ; (1 - v.detach().sign() * (v - u)).relu()
binary_cross_entropy_loss(m.sigmoid(), n.sigmoid(), None, "sum") ; bce(m, n.sigmoid())
binary_cross_entropy_with_logits_loss(m, n, None, v.detach(), "sum") ; bce(m, n, v.detach())
nll_loss(m, labels, None, 3, "sum") ; -m[1, 0] - m[2, 1]
cross_entropy(m, labels, None, 3, "none") ; G.cross_entropy(m, labels, None, None, 3, False)
sparse_softmax_cross_entropy(m, labels.int()) ; G.cross_entropy(m, labels, reduction="none")
sparse_softmax_cross_entropy(m, labels[:, None]) ; -m.log_softmax(1).gather(1, labels[:, None])
softmax_cross_entropy(m, n) ; -(m.log_softmax(1) * n).sum(1)
sparse_cross_entropy(m.softmax(1), labels, 4) ; G.cross_entropy(m, labels, reduction="none")
combined_margin_loss(m / 9, labels, 1, 0, 0.5) ; m / 9 - G.one_hot(labels) / 2
ctc_loss(t.log_softmax(2), ids[:1].T + 1, *lengths, 1, 0, True, "sum") ; ctc(t, ids, lengths)
fast_gelu(m) ; G.gelu(m, approximate="tanh")
leaky_relu(m, alpha=0.2) ; G.leaky_relu(m, 0.2)
softshrink(m * 1, alpha=0.2, inplace=True) ; G.softshrink(m, 0.2)
hardshrink(m, lambd=0.2) ; G.hardshrink(m, 0.2)
dropout(m, 1.0, addend=n) ; m * 0 + n
embedding(w, ids, 1) ; G.embedding(ids, w, 1)
layer_norm(t, 1, 1, 0.1) ; G.layer_norm(t, (3, 4), eps=0.1)
layer_norm_affine(t, v, u, 2, -1, 0.1) ; G.layer_norm(t, (4,), v, u, 0.1)
layer_norm_affine(t, v, u, 1, 2, 0.1) ; G.layer_norm(t, (3, 4), eps=0.1) * v + u
rms_norm(t, v, v.shape, 0.1) ; G.rms_norm(t, (4,), v, 0.1)
rms_layer_norm(t, v, 0.1) ; G.rms_norm(t, (4,), v, 0.1)
skip_layer_norm(t, gamma=v, bias=u, skip=s, alpha=2) ; G.layer_norm(t + u + 2 * s, (4,), v)
skip_rms_norm(t, weight=v, skip=s) ; G.rms_norm(t + 10 * s, (4,), v, 1e-5)
normalization(t, None, None, v, u, 2, is_training=True) ; G.batch_norm(t.mT, None, None, v, u, True).mT
normalization_add_relu(m, n, is_training=True) ; (G.batch_norm(m, None, None, training=True) + n).relu()
group_norm(im, v, u, True, 2, 0.1, LAST, "silu") ; last(G.silu(G.group_norm(first(im), 2, v, u, 0.1)))
conv2d(im, k, b, 1, 1, channel_pos=LAST) ; last(G.conv2d(first(im), first(k), b, 1, 1))
deconv1d(t, m[..., None], None, 2) ; G.conv_transpose1d(t, m[..., None], None, 2)
max_pool2d(im, 2, data_format=LAST) ; tuple(map(last, G.max_pool2d_with_indices(first(im), 2)))
avg_pool1d(t, 2, None, 0, False, True, 0) ; G.avg_pool1d(t, 2)
adaptive_avg_pool3d(vol, 1, LAST) ; vol.mean((1, 2, 3), True)
adaptive_max_pool1d(t, 2) ; G.adaptive_max_pool1d(t, 2, True)
upsample_nearest_1d(t, 2.0) ; t.repeat_interleave(2, 2)
upsample_bilinear_2d(im, 0, 0, True, (3, 5)) ; G.interpolate(im, (3, 5), None, "bilinear", True)
upsample(im, 2, 1, False, "nearest", LAST) ; im.repeat_interleave(2, 1)
grid_sample(im, im[..., :2], align_corners=True, **sampling) ; G.grid_sample(im, im[..., :2], "bilinear", "border", True)
pixel_shuffle(im, 2, 2) ; G.pixel_shuffle(im, 2)
deform_conv2d(im, first(k), offset.detach() * 0, None, b, 1, 1, 0, 0, 1, 1, 1, 1, False) ; G.conv2d(im, first(k), b)
roi_align(im, boxes, 0.5, 2, 3, 2, True) ; roi_align(im, boxes, 0.5, 2, 3, 2, True)
roi_align(im, boxes, 1.0, 2, 1, 0, False) ; roi_align(im, boxes, 1.0, 2, 1, 0, False)
fused_bias_add_gelu(t, v, axis=2) ; G.gelu(t + v)
fused_bias_add_dropout(t, v, p=0.0, axis=2) ; t + v
fused_fast_gelu_mul(m, n) ; G.gelu(m, approximate="tanh") * n
fused_glu(m, w, b, activation="sigmoid") ; G.glu(G.linear(m, w, b))
fused_glu(m, sq, v, sq.T, u, "relu") ; G.linear(m, sq, v) * (m @ sq + u).relu()
fused_weighted_sum([m, n], [1, 2], 3) ; 3 * m + 6 * n
fused_matmul_bias(m, sq, v, n, 2, 3) ; 2 * m @ sq.T + v + 3 * n
grouped_matmul([m, t], [w, sq]) ; [m @ w.T, t @ sq.T]
grouped_matmul_bias([m], [w], [b]) ; [m @ w.T + b]
fused_mlp(m, [sq, w], [v, b], True) ; G.linear(G.linear(m, sq, v).relu(), w, b)
fused_matmul_bias_add_relu_dropout(m, [sq, w], [v, b], False, [1, 0]) ; (0 * (m @ sq + v) @ w.T + b).relu()
fused_dot_feature_interaction([t[:, :1], t[:, 1:]], m[:2], False, 1) ; G.pad(torch.cat([m[:2], {PAIRS}], 1), (0, 1))
fused_dot_feature_interaction([t[:, :2]], self_interaction=True) ; (t @ t.mT)[:, [0, 1, 1], [0, 0, 1]]
fused_dot_feature_interaction([t], pooling="sum") ; {PAIRS}.sum(1, True)
fused_cross_feature_interaction(m, v[None], n, u, "vector") ; (m @ v)[:, None] * n + u + m
fused_cross_feature_interaction(m, sq, n, u, "matrix") ; (m @ sq.T + u) * n + m
fused_self_attention(qkv, 2, 0.5) ; ({PACKED}[0] @ {PACKED}[1].mT / 2, {PACKED}[2])
fused_scale_tril(t, 1, 5, 2) ; 2 * t.tril(1) + torch.full((3, 4), 5).triu(2)
fused_scale_mask_softmax(t, keep, fill_value=-3, scale=2) ; {MASKED}
fused_scale_mask_softmax_dropout(t, keep, fill_value=-3, scale=2, p=1) ; (0 * {MASKED}, {MASKED})
fused_bias_add_scale_mask_softmax_dropout(t, v, keep + 1, training=False) ; ((t + v).softmax(2),) * 2
fused_scale_tril_softmax_mask_scale(t, p=0, diagonal=0, tril_scale_value=2) ; ((2 * t).tril().softmax(2),) * 2
fused_scale_mask_bias_softmax(t, m, v, 2) ; (2 * t + m + v).softmax(2)
fused_multi_head_attention_inference_v2(query=qkv, query_layout="MB(H3K)", query_head_size=2, causal=True) ; attend(*{PACKED}, is_causal=True)
fused_multi_head_attention_inference_v2(**past, attn_mask_type="causal_from_bottom_right") ; attend(im[:, :, 3:], im, im)
fused_multi_head_attention_inference(t, s, s, 1, attn_bias=m[:, :3]) ; attend(t[:, None], s[:, None], s[:, None], m[:, :3])
"""  # noqa: E501


def bilinear(plane, y, x):
    if not (-1 <= y <= plane.shape[1] and -1 <= x <= plane.shape[2]):
        return 0 * plane[:, 0, 0]
    point = torch.tensor([x / (plane.shape[2] - 1), y / (plane.shape[1] - 1)]).double() * 2 - 1
    return G.grid_sample(plane[None], point.view(1, 1, 1, 2), "bilinear", "border", True).flatten()


def roi_align(images, boxes, scale, rows, columns, ratio, aligned):
    def samples(start, end, bins):
        start, end = (edge * scale - 0.5 * aligned for edge in (start, end))
        width = (end - start if aligned else max(end - start, 1)) / bins
        count = ratio or math.ceil(width)
        return [
            [start + width * (i + (j + 0.5) / count) for j in range(count)] for i in range(bins)
        ]

    bins = [
        torch.stack([bilinear(images[int(n)], y, x) for y in ys for x in xs]).mean(0)
        for n, left, top, right, bottom in boxes.tolist()
        for ys, xs in itertools.product(samples(top, bottom, rows), samples(left, right, columns))
    ]
    return torch.stack(bins).view(len(boxes), rows, columns, -1).movedim(3, 1)


def attend(*args, **kwargs):
    return G.scaled_dot_product_attention(*args, **kwargs).transpose(1, 2).flatten(2)


def bce(logits, target, pos_weight=None):
    return G.binary_cross_entropy_with_logits(logits, target, None, None, None, "sum", pos_weight)


def evaluated(fw, expression):
    """An expression's value, and the gradients of a weighted sum of it."""
    rng = np.random.default_rng(0)
    free = {name: fw.tensor(rng.normal(size=x), requires_grad=True) for name, x in SHAPES.items()}
    im = free["im"]
    names = free | globals() | {
        "fw": fw,
        "LAST": "channels_last",
        "first": lambda x: x.movedim(-1, 1),
        "last": lambda x: x.movedim(1, -1),
        "ctc": lambda t, ids, n: G.ctc_loss(t.log_softmax(2), ids[:1].T + 1, *n, reduction="sum"),
        "ids": fw.tensor([[0, 2, 1], [1, 3, 0]]),
        "labels": fw.tensor([3, 0, 1]),
        "keep": fw.tensor([1, 0, 1, 1]),
        "lengths": [fw.tensor([2, 2, 2]), fw.tensor([1, 1, 1])],
        "boxes": fw.tensor([[1, 0.5, 1, 5, 6.5], [0, -4, 0, 3, 3], [1, 2, 2, 2.25, 9]]).double(),
        "sampling": {"interpolation_mode": "bilinear", "padding_mode": "border"},
        "past": dict.fromkeys(["query_layout", "key_layout", "value_layout"], "BHMK")
        | {"query": im[:, :, 3:], "key": im, "value": im},
    }  # fmt: skip
    result = eval(expression, names)
    parts = [x for x in leaves(result) if getattr(x, "requires_grad", False)]
    if parts:
        sum((x * fw.tensor(rng.normal(size=tuple(x.shape)))).sum() for x in parts).backward()
    return result, {name: x * 0 if x.grad is None else x.grad for name, x in free.items()}


@pytest.mark.parametrize("case", CASES.strip().splitlines(), ids=lambda x: x.partition("(")[0])
def test_values_and_gradients(case):
    ours, theirs = case.split(" ; ")
    actual, expected = evaluated(flow, f"fw._C.{ours}"), evaluated(torch, theirs)
    for x, y in zip(leaves(actual), leaves(expected), strict=True):
        if isinstance(y, torch.Tensor):
            assert (str(x.dtype).split(".")[1], x.shape) == (str(y.dtype).split(".")[1], y.shape)
            x, y = x.detach().numpy(), y.detach().numpy()
        np.testing.assert_allclose(x, y, rtol=1e-6, atol=1e-6)


def test_every_function_has_a_case_but_for_other_ranks_and_names_of_one():
    def family(name):
        return re.sub(
            r"_?\dd$|^(distributed|global)_|tensor_(?=constant)|(tri|bi)(linear|cubic)", "", name
        )

    tested = {family(line.partition("(")[0]) for line in CASES.split("\n")}
    others = {"multi_tensor_yolov5_weight_update", "tensor_setitem", "upsample_linear"}
    others |= {name for name in FUNCTIONS if "tensor_buffer" in name} | {"image_flip"}
    assert set(map(family, FUNCTIONS)) - tested == others


def test_tensor_buffers():
    low, pictures = flow._C, flow.arange(12.0).view(2, 2, 3, 1)
    flipped = low.image_flip(low.tensor_to_tensor_buffer(pictures, 3), flow.tensor([1, 2]))
    expected = flow.stack([pictures[0].flip(1), pictures[1].flip(0)])
    assert flow.equal(low.tensor_buffer_to_tensor(flipped, [2, 3, 1], flow.float32), expected)
    made = low.gen_tensor_buffer([2], [[1], [2]], [5, 7], flow.int32, False)
    assert [x.tolist() for x in made.numpy()] == [[5], [7, 7]]


def test_functions_that_only_write():
    average = flow.zeros(2, requires_grad=True)
    flow._C.multi_tensor_yolov5_weight_update([average], [flow.ones(2)], 0.75)
    flow._C.tensor_setitem(average.detach(), 0, flow.tensor(2.0))
    assert average.tolist() == [2, 0.25]
    mean, variance = flow.zeros(1), flow.ones(1)
    flow._C.normalization(flow.full((2, 1), 4.0), mean, variance, momentum=0.25, is_training=True)
    assert (mean.item(), variance.item()) == (1, 0.75)


def test_other_names_are_the_public_operators_or_say_why_not():
    assert flow._C.relu is flow.nn.functional.relu and flow._C.matmul is flow.matmul
    assert all(map(_names.find, _names._RENAMED))
    assert pickle.loads(pickle.dumps(flow._C.gather)) is flow._C.gather
    with pytest.raises(NotImplementedError, match=r"tanh_grad is a step .* call the whole"):
        flow._C.tanh_grad()
    assert not hasattr(flow._C, "nothing")


def test_autocast_reaches_the_steps_of_a_fused_operator():
    x = flow.ones(2, 2)
    with flow.autocast("cpu"):
        y = flow._C.fused_mlp(x, [x], [x[0]], True)
        assert (y.dtype, flow._C.amp_black_identity(y).dtype) == (flow.bfloat16, flow.float32)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        ("bias_add(m, m[0], 0)", RuntimeError, r"bias_add: bias must have shape \(2,\)"),
        ("gather([1], m, 0)", TypeError, "gather: x must be a tensor"),
        ("gather(m, flow.tensor([2]), 0)", IndexError, "gather: "),
        ("slice(m, [0], [1], [1])", RuntimeError, "2 values each"),
        ("fused_mlp(m, [m], [], True)", RuntimeError, "equally long"),
        ("roi_align(m[None, None], flow.ones(1, 5), 1, 1, 1, 1, True)", IndexError, "from 0 to 0"),
        ("conv2d(m, m, channel_pos='NHWC')", ValueError, "conv2d: data_format must be"),
        ("matmul(m.int(), m.T.int(), alpha=0.5)", RuntimeError, "alpha must be whole"),
        ("matmul(m, m, m)", TypeError, "transpose_a must be a bool"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words):
        eval(f"flow._C.{call}", {"flow": flow, "m": flow.ones(2, 3)})
