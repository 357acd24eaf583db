"""OneFlow's record files, and batches of arrays of different shapes.

The layers that read and decode them are in `nn`. `docs/guides/ofrecord.md` is the guide.
"""

from rillflow.ofrecord._buffer import TensorBuffer, record, tensor_buffer
from rillflow.ofrecord._conversion import (
    gen_tensor_buffer,
    tensor_buffer_to_list_of_tensors,
    tensor_buffer_to_tensor,
    tensor_to_tensor_buffer,
)
from rillflow.ofrecord._parts import read
from rillflow.ofrecord._writer import Writer

__all__ = [
    "TensorBuffer",
    "Writer",
    "gen_tensor_buffer",
    "read",
    "record",
    "tensor_buffer",
    "tensor_buffer_to_list_of_tensors",
    "tensor_buffer_to_tensor",
    "tensor_to_tensor_buffer",
]
