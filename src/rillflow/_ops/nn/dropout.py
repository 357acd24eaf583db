"""Dropout: of elements or of whole channels, to zero or to SELU's negative limit."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rillflow._core.annotations import Shape, Spec, Tensor
from rillflow._core.checks import (
    INEXACT,
    as_number,
    check_kind,
    check_min_rank,
    check_probability,
    check_rank,
)
from rillflow._core.dispatch.operator import FLOW, NN, operator
from rillflow._core.dispatch.primitive import Primitive, primitive
from rillflow._core.dtype import bool_, float32
from rillflow._core.modes import modes
from rillflow._ops.pointwise.definition import pointwise, result_spec
from rillflow._ops.random.draws import draw_uniform, memory_order, twisted, uniform_p
from rillflow._ops.random.generator import Generator, chosen, twisting

_SELU_FLOOR = -1.7580993408473766

masked_scale_p: Primitive[Tensor] = pointwise(
    "masked_scale",
    lambda m, mask, x, scale: m.where(mask, x * scale, x * 0.0),  # A dropped NaN stays NaN.
    (None, lambda g, mask, scale: masked_scale_p(mask, g, scale), None),
    kinds=INEXACT,
    linear=[(1,)],
)


def _in_steps(x: Tensor, seed: Any, draw: Any, p: Any, scale: Any) -> tuple[Tensor, Tensor]:
    values = uniform_p(seed, draw, shape=x._spec.shape, dtype=float32, device=x.device, first=0)
    return masked_scale_p(kept := values >= p, x, scale), kept


@primitive(
    grad=(lambda g, out_1, scale: masked_scale_p(out_1, g[0], scale), None, None, None, None),
    decompose=_in_steps,
    decomposed_by=("sparse", "dual", "batched"),
    sbp=lambda *operands: [],
)
def dropout_p(x: Spec, seed: Spec, draw: Spec, p: Spec, scale: Spec) -> tuple[Spec, ...]:
    """The result and the mask of what was kept, in one pass. Only a GPU has a kernel."""
    mask = x.new(dtype=bool_)
    return result_spec([mask, x, scale], x.dtype), mask


def _is_one_pass(input: Tensor) -> bool:
    spec = input._spec
    return spec.device._backend.fuses(dropout_p) and not (modes.batches or spec.dtype.is_complex)


def _dropped(
    input: Tensor,
    p: float,
    training: bool,
    inplace: bool,
    *,
    drawn_dims: int | None = None,
    alpha: bool = False,
    generator: Generator | None = None,
) -> Tensor:
    """Each position in the first `drawn_dims` dimensions, by default all, gets its own draw."""
    check_probability("p", p := as_number("p", p), ValueError)
    shape: Shape = input._spec.shape
    if not (training and p and input.numel()):
        return input
    check_kind("input", input.dtype, INEXACT)
    if drawn_dims is not None:
        check_min_rank("input", input, drawn_dims)
        shape = shape[:drawn_dims] + (1,) * (len(shape) - drawn_dims)
    scale = 1 / (1 - p) if p < 1 else 0.0
    if drawn_dims is None and not (alpha or inplace) and _is_one_pass(input):
        seed, draw = chosen(generator, input.device)._next_draw(input.device)
        return dropout_p(input, seed, draw, p, scale)[0]
    if not (source := twisting(generator, input.device)):
        kept = draw_uniform(shape, float32, input._spec.place_for(shape), generator) >= p
    elif p == 1:  # PyTorch draws nothing then.
        kept = input.new_zeros((), dtype=bool_)
    else:
        order = memory_order(input) if drawn_dims is None else None
        kept = twisted(source, shape, bool_, order, "flips", 1 - p)
    if not alpha or p == 1:
        return masked_scale_p(kept, input, scale, out=input if inplace else None)
    # Dropped elements go to the floor, and an affine map restores mean 0 and variance 1.
    scale = ((1 - p) * (1 + p * _SELU_FLOOR**2)) ** -0.5
    above_floor = masked_scale_p(kept, input._upcast() - _SELU_FLOOR, scale)
    result = above_floor + scale * (1 - p) * _SELU_FLOOR
    return input.copy_(result) if inplace else result.to(input.dtype)


@operator(NN)
def dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """Zero each element with probability `p`, and scale the rest to keep the expected value.

    >>> set(F.dropout(flow.ones(1000), 0.75).tolist())
    {0.0, 4.0}
    """
    return _dropped(input, p, training, inplace, generator=generator)


@operator(NN)
def dropout1d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """`dropout` of whole channels, in (N, C, L) or (C, L)."""
    check_rank("input", input, 2, 3)
    return _dropped(input, p, training, inplace, drawn_dims=input.ndim - 1)


@operator(NN)
def dropout2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """`dropout` of whole channels, in (N, C, H, W). Three dimensions count as (N, C, L)."""
    return _dropped(input, p, training, inplace, drawn_dims=2)


@operator(NN)
def dropout3d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """`dropout` of whole channels, in (N, C, D, H, W) or (C, D, H, W)."""
    return _dropped(input, p, training, inplace, drawn_dims=2 if input.ndim == 5 else 1)


@operator(NN)
def alpha_dropout(
    input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    """Dropout for SELU networks: it keeps a mean of 0 and a variance of 1."""
    return _dropped(input, p, training, inplace, alpha=True)


@operator(NN)
def feature_alpha_dropout(
    input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    """`alpha_dropout` of whole channels, in (N, C, ...)."""
    return _dropped(input, p, training, inplace, drawn_dims=2, alpha=True)


def _top_level(name: str, function: Callable[..., Tensor], inplace: bool) -> None:
    def drop(input: Tensor, p: float, train: bool) -> Tensor:
        check_probability("p", as_number("p", p))
        return function(input, p, train, inplace)

    drop.__doc__ = f"`nn.functional.{function.__name__}`{', in place' * inplace}."
    operator(FLOW, name=name + "_" * inplace)(drop)


for _name, _function in {
    "dropout": dropout,
    "feature_dropout": dropout2d,
    "alpha_dropout": alpha_dropout,
    "feature_alpha_dropout": feature_alpha_dropout,
}.items():
    _top_level(_name, _function, inplace=False)
    _top_level(_name, _function, inplace=True)
