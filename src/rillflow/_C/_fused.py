"""OneFlow's fused kernels for dense layers, as composites. A graph fuses what it can of them."""

from __future__ import annotations

from collections.abc import Sequence

from rillflow import _operators as flow
from rillflow._C._layers import activated
from rillflow._C._registry import low_level
from rillflow._C._tensors import bias_add
from rillflow._core.annotations import Tensor
from rillflow._core.checks import check_choice, check_not_negative, check_rank
from rillflow._core.dtype import int64
from rillflow._ops.random.generator import Generator
from rillflow.nn import functional as F


def _check_counts(**lists: Sequence[object]) -> None:
    counts = [len(values) for values in lists.values()]
    if len(set(counts)) > 1 or not counts[0]:
        raise RuntimeError(f"{', '.join(lists)} must be equally long and not empty, got {counts}")


@low_level
def fused_bias_add_gelu(a: Tensor, b: Tensor, *, axis: int) -> Tensor:
    """`gelu` of `bias_add`."""
    return F.gelu(bias_add(a, b, axis))


@low_level
def fused_bias_add_dropout(
    a: Tensor, b: Tensor, *, p: float = 0.5, axis: int, generator: Generator | None = None
) -> Tensor:
    """`dropout` of `bias_add`. It always drops, whether or not a module is training."""
    return F.dropout(bias_add(a, b, axis), p, generator=generator)


@low_level
def fused_fast_gelu_mul(x: Tensor, multiplier: Tensor) -> Tensor:
    """`fast_gelu(x) * multiplier`."""
    return F.gelu(x, "tanh") * multiplier


@low_level
def fused_glu(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    v: Tensor | None = None,
    c: Tensor | None = None,
    activation: str = "none",
) -> Tensor:
    """`linear(x, w, b) * activation(linear(x, v, c))`. Without `v`, `w` and `b` hold both."""
    hidden = F.linear(x, w, b)
    if v is not None:
        return hidden * activated(F.linear(x, v, c), activation)
    if c is not None:
        raise RuntimeError("c is the bias of v, which is None")
    hidden, gate = hidden.unflatten(-1, (2, -1)).unbind(-2)
    return hidden * activated(gate, activation)


@low_level
def fused_weighted_sum(
    inputs: Sequence[Tensor], weights: Sequence[float], alpha: float = 1.0
) -> Tensor:
    """`alpha` times the sum of the tensors, each times its weight."""
    _check_counts(inputs=inputs, weights=weights)
    first, *others = (x * (alpha * weight) for x, weight in zip(inputs, weights, strict=True))
    return sum(others, first)


@low_level
def fused_matmul_bias(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    _add_to_output: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
) -> Tensor:
    """`alpha * x @ weight.T + bias + beta * _add_to_output`."""
    y = F.linear(x if alpha == 1 else alpha * x, weight, bias)
    return y if _add_to_output is None else y.add(_add_to_output, alpha=beta)


@low_level
def grouped_matmul(xs: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
    """`F.linear` of each input and its weight."""
    _check_counts(xs=xs, weights=weights)
    return list(map(F.linear, xs, weights))


@low_level
def grouped_matmul_bias(
    xs: Sequence[Tensor], weights: Sequence[Tensor], biases: Sequence[Tensor]
) -> list[Tensor]:
    """`F.linear` of each input, its weight and its bias."""
    _check_counts(xs=xs, weights=weights, biases=biases)
    return list(map(F.linear, xs, weights, biases))


@low_level
def fused_matmul_bias_add_relu_dropout(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    skip_final_activation: bool,
    dropout_rate_list: Sequence[float],
    generator: Generator | None = None,
) -> Tensor:
    """Linear layers, each followed by `relu` and `dropout`."""
    _check_counts(weights=weights, biases=biases, dropout_rate_list=dropout_rate_list)
    for depth, rate in enumerate(dropout_rate_list):
        x = F.linear(x, weights[depth], biases[depth])
        if depth < len(weights) - 1 or not skip_final_activation:
            x = F.relu(x)
        x = F.dropout(x, rate, generator=generator)
    return x


@low_level
def fused_mlp(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], skip_final_activation: bool
) -> Tensor:
    """Linear layers, each followed by `relu`."""
    rates = [0.0] * len(weights)
    return fused_matmul_bias_add_relu_dropout(x, weights, biases, skip_final_activation, rates)


@low_level
def fused_dot_feature_interaction(
    features: Sequence[Tensor],
    output_concat: Tensor | None = None,
    self_interaction: bool = False,
    output_padding: int = 0,
    pooling: str = "none",
) -> Tensor:
    """The dot products of all pairs of vectors, from tensors of shape (batch, vectors, width).

    They follow `output_concat`, row by row of the lower triangle, and `output_padding` zeros end
    the result. With `pooling="sum"`, it is the sum over pairs of different vectors.
    """
    check_choice("pooling", pooling, ("none", "sum"), RuntimeError)
    check_not_negative("output_padding", output_padding)
    vectors = flow.cat(features, 1)
    check_rank("each feature", vectors, 3)
    if pooling == "sum":
        if output_concat is not None or output_padding or self_interaction:
            raise RuntimeError(
                "pooling='sum' takes no output_concat, output_padding or self_interaction"
            )
        wide = vectors._upcast()
        twice = wide.sum(1).square() - wide.square().sum(1)
        return (twice.sum(1, keepdim=True) / 2).to(vectors.dtype)
    count, products = vectors.shape[1], (vectors @ vectors.mT).flatten(1)
    kept = [i * count + j for i in range(count) for j in range(i + bool(self_interaction))]
    pairs = products.index_select(1, products.new_tensor(kept, dtype=int64))
    result = pairs if output_concat is None else flow.cat([output_concat, pairs], 1)
    return F.pad(result, (0, output_padding)) if output_padding else result


@low_level
def fused_cross_feature_interaction(
    x: Tensor, weight: Tensor, x_0: Tensor, bias: Tensor, interaction_mode: str
) -> Tensor:
    """A cross layer of DCN, whose weight is a "vector", or of DCN-V2, a "matrix"."""
    check_choice("interaction_mode", interaction_mode, ("vector", "matrix"), RuntimeError)
    if interaction_mode == "vector":
        return F.linear(x, weight) * x_0 + bias + x
    return F.linear(x, weight, bias) * x_0 + x
