"""Switches that programs set for PyTorch's accelerator libraries, and questions about those."""

from rillflow.backends import cpu, cuda, cudnn, mkldnn, mps

__all__ = ["cpu", "cuda", "cudnn", "mkldnn", "mps"]
