# Written by `make stubs`.
# mypy: disable-error-code="override, misc"
import builtins
from collections.abc import Callable, Sequence
from typing import Any

from rillflow._core.annotations import DType, Ints, Number, Tensor
from rillflow._ops.nn.adaptive_pooling import OutputSize
from rillflow._ops.nn.dropout import Generator
from rillflow._ops.nn.resampling import Factors

def adaptive_avg_pool1d(
    input: Tensor, output_size: OutputSize, data_format: str | None = None
) -> Tensor:
    """Average 1-d images to `output_size`; None keeps a size.

    >>> F.adaptive_avg_pool1d(flow.arange(5.0).view(1, 5), (2,)).flatten()
    tensor([1., 3.])"""

def adaptive_avg_pool2d(
    input: Tensor, output_size: OutputSize, data_format: str | None = None
) -> Tensor:
    """Average 2-d images to `output_size`; None keeps a size.

    >>> F.adaptive_avg_pool2d(flow.arange(5.0).view(1, 1, 5), (None, 2,)).flatten()
    tensor([1., 3.])"""

def adaptive_avg_pool3d(
    input: Tensor, output_size: OutputSize, data_format: str | None = None
) -> Tensor:
    """Average 3-d images to `output_size`; None keeps a size.

    >>> F.adaptive_avg_pool3d(flow.arange(5.0).view(1, 1, 1, 5), (None, None, 2,)).flatten()
    tensor([1., 3.])"""

def adaptive_max_pool1d(
    input: Tensor,
    output_size: OutputSize,
    return_indices: builtins.bool = False,
    data_format: str | None = None,
) -> Any:
    """Max-pool 1-d images to `output_size`; None keeps a size.

    >>> F.adaptive_max_pool1d(flow.arange(5.0).view(1, 5), (2,)).flatten()
    tensor([2., 4.])"""

def adaptive_max_pool1d_with_indices(
    input: Tensor,
    output_size: OutputSize,
    return_indices: builtins.bool = False,
    data_format: str | None = None,
) -> Any:
    """`adaptive_max_pool1d`, which returns the positions whatever `return_indices` is."""

def adaptive_max_pool2d(
    input: Tensor,
    output_size: OutputSize,
    return_indices: builtins.bool = False,
    data_format: str | None = None,
) -> Any:
    """Max-pool 2-d images to `output_size`; None keeps a size.

    >>> F.adaptive_max_pool2d(flow.arange(5.0).view(1, 1, 5), (None, 2,)).flatten()
    tensor([2., 4.])"""

def adaptive_max_pool2d_with_indices(
    input: Tensor,
    output_size: OutputSize,
    return_indices: builtins.bool = False,
    data_format: str | None = None,
) -> Any:
    """`adaptive_max_pool2d`, which returns the positions whatever `return_indices` is."""

def adaptive_max_pool3d(
    input: Tensor,
    output_size: OutputSize,
    return_indices: builtins.bool = False,
    data_format: str | None = None,
) -> Any:
    """Max-pool 3-d images to `output_size`; None keeps a size.

    >>> F.adaptive_max_pool3d(flow.arange(5.0).view(1, 1, 1, 5), (None, None, 2,)).flatten()
    tensor([2., 4.])"""

def adaptive_max_pool3d_with_indices(
    input: Tensor,
    output_size: OutputSize,
    return_indices: builtins.bool = False,
    data_format: str | None = None,
) -> Any:
    """`adaptive_max_pool3d`, which returns the positions whatever `return_indices` is."""

def affine_grid(
    theta: Tensor, size: Sequence[builtins.int], align_corners: builtins.bool | None = None
) -> Tensor:
    """The grid for `grid_sample` that maps an output of `size` by a batch of affine matrices.

    `theta` is (batch, 2, 3) for a size of (batch, channels, height, width), and (batch, 3, 4) for
    volumes.

    >>> shift = flow.tensor([[[1.0, 0.0, 0.25], [0.0, 1.0, 0.0]]])
    >>> F.affine_grid(shift, (1, 1, 1, 2)).flatten()
    tensor([-0.2500,  0.0000,  0.7500,  0.0000])"""

def alpha_dropout(
    input: Tensor,
    p: builtins.float = 0.5,
    training: builtins.bool = False,
    inplace: builtins.bool = False,
) -> Tensor:
    """Dropout for SELU networks: it keeps a mean of 0 and a variance of 1."""

def avg_pool1d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: builtins.bool = False,
    count_include_pad: builtins.bool = True,
    divisor_override: builtins.int | None = None,
    data_format: str = "channels_first",
) -> Tensor:
    """The average of each window of 1-d images.

    >>> F.avg_pool1d(flow.arange(2.0).view(1, 2), 2).item()
    0.5"""

def avg_pool2d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: builtins.bool = False,
    count_include_pad: builtins.bool = True,
    divisor_override: builtins.int | None = None,
    data_format: str = "channels_first",
) -> Tensor:
    """The average of each window of 2-d images.

    >>> F.avg_pool2d(flow.arange(4.0).view(1, 2, 2), 2).item()
    1.5"""

def avg_pool3d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: builtins.bool = False,
    count_include_pad: builtins.bool = True,
    divisor_override: builtins.int | None = None,
    data_format: str = "channels_first",
) -> Tensor:
    """The average of each window of 3-d images.

    >>> F.avg_pool3d(flow.arange(8.0).view(1, 2, 2, 2), 2).item()
    3.5"""

