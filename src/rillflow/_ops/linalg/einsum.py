"""Contractions of tensors over labelled dimensions, as a series of matrix products."""

from __future__ import annotations

import itertools
import math
import re
import string
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

from rillflow._core.annotations import Shape, Tensor
from rillflow._core.checks import (
    NUMERIC,
    as_int,
    as_ints,
    canonical_dims,
    check_kind,
    check_same_dtype,
    describe,
)
from rillflow._core.dispatch.operator import FLOW, METHOD, operator
from rillflow._core.sizes import hint
from rillflow._ops.linalg.matmul import matmul_p
from rillflow._ops.shape.views import detached_view

Label: TypeAlias = str | int
"""A letter, or the position of one of an ellipsis's dimensions, counted from its end."""

Labels: TypeAlias = tuple[Label, ...]

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_SUBSCRIPTS = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


class _Term(NamedTuple):
    """A tensor with a distinct label for each dimension."""

    tensor: Tensor
    labels: Labels

    @property
    def sizes(self) -> dict[Label, int]:
        return dict(zip(self.labels, self.tensor._spec.shape, strict=True))

    def arranged(self, labels: Sequence[Label]) -> Tensor:
        """A view with the dimensions in this order, and size 1 for the labels that it lacks."""
        sizes = self.sizes
        ordered = self.tensor.permute([self.labels.index(x) for x in labels if x in sizes])
        if len(labels) == len(sizes):
            return ordered
        return ordered.view([sizes.get(label, 1) for label in labels])

    def summed(self, kept: Collection[Label]) -> _Term:
        """Without the dimensions that are not kept."""
        dims = [dim for dim, label in enumerate(self.labels) if label not in kept]
        if not dims:
            return self
        lone = all(self.tensor._spec.shape[dim] == 1 for dim in dims)
        tensor = self.tensor.squeeze(dims) if lone else self.tensor.sum(dims)
        return _Term(tensor, tuple(label for label in self.labels if label in kept))


def _contract(a: _Term, b: _Term, kept: Sequence[Label]) -> _Term:
    """The product of two terms, summed over the labels that they share and that are not kept."""
    left, right = a.sizes, b.sizes
    depth = [label for label in left if label in right and label not in kept]
    if not depth:
        labels = tuple(label for label in kept if label in left or label in right)
        return _Term(a.arranged(labels) * b.arranged(labels), labels)
    batch = [label for label in kept if label in left and label in right]
    rows = [label for label in kept if label in left and label not in right]
    columns = [label for label in kept if label in right and label not in left]
    if rows and columns and kept.index(columns[-1]) < kept.index(rows[0]):
        a, b, rows, columns = b, a, columns, rows  # The product then lies in the order wanted.
    sizes, labels = left | right, (*batch, *rows, *columns)

    def matrices(term: _Term, *groups: list[Label]) -> Tensor:
        arranged = term.arranged([*batch, *itertools.chain(*groups)])
        merged = (math.prod(sizes[label] for label in group) for group in groups)
        return arranged.reshape(*arranged.shape[: len(batch)], *merged)

    product = matmul_p(matrices(a, rows, depth), matrices(b, depth, columns))
    return _Term(product.view([sizes[label] for label in labels]), labels)


def _needed(output: Labels, terms: Sequence[_Term]) -> Labels:
    """The labels that the output or these terms still use, the output's first."""
    return tuple(dict.fromkeys(itertools.chain(output, *(term.labels for term in terms))))


def _cheapest_pair(terms: Sequence[_Term], output: Labels) -> tuple[int, int]:
    """The two terms whose product shrinks the total size most. Outer products come last."""
    uses = Counter(itertools.chain(output, *(term.labels for term in terms)))

    def cost(pair: tuple[int, int]) -> tuple[bool, int]:
        a, b = ({x: hint(n) for x, n in terms[i].sizes.items()} for i in pair)
        size = math.prod(n for x, n in (a | b).items() if uses[x] > (x in a) + (x in b))
        return a.keys().isdisjoint(b), size - math.prod(a.values()) - math.prod(b.values())

    return min(itertools.combinations(range(len(terms)), 2), key=cost)


def _takes_steps(terms: Sequence[_Term], output: Labels) -> bool:
    """Whether it takes more than a single product or sum, and so would round more than once."""
    if len(terms) != 2:
        return len(terms) > 2
    return any(x not in output for x in terms[0].sizes.keys() ^ terms[1].sizes.keys())


