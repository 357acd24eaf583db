import pytest
import torch

import rillflow as flow
from rillflow.mock_torch import enable
from tests.twins import agree


def drawn(fw, dimension, options, dtype):
    fw.manual_seed(3)
    engine, dtype = fw.quasirandom.SobolEngine(dimension, **options), getattr(fw, dtype)
    parts = [engine.draw(n, dtype=dtype) for n in (1, 4, 3)]
    parts += [engine.draw_base2(3, dtype=dtype), engine.fast_forward(1001).draw(9, dtype=dtype)]
    parts += [engine.reset().fast_forward(5).draw(2, fw.empty(0, dtype=dtype), dtype)]
    return fw.cat(parts)[1:].tolist(), repr(engine), engine.num_generated, fw.rand(1).item()


@pytest.mark.parametrize("options", [{}, {"scramble": True}, {"scramble": True, "seed": 7}])
@pytest.mark.parametrize(("dimension", "dtype"), [(1, "float32"), (40, "float64")])
def test_points_are_pytorchs(dimension, options, dtype):
    expected = drawn(torch, dimension, options, dtype)
    with enable():
        import torch as ours

        assert drawn(ours, dimension, options, dtype) == expected


def test_the_first_point_is_the_shift():
    engine = flow.quasirandom.SobolEngine(3, scramble=True, seed=1)
    cells = (engine.draw(8, dtype=flow.float64) * 8).floor().sort(0).values
    assert cells.T.tolist() == [list(range(8))] * 3
    assert engine.draw(0).shape == (0, 3)


def test_refusals():
    for size in 0, 21202:
        assert agree(lambda fw, size: fw.quasirandom.SobolEngine(size), size) is None
    engine = flow.quasirandom.SobolEngine(2).fast_forward(1)
    with pytest.raises(ValueError, match="power of two"):
        engine.draw_base2(1)
    with pytest.raises(ValueError, match=r"2\*\*30 points"):
        engine.fast_forward(2**30)
    assert engine.num_generated == 1