def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: builtins.bool = False,
    momentum: builtins.float = 0.1,
    eps: builtins.float = 1e-05,
) -> Tensor:
    """Standardise each channel (dimension 1), then scale and shift it.

    In training the batch's statistics are used, and the running ones move towards them by
    `momentum`. Otherwise the running ones are used.

    >>> F.batch_norm(flow.tensor([[1.0], [3.0]]), None, None, training=True).round().flatten()
    tensor([-1.,  1.])"""

def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input1 @ weight[i] @ input2 + bias[i]` for each output feature, over the last dimensions.

    >>> F.bilinear(flow.ones(2), flow.ones(3), flow.ones(1, 2, 3))
    tensor([6.])"""

def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: builtins.bool | None = None,
    reduce: builtins.bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The cross entropy between probabilities. Logarithms stop at -100, so that it is finite.

    >>> F.binary_cross_entropy(flow.tensor([0.5]), flow.tensor([1.0]))
    tensor(0.6931)"""

def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: builtins.bool | None = None,
    reduce: builtins.bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy` of `sigmoid(input)`, exact for large logits too.

    `pos_weight` multiplies the term of the positive class."""

def celu(
    input: Tensor,
    alpha: builtins.float = 1.0,
    inplace: builtins.bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere."""

def celu_(input: Tensor, alpha: builtins.float = 1.0, inplace: builtins.bool = False) -> Tensor:
    """Like `celu`, but writes the result into its first tensor."""

def channel_shuffle(input: Tensor, groups: builtins.int) -> Tensor:
    """Interleave the groups of channels in (batch, channels, *size).

    >>> F.channel_shuffle(flow.arange(6).view(1, 6, 1), 2).flatten()
    tensor([0, 3, 1, 4, 2, 5])"""

def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: builtins.int = 1,
) -> Tensor:
    """Slide filters over 1-d images, and sum the products in each window.

    The input is (batch, channels, *size) or (channels, *size), and the weight is
    (filters, channels / groups, *kernel). `padding` may be "same" or "valid".

    >>> F.conv1d(flow.ones(1, 3, 1), flow.ones(2, 3, 1)).flatten()
    tensor([3., 3.])"""

def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: builtins.int = 1,
) -> Tensor:
    """Slide filters over 2-d images, and sum the products in each window.

    The input is (batch, channels, *size) or (channels, *size), and the weight is
    (filters, channels / groups, *kernel). `padding` may be "same" or "valid".

    >>> F.conv2d(flow.ones(1, 3, 1, 1), flow.ones(2, 3, 1, 1)).flatten()
    tensor([3., 3.])"""

def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: builtins.int = 1,
) -> Tensor:
    """Slide filters over 3-d images, and sum the products in each window.

    The input is (batch, channels, *size) or (channels, *size), and the weight is
    (filters, channels / groups, *kernel). `padding` may be "same" or "valid".

    >>> F.conv3d(flow.ones(1, 3, 1, 1, 1), flow.ones(2, 3, 1, 1, 1)).flatten()
    tensor([3., 3.])"""

def conv_tbc(input: Tensor, weight: Tensor, bias: Tensor, pad: builtins.int = 0) -> Tensor:
    """`conv1d` of (time, batch, channels) with a weight of (kernel, channels, filters)."""

def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: builtins.int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """The transpose of `conv1d`: spread each position over a window.

    The weight is (channels, filters / groups, *kernel). `output_padding` adds to the output's end.

    >>> F.conv_transpose1d(flow.ones(1, 2), flow.ones(1, 1, 1), stride=3).shape
    rillflow.Size([1, 4])"""

def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: builtins.int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """The transpose of `conv2d`: spread each position over a window.

    The weight is (channels, filters / groups, *kernel). `output_padding` adds to the output's end.

    >>> F.conv_transpose2d(flow.ones(1, 2, 2), flow.ones(1, 1, 1, 1), stride=3).shape
    rillflow.Size([1, 4, 4])"""

def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: builtins.int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """The transpose of `conv3d`: spread each position over a window.

    The weight is (channels, filters / groups, *kernel). `output_padding` adds to the output's end.

    >>> F.conv_transpose3d(flow.ones(1, 2, 2, 2), flow.ones(1, 1, 1, 1, 1), stride=3).shape
    rillflow.Size([1, 4, 4, 4])"""

def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: builtins.float = 0,
    size_average: builtins.bool | None = None,
    reduce: builtins.bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`1 - cosine` where `target` is 1, and the cosine's excess over `margin` where it is -1."""

def cosine_similarity(
    x1: Tensor, x2: Tensor, dim: builtins.int = 1, eps: builtins.float = 1e-08
) -> Tensor:
    """The cosine of the angle between vectors along `dim`. Lengths count as at least `eps`."""

def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: builtins.bool | None = None,
    ignore_index: builtins.int = -100,
    reduce: builtins.bool | None = None,
    reduction: str = "mean",
    label_smoothing: builtins.float = 0.0,
) -> Tensor:
    """The cross entropy between logits, in dimension 1, and class indices or probabilities.

    >>> F.cross_entropy(flow.zeros(1, 2), flow.tensor([1]))
    tensor(0.6931)"""

def ctc_greedy_decoder(
    log_probs: Tensor, input_lengths: Tensor, merge_repeated: builtins.bool = True
) -> tuple[Tensor, Tensor]:
    """The labels along the most likely path, and minus that path's log-probability.

    `log_probs` is (time, batch, classes), and its last class is the blank. The labels come as
    (batch, time), filled up with zeros; the scores as (batch, 1)."""

