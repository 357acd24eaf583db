import rillflow as flow
from tests.table import T, call, op, refused

UNSET = {"random": True, "differs": {"contents": "the memory is uninitialised"}}

SIZES = (
    call(2, 3),
    call((2, 0), dtype=flow.int32),
    call(size=(), requires_grad=True),
    refused("negative", 2, -1),
    refused("size must be an integer", 2.5),
    refused("floating-point", 2, dtype=flow.int64, requires_grad=True),
)
LIKE = (
    call(T(2, 3)),
    call(T(2), dtype=flow.int8),
    call(T(2, 3, 2, 2), memory_format=flow.channels_last),
)
NEW = call(T(2), 2, 3), call(T(2), size=(1,), dtype=flow.int8), refused("negative", T(2), (-1,))

op("zeros ones", *SIZES)
op("zeros_like ones_like", *LIKE)
op("Tensor.new_zeros Tensor.new_ones", *NEW)
op("empty", *SIZES, **UNSET)
op("empty_like", *LIKE, **UNSET)
op("Tensor.new_empty", *NEW, **UNSET)
op(
    "new_ones",
    call(T(2), (2, 3)),
    call(T(2)),
    reference=lambda x, size=None: x.new_ones(x.shape if size is None else size),
)
op(
    "empty_strided",
    call((2, 3), (1, 4)),
    call((2, 3), (0, 1), dtype=flow.int8),
    refused("equally long", (2, 3), (1,)),
    **UNSET,
)
op(
    "empty_permuted",
    call((2, 3, 4), (0, 2, 1)),
    call((2, 0), (0, 1), dtype=flow.int8),
    refused("each of the 2 dimensions once", (2, 3), (1, 1)),
    refused("each of the 2 dimensions once", (2, 3), (0, -1)),
    **UNSET,
)
op("Tensor.new_empty_strided", call(T(2), (2, 3), (1, 2)), **UNSET)
op(
    "full",
    call((2, 3), 1.5),
    call((2,), 7),
    call((2,), True),
    call((2,), 1j),
    call(size=[2], fill_value=2.7, dtype=flow.int16),
    refused("200 does not fit in rillflow.int8", (2,), 200, dtype=flow.int8),
)
op("full_like", call(T(2, 3), 1.5), call(T(2), 3, dtype=flow.float64))
op("Tensor.new_full", call(T(2), (2, 3), 1.5), call(T(2), (), 3, dtype=flow.int16))
op("scalar_tensor", call(2), call(2.5, dtype=flow.int32))
op(
    "arange",
    call(4),
    call(7, 1, -2),
    call(0.5, 2, 0.3),
    call(end=3, dtype=flow.float16),
    call(2, 2),
    call(0.5, 3.7, dtype=flow.int64),
    call(0.5, 3.7, dtype=flow.int32),
    refused("steps of 0", 0, 3, 0),
    refused("do not lead from 3 to 0", 3, 0),
    refused("finite", 0, float("inf")),
)
op("range", call(1, 4), call(0, 1, 0.25, dtype=flow.float64), refused("do not lead", 3, 0))
op(
    "linspace logspace",
    call(-1, 2, 5),
    call(0.5, 1, 1),
    call(0, 1, steps=0),
    call(0.5, 2.5, 3, dtype=flow.int64),
    call(0, 1j, 3),
    refused("steps must not be negative", 0, 1, -1),
)
op("logspace", call(3, 0, 4, 2.0, dtype=flow.float64))
op("eye", call(3), call(2, 3, dtype=flow.bool), call(0, 2), refused("negative", 2, -1))
