"""Replaying launches."""

from __future__ import annotations

import numpy as np
import pytest

from rillflow._backends.cpu.elementwise import evaluate
from rillflow._backends.cpu.runtime import replay


@pytest.fixture(autouse=True)
def capturing_at_once(monkeypatch):
    monkeypatch.setattr(replay, "_DIRECT_CALLS", 0)


def scaled(m, x, factor):
    return x * factor


def test_python_runs_once_for_each_layout():
    captures = []

    def twice_scaled(x, factor):
        captures.append(x.strides)
        (halfway,) = evaluate(scaled, [x[1:], factor], (3, 5))
        return evaluate(scaled, [halfway, factor], (3, 5))

    run, values = replay.Replayed(twice_scaled), np.arange(20, dtype=np.float32).reshape(4, 5)
    cases = [(values, 2.0), (values + 1, 3.0), (np.asfortranarray(values), 4.0)]
    results = [run(*case) for case in cases]
    for (x, factor), result in zip(cases, results, strict=True):
        np.testing.assert_array_equal(result, x[1:] * factor**2)
    assert captures == [(20, 4), (4, 16)]


def test_the_first_calls_run_directly(monkeypatch):
    monkeypatch.setattr(replay, "_DIRECT_CALLS", 2)
    factors, values = [], np.arange(3, dtype=np.float32)

    def noting(x, factor):
        factors.append(factor)
        return evaluate(scaled, [x, factor], x.shape)

    run = replay.Replayed(noting)
    for factor in 2.0, 3.0, 4.0, 5.0:
        np.testing.assert_array_equal(run(values, factor), values * factor, strict=True)
    assert factors[:2] == [2.0, 3.0] and len(factors) == 3


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x, factor: evaluate(scaled, [x.copy(), factor], x.shape), AssertionError),
        (lambda x, factor: evaluate(scaled, [x, factor + 1], x.shape), TypeError),
        (lambda x, factor: evaluate(scaled, [x, factor], x.shape)[0][1:], AssertionError),
    ],
    ids=["copies with NumPy", "computes with a number", "returns a part"],
)
def test_what_cannot_be_replayed_is_caught(function, error):
    with pytest.raises(error):
        replay.Replayed(function)(np.ones(4, np.float32), 2.0)
