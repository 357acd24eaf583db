"""Operators, codecs, samples and models against numbers that torchvision gave."""

import json

import numpy as np
import pytest

import rillflow as flow
from rillflow import vision
from rillflow._core import dialect
from rillflow.vision.transforms import v2  # noqa: F401  # The programs take it from its package.
from tests.vision import programs

EXPECTED = json.loads(programs.REFERENCES.read_text())
FULL_SIZE = pytest.mark.slow, pytest.mark.repetition


def differences(name, found):
    """The results that are further from torchvision's than a thousandth of their usual size."""
    wanted = {key: x for key, x in EXPECTED.items() if key.startswith(f"{name}: ")}
    assert [f"{name}: {key}" for key in found] == list(wanted)
    return [
        (key, ours, theirs)
        for key, values in found.items()
        for ours, theirs in zip(values, wanted[f"{name}: {key}"], strict=True)
        if ours[0] != theirs[0] or not np.allclose(ours[1:], theirs[1:], 0, 1e-3 * sum(theirs[1:2]))
    ]


@pytest.mark.parametrize(
    "name", [*programs.QUICK, *(pytest.param(x, marks=FULL_SIZE) for x in programs.SLOW)]
)
def test_programs(name):
    with dialect.selected("torch"):
        found = programs.results((programs.QUICK | programs.SLOW)[name], flow, vision)
    assert not differences(name, found)