def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Ints,
    target_lengths: Tensor | Ints,
    blank: builtins.int = 0,
    reduction: str = "mean",
    zero_infinity: builtins.bool = False,
) -> Tensor:
    """Minus the log-probability of the targets, summed over all their alignments with the input.

    `log_probs` is (time, batch, classes) or (time, classes), and must come from `log_softmax`.
    `targets` are padded rows, or lie end to end. A mean first divides each loss by its target's
    length. A target that is too long for its input costs infinity, or 0 with `zero_infinity`.

    >>> F.ctc_loss(flow.full((2, 1, 2), 0.5).log(), flow.tensor([[1]]), [2], [1]).neg().exp()
    tensor(0.7500)"""

def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """`conv2d` with each tap of each window moved by an offset, and scaled by a mask.

    `offset` is (batch, offset groups * taps * 2, *output size), with pairs of (down, right) in
    pixels. `mask` is (batch, offset groups * taps, *output size). The shapes imply the numbers of
    groups and of offset groups.

    >>> half_right = flow.tensor([0.0, 0.5]).view(1, 2, 1, 1).expand(1, 2, 1, 2)
    >>> F.deform_conv2d(flow.tensor([[[[2.0, 4.0]]]]), half_right, flow.ones(1, 1, 1, 1))
    tensor([[[[3., 2.]]]])"""

def depend(input: Tensor, depend: Tensor | Sequence[Tensor]) -> Tensor:
    """`input` itself. OneFlow's hint that a graph compute `depend` first does nothing here."""

def dropout(
    input: Tensor,
    p: builtins.float = 0.5,
    training: builtins.bool = True,
    inplace: builtins.bool = False,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """Zero each element with probability `p`, and scale the rest to keep the expected value.

    >>> set(F.dropout(flow.ones(1000), 0.75).tolist())
    {0.0, 4.0}"""

def dropout1d(
    input: Tensor,
    p: builtins.float = 0.5,
    training: builtins.bool = True,
    inplace: builtins.bool = False,
) -> Tensor:
    """`dropout` of whole channels, in (N, C, L) or (C, L)."""

def dropout2d(
    input: Tensor,
    p: builtins.float = 0.5,
    training: builtins.bool = True,
    inplace: builtins.bool = False,
) -> Tensor:
    """`dropout` of whole channels, in (N, C, H, W). Three dimensions count as (N, C, L)."""

def dropout3d(
    input: Tensor,
    p: builtins.float = 0.5,
    training: builtins.bool = True,
    inplace: builtins.bool = False,
) -> Tensor:
    """`dropout` of whole channels, in (N, C, D, H, W) or (C, D, H, W)."""

def elu(
    input: Tensor,
    alpha: builtins.float = 1.0,
    inplace: builtins.bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""

def elu_(input: Tensor, alpha: builtins.float = 1.0, inplace: builtins.bool = False) -> Tensor:
    """Like `elu`, but writes the result into its first tensor."""

def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: builtins.int | None = None,
    max_norm: builtins.float | None = None,
    norm_type: builtins.float = 2.0,
    scale_grad_by_freq: builtins.bool = False,
    sparse: builtins.bool = False,
) -> Tensor:
    """The row of `weight` for each position in `input`.

    Row `padding_idx` gets no gradient. Rows whose norm exceeds `max_norm` are first scaled down,
    in `weight` itself. `scale_grad_by_freq` divides a row's gradient by how often it was read.
    With `sparse`, the gradient of a weight that is a leaf holds only the rows that were read.

    >>> F.embedding(flow.tensor([2, 0]), flow.arange(6).view(3, 2))
    tensor([[4, 5],
            [0, 1]])"""

def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: builtins.float | None = None,
    norm_type: builtins.float = 2,
    scale_grad_by_freq: builtins.bool = False,
    mode: str = "mean",
    sparse: builtins.bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: builtins.bool = False,
    padding_idx: builtins.int | None = None,
) -> Tensor:
    """The `"sum"`, `"mean"` or `"max"` of the embeddings in each bag; zeros for an empty one.

    A bag is a row of `input`, or a stretch of a vector that starts at one of `offsets`. With
    `include_last_offset`, the last of those only ends a bag. Entries that equal `padding_idx`
    count for nothing. `per_sample_weights` scales the terms of a sum. See `embedding` too.

    >>> F.embedding_bag(flow.tensor([0, 2, 1]), flow.eye(3), flow.tensor([0, 2]))
    tensor([[0.5000, 0.0000, 0.5000],
            [0.0000, 1.0000, 0.0000]])"""

def feature_alpha_dropout(
    input: Tensor,
    p: builtins.float = 0.5,
    training: builtins.bool = False,
    inplace: builtins.bool = False,
) -> Tensor:
    """`alpha_dropout` of whole channels, in (N, C, ...)."""

def fold(
    input: Tensor,
    output_size: Ints,
    kernel_size: Ints,
    dilation: Ints = 1,
    padding: Ints = 0,
    stride: Ints = 1,
) -> Tensor:
    """Put the columns of `unfold` back into images of `output_size`, adding where they overlap.

    >>> F.fold(flow.ones(4, 2), (2, 3), (2, 2))
    tensor([[[1., 2., 1.],
             [1., 2., 1.]]])"""

