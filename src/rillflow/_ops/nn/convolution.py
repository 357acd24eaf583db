"""Convolution in any number of dimensions.

Three bilinear primitives are each other's derivatives: the convolution, and its gradients for
the input and for the weight. A transposed convolution is the gradient for the input.
"""

from __future__ import annotations

from typing import Any

from rillflow._core import folds, sbp
from rillflow._core.annotations import DType, Ints, Shape, Spec, Tensor
from rillflow._core.batching import writable_with
from rillflow._core.checks import (
    NUMERIC,
    as_int,
    check_choice,
    check_kind,
    check_not_negative,
    check_positive,
    check_rank,
    check_same_dtype,
    check_shape,
    per_dimension,
)
from rillflow._core.dispatch.operator import FLOW, NN, operator
from rillflow._core.dispatch.primitive import Primitive, primitive
from rillflow._ops.nn.sliding import Sliding, check_has_pixels, image_spec, with_batch


def _signatures(*roles: str) -> Any:
    """Signatures from the roles (image, weight or features) of two operands and the result."""

    def signatures(a: Spec, b: Spec, *, groups: int, **attrs: Any) -> list[sbp.Signature]:
        channel, filter_ = ("channel", "filter") if groups == 1 else (None, None)
        labels = {
            "image": ("batch", channel),
            "weight": (filter_, channel),
            "features": ("batch", filter_),
        }
        first, second, result = (labels[role] for role in roles)
        return sbp.signatures([first, second], result, linear=[(0,), (1,)])

    return signatures


def _in_groups(*roles: str) -> folds.BatchRule:
    """Each example has groups of its own, unless all share the weight."""

    def fold(call: folds.Examples) -> folds.Fold | None:
        dims, groups = [int(role != "weight") for role in roles], call.attrs["groups"]
        shares_weight = roles[1] == "weight" and not call.batched[1]
        if shares_weight or (groups == 1 and not all(call.batched)):
            return None
        return folds.merged(call, dims[:2], dims[2:], groups=groups * call.size)

    return fold


@primitive(
    grad=(
        lambda g, weight, x_spec, sliding, groups: conv_input_grad_p(
            g, weight, size=x_spec.shape[2:], sliding=sliding, groups=groups
        ),
        lambda g, x, sliding, groups: conv_weight_grad_p(g, x, sliding=sliding, groups=groups),
    ),
    sbp=_signatures("image", "weight", "features"),
    holomorphic=True,
    batch=_in_groups("image", "weight", "features"),
)
def conv_p(x: Spec, weight: Spec, *, sliding: Sliding, groups: int) -> Spec:
    filters, channels = weight.shape[0], weight.shape[1] * groups
    if x.shape[1] != channels:
        raise RuntimeError(
            f"input must have {channels} channels for a weight of shape {weight.shape} and"
            f" {groups} group(s), got shape {x.shape}"
        )
    return image_spec((x.shape[0], filters, *sliding.output_size(x.shape[2:])), x, weight)


@primitive(
    grad=(
        lambda g, weight, sliding, groups: conv_p(g, weight, sliding=sliding, groups=groups),
        lambda g, features, sliding, groups: conv_weight_grad_p(
            features, g, sliding=sliding, groups=groups
        ),
    ),
    sbp=_signatures("features", "weight", "image"),
    holomorphic=True,
    batch=_in_groups("features", "weight", "image"),
)
def conv_input_grad_p(
    features: Spec, weight: Spec, *, size: Shape, sliding: Sliding, groups: int
) -> Spec:
    if features.shape[1] != weight.shape[0]:
        raise RuntimeError(
            f"input must have {weight.shape[0]} channels for a weight of shape {weight.shape}, got"
            f" shape {features.shape}"
        )
    return image_spec((features.shape[0], weight.shape[1] * groups, *size), features, weight)


