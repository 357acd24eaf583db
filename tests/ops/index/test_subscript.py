"""Reading and writing through any mixture of indices, against PyTorch."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import rillflow as flow
from tests.twins import agree

seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)

BOUNDS = st.none() | st.integers(-5, 5)
SLICES = st.builds(slice, BOUNDS, BOUNDS, st.sampled_from([None, None, 1, 2, 3]))
POSITION_SHAPES = st.sampled_from([(), (1,), (2,), (2,), (3, 1), (1, 2)])
KINDS = st.sampled_from(["int", "mask", "new", "flag", "...", *["slice", "positions"] * 2])
AS_GIVEN = {
    "tensor": lambda fw, array: fw.tensor(array),
    "array": lambda fw, array: array,
    "list": lambda fw, array: array.tolist(),
}


@st.composite
def subscripts(draw):
    """A shape, and items that mostly suit it. An array comes with the form to give it in."""
    shape = tuple(draw(st.lists(st.integers(1, 4), max_size=4)))
    items, left = [], list(shape)
    for _ in range(draw(st.integers(0, len(shape) + 1))):
        kind = draw(KINDS)
        if kind == "...":
            if ... not in items:
                items.append(...)
                del left[: draw(st.integers(0, len(left)))]
        elif kind in ("new", "flag") or not left:
            items.append(draw(st.booleans()) if kind == "flag" else None)
        elif kind == "mask":
            count = draw(st.integers(1, len(left)))
            mask, left = draw(arrays.arrays(bool, tuple(left[:count]))), left[count:]
            items.append((draw(st.sampled_from(["tensor", "array"])), mask))
        else:
            size = left.pop(0)
            position = st.integers(-size, size - 1)
            if kind == "positions":
                array = draw(arrays.arrays(np.int64, POSITION_SHAPES, elements=position))
                items.append((draw(st.sampled_from(list(AS_GIVEN))), array))
            else:
                items.append(draw(position if kind == "int" else SLICES))
    return shape, items + [slice(None)] * len(left) * (... in items)  # Those after it count back.


def index_of(fw, items):
    return tuple(AS_GIVEN[i[0]](fw, i[1]) if isinstance(i, tuple) else i for i in items)


def counting(fw, shape, start=0):
    return fw.arange(start, start + np.prod(shape), dtype=fw.float64).reshape(shape)


@pytest.mark.slow
@seeded
@given(subscripts())
def test_reading(case):
    def read(fw, shape, items):
        x = counting(fw, shape).requires_grad_()
        picked = x[index_of(fw, items)]
        (gradient,) = fw.autograd.grad(picked, x, counting(fw, picked.shape, 1))
        values = picked.clone()
        picked.detach().fill_(-1)  # Shows in `x` if, and only if, this is a view.
        return values, gradient, x

    agree(read, *case)


@pytest.mark.slow
@seeded
@given(subscripts(), st.sampled_from(["number", "whole", "row", "leading ones"]))
def test_writing(case, form):
    def write(fw, shape, items):
        index, base = index_of(fw, items), counting(fw, shape).requires_grad_()
        picked = base.detach()[index]
        if form == "number" or picked.unique().numel() < picked.numel():
            source = fw.tensor(-1.0, dtype=fw.float64)  # Which duplicate wins is not defined.
        else:
            sizes = {"whole": picked.shape, "row": picked.shape[-1:]}.get(form, (1, *picked.shape))
            source = counting(fw, sizes, 100)
        x = base * 1
        x[index] = -1.0 if form == "number" else source.requires_grad_()
        inputs = [base, source][: 1 + source.requires_grad]
        return x, fw.autograd.grad(x, inputs, counting(fw, shape, 1))

    agree(write, *case)


@pytest.mark.parametrize(
    "statement",
    [
        "x[1:] += 1",
        "x[[0, 0, 2]] += 1",
        "x[x > 4] *= -1",
        "x[:, 0], x[:, 1] = x[:, 1].clone(), x[:, 0].clone()",
        "x[[0, 1]] = x[[1, 0]]",
        "x[0] = x[1]",
        "x[1::2] = x[1::2]",
        "x[0][1:][0] = 7",
        "x.T[1, :2] = 7",
        "x[...] = x[0, 0].clone()",
        "x[None] = 3",
        "x[0, 0] = True",
        "x[0, 0] = np.float64(2.5)",
        "x[0] = fw.tensor([1, 2, 3, 4])",
        "x[x > 100] = fw.zeros(0)",
        "x[fw.tensor(1)] = 5",
        "x[fw.tensor(1) : fw.tensor(3)] = 5",
        "x = x[fw.tensor([1, 0, 1], dtype=fw.uint8)]",
        "x[[]] = 5",
        "x[[[0, 1], [2, 3]]] = 5",
        "x = x[[[0, 1], [2, 3]]]",
        "x = x[[np.int64(0), 2]]",
        "x = x[[fw.tensor(0), fw.tensor(2)]]",
        "x = x[np.append([], [2, 0])], x[[1.0]]",
        "x = x[fw.Size([1, 2])]",
        "x = x[fw.where(x > 6)]",
        "x = x[-(2**70) : 2**70]",
        "x = x[:: 2**40]",
        "x = x[:0][[]]",
        "x = x[:0, [1]]",
        "x = x[..., ...]",
        "x = x.long(); x[0] = 2.7",
        "x = x.bool(); x[0] = 0",
        "x = x.half(); x[x > 4] = -1e9",
        "x = x.cfloat(); x[0] = 1j",
        "x = x[0, 0]; x[...] = 4",
        "x = x[0, 0]; x[x >= 0] = 4",
        "x = [*x, *reversed(x), 5 in x, 50 in x]",
    ],
)
def test_idioms(statement):
    assert agree(executed, statement) is not None


@pytest.mark.parametrize(
    "statement",
    [
        "x[2**63]",
        "x[-4]",
        "x[:, [4]]",
        "x[:0][[0]]",
        "x[::0]",
        "x[0.5:]",
        "x['a']",
        "x[{0}]",
        "x[0, 0][0]",
        "x[0, 0][:]",
        "x[0] = None",
        "x[0] = 1j",
        "x[0] = 'a'",
        "x[[0, 3]] = 1",
        "x.byte()[0] = 256",
        "x[x > 4] = fw.ones(2)",
        "x[0, :1].expand(3)[:] = fw.ones(3)",
        "x.view(-1)[1:] = x.view(-1)[:-1]",
        "x.requires_grad_()[0] = 1",
        "del x[0]",
    ],
)
def test_mistakes(statement):
    assert agree(executed, statement, kind=False) is None


def executed(fw, statement):
    names = {"fw": fw, "np": np, "x": fw.arange(12.0).reshape(3, 4)}
    exec(statement, names)
    return names["x"]


def test_a_refused_write_changes_nothing():
    x = flow.zeros(3)
    with pytest.raises(IndexError, match="index 3 is out of range"):
        x[[0, 1, 3]] = 1
    assert (x.tolist(), x._version) == ([0, 0, 0], 0)
