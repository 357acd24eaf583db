"""Kernels. Tuned ones register after the array ones, so they are asked first."""

from rillflow._backends import array, cpu, cuda

__all__ = ["array", "cpu", "cuda"]
