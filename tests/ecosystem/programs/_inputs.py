"""Inputs and weights that are the same in either framework."""

import zlib

import numpy as np
import torch


def normal(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape, np.float32))


def tokens(*shape):
    return torch.from_numpy(np.random.default_rng(0).integers(3, 60, shape))


def filled(model):
    """The model with the same weights in either framework, and with no dropout."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            values = normal(*parameter.shape, seed=zlib.crc32(name.encode()))
            if parameter.ndim > 1:
                parameter.copy_(values / parameter[0].numel() ** 0.5)
            else:
                parameter.copy_(values / 10 + name.endswith("weight"))
    return model.eval()


def with_gradients(model, output):
    (output * normal(*output.shape, seed=1)).sum().backward()
    gradients = [p.grad.flatten()[:64] for p in model.parameters() if p.grad is not None]
    return {"output": output, "gradients": torch.cat(gradients)}
