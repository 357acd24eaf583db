"""Programs that give a compiler little to gain. Each takes `compile`, and returns one step."""

import functools
import itertools

import numpy as np
import small_programs

import rillflow as flow
from rillflow import nn
from rillflow.nn import functional as F


def perceptron():
    return nn.Sequential(
        nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)
    )


def transformer(depth):
    layer = nn.TransformerEncoderLayer(128, 4, 512, 0.0, "gelu", batch_first=True)
    return nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)


def three_tiny_operators(wrap):
    return functools.partial(wrap(lambda x: (x * 2 + 1).relu()), flow.randn(4))


def tiny_module(wrap):
    return functools.partial(wrap(perceptron()), flow.randn(4, 64))


def _training(model, x, wrap):
    optimizer, function = flow.optim.AdamW(model.parameters()), wrap(model)

    def step():
        optimizer.zero_grad()
        function(x).square().mean().backward()
        optimizer.step()

    return step


def tiny_training(wrap):
    return _training(perceptron(), flow.randn(64, 64), wrap)


def small_transformer(wrap):
    return _training(transformer(3), flow.randn(8, 64, 128), wrap)


def recurrence_in_python(wrap):
    return wrap(small_programs.gru_in_operators(flow))


def acting_and_learning(wrap):
    return wrap(small_programs.policy_gradient(flow))


def _breaking(wrap, size):
    def function(x):
        for _ in range(20):
            x = x * 0.5 + 1 if x.sum() > 0 else x - 1
        return x

    return functools.partial(wrap(function), flow.randn(size))


def many_breaks_tiny(wrap):
    return _breaking(wrap, 16)


def many_breaks_medium(wrap):
    return _breaking(wrap, 2**17)


def many_breaks_large(wrap):
    return _breaking(wrap, 2**21)


def changing_batches(wrap):
    function = flow.no_grad()(wrap(transformer(1)))
    inputs = [flow.randn(4, length, 128) for length in range(16, 116)]
    return lambda: [function(x) for x in inputs]


def growing_cache(wrap):
    project = nn.Linear(256, 768)

    @wrap
    def attend(x, keys, values):
        q, k, v = project(x).view(1, 4, 3, 64).split(1, 2)
        keys, values = flow.cat([keys, k], 2), flow.cat([values, v], 2)
        return F.scaled_dot_product_attention(q, keys, values).view(1, 256).tanh(), keys, values

    @flow.no_grad()
    def generate():
        state = flow.ones(1, 256), flow.ones(1, 4, 1, 64), flow.ones(1, 4, 1, 64)
        for _ in range(100):
            state = attend(*state)

    return generate


def writes_to_views(wrap):
    def function(x):
        y = x * 1
        for row in range(1, len(y)):
            y[row] += y[row - 1]
        return y

    return functools.partial(wrap(function), flow.randn(16, 2**16))


def indexing_between_operators(wrap):
    def function(x, order):
        for _ in range(10):
            x = x[order] * 0.5
        return x

    return functools.partial(wrap(function), flow.randn(1024, 64), flow.randperm(1024))


def shared_with_numpy(wrap):
    function = wrap(lambda x: (x * 2 + x).sin() * x)
    return functools.partial(function, flow.from_numpy(np.ones(2**18, np.float32)))


def float64(wrap):
    function = wrap(lambda x: ((x * 2 + x).sin() * x).sum())
    return functools.partial(function, flow.randn(2**18, dtype=flow.float64))


def one_product(wrap):
    return functools.partial(wrap(flow.matmul), flow.randn(256, 256), flow.randn(256, 256))


def small_and_large_in_turn(wrap):
    function = wrap(lambda x: (x * 2 + 1).relu())
    inputs = itertools.cycle([flow.randn(2**20), *[flow.randn(4)] * 199])
    return lambda: [function(next(inputs)) for _ in range(200)]


PROGRAMS = (
    three_tiny_operators, tiny_module, tiny_training, small_transformer, recurrence_in_python,
    acting_and_learning, many_breaks_tiny, many_breaks_medium, many_breaks_large, changing_batches,
    growing_cache, writes_to_views, indexing_between_operators, shared_with_numpy, float64,
    one_product, small_and_large_in_turn,
)  # fmt: skip
