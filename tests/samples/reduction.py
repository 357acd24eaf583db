from math import inf, nan

import rillflow as flow
from tests.table import T, call, given, op, refused

op(
    "sum mean nansum nanmean",
    call(T(3, 4), 1),
    call(T(2, 3)),
    call(T(2, 3, 4), (0, -1), True),
    call(T(2, 3), dim=()),
    call(T(2, 3), 0, dtype=flow.float64),
    refused("dim must be from -2 to 1, got 2", T(2, 3), 2),
    refused("each dimension at most once", T(2, 3), (1, -1)),
)
op("sum", call(T(2, 3), 1, dtype=flow.int32), call(T(2, 3), axis=1, keepdims=True))
op("mean", call(T(3)), refused("floating-point", T(3, dtype="int64")))
op("nansum nanmean", call(given([[1.0, nan, 2.0], [nan, 3.0, 5.0]], "float64"), 1))
op(
    "Tensor.sum_to_size",
    call(T(2, 3, 4), 3, 1),
    call(T(2, 3), (1, 3)),
    call(T(2, 3), 2, 3),
    call(T(), ()),
    refused("does not broadcast", T(2, 3), 2),
)
op("count_nonzero", call(T(3, 4), 1), call(given([0.0, 2.0, 0.0])), call(T(2, 3, 2), (0, 2)))
op(
    "any all",
    call(given([[0.0, 1.0], [0.0, 0.0], [2.0, 1.0]]), 1),
    call(T(2, 3)),
    call(T(2, 3, 2), (0, 2), keepdim=True),
    call(T(2, 3), ()),
)
op(
    "logsumexp",
    call(T(3, 4), 1),
    call(T(2, 3, 2, low=80, high=120), (0, 2), True),
    call(given([[-inf, 1.0], [2.0, -inf]], "float64"), 1),
)
op(
    "hash_tensor",
    call(T(3, 7), 1),
    call(T(2, 3, 2), (0, -1), keepdim=True),
    call(T(2, 3)),
    refused("mode must be 0", T(3), mode=1),
    refused("must not be empty", T(0, 2), 0),
)