def _evaluate(terms: list[_Term], output: Labels) -> Tensor:
    terms = [x.summed(_needed(output, terms[:i] + terms[i + 1 :])) for i, x in enumerate(terms)]
    while len(terms) > 1:
        i, j = _cheapest_pair(terms, output) if len(terms) > 2 else (0, 1)
        b, a = terms.pop(j), terms.pop(i)
        terms.insert(i, _contract(a, b, _needed(output, terms)))
    return terms[0].arranged(output)


def _split(subscripts: str) -> tuple[str, bool, str]:
    """The letters before an ellipsis, whether there is one, and the letters after it."""
    match = _SUBSCRIPTS.fullmatch(subscripts)
    if match is None:
        raise RuntimeError(f"subscripts must be letters and at most one '...', got {subscripts!r}")
    return match[1], bool(match[2]), match[3]


def _operand_labels(subscripts: str, shape: Shape) -> Labels:
    before, has_ellipsis, after = _split(subscripts)
    spare = len(shape) - len(before) - len(after)
    if spare < 0 or (spare and not has_ellipsis):
        raise RuntimeError(f"subscripts {subscripts!r} do not fit an operand of shape {shape}")
    return (*before, *range(-spare, 0), *after)


def _output_labels(subscripts: str | None, uses: Counter[Label]) -> Labels:
    """Without subscripts: the ellipsis, then the letters that occur once, in alphabetical order."""
    ellipsis = sorted(label for label in uses if isinstance(label, int))
    if subscripts is None:
        return (*ellipsis, *sorted(x for x, n in uses.items() if n == 1 and isinstance(x, str)))
    before, has_ellipsis, after = _split(subscripts)
    for letter, count in Counter(before + after).items():
        if count > 1 or letter not in uses:
            raise RuntimeError(
                f"output subscript {letter!r} must occur once in the output, and in some operand"
            )
    return (*before, *(ellipsis if has_ellipsis else ()), *after)