def fractional_max_pool2d(
    input: Tensor,
    kernel_size: Ints,
    output_size: Ints | None = None,
    output_ratio: builtins.float | Sequence[builtins.float] | None = None,
    return_indices: builtins.bool = False,
    _random_samples: Tensor | None = None,
) -> Any:
    """Max-pool 2-d images to a size, or by a ratio, at random.

    The windows of each plane are spaced by its own 2 numbers from 0 to 1. They are drawn,
    unless `_random_samples` gives them as (batch, channels, 2)."""

def fractional_max_pool2d_with_indices(
    input: Tensor,
    kernel_size: Ints,
    output_size: Ints | None = None,
    output_ratio: builtins.float | Sequence[builtins.float] | None = None,
    return_indices: builtins.bool = False,
    _random_samples: Tensor | None = None,
) -> Any:
    """`fractional_max_pool2d`, which returns the positions whatever `return_indices` is."""

def fractional_max_pool3d(
    input: Tensor,
    kernel_size: Ints,
    output_size: Ints | None = None,
    output_ratio: builtins.float | Sequence[builtins.float] | None = None,
    return_indices: builtins.bool = False,
    _random_samples: Tensor | None = None,
) -> Any:
    """Max-pool 3-d images to a size, or by a ratio, at random.

    The windows of each plane are spaced by its own 3 numbers from 0 to 1. They are drawn,
    unless `_random_samples` gives them as (batch, channels, 3)."""

def fractional_max_pool3d_with_indices(
    input: Tensor,
    kernel_size: Ints,
    output_size: Ints | None = None,
    output_ratio: builtins.float | Sequence[builtins.float] | None = None,
    return_indices: builtins.bool = False,
    _random_samples: Tensor | None = None,
) -> Any:
    """`fractional_max_pool3d`, which returns the positions whatever `return_indices` is."""

def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Tensor | builtins.float,
    full: builtins.bool = False,
    eps: builtins.float = 1e-06,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-likelihood of `target` under normal distributions with the means `input`.

    Variances count as at least `eps`. `full` adds the constant term."""

def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """`x` times the normal distribution function at `x`, exact or in its `"tanh"` form.

    >>> F.gelu(flow.tensor([-1.0, 0.0, 1.0]))
    tensor([-0.1587,  0.0000,  0.8413])"""

def glu(input: Tensor, dim: builtins.int = -1) -> Tensor:
    """The first half of a dimension, times the sigmoid of the second half."""

def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: builtins.bool | None = None,
) -> Tensor:
    """Sample images or volumes at the places in a grid of (batch, *output size, 2 or 3).

    A place is (x, y) or (x, y, z), each from -1 to 1 across the image: between the centres of the
    corner pixels with `align_corners`, and else between their outer sides. `mode` is "bilinear",
    "nearest" or, for images, "bicubic". Outside lie "zeros", the "border" or a "reflection".

    >>> image = flow.tensor([[[[0.0, 4.0]]]])
    >>> F.grid_sample(image, flow.tensor([[[[0.5, 0.0]]]]), align_corners=True).item()
    3.0"""

def group_norm(
    input: Tensor,
    num_groups: builtins.int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: builtins.float = 1e-05,
    cudnn_enabled: builtins.bool = True,
) -> Tensor:
    """Standardise each sample's groups of channels, then scale and shift each channel.

    Channels are dimension 1. `cudnn_enabled` is a speed hint that does nothing.

    >>> F.group_norm(flow.tensor([[0.0, 2.0, 10.0, 50.0]]), 2, eps=0)
    tensor([[-1.,  1., -1.,  1.]])"""

def gumbel_softmax(
    logits: Tensor,
    tau: builtins.float = 1,
    hard: builtins.bool = False,
    eps: builtins.float = 1e-10,
    dim: builtins.int = -1,
) -> Tensor:
    """A differentiable sample of a category: `softmax` of noisy logits at the temperature `tau`.

    With `hard`, the result is one-hot but has the soft sample's gradient. The noise is always
    finite, so `eps` has nothing to do, and other values than its default give a warning."""

def hardshrink(input: Tensor, lambd: builtins.float = 0.5) -> Tensor:
    """0 within `lambd` of zero, and `x` elsewhere."""

def hardsigmoid(input: Tensor, inplace: builtins.bool = False) -> Tensor:
    """`relu6(x + 3) / 6`, a sigmoid made of straight lines."""

def hardswish(input: Tensor, inplace: builtins.bool = False) -> Tensor:
    """`x * hardsigmoid(x)`."""

def hardtanh(
    input: Tensor,
    min_val: builtins.float = -1.0,
    max_val: builtins.float = 1.0,
    inplace: builtins.bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`clamp`, but with no gradient at the limits themselves."""

def hardtanh_(
    input: Tensor,
    min_val: builtins.float = -1.0,
    max_val: builtins.float = 1.0,
    inplace: builtins.bool = False,
) -> Tensor:
    """Like `hardtanh`, but writes the result into its first tensor."""

def hinge_embedding_loss(
    input: Tensor,
    target: Tensor,
    margin: builtins.float = 1.0,
    size_average: builtins.bool | None = None,
    reduce: builtins.bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """For distances: themselves where `target` is 1, and their shortfall of `margin` where -1."""

def huber_loss(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    delta: builtins.float = 1.0,
    weight: Tensor | None = None,
) -> Tensor:
    """Half the squared difference up to `delta`, and from there a line of slope `delta`."""

def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: builtins.bool = True,
    momentum: builtins.float = 0.1,
    eps: builtins.float = 1e-05,
) -> Tensor:
    """`batch_norm`, with each image standardised by its own statistics."""

