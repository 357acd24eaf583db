"""Random geometry against PyTorch: edges, partial windows, and samples on a pixel's boundary."""

import numpy as np
import pytest
import torch

import rillflow as flow
from tests.table.running import assert_clear, assert_close

CASES = 60

pytestmark = pytest.mark.parametrize("rank", [1, 2, 3])


class Dice:
    def __init__(self, rng, rank):
        self.rng, self.rank = rng, rank

    def sizes(self, low, high):
        return tuple(self.rng.integers(low, high + 1, self.rank).tolist())

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def flag(self):
        return self.pick(False, True)

    def images(self, low, high):
        return self.rng.standard_normal((2, 2, *self.sizes(low, high)), np.float32)


@pytest.fixture
def dice(rng, rank):
    return Dice(rng, rank)


def check(name, arrays, *args, **kwargs):
    def run(framework):
        function = getattr(framework.nn.functional, name)
        return function(*map(framework.tensor, arrays), *args, **kwargs)

    try:
        expected = run(torch)
    except RuntimeError:
        with pytest.raises(RuntimeError) as error:
            run(flow)
        assert_clear(error.value)
        return
    try:
        assert_close(run(flow), expected)
    except Exception as error:
        error.add_note(f"in {name} of {[x.shape for x in arrays]}, {args}, {kwargs}")
        raise


def test_sliding_poolings(rank, dice):
    for _ in range(CASES):
        x, window = dice.images(4, 8).round(1), (dice.sizes(1, 4), dice.sizes(1, 3))
        padding, ceil_mode = dice.sizes(0, 1), dice.flag()
        check(f"max_pool{rank}d", [x], *window, padding, dice.sizes(1, 2), ceil_mode, True)
        check(f"avg_pool{rank}d", [x], *window, padding, ceil_mode, dice.flag())
        check(f"lp_pool{rank}d", [abs(x)], dice.pick(1, 1.5, 2), 3, window[1], ceil_mode)


def test_adaptive_poolings(rank, dice):
    for _ in range(CASES):
        x, size = dice.images(1, 7).round(), dice.sizes(0, 8)
        check(f"adaptive_avg_pool{rank}d", [x], size)
        check(f"adaptive_max_pool{rank}d", [x], size, True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8])
def test_interpolation(rank, dtype, dice):
    blends = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][rank - 1]
    others = ["nearest", "nearest-exact", *["area"] * (dtype is not np.uint8)]
    for _ in range(CASES):
        options = {"mode": dice.pick(*blends, *others)}
        if options["mode"] in blends:
            options |= {"align_corners": dice.flag(), "antialias": rank == 2 and dice.flag()}
        if dice.flag():  # PyTorch's antialiasing goes wrong for a result of one column.
            options["size"] = dice.sizes(2, 15)
        else:
            factors = [dice.pick(0.5, 0.7, 1, 1.05, 1.5, 2, 2.05, 2.7) for _ in range(rank)]
            options |= {"scale_factor": factors, "recompute_scale_factor": dice.flag()}
        check("interpolate", [(abs(dice.images(4, 12)) * 50).astype(dtype)], **options)
