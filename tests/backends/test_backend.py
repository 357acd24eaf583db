"""The order in which a back end chooses kernels."""

import itertools

import numpy as np
import pytest

import rillflow as flow
from rillflow._core.dispatch.primitive import PRIMITIVES, Primitive

SETS = "cpu.special", "cpu", "array"


@pytest.fixture
def marked():
    yield Primitive("marked", ["x"], lambda x: x.new(), lambda x: [])
    del PRIMITIVES["marked"]


@pytest.mark.parametrize("order", list(itertools.permutations(range(len(SETS)))))
def test_the_first_set_that_accepts_wins_in_any_order_of_registration(marked, order):
    for rank in order:

        def bind(call, rank=rank):
            return (lambda x: np.full_like(x, rank)) if call.out.numel <= rank + 1 else None

        marked.register(SETS[rank], bind)
    assert [marked(flow.ones(size))[0].item() for size in (1, 2, 3)] == [0, 1, 2]
    with pytest.raises(NotImplementedError, match="marked has no kernel for cpu"):
        marked(flow.ones(4))
