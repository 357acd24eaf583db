"""The helpers that compare exports fail on wrong results."""

import math

import numpy as np
import pytest

import rillflow as flow
from tests.export.tools import assert_exports, assert_identical, by_reference, in_reference_model


@pytest.mark.parametrize(
    "wrong",
    [
        [np.float32([np.nextafter(np.float32(1), 2), 0])],
        [np.float32([1, -0.0])],
        [np.float32([1, 2e-38])],
        [np.float32([math.nan, 0])],
        [np.float32([[1, 0]])],
        [np.float16([1, 0])],
        [np.int32([1, 0])],
        [np.float32([1, 0])] * 2,
        [],
    ],
)
def test_identical_means_every_bit(wrong):
    assert_identical([flow.tensor([1.0, 0])], right := [np.float32([1, 0])])
    with pytest.raises((AssertionError, ValueError)):
        assert_identical(wrong, right)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x, n, b: (x * 1.001, n, b),
        lambda x, n, b: (x * math.nan, n, b),
        lambda x, n, b: (x.half(), n, b),
        lambda x, n, b: (x[None], n, b),
        lambda x, n, b: (x, n + 1, b),
        lambda x, n, b: (x, n, ~b),
        lambda x, n, b: (x, n),
    ],
)
def test_a_wrong_export_fails(spoil):
    def model(x):
        return x, x.long(), x > 1

    def spoiled(model, x):
        return spoil(*model(x))

    with pytest.raises(AssertionError):
        assert_exports(model, flow.tensor([1.0, 2e4]), runners=[spoiled])


@pytest.mark.parametrize(
    "exported", [lambda x: x + 1, lambda x: x.int(), lambda x: x[None], lambda x: (x, x)]
)
def test_the_reference_model_runs_the_export_and_not_the_model(exported):
    functions = iter([exported])
    with pytest.raises(AssertionError):
        assert_exports(lambda x: next(functions, flow.abs)(x), flow.ones(2), runners=[by_reference])


def test_the_validator_refuses_what_is_not_strict_tosa():
    n = flow.tensor([1])
    with pytest.raises(AssertionError, match="tosa-opt"):
        in_reference_model(flow.export.tosa(lambda n: n + 1, n), n)
