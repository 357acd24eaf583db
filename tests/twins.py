"""One function of a framework, run under rillflow and under PyTorch."""

import warnings

import numpy as np
import torch

import rillflow as flow
from tests.table.running import REFUSALS, assert_clear, assert_close, assert_refused_alike, leaves


def under_pytorch(function, *args):
    with warnings.catch_warnings(action="ignore"):
        return function(torch, *args)


def both(function, *args):
    """Our result of `function(framework, *args)`, and PyTorch's."""
    return function(flow, *args), under_pytorch(function, *args)


def agree(function, *args, kind=True):
    """Both give the same result, which is returned, or both refuse, and None is.

    With `kind=False`, any clear refusal will do for any of PyTorch's.
    """
    try:
        expected = under_pytorch(function, *args)
    except REFUSALS as theirs:
        try:
            function(flow, *args)
        except REFUSALS as ours:
            assert_refused_alike(ours, theirs) if kind else assert_clear(ours)
            return None
        raise AssertionError(f"no error for {args}, but PyTorch says {theirs!r}") from None
    assert expected is not None, "the function returns nothing to compare"
    actual = function(flow, *args)
    try:
        assert_close(actual, expected)
    except AssertionError as error:
        raise AssertionError(f"for {args}: {error}") from None
    return actual


def evaluated(fw, expression):
    """The value of an expression in `fw`, the framework, and `np`."""
    return eval(expression, {"fw": fw, "np": np})


def randomized(framework, layer):
    """The layer, with parameters that depend on their names and shapes alone."""
    rng = np.random.default_rng(0)
    for _, parameter in sorted(layer.named_parameters(), key=lambda pair: pair[0]):
        parameter.data.copy_(framework.tensor(rng.uniform(-0.7, 0.7, tuple(parameter.shape))))
    return layer


def normal(framework, *shape):
    values = np.random.default_rng(shape).standard_normal(shape, np.float32)
    return framework.tensor(values, requires_grad=True)


def gradients(framework, results, inputs):
    total = sum(x.sin().sum() for x in leaves(results) if getattr(x, "requires_grad", False))
    return framework.autograd.grad(total, list(inputs))


def assert_alike(program):
    """`program(framework)` gives the same results under both."""
    expected = program(torch)
    assert expected is not None, "the program returns nothing to compare"
    assert_close(program(flow), expected, tolerance=1e-4)