@primitive(
    grad=(
        lambda g, x, sliding, groups: conv_p(x, g, sliding=sliding, groups=groups),
        lambda g, features, x_spec, sliding, groups: conv_input_grad_p(
            features, g, size=x_spec.shape[2:], sliding=sliding, groups=groups
        ),
    ),
    sbp=_signatures("features", "image", "weight"),
    holomorphic=True,
    batch=_in_groups("features", "image", "weight"),
)
def conv_weight_grad_p(features: Spec, x: Spec, *, sliding: Sliding, groups: int) -> Spec:
    return x.new((features.shape[1], x.shape[1] // groups, *sliding.kernel))


def check_operands(x: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> None:
    """Check the operands of a plain, transposed or deformable convolution."""
    shape = weight._spec.shape
    check_rank("weight", weight._spec, x._spec.ndim)
    check_same_dtype(input=x, weight=weight, bias=bias)
    check_kind("input", x.dtype, NUMERIC)
    check_positive("groups", groups)
    if not shape[0] or shape[0] % groups:
        raise RuntimeError(
            f"the weight's first size must be a positive multiple of groups, {groups}; got shape"
            f" {shape}"
        )
    if x._spec.shape[0]:
        check_has_pixels(x)


def add_bias(sums: Tensor, bias: Tensor | None, dtype: DType) -> Tensor:
    """Add a bias in place to a convolution's fresh sums, and then round them to `dtype`."""
    if bias is not None:
        check_shape("bias", bias, sums._spec.shape[1:2])
        sums = writable_with(sums, bias).add_(bias._upcast().view(-1, *[1] * (sums.ndim - 2)))
    return sums.to(dtype)


def _with_bias(product: Primitive[Tensor]) -> Primitive[Tensor]:
    """A convolution and its bias as one primitive, so that half precision is rounded only once."""

    def infer(x: Spec, weight: Spec, bias: Spec, **attrs: Any) -> Spec:
        result: Spec = product.infer(x, weight, **attrs)
        check_shape("bias", bias, result.shape[1:2])
        return result

    def decompose(x: Tensor, weight: Tensor, bias: Tensor, **attrs: Any) -> Tensor:
        return add_bias(product(x._upcast(), weight._upcast(), **attrs), bias, x.dtype)

    assert isinstance(product.grad, tuple)
    return Primitive(
        f"biased_{product.name}",
        [*product.operand_names, "bias"],
        infer,
        sbp=lambda *operands, **attrs: [],
        grad=(*product.grad, lambda g: g.sum((0, *range(2, g.ndim)))),
        decompose=decompose,
        decomposed_by=("global", "traced"),
    )


BIASED = {product: _with_bias(product) for product in (conv_p, conv_input_grad_p)}


def _convolve(
    product: Primitive[Tensor], x: Tensor, weight: Tensor, bias: Tensor | None, **attrs: Any
) -> Tensor:
    if bias is not None and x.dtype._is_half:
        return BIASED[product](x, weight, bias, **attrs)
    return add_bias(product(x, weight, **attrs), bias, x.dtype)


def padded_sliding(kernel: Shape, stride: Ints, padding: Ints | str, dilation: Ints) -> Sliding:
    """A convolution's geometry, where `padding` may be "valid" or "same"."""
    if not isinstance(padding, str):
        return Sliding.checked(len(kernel), kernel, stride, padding, dilation)
    check_choice("padding", padding, ("valid", "same"), RuntimeError)
    sliding = Sliding.checked(len(kernel), kernel, stride, 0, dilation)
    if padding == "valid":
        return sliding
    if set(sliding.stride) != {1}:
        raise RuntimeError(f"padding='same' needs a stride of 1, got {sliding.stride}")
    before = tuple((r - 1) // 2 for r in sliding.reach)
    return sliding._replace(before=before, after=tuple(r // 2 for r in sliding.reach))


def _convolve_transposed(
    x: Tensor, weight: Tensor, bias: Tensor | None, sliding: Sliding, groups: int, extra: Ints
) -> Tensor:
    """The transposed convolution. Its output padding, `extra`, reduces the padding at the end."""
    check_positive("the number of filters", weight.shape[1])
    extra = per_dimension("output_padding", extra, x.ndim - 2)
    check_not_negative("output_padding", extra)
    if any(e >= max(s, d) for e, s, d in zip(extra, sliding.stride, sliding.dilation, strict=True)):
        raise RuntimeError(
            f"output_padding {extra} must be smaller than the stride, {sliding.stride}, or the"
            f" dilation, {sliding.dilation}"
        )
    after = tuple(p - e for p, e in zip(sliding.after, extra, strict=True))
    sliding = sliding._replace(after=after)
    size = sliding.input_size(x._spec.shape[2:])
    check_positive("the output's size", size)
    return _convolve(conv_input_grad_p, x, weight, bias, size=size, sliding=sliding, groups=groups)


def _convolutions(rank: int) -> None:
    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
    ) -> Tensor:
        (x, unbatch), groups = with_batch(input, rank), as_int("groups", groups)
        check_operands(x, weight, bias, groups)
        sliding = padded_sliding(weight._spec.shape[2:], stride, padding, dilation)
        return unbatch(_convolve(conv_p, x, weight, bias, sliding=sliding, groups=groups))

    def conv_transpose(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        dilation: Ints = 1,
    ) -> Tensor:
        (x, unbatch), groups = with_batch(input, rank), as_int("groups", groups)
        check_operands(x, weight, bias, groups)
        sliding = Sliding.checked(rank, weight._spec.shape[2:], stride, padding, dilation)
        return unbatch(_convolve_transposed(x, weight, bias, sliding, groups, output_padding))

    ones = ", 1" * rank
    conv.__doc__ = f"""Slide filters over {rank}-d images, and sum the products in each window.

    The input is (batch, channels, *size) or (channels, *size), and the weight is
    (filters, channels / groups, *kernel). `padding` may be "same" or "valid".

    >>> F.conv{rank}d(flow.ones(1, 3{ones}), flow.ones(2, 3{ones})).flatten()
    tensor([3., 3.])
    """
    conv_transpose.__doc__ = f"""The transpose of `conv{rank}d`: spread each position over a window.

    The weight is (channels, filters / groups, *kernel). `output_padding` adds to the output's end.

    >>> F.conv_transpose{rank}d(flow.ones(1{", 2" * rank}), flow.ones(1, 1{ones}), stride=3).shape
    rillflow.Size([1{", 4" * rank}])
    """
    operator(FLOW | NN, name=f"conv{rank}d")(conv)
    operator(FLOW | NN, name=f"conv_transpose{rank}d")(conv_transpose)


for _rank in (1, 2, 3):
    _convolutions(_rank)


@operator(FLOW)
def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Tensor:
    """A plain or transposed convolution of a batch, in as many dimensions as the weight has."""
    check_rank("input", input, 3, 4, 5)
    check_operands(input, weight, bias, groups := as_int("groups", groups))
    sliding = Sliding.checked(input.ndim - 2, weight._spec.shape[2:], stride, padding, dilation)
    if transposed:
        return _convolve_transposed(input, weight, bias, sliding, groups, output_padding)
    if any(per_dimension("output_padding", output_padding, input.ndim - 2)):
        raise RuntimeError(f"output_padding must be 0 unless transposed, got {output_padding}")
    return _convolve(conv_p, input, weight, bias, sliding=sliding, groups=groups)


@operator(FLOW | NN)
def conv_tbc(input: Tensor, weight: Tensor, bias: Tensor, pad: int = 0) -> Tensor:
    """`conv1d` of (time, batch, channels) with a weight of (kernel, channels, filters)."""
    check_rank("input", input, 3)
    check_rank("weight", weight, 3)
    x, filters = input.permute(1, 2, 0), weight.permute(2, 1, 0)
    return convolution(x, filters, bias, 1, pad, 1, False, 0, 1).permute(2, 0, 1).contiguous()
