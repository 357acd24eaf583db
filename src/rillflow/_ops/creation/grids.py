"""Every combination of some values: grids, products, powers and one-hot codes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from rillflow._core.annotations import Device, Spec, Tensor
from rillflow._core.checks import (
    as_int,
    as_number,
    check_choice,
    check_dtype,
    check_not_negative,
    check_positive,
    check_rank,
    check_same_dtype,
)
from rillflow._core.dispatch.operator import FLOW, NN, operator
from rillflow._core.dispatch.primitive import primitive
from rillflow._core.dtype import int64, promote_types
from rillflow._core.promotion import number_dtype
from rillflow._core.spec import make_spec
from rillflow._ops.oneflow_operands import as_classes
from rillflow._ops.shape.shaping import cat, check_tensors, stack


@operator(FLOW)
def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    """Views of the vectors, each running along its own dimension of a common grid.

    With `indexing="xy"`, the first two vectors exchange their dimensions.

    >>> flow.meshgrid(flow.arange(2), flow.arange(3), indexing="ij")[1]
    tensor([[0, 1, 2],
            [0, 1, 2]])
    """
    vectors = tensors[0] if len(tensors) == 1 and isinstance(tensors[0], Sequence) else tensors
    check_tensors(vectors)
    check_choice("indexing", indexing, ("ij", "xy", None), RuntimeError)
    for position, vector in enumerate(vectors):
        check_rank(f"tensor {position}", vector, 0, 1)
        check_same_dtype(**{"tensor 0": vectors[0], f"tensor {position}": vector})
    dims = list(range(len(vectors)))
    if indexing == "xy":
        dims[:2] = dims[1::-1]
    shape = [vectors[dim].numel() for dim in dims]
    return tuple(
        vector.view([n if d == dim else 1 for d, n in enumerate(shape)]).expand(shape)
        for vector, dim in zip(vectors, dims, strict=True)
    )


@operator(FLOW)
def cartesian_prod(*tensors: Tensor) -> Tensor:
    """A row for each way of taking one element from every vector. One vector is its own product.

    >>> flow.cartesian_prod(flow.tensor([1, 2]), flow.tensor([7]))
    tensor([[1, 7],
            [2, 7]])
    """
    check_tensors(tensors)
    for position, vector in enumerate(tensors):
        check_rank(f"tensor {position}", vector, 1)
    if len(tensors) == 1:
        return tensors[0]
    return stack([grid.flatten() for grid in meshgrid(tensors)], 1)


@primitive(sbp=lambda **attrs: [])
def combinations_p(*, count: int, r: int, repeating: bool, device: Device) -> Spec:
    """A row for each way of choosing `r` of `count` positions, in lexicographic order."""
    return make_spec((math.comb(count + (r - 1) * repeating, r), r), int64, device)


@operator(FLOW)
def combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    """A row for each way of choosing `r` of a vector's elements, regardless of order.

    >>> flow.combinations(flow.tensor([1, 2, 3]))
    tensor([[1, 2],
            [1, 3],
            [2, 3]])
    """
    check_rank("input", input, 1)
    check_not_negative("r", r := as_int("r", r))
    if not r:
        return input.new_empty(0)
    repeating = bool(with_replacement)
    return input[combinations_p(count=len(input), r=r, repeating=repeating, device=input.device)]


@operator(FLOW)
def vander(x: Tensor, N: int | None = None, increasing: bool = False) -> Tensor:
    """The Vandermonde matrix: a column for each of a vector's first `N` powers, highest first.

    >>> flow.vander(flow.tensor([2, 3]), 3)
    tensor([[4, 2, 1],
            [9, 3, 1]])
    """
    check_rank("x", x, 1)
    check_not_negative("N", count := len(x) if N is None else as_int("N", N))
    bases = x.to(promote_types(x.dtype, int64)).unsqueeze(1)
    factors = [bases.new_ones(len(x), min(count, 1)), bases.expand(-1, max(count - 1, 0))]
    powers = cat(factors, 1).cumprod(1)
    return powers if increasing else powers.flip(1)


@operator(NN)
def one_hot(
    input: Tensor, num_classes: int = -1, on_value: float = 1, off_value: float = 0
) -> Tensor:
    """Each class number as a row of zeros with a single one. By default the largest is the last.

    As in OneFlow, `on_value` and `off_value` can stand in for one and zero.

    >>> F.one_hot(flow.tensor([2, 0]))
    tensor([[0, 0, 1],
            [1, 0, 0]])
    """
    check_dtype("input", input := as_classes(input), int64)
    if as_int("num_classes", num_classes) == -1:
        if not input.numel():
            raise RuntimeError("num_classes must be given for an empty input")
        num_classes = max(int(input.max()), 0) + 1
    check_positive("num_classes", num_classes)
    dtype = number_dtype(type(as_number("on_value", on_value) + as_number("off_value", off_value)))
    codes = input.new_full((*input.shape, num_classes), off_value, dtype=dtype)
    return codes.scatter_(-1, input.unsqueeze(-1), on_value)
