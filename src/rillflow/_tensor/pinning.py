"""Pinned memory, and the properties of PyTorch's tensors that are false for all of ours."""

from __future__ import annotations

from typing import Any

from rillflow._core.annotations import DeviceLike, Tensor
from rillflow._core.device import CPU, current_accelerator
from rillflow._core.dispatch.operator import FLOW, METHOD, PROPERTY, Form, operator
from rillflow._core.modes import modes
from rillflow._core.tensor import adopt

_PROPERTIES = {
    "is_mps": (False, "is on an Apple GPU"),
    "is_xpu": (False, "is on an Intel GPU"),
    "is_xla": (False, "is on an XLA device"),
    "is_mkldnn": (False, "has oneDNN's opaque layout"),
    "is_nested": (False, "holds rows of different lengths"),
    "is_quantized": (False, "has a quantized dtype"),
}
_METHODS = {
    "is_offloaded": (False, "was moved off its GPU by `offload`"),
}
_FUNCTIONS = {
    "is_inference": (False, "is barred from autograd for having been made in `inference_mode`"),
}


def _answer(form: Form, name: str, answer: bool, question: str) -> None:
    def ask(input: Tensor) -> bool:
        return answer

    ask.__doc__ = f"Whether the tensor {question}."
    operator(form, name=name)(ask)


for _form, _table in (PROPERTY, _PROPERTIES), (METHOD, _METHODS), (FLOW | METHOD, _FUNCTIONS):
    for _name, _entry in _table.items():
        _answer(_form, _name, *_entry)


@operator(METHOD)
def pin_memory(input: Tensor, device: DeviceLike | None = None) -> Tensor:
    """A copy in page-locked memory, which a GPU reads faster. Without a GPU, the tensor itself."""
    if input.device._backend.has_device_memory:
        raise RuntimeError(f"only main memory can be pinned, but the tensor is on {input.device}")
    is_plain = input.device is CPU and not input._spec.kind and modes.tracer is None
    if not is_plain or is_pinned(input):
        return input
    if (accelerator := current_accelerator()) is None:
        return input
    spec = input._spec.preserved()
    pages = accelerator._backend.pinned(spec.shape, spec.dtype._numpy, spec.byte_strides, spec.span)
    return adopt(pages, spec).copy_(input)


@operator(METHOD)
def is_pinned(input: Tensor) -> bool:
    """Whether the tensor is in page-locked memory."""
    if input.device is not CPU or input._spec.kind or input.is_lazy:
        return False
    return hasattr(input._storage.array.base, "is_pinned")


@operator(METHOD, planned=False)
def record_stream(input: Tensor, stream: Any) -> None:
    """Keep a GPU tensor's memory, once it is freed, until a stream has done what it has then."""
    if not input.device._backend.has_device_memory:
        raise NotImplementedError(f"the tensor must be on a GPU, but is on {input.device}")
    if not hasattr(stream, "_queue") or stream.device is not input.device:
        raise TypeError(f"stream must be a cuda.Stream of {input.device}, got {stream!r}")
    input.device._backend.record_stream(input._storage.memory, stream)


@operator(METHOD)
def offload(input: Tensor) -> None:
    """OneFlow frees a tensor's GPU memory until `load`. Here it is a hint that does nothing."""


@operator(METHOD)
def load(input: Tensor) -> None:
    """Undo `offload`, which left the tensor as it was."""
