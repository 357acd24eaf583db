"""OneFlow's hints on how global tensors move between ranks. They do nothing here."""

from rillflow.boxing import nccl

__all__ = ["enable_fusion", "nccl"]

enable_fusion = nccl._hint("enable_fusion", __name__)
