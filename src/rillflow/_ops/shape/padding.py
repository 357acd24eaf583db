"""Padding: each dimension in turn gets a border joined to both ends. Negative widths crop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from rillflow._core import sbp
from rillflow._core.annotations import Number, Spec, Tensor
from rillflow._core.autograd.vjp import piecewise_linear
from rillflow._core.checks import (
    NUMERIC,
    as_ints,
    as_number,
    check_choice,
    check_fits,
    check_kind,
    either,
)
from rillflow._core.dispatch.operator import FLOW, NN, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.sizes import is_symbolic, sym_max, sym_min
from rillflow._core.spec import channels_last_order
from rillflow._ops.creation.factories import full_p
from rillflow._ops.shape.conversion import copy_p
from rillflow._ops.shape.shaping import cat_p
from rillflow._ops.shape.views import replaced


class _Margins(NamedTuple):
    """How much one dimension, of `size`, grows at each end."""

    dim: int
    size: int
    before: int
    after: int

    @property
    def grown(self) -> tuple[int, int]:
        return sym_max(self.before, 0), sym_max(self.after, 0)

    @property
    def kept(self) -> int:
        """How many of the input's own positions survive cropping; negative if it overshoots."""
        return self.size + sym_min(self.before, 0) + sym_min(self.after, 0)

    def require(self, holds: bool, requirement: str) -> None:
        if not holds:
            raise RuntimeError(
                f"padding {self.before, self.after} must {requirement} dimension {self.dim},"
                f" of size {self.size}"
            )


Widths: TypeAlias = tuple[tuple[int, int], ...]
"""For each dimension, how much it grows before and after."""

_Pieces: TypeAlias = tuple[Tensor, Tensor, Tensor]


def _may_be_nonzero(width: object) -> bool:
    """An exported program serves a width of zero too, so it takes no decision on one."""
    return is_symbolic(width) or width != 0


def _cropped(x: Tensor, margins: _Margins) -> Tensor:
    margins.require(margins.kept >= 0, "not crop more than all of")
    if not _may_be_nonzero(margins.size - margins.kept):
        return x
    return x.narrow(margins.dim, sym_max(-margins.before, 0), margins.kept)


def _constant(x: Tensor, margins: _Margins, value: Number) -> _Pieces:
    order = channels_last_order(x.ndim) if x._spec.is_channels_last else None
    shapes = (replaced(x._spec.shape, margins.dim, width) for width in margins.grown)
    head, tail = (
        full_p(value, shape=shape, dtype=x.dtype, device=x.device, order=order) for shape in shapes
    )
    return head, _cropped(x, margins), tail


def _circular(x: Tensor, margins: _Margins) -> _Pieces:
    body, (before, after) = _cropped(x, margins), margins.grown
    margins.require(max(before, after) <= margins.kept, "wrap at most once around")
    head = body.narrow(margins.dim, margins.kept - before, before)
    return head, body, body.narrow(margins.dim, 0, after)


def _reflect(x: Tensor, margins: _Margins) -> _Pieces:
    """Mirror the edges, leaving out the edge elements themselves."""
    dim, size, (before, after) = margins.dim, margins.size, margins.grown
    margins.require(max(before, after) < size, "be smaller than")
    head = x.narrow(dim, 1, before).flip(dim)
    tail = x.narrow(dim, size - after - 1, after).flip(dim)
    return _cropped_last((head, x, tail), margins)


def _replicate(x: Tensor, margins: _Margins) -> _Pieces:
    dim, (before, after) = margins.dim, margins.grown
    head = x.narrow(dim, 0, 1).expand(replaced(x.shape, dim, before))
    tail = x.narrow(dim, -1, 1).expand(replaced(x.shape, dim, after))
    return _cropped_last((head, x, tail), margins)


def _cropped_last(pieces: _Pieces, margins: _Margins) -> _Pieces:
    """Crop after the borders are made, so that cropping one end may eat into the other's border."""
    margins.require(margins.size + margins.before + margins.after > 0, "leave something of")
    head, body, tail = pieces
    if margins.kept >= 0:
        return head, _cropped(body, margins), tail
    dim, (before, after) = margins.dim, margins.grown
    head = head.narrow(dim, 0, max(before + margins.kept, 0))
    tail = tail.narrow(dim, min(-margins.kept, after), max(after + margins.kept, 0))
    return head, body.narrow(dim, 0, 0), tail


_EDGE_MODES = {"reflect": _reflect, "replicate": _replicate, "circular": _circular}


def _margins(input: Tensor, pad: Sequence[int]) -> list[_Margins]:
    widths = as_ints("pad", pad)
    if len(widths) % 2 or len(widths) > 2 * input.ndim:
        raise RuntimeError(
            f"pad must hold a pair of widths for each of at most {input.ndim} dimensions,"
            f" got {widths}"
        )
    pairs = zip(reversed(range(input.ndim)), widths[::2], widths[1::2], strict=False)
    return [_Margins(dim, input.shape[dim], before, after) for dim, before, after in pairs]


