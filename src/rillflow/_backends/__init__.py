"""The implementations of `Backend`. Importing one registers its devices and its kernels."""

from rillflow._backends import array, cpu, cuda

__all__ = ["array", "cpu", "cuda"]