def interpolate(
    input: Tensor,
    size: Ints | None = None,
    scale_factor: Factors | None = None,
    mode: str = "nearest",
    align_corners: builtins.bool | None = None,
    recompute_scale_factor: builtins.bool | None = None,
    antialias: builtins.bool = False,
) -> Tensor:
    """Resize a batch of (batch, channels, *size), to a `size` or by a `scale_factor`.

    "nearest", "nearest-exact" and "area" take one to three spatial dimensions, "linear" one,
    "bilinear", "bicubic" and "lanczos" two, and "trilinear" three. `align_corners` lines up the
    centres of the corner pixels, and not their outer edges. `antialias` widens the filter when
    shrinking, as Pillow does. `recompute_scale_factor` places the samples by the rounded size.

    >>> x = flow.tensor([[[0.0, 4.0]]])
    >>> F.interpolate(x, scale_factor=2), F.interpolate(x, 4, mode="linear")
    (tensor([[[0., 0., 4., 4.]]]), tensor([[[0., 1., 3., 4.]]]))"""

def interpolate_like(
    input: Tensor, like: Tensor, mode: str = "nearest", align_corners: builtins.bool | None = None
) -> Tensor:
    """OneFlow's `interpolate` to the size of another batch."""

def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: builtins.bool | None = None,
    reduce: builtins.bool | None = None,
    reduction: str = "mean",
    log_target: builtins.bool = False,
) -> Tensor:
    """`target * (log(target) - input)`, where `input` holds log-probabilities.

    The Kullback-Leibler divergence is the reduction `"batchmean"`, which divides the sum by the
    size of dimension 0. `"mean"` divides by the number of elements."""

def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: builtins.bool | None = None,
    reduce: builtins.bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The magnitude of the difference. With `weight`, a mean divides by the weights' sum."""

def layer_norm(
    input: Tensor,
    normalized_shape: Ints,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: builtins.float = 1e-05,
    cudnn_enable: builtins.bool = True,
) -> Tensor:
    """Standardise over the last dimensions, then scale and shift each element.

    `normalized_shape` is the shape of those dimensions, and of `weight` and `bias`.
    `cudnn_enable` is a speed hint that does nothing.

    >>> F.layer_norm(flow.tensor([[0.0, 2.0], [10.0, 50.0]]), [2], eps=0)
    tensor([[-1.,  1.],
            [-1.,  1.]])"""