def _padded(
    input: Tensor, all_margins: Sequence[_Margins], border: Callable[[Tensor, _Margins], _Pieces]
) -> Tensor:
    result = input
    for margins in all_margins:
        if _may_be_nonzero(margins.before) or _may_be_nonzero(margins.after):
            head, body, tail = border(result, margins)
            borders = [[x] if _may_be_nonzero(x.shape[margins.dim]) else [] for x in (head, tail)]
            result = cat_p(*borders[0], body, *borders[1], dim=margins.dim)
    return input.clone() if result is input else result


def _with_edges(input: Tensor, all_margins: Sequence[_Margins], mode: str) -> Tensor:
    result = _padded(input, all_margins, _EDGE_MODES[mode])
    result = result if mode == "circular" else piecewise_linear(result)
    if input._spec.is_channels_last and not result._spec.is_channels_last:  # A border was expanded.
        return copy_p(result, dtype=input.dtype, order=channels_last_order(input.ndim))
    return result


def _joined_borders(x: Tensor, *, widths: Widths, mode: str) -> Tensor:
    margins = [_Margins(dim, x.shape[dim], *pair) for dim, pair in enumerate(widths)]
    return _with_edges(x, margins[::-1], mode)


def _pad_signatures(x: Spec, *, widths: Widths, mode: str) -> list[sbp.Signature]:
    labels = sbp.labels(x.ndim, [dim for dim, pair in enumerate(widths) if any(pair)])
    return sbp.signatures([labels], labels, linear=[(0,)])


@primitive(decompose=_joined_borders, sbp=_pad_signatures)
def pad_p(x: Spec, *, widths: Widths, mode: str) -> Spec:
    """Several dimensions in one pass. The widths must be less than the sizes, and not negative."""
    shape = tuple(size + sum(pair) for size, pair in zip(x.shape, widths, strict=True))
    return x.new(shape, order=channels_last_order(x.ndim) if x.is_channels_last else None)


@operator(FLOW)
def constant_pad_nd(input: Tensor, pad: Sequence[int], value: Number = 0) -> Tensor:
    """`pad` in its constant mode."""
    value = as_number("value", value)
    check_fits("value", value, input.dtype)
    return _padded(input, _margins(input, pad), lambda x, margins: _constant(x, margins, value))


def _check_edge_input(input: Tensor, count: int, mode: str) -> None:
    if not 1 <= count <= 3 or input.ndim - count not in (1, 2):
        ranks = either(f"{2 * n} for {n + 1} or {n + 2} dimensions" for n in (1, 2, 3))
        raise NotImplementedError(
            f"in mode {mode!r} the length of pad must be {ranks};"
            f" got {2 * count} for shape {input._spec.shape}"
        )
    if mode == "circular":
        return
    check_kind("input", input.dtype, NUMERIC)
    if 0 in input.shape[-count - 1 :]:
        raise RuntimeError(f"only the batch may be empty, got shape {input._spec.shape}")


@operator(NN)
def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: Number | None = None
) -> Tensor:
    """Widen the last dimensions. `pad` holds (before, after) pairs, the last dimension's first.

    The border is a `"constant"` value, or it can `"reflect"` the input, `"replicate"` its edge or
    be `"circular"`. Those three take one to three pairs, for an input that has channels and
    perhaps a batch before the padded dimensions. A negative width crops.

    >>> x = flow.tensor([[1, 2, 3]])
    >>> F.pad(x, (2, -1), value=9), F.pad(x, (2, 1), "reflect")
    (tensor([[9, 9, 1, 2]]), tensor([[3, 2, 1, 2, 3, 2]]))
    >>> F.pad(x, (2, 1), "replicate"), F.pad(x, (2, 1), "circular")
    (tensor([[1, 1, 1, 2, 3, 3]]), tensor([[2, 3, 1, 2, 3, 1]]))
    """
    check_choice("mode", mode, ("constant", *_EDGE_MODES), NotImplementedError)
    if mode == "constant":
        return constant_pad_nd(input, pad, 0 if value is None else value)
    if value is not None and as_number("value", value) != 0:
        raise RuntimeError(f"value is for mode 'constant' only, got {value} in mode {mode!r}")
    margins = _margins(input, pad)
    _check_edge_input(input, len(margins), mode)
    only_grows = all(0 <= n < one.size for one in margins for n in (one.before, one.after))
    if len(margins) == 1 or not only_grows:
        return _with_edges(input, margins, mode)
    kept = [(0, 0)] * (input.ndim - len(margins))
    widths = (*kept, *((one.before, one.after) for one in reversed(margins)))
    return pad_p(input, widths=widths, mode=mode)
