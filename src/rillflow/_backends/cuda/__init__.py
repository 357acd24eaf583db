"""NVIDIA GPUs: CuPy's arrays, and kernels generated from formulas. CuPy loads at first use."""

from rillflow._backends.cuda import elementwise, gpus, random

__all__ = ["elementwise", "gpus", "random"]