def leaky_relu(
    input: Tensor,
    negative_slope: builtins.float = 0.01,
    inplace: builtins.bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""

def leaky_relu_(
    input: Tensor, negative_slope: builtins.float = 0.01, inplace: builtins.bool = False
) -> Tensor:
    """Like `leaky_relu`, but writes the result into its first tensor."""

def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`.

    >>> F.linear(flow.ones(3), flow.ones(2, 3), flow.tensor([0.0, 10.0]))
    tensor([ 3., 13.])"""

def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: builtins.int | None = None,
    label_smoothing: builtins.float = 0.0,
    options: builtins.object = None,
) -> Tensor:
    """`cross_entropy` of a linear map of the input. `options` is a hint that does nothing.

    `linear_weight` has the shape (classes, *positions, features)."""

def local_response_norm(
    input: Tensor,
    size: builtins.int,
    alpha: builtins.float = 0.0001,
    beta: builtins.float = 0.75,
    k: builtins.float = 1.0,
) -> Tensor:
    """Divide by `(k + alpha * m) ** beta`, where m is the mean square of `size` nearby channels.

    >>> F.local_response_norm(flow.tensor([[[3.0], [4.0]]]), 2, alpha=2, beta=0.5, k=0).flatten()
    tensor([1.0000, 0.8000])"""

def log_softmax(
    input: Tensor,
    dim: builtins.int | None = None,
    _stacklevel: builtins.int = 3,
    dtype: DType | None = None,
) -> Tensor:
    """The logarithm of `softmax`, without its underflow.

    Without `dim`, it is 0 for inputs of 1 or 3 dimensions, and else 1. PyTorch warns of that at
    `_stacklevel`; here there is no warning."""

def logsigmoid(input: Tensor) -> Tensor:
    """`log(sigmoid(x))`, without its underflow."""

def lp_pool1d(
    input: Tensor,
    norm_type: builtins.float,
    kernel_size: Ints,
    stride: Ints | None = None,
    ceil_mode: builtins.bool = False,
) -> Tensor:
    """The p-th root of the sum of p-th powers in each window of 1-d images.

    A window that `ceil_mode` cuts short is scaled up to full size. Where the sum is zero, so is
    the gradient."""

def lp_pool2d(
    input: Tensor,
    norm_type: builtins.float,
    kernel_size: Ints,
    stride: Ints | None = None,
    ceil_mode: builtins.bool = False,
) -> Tensor:
    """The p-th root of the sum of p-th powers in each window of 2-d images.

    A window that `ceil_mode` cuts short is scaled up to full size. Where the sum is zero, so is
    the gradient."""

def lp_pool3d(
    input: Tensor,
    norm_type: builtins.float,
    kernel_size: Ints,
    stride: Ints | None = None,
    ceil_mode: builtins.bool = False,
) -> Tensor:
    """The p-th root of the sum of p-th powers in each window of 3-d images.

    A window that `ceil_mode` cuts short is scaled up to full size. Where the sum is zero, so is
    the gradient."""

def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: builtins.float = 0,
    size_average: builtins.bool | None = None,
    reduce: builtins.bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """How far `input1` is from leading by `margin` where `target` is 1, or `input2` where -1."""

def max_pool1d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: builtins.bool = False,
    return_indices: builtins.bool = False,
    *,
    data_format: str = "channels_first",
) -> Any:
    """The largest value in each window of 1-d images.

    `return_indices` adds each one's flat position in its plane. With `ceil_mode`, a last window
    may hang over the end. OneFlow's `data_format` may be "channels_last".

    >>> F.max_pool1d(flow.arange(2.0).view(1, 2), 2).item()
    1.0"""

def max_pool1d_with_indices(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: builtins.bool = False,
    return_indices: builtins.bool = False,
    *,
    data_format: str = "channels_first",
) -> Any:
    """`max_pool1d`, which returns the positions whatever `return_indices` is."""

def max_pool2d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: builtins.bool = False,
    return_indices: builtins.bool = False,
    *,
    data_format: str = "channels_first",
) -> Any:
    """The largest value in each window of 2-d images.

    `return_indices` adds each one's flat position in its plane. With `ceil_mode`, a last window
    may hang over the end. OneFlow's `data_format` may be "channels_last".

    >>> F.max_pool2d(flow.arange(4.0).view(1, 2, 2), 2).item()
    3.0"""

def max_pool2d_with_indices(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: builtins.bool = False,
    return_indices: builtins.bool = False,
    *,
    data_format: str = "channels_first",
) -> Any:
    """`max_pool2d`, which returns the positions whatever `return_indices` is."""

def max_pool3d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: builtins.bool = False,
    return_indices: builtins.bool = False,
    *,
    data_format: str = "channels_first",
) -> Any:
    """The largest value in each window of 3-d images.

    `return_indices` adds each one's flat position in its plane. With `ceil_mode`, a last window
    may hang over the end. OneFlow's `data_format` may be "channels_last".

    >>> F.max_pool3d(flow.arange(8.0).view(1, 2, 2, 2), 2).item()
    7.0"""

def max_pool3d_with_indices(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: builtins.bool = False,
    return_indices: builtins.bool = False,
    *,
    data_format: str = "channels_first",
) -> Any:
    """`max_pool3d`, which returns the positions whatever `return_indices` is."""

def max_unpool1d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[builtins.int] | None = None,
) -> Tensor:
    """Put the values of `max_pool1d` back in their places, among zeros.

    `output_size` chooses among the sizes that pool to the input's.

    >>> pooled = F.max_pool1d(flow.arange(2.0).view(1, 2), 2, return_indices=True)
    >>> F.max_unpool1d(*pooled, 2).flatten()[-2:]
    tensor([0., 1.])"""

def max_unpool2d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[builtins.int] | None = None,
) -> Tensor:
    """Put the values of `max_pool2d` back in their places, among zeros.

    `output_size` chooses among the sizes that pool to the input's.

    >>> pooled = F.max_pool2d(flow.arange(4.0).view(1, 2, 2), 2, return_indices=True)
    >>> F.max_unpool2d(*pooled, 2).flatten()[-2:]
    tensor([0., 3.])"""

def max_unpool3d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[builtins.int] | None = None,
) -> Tensor:
    """Put the values of `max_pool3d` back in their places, among zeros.

    `output_size` chooses among the sizes that pool to the input's.

    >>> pooled = F.max_pool3d(flow.arange(8.0).view(1, 2, 2, 2), 2, return_indices=True)
    >>> F.max_unpool3d(*pooled, 2).flatten()[-2:]
    tensor([0., 7.])"""

def mish(input: Tensor, inplace: builtins.bool = False) -> Tensor:
    """`x * tanh(softplus(x))`."""

def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: builtins.bool | None = None,
    reduce: builtins.bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The squared difference. With `weight`, a mean divides by the weights' sum.

    >>> F.mse_loss(flow.tensor([1.0, 3.0]), flow.zeros(2))
    tensor(5.)"""

def multi_head_attention_forward(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    embed_dim_to_check: builtins.int,
    num_heads: builtins.int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: builtins.bool,
    dropout_p: builtins.float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: builtins.bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: builtins.bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: builtins.bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: builtins.bool = True,
    is_causal: builtins.bool = False,
) -> tuple[Tensor, Tensor | None]:
    """What `nn.MultiheadAttention` computes, on (length, batch, features) or unbatched inputs.

    `static_k` and `static_v`, of shape (batch * heads, length, features of a head), take the place
    of the projected keys and values. For self-attention, `key` and `value` may both be None, and
    then one product projects all three."""

def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: builtins.int = 1,
    margin: builtins.float = 1.0,
    weight: Tensor | None = None,
    size_average: builtins.bool | None = None,
    reduce: builtins.bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """How far the target class is from leading each other by `margin`, to the power `p`.

    The sum over the other classes is divided by the number of all classes."""

def multilabel_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: builtins.bool | None = None,
    reduce: builtins.bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """How far each target class is from leading each other class by 1, over the number of classes.

    A row of `target` lists classes, up to its first -1."""

def multilabel_soft_margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: builtins.bool | None = None,
    reduce: builtins.bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`binary_cross_entropy_with_logits`, averaged over the labels in the last dimension."""

def native_channel_shuffle(input: Tensor, groups: builtins.int) -> Tensor:
    """Interleave the groups of channels in (batch, channels, *size).

    >>> F.channel_shuffle(flow.arange(6).view(1, 6, 1), 2).flatten()
    tensor([0, 3, 1, 4, 2, 5])"""

def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: builtins.bool | None = None,
    ignore_index: builtins.int = -100,
    reduce: builtins.bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-probability, in dimension 1 of `input`, of each target class.

    A mean divides by the sum of the targets' weights, without those that are ignored."""

def normalize(
    input: Tensor, p: builtins.float = 2.0, dim: Ints = 1, eps: builtins.float = 1e-12
) -> Tensor:
    """Vectors along `dim`, each divided by its p-norm, or by `eps` if that is greater.

    >>> F.normalize(flow.tensor([[3.0, 4.0]]))
    tensor([[0.6000, 0.8000]])"""

def one_hot(
    input: Tensor,
    num_classes: builtins.int = -1,
    on_value: builtins.float = 1,
    off_value: builtins.float = 0,
) -> Tensor:
    """Each class number as a row of zeros with a single one. By default the largest is the last.

    As in OneFlow, `on_value` and `off_value` can stand in for one and zero.

    >>> F.one_hot(flow.tensor([2, 0]))
    tensor([[0, 0, 1],
            [1, 0, 0]])"""

def pad(
    input: Tensor, pad: Sequence[builtins.int], mode: str = "constant", value: Number | None = None
) -> Tensor:
    """Widen the last dimensions. `pad` holds (before, after) pairs, the last dimension's first.

    The border is a `"constant"` value, or it can `"reflect"` the input, `"replicate"` its edge or
    be `"circular"`. Those three take one to three pairs, for an input that has channels and
    perhaps a batch before the padded dimensions. A negative width crops.

    >>> x = flow.tensor([[1, 2, 3]])
    >>> F.pad(x, (2, -1), value=9), F.pad(x, (2, 1), "reflect")
    (tensor([[9, 9, 1, 2]]), tensor([[3, 2, 1, 2, 3, 2]]))
    >>> F.pad(x, (2, 1), "replicate"), F.pad(x, (2, 1), "circular")
    (tensor([[1, 1, 1, 2, 3, 3]]), tensor([[2, 3, 1, 2, 3, 1]]))"""

def pairwise_distance(
    x1: Tensor,
    x2: Tensor,
    p: builtins.float = 2.0,
    eps: builtins.float = 1e-06,
    keepdim: builtins.bool = False,
) -> Tensor:
    """The p-norm of `x1 - x2 + eps` along the last dimension."""

def pdist(input: Tensor, p: builtins.float = 2) -> Tensor:
    """The p-norm distances between a matrix's rows: from row 0 to the later ones, then row 1..."""

def pixel_shuffle(input: Tensor, upscale_factor: builtins.int) -> Tensor:
    """Trade channels for pixels: (..., C r², H, W) becomes (..., C, H r, W r).

    >>> F.pixel_shuffle(flow.arange(4).view(4, 1, 1), 2)
    tensor([[[0, 1],
             [2, 3]]])"""

def pixel_unshuffle(input: Tensor, downscale_factor: builtins.int) -> Tensor:
    """The inverse of `pixel_shuffle`: (..., C, H r, W r) becomes (..., C r², H, W)."""

def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: builtins.bool = True,
    full: builtins.bool = False,
    size_average: builtins.bool | None = None,
    eps: builtins.float = 1e-08,
    reduce: builtins.bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-likelihood of counts, given Poisson rates or their logarithms.

    `full` adds the constant term, `log(target!)`, in Stirling's approximation."""

def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` with learned slopes: one in all, or one for each channel in dimension 1."""

def quick_gelu(input: Tensor) -> Tensor:
    """`x * sigmoid(1.702 * x)`, a rough `gelu`."""

def relu(input: Tensor, inplace: builtins.bool = False, *, out: Tensor | None = None) -> Tensor:
    """`max(x, 0)`.

    >>> F.relu(flow.tensor([-1.0, 2.0]))
    tensor([0., 2.])"""

def relu6(input: Tensor, inplace: builtins.bool = False) -> Tensor:
    """`min(max(x, 0), 6)`."""

def relu_(input: Tensor, inplace: builtins.bool = False) -> Tensor:
    """Like `relu`, but writes the result into its first tensor."""

def rms_norm(
    input: Tensor,
    normalized_shape: Ints,
    weight: Tensor | None = None,
    eps: builtins.float | None = None,
) -> Tensor:
    """Divide by the root mean square over the last dimensions, then scale each element.

    `eps` defaults to the machine epsilon of float32, or of float64 for double precision.

    >>> F.rms_norm(flow.tensor([1.0, 7.0]), [2])
    tensor([0.2000, 1.4000])"""

def rrelu(
    input: Tensor,
    lower: builtins.float = 0.125,
    upper: builtins.float = 0.3333333333333333,
    training: builtins.bool = False,
    inplace: builtins.bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`leaky_relu` with a uniformly random slope for each element; out of training, the mean."""

def rrelu_(
    input: Tensor,
    lower: builtins.float = 0.125,
    upper: builtins.float = 0.3333333333333333,
    training: builtins.bool = False,
    inplace: builtins.bool = False,
) -> Tensor:
    """Like `rrelu`, but writes the result into its first tensor."""

def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: builtins.float = 0.0,
    is_causal: builtins.bool = False,
    *,
    scale: builtins.float | None = None,
    enable_gqa: builtins.bool = False,
) -> Tensor:
    """`softmax(query @ key.mT * scale + attn_mask) @ value`, for (..., length, features) operands.

    A boolean mask is true where a query may see a key, and `is_causal` hides the keys past a
    query's own position. A query that sees no key gives zeros. `scale` defaults to one over the
    root of the features. With `enable_gqa`, several heads of queries (dimension -3) share each head
    of keys and values. Dropout applies to the weights whenever `dropout_p` is not zero.
    Memory is linear in the lengths, backward too. On a GPU, half precision takes fused kernels,
    which `nn.attention.sdpa_kernel` can forbid.

    >>> x, values = flow.ones(3, 4), flow.tensor([[2.0], [4.0], [9.0]])
    >>> F.scaled_dot_product_attention(x, x, values, is_causal=True).flatten()
    tensor([2., 3., 5.])"""

