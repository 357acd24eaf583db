"""`cuda.FloatTensor` and its kin, which construct and recognise a GPU's tensors of a dtype."""

from __future__ import annotations

from typing import Any

from rillflow._core.annotations import DeviceLike, Tensor
from rillflow._core.dispatch.operator import FLOW, NAMESPACES
from rillflow._tensor.constructors import TensorType


class _GpuTensorType(TensorType):
    is_cuda = True

    def __call__(cls, *args: Any, device: DeviceLike | None = None, **keyword: Any) -> Tensor:
        return super().__call__(*args, device="cuda" if device is None else device, **keyword)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, Tensor) and instance.is_cuda and instance.dtype is cls.dtype


def _on_gpu(name: str) -> _GpuTensorType:
    plain: Any = NAMESPACES[FLOW][name]
    members = {
        "dtype": plain.dtype,
        "_construct": staticmethod(plain._construct),
        "__module__": "rillflow.cuda",
        "__doc__": f"`Tensor(...)`, in {plain.dtype._name} and on a GPU.",
    }
    return _GpuTensorType(name, (), members)


BoolTensor, ByteTensor, CharTensor = map(_on_gpu, ["BoolTensor", "ByteTensor", "CharTensor"])
ShortTensor, IntTensor, LongTensor = map(_on_gpu, ["ShortTensor", "IntTensor", "LongTensor"])
HalfTensor, BFloat16Tensor = map(_on_gpu, ["HalfTensor", "BFloat16Tensor"])
FloatTensor, DoubleTensor = map(_on_gpu, ["FloatTensor", "DoubleTensor"])
