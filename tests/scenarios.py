"""Tests that run one piece of code under both frameworks, and compare what it returns."""

import contextlib
import functools
import gc
import inspect
import warnings

import numpy as np
import torch

import rillflow as flow
from tests.table.running import assert_close, is_nested, is_tensor, paired_items


def agrees(scenario):
    """Make a test of a function whose first parameter is the framework."""

    @functools.wraps(scenario)
    def test(**parameters):
        with warnings.catch_warnings(action="ignore"):
            expected = scenario(torch, **parameters)
        assert expected is not None, "the scenario returns nothing to compare"
        assert_same(scenario(flow, **parameters), expected)

    signature = inspect.signature(scenario)
    test.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
    return test


def assert_same(actual, expected, path="result"):
    """As `assert_close`, and `requires_grad` too. An exception must be of PyTorch's type."""
    if isinstance(expected, Exception):
        built_in = next(cls for cls in type(expected).__mro__ if cls.__module__ == "builtins")
        assert isinstance(actual, built_in), f"{path} is {actual!r}, not {expected!r}"
    elif is_nested(expected):
        for items in paired_items(actual, expected, path):
            assert_same(*items)
    else:
        assert_close(actual, expected, path=path)
        if is_tensor(expected):
            assert actual.requires_grad == expected.requires_grad, f"{path}.requires_grad differs"


def refusal(function, /, *args, **kwargs):
    """The exception that a call must raise."""
    try:
        result = function(*args, **kwargs)
    except Exception as error:
        return error
    raise AssertionError(f"no error, but {result!r}")


def values(fw, *shape, seed=0, dtype="float64"):
    """The same tensor under either framework."""
    rng = np.random.default_rng([seed, *shape])
    array = rng.uniform(-1, 1, shape) + (
        1j * rng.uniform(-1, 1, shape) if "complex" in dtype else 0
    )
    return fw.tensor(array).to(getattr(fw, dtype))


def leaf(fw, *shape, **options):
    return values(fw, *shape, **options).requires_grad_()


def filled(fw, module, dtype="float64"):
    """A module with the same parameters under either framework."""
    for seed, parameter in enumerate(module.to(getattr(fw, dtype)).parameters()):
        parameter.data.copy_(values(fw, *parameter.shape, seed=seed))
    return module


def grads_of(module):
    return {name: parameter.grad for name, parameter in module.named_parameters()}


@contextlib.contextmanager
def no_collector():
    """Objects die here only by their reference counts, so a cycle keeps them alive."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