def selu(input: Tensor, inplace: builtins.bool = False, *, out: Tensor | None = None) -> Tensor:
    """`elu`, scaled so that it keeps a mean of 0 and a variance of 1."""

def selu_(input: Tensor, inplace: builtins.bool = False) -> Tensor:
    """Like `selu`, but writes the result into its first tensor."""

def sigmoid(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`1 / (1 + exp(-x))`."""

def silu(input: Tensor, inplace: builtins.bool = False, *, out: Tensor | None = None) -> Tensor:
    """`x * sigmoid(x)`."""

def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: builtins.bool | None = None,
    reduce: builtins.bool | None = None,
    reduction: str = "mean",
    beta: builtins.float = 1.0,
) -> Tensor:
    """`l1_loss`, with its corner rounded within `beta` of zero."""

def soft_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: builtins.bool | None = None,
    reduce: builtins.bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`log(1 + exp(-target * input))`: the logistic loss for targets of 1 and -1."""

def softmax(
    input: Tensor,
    dim: builtins.int | None = None,
    _stacklevel: builtins.int = 3,
    dtype: DType | None = None,
) -> Tensor:
    """Exponentials, scaled to sum to one along a dimension.

    Without `dim`, it is 0 for inputs of 1 or 3 dimensions, and else 1. PyTorch warns of that at
    `_stacklevel`; here there is no warning."""

def softmin(
    input: Tensor,
    dim: builtins.int | None = None,
    _stacklevel: builtins.int = 3,
    dtype: DType | None = None,
) -> Tensor:
    """`softmax` of the negated input.

    Without `dim`, it is 0 for inputs of 1 or 3 dimensions, and else 1. PyTorch warns of that at
    `_stacklevel`; here there is no warning."""

def softplus(input: Tensor, beta: builtins.float = 1.0, threshold: builtins.float = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, or just `x` where `beta * x` exceeds `threshold`."""

def softshrink(input: Tensor, lambd: builtins.float = 0.5) -> Tensor:
    """Each element moved `lambd` towards zero, and no further.

    >>> F.softshrink(flow.tensor([-2.0, 0.25, 1.0]))
    tensor([-1.5000,  0.0000,  0.5000])"""

def softsign(input: Tensor) -> Tensor:
    """`x / (1 + |x|)`."""

def sparse_softmax_cross_entropy(labels: Tensor, logits: Tensor) -> Tensor:
    """The cross entropy of each class index in `labels`, with logits in the last dimension."""

def square_relu(input: Tensor) -> Tensor:
    """`relu(x) ** 2`."""

def tanh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The hyperbolic tangent of each element."""

def tanhshrink(input: Tensor) -> Tensor:
    """`x - tanh(x)`."""

def threshold(
    input: Tensor,
    threshold: Number,
    value: Number,
    inplace: builtins.bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`x` where it exceeds `threshold`, and `value` elsewhere."""

def threshold_(
    input: Tensor, threshold: Number, value: Number, inplace: builtins.bool = False
) -> Tensor:
    """Like `threshold`, but writes the result into its first tensor."""

def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: builtins.float = 1.0,
    p: builtins.float = 2,
    eps: builtins.float = 1e-06,
    swap: builtins.bool = False,
    size_average: builtins.bool | None = None,
    reduce: builtins.bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`triplet_margin_with_distance_loss` with the distance of the p-norm."""

def triplet_margin_with_distance_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
    margin: builtins.float = 1.0,
    swap: builtins.bool = False,
    reduction: str = "mean",
) -> Tensor:
    """How far `negative` is from lying `margin` further from `anchor` than `positive` does.

    With `swap`, the distance from `positive` to `negative` counts instead if it is shorter."""

def unfold(
    input: Tensor, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1
) -> Tensor:
    """Each window of images as a column: the result is (batch, channels * taps, windows).

    >>> F.unfold(flow.arange(6.0).view(1, 2, 3), (2, 2)).T
    tensor([[0., 1., 3., 4.],
            [1., 2., 4., 5.]])"""

def upsample(
    input: Tensor,
    size: Ints | None = None,
    scale_factor: Factors | None = None,
    mode: str = "nearest",
    align_corners: builtins.bool | None = None,
) -> Tensor:
    """An older name for `interpolate`."""

def upsample_bilinear(
    input: Tensor, size: Ints | None = None, scale_factor: Factors | None = None
) -> Tensor:
    """`interpolate` in the mode "bilinear", with corners aligned."""

def upsample_nearest(
    input: Tensor, size: Ints | None = None, scale_factor: Factors | None = None
) -> Tensor:
    """`interpolate` in the mode "nearest"."""