def _parse(equation: str, *shapes: Shape) -> tuple[list[Labels], Labels, dict[Label, int]]:
    """The labels of each operand and of the output, and each label's size."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(groups := left.split(",")) != len(shapes):
        raise RuntimeError(f"{equation!r} describes {len(groups)} operands, got {len(shapes)}")
    inputs = list(map(_operand_labels, groups, shapes))
    sizes: dict[Label, int] = {}
    for labels, shape in zip(inputs, shapes, strict=True):
        for label, size in zip(labels, shape, strict=True):
            name = repr(label if isinstance(label, str) else "...")
            if size != shape[labels.index(label)]:
                raise RuntimeError(f"repeated subscript {name} must have one size, got {shape}")
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            elif size not in (1, sizes[label]):
                raise RuntimeError(
                    f"subscript {name} has sizes {sizes[label]} and {size}, which do not broadcast"
                )
    uses = Counter(itertools.chain(*inputs))
    return inputs, _output_labels(right if arrow else None, uses), sizes


def _term(tensor: Tensor, labels: Labels, sizes: dict[Label, int], output: Labels) -> _Term:
    """An operand without its repeated labels, nor the dimensions that merely broadcast."""
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first = labels.index(repeated[0])
        second = labels.index(repeated[0], first + 1)
        tensor = tensor.diagonal(0, first, second)
        labels = (*(x for dim, x in enumerate(labels) if dim not in (first, second)), repeated[0])
    term = _Term(tensor, labels)
    return term.summed(
        [x for x, size in term.sizes.items() if size != 1 or (sizes[x] == 1 and x in output)]
    )


def _subscripts(sublist: Any) -> str:
    def letter(item: Any) -> str:
        if not 0 <= (number := as_int("a subscript", item)) < len(_LETTERS):
            raise ValueError(f"a subscript must be from 0 to {len(_LETTERS) - 1}, got {number}")
        return _LETTERS[number]

    if not isinstance(sublist, list | tuple):
        raise TypeError(f"each operand needs a list of subscripts, got {describe(sublist)}")
    return "".join("..." if item is Ellipsis else letter(item) for item in sublist)


def _equation_and_operands(args: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    if len(args) < 2:
        raise ValueError("give an equation and its operands, or operands and their subscripts")
    if isinstance(args[0], str):
        is_packed = len(args) == 2 and isinstance(args[1], list | tuple)
        return args[0], args[1] if is_packed else args[1:]
    if not isinstance(args[0], Tensor):
        raise TypeError(f"the equation must be a string, not {describe(args[0])}")
    output = f"->{_subscripts(args[-1])}" if len(args) % 2 else ""
    return ",".join(map(_subscripts, args[1::2])) + output, args[:-1:2]


@operator(FLOW)
def einsum(*args: Any) -> Tensor:
    """A sum of products, in Einstein's notation: `einsum(equation, *operands)`.

    Letters name dimensions, and those that the output leaves out are summed over. `...` stands for
    any further dimensions, and sizes of 1 broadcast. Without `->`, the output has the letters that
    occur once. In `einsum(a, [0, 1], b, [1, 2], [0, 2])`, numbers take the letters' place.

    >>> flow.einsum("ij,j->i", flow.ones(2, 3), flow.arange(3.0))
    tensor([3., 3.])
    >>> flow.einsum("ii", flow.eye(3))
    tensor(3.)
    """
    equation, operands = _equation_and_operands(args)
    for operand in operands:
        if not isinstance(operand, Tensor):
            raise TypeError(f"an operand must be a tensor, not {describe(operand)}")
    inputs, output, sizes = _parse(equation, *(x._spec.shape for x in operands))
    terms = [_term(x, labels, sizes, output) for x, labels in zip(operands, inputs, strict=True)]
    dtype = operands[0].dtype
    widens = dtype._is_half and not operands[0].is_cuda  # A GPU keeps to its tensor cores.
    if widens and all(x.dtype is dtype for x in operands) and _takes_steps(terms, output):
        return einsum(equation, [x._upcast() for x in operands]).to(dtype)
    result = _evaluate(terms, output)
    return result if result._storage is operands[0]._storage else detached_view(result)


def _paired_dims(dims: Any, a: Tensor, b: Tensor) -> tuple[Shape, Shape]:
    if isinstance(dims, Tensor):
        dims = dims.item() if dims.numel() == 1 else dims.tolist()
    if not isinstance(dims, list | tuple):
        count, most = as_int("dims", dims), min(a.ndim, b.ndim)
        if not 0 <= count <= most:
            raise RuntimeError(f"dims must be from 0 to the lesser rank, {most}, got {count}")
        return tuple(range(a.ndim - count, a.ndim)), tuple(range(count))
    if len(dims) != 2:
        raise ValueError(f"dims must be a number or a pair of lists, got {len(dims)} items")
    of_a, of_b = (as_ints("dims", listed) for listed in dims)
    if len(of_a) != len(of_b) or (of_a and not (a.ndim and b.ndim)):
        raise RuntimeError(f"dims must pair dimensions of a with those of b, got {dims}")
    return canonical_dims(of_a, a.ndim, "dims"), canonical_dims(of_b, b.ndim, "dims")


@operator(FLOW)
def tensordot(a: Tensor, b: Tensor, dims: int | Sequence[Any] | Tensor = 2) -> Tensor:
    """A sum of products over `a`'s last `dims` dimensions and `b`'s first, or over two lists.

    >>> flow.tensordot(flow.ones(2, 3, 4), flow.ones(3, 5), dims=([1], [0])).shape
    rillflow.Size([2, 4, 5])
    """
    of_a, of_b = _paired_dims(dims, a, b)
    check_same_dtype(a=a, b=b)
    check_kind("a", a.dtype, NUMERIC)
    for i, j in zip(of_a, of_b, strict=True):
        if a.shape[i] != b.shape[j] and 1 not in (a.shape[i], b.shape[j]):
            raise RuntimeError(
                f"paired dimensions must match, but a's dimension {i} has size {a.shape[i]} and"
                f" b's dimension {j} has size {b.shape[j]}"
            )
    partners = dict(zip(of_b, of_a, strict=True))
    labels = tuple(range(a.ndim)), tuple(partners.get(j, a.ndim + j) for j in range(b.ndim))
    output = tuple(label for label in itertools.chain(*labels) if label not in of_a)
    sizes: dict[Label, int] = dict.fromkeys(itertools.chain(*labels), 1)
    terms = [_term(x, own, sizes, output) for x, own in zip((a, b), labels, strict=True)]
    return detached_view(_evaluate(terms, output).to(a.dtype).contiguous())


@operator(FLOW | METHOD)
def inner(input: Tensor, other: Tensor) -> Tensor:
    """The sums of products over both tensors' last dimensions. A 0-d tensor just multiplies."""
    if not (input.ndim and other.ndim):
        return input * other
    if input.shape[-1] != other.shape[-1]:
        raise RuntimeError(
            f"the last dimensions must match, got {input._spec.shape} and {other._spec.shape}"
        )
    return tensordot(input, other, ([-1], [-1]))
