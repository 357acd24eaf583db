"""A deep-learning framework that runs PyTorch programs on its own vector kernels.

>>> import rillflow as flow
>>> x = flow.tensor([1.0, 2.0], requires_grad=True)
>>> (x * x).sum().backward()
>>> x.grad
tensor([2., 4.])
"""

from math import e, inf, nan, pi

from rillflow import _lazy

with _lazy.collector_paused():
    from rillflow import _C, autograd, backends, cuda, fft, func, linalg, nn, optim, sparse, special

from rillflow._core.device import Device as device
from rillflow._core.dtype import DType as dtype
from rillflow._core.dtype import (
    bfloat16,
    can_cast,
    complex64,
    complex128,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    promote_types,
    uint8,
    uint16,
    uint32,
    uint64,
)
from rillflow._core.dtype import bool_ as bool
from rillflow._core.modes import (
    enable_grad,
    inference_mode,
    is_grad_enabled,
    is_inference_mode_enabled,
    no_grad,
    set_grad_enabled,
)
from rillflow._core.spec import Layout as layout
from rillflow._core.spec import MemoryFormat as memory_format
from rillflow._core.spec import Size
from rillflow._core.tensor import Tensor
from rillflow._distributed.placement import Placement as placement
from rillflow._operators import *
from rillflow._ops.limits import finfo, iinfo
from rillflow._ops.random.generator import Generator, default_generator
from rillflow._tensor.pickling import _rebuild_sparse, _rebuild_tensor
from rillflow._tensor.storage import TypedStorage, UntypedStorage
from rillflow.amp.autocast_mode import (
    autocast,
    clear_autocast_cache,
    get_autocast_cpu_dtype,
    get_autocast_dtype,
    get_autocast_gpu_dtype,
    is_autocast_cache_enabled,
    is_autocast_cpu_enabled,
    is_autocast_enabled,
    set_autocast_cache_enabled,
    set_autocast_cpu_dtype,
    set_autocast_cpu_enabled,
    set_autocast_dtype,
    set_autocast_enabled,
    set_autocast_gpu_dtype,
)
from rillflow.amp.grad_scaler import GradScaler
from rillflow.autograd.anomaly_mode import is_anomaly_check_nan_enabled, is_anomaly_enabled
from rillflow.cuda import OutOfMemoryError
from rillflow.func import vmap
from rillflow.serialization import load, save

__version__ = "0.1.0"
__getattr__ = _lazy.submodules(
    __name__,
    _assert="_tensor.assertion",
    compile="compiler",
    **dict.fromkeys(["convert_oneflow_dtype_to_numpy_dtype", "dtypes"], "framework.dtype"),
    **dict.fromkeys(_C.TOP_LEVEL, "_C"),
    gen_tensor_buffer="ofrecord",
    quantize="quantization._grouped",
    **dict.fromkeys(["qint8", "quint8", "per_tensor_affine"], "quantization._dtypes"),
    per_channel_affine="quantization._dtypes",
    per_channel_affine_float_qparams="quantization._dtypes",
    record="ofrecord",
    tensor_buffer="ofrecord",
    tensor_buffer_to_list_of_tensors="ofrecord",
    tensor_buffer_to_tensor="ofrecord",
    tensor_to_tensor_buffer="ofrecord",
)
nn.modules.module._register_compiler(_lazy.function("rillflow.compiler", "compile"))

half, float, double = float16, float32, float64
char, short, int, long = int8, int16, int32, int64
cfloat, cdouble = complex64, complex128

Storage = FloatStorage  # noqa: F405
newaxis = None

strided, sparse_coo = layout.strided, layout.sparse_coo
sparse_csr, sparse_csc = layout.sparse_csr, layout.sparse_csc
sparse_bsr, sparse_bsc = layout.sparse_bsr, layout.sparse_bsc
contiguous_format = memory_format.contiguous_format
preserve_format = memory_format.preserve_format
channels_last = memory_format.channels_last
channels_last_3d = memory_format.channels_last_3d
