import rillflow as flow
from tests.table import T, call, op, tested_apart

op("Tensor.type", call(T(2, 3), flow.float64), call(T(2)))
op("is_signed", call(T(2)))
tested_apart(
    "BoolTensor ByteTensor CharTensor ShortTensor IntTensor LongTensor HalfTensor BFloat16Tensor"
    " FloatTensor DoubleTensor ComplexFloatTensor ComplexDoubleTensor typename Tensor.new"
    " Tensor.as_subclass get_default_dtype set_default_dtype set_default_tensor_type"
    " get_default_device set_default_device",
    "tensor/test_constructors.py",
)
tested_apart(
    "Tensor.is_pinned Tensor.is_offloaded Tensor.is_inference Tensor.pin_memory Tensor.offload"
    " Tensor.load Tensor.is_local Tensor.is_global Tensor.is_lazy Tensor.is_mps Tensor.is_xpu"
    " Tensor.is_xla Tensor.is_mkldnn Tensor.is_nested Tensor.is_quantized Tensor.is_sparse_csr",
    "tensor/test_constructors.py",
)
