import numpy as np
import torch

import rillflow as flow
from rillflow.quantization._packing import quantized
from rillflow.quantization._product import int8_linear
from tests.table import T, call, op

OUTPUTS, INPUTS, GROUP = 5, 12, 4
_WEIGHT = np.random.default_rng(0).uniform(-1, 1, (OUTPUTS, INPUTS)).astype(np.float32)


def floats(x):
    return x if x.is_floating_point() else x.double()


def product(framework, x, bias):
    """The weights are made where the input is, since the table also runs on other devices."""
    weight = x.new_tensor(_WEIGHT, dtype=flow.float32)
    return int8_linear(floats(x), *quantized(weight, GROUP), bias.float(), OUTPUTS, INPUTS)


def rounded(x):
    """Derivatives pass through unchanged."""
    groups = x.detach().unflatten(-1, (INPUTS // GROUP, GROUP))
    scales = (groups.abs().amax(-1, keepdim=True) * (1 / 127)).clamp(min=2.0**-126)
    return x + ((groups * scales.reciprocal()).round() * scales - groups).flatten(-2)


def reference(x, bias):
    x = floats(x)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    weight = rounded(torch.tensor(_WEIGHT)).to(wide.dtype)
    return (rounded(wide) @ weight.T + bias.float()).to(x.dtype)


op(
    "quantization.Int8Linear",
    call(T(3, INPUTS), T(OUTPUTS)),
    call(T(2, 4, INPUTS), T(OUTPUTS)),
    call(T(INPUTS), T(OUTPUTS)),
    program=product,
    reference=reference,
)
