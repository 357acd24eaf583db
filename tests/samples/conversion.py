import rillflow as flow
from tests.table import T, call, op, refused
from tests.table.rows import tested_apart

CHANNELS_LAST = {"memory_format": flow.channels_last}
GROWTH = dict.fromkeys(["empty-first", "empty-last", "0-d"], "new elements are uninitialised")


def target(*shape):
    return T(*shape, grad=False)


op(
    "Tensor.copy_",
    call(target(2, 3), T(3)),
    call(target(2, 3), T(2, 1, dtype="float64", low=0), non_blocking=True),
    call(target(2), 1),
    refused("does not fit a target", T(3), T(2, 3)),
)
op(
    "fill_",
    call(target(2, 3), 1),
    call(target(2), T()),
    refused("300 does not fit", T(2, dtype="uint8"), 300),
    refused("0 dimensions", T(2), T(2)),
)
op("fill", call(T(2, 3), 1.0), call(T(2), T()))
op("zero_", call(target(2, 3)))
op(
    "clone Tensor.contiguous",
    call(T(2, 3)),
    call(T(2, 3, 2, 2), **CHANNELS_LAST),
    call(T(2, 3), memory_format=flow.contiguous_format),
)
op("Tensor.cpu", call(T(2, 3)), call(T(2, 3, 2, 2), **CHANNELS_LAST), reads_values=True)
op(
    "Tensor.to",
    call(T(2, 3), flow.float64),
    call(T(2, 3, low=0), dtype=flow.uint8),
    call(T(2), T(1, dtype="complex64")),
    call(T(2), flow.float32, False, True),
    call(T(2), copy=True),
    call(T(2, 3, 2, 2), **CHANNELS_LAST),
    refused("4 dimensions", T(2), **CHANNELS_LAST),
    refused("expected a device, a dtype or a tensor", T(2), [1]),
)
op(
    "Tensor.bool Tensor.byte Tensor.char Tensor.short Tensor.int Tensor.long Tensor.half"
    " Tensor.bfloat16 Tensor.float Tensor.double Tensor.cfloat Tensor.cdouble",
    call(T(2, 3, low=0, high=9)),
)
op("Tensor.type_as", call(T(2, 3), T(1, dtype="float64")), call(T(2), T(2, dtype="int32")))
op("cast", call(T(2, 3), flow.float64), reference=lambda x, dtype: x.to(dtype))
op(
    "Tensor.resize_",
    call(target(2, 3), 3, 2),
    call(target(2, 3), (2,)),
    call(target(8), (1, 2, 2, 2), **CHANNELS_LAST),
    refused("negative", T(2), -1),
    differs=GROWTH,
)
op("resize_as_", call(target(2, 3), T(3, 2)), differs=GROWTH)
tested_apart("Tensor.cuda", "tensor/test_config.py")
tested_apart("Tensor.record_stream", "cuda/test_streams.py")
