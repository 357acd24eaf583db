import rillflow as flow
from tests.table import T, call, op, refused

op(
    "Tensor.view",
    call(T(2, 3), -1),
    call(T(2, 3, 4), 2, -1, 2),
    call(T(2, 3), (1, 2, 3, 1)),
    call(T(1, 1), ()),
    call(T(0, 3), size=(3, 0, 2)),
    refused("does not hold the input's 6", T(2, 3), 4),
    refused("a single -1", T(2, 3), -1, -1),
    refused("no single size", T(0, 3), 0, -1),
)
op(
    "Tensor.view",
    call(T(2, 4, dtype="int32"), flow.int16),
    call(T(2, 4, dtype="int32"), flow.int64),
    call(T(3, dtype="float32", grad=False), dtype=flow.int32),
    refused("multiple of 8 bytes", T(3, dtype="int32"), flow.int64),
    differs=dict.fromkeys(
        ["empty-first", "empty-last"], "PyTorch keeps an empty NumPy array's strides of 0"
    ),
)
op(
    "permute permute_copy",
    call(T(2, 3, 4), (2, 0, 1)),
    call(T(2, 3), dims=(-1, 0)),
    call(T(), ()),
    refused("at most once", T(2, 3), (0, 0)),
    refused("name all 2", T(2, 3), (0,)),
)
op(
    "Tensor.expand",
    call(T(2, 1), 2, 3),
    call(T(2, 1), (4, 1, -1, 0)),
    call(T(), size=(2,)),
    refused("only sizes of 1 can grow", T(2, 2), 2, 3),
    refused("negative", T(2), -1, 2),
)
op("broadcast_to expand_copy", call(T(3), (2, 3)), call(T(2, 1), size=(2, 2)))
op(
    "narrow narrow_copy",
    call(T(4, 3), 0, 1, 2),
    call(T(2, 5), -1, -3, 3),
    call(T(2, 5), 1, 5, 0),
    refused("must be a 0-d integer", T(3), 0, T(dtype="bool"), 1),
    refused("start must be from -3 to 3", T(3), 0, 4, 0),
    refused("2 positions that remain", T(3), 0, 1, 3),
)
op(
    "select select_copy",
    call(T(2, 3), 1, 2),
    call(T(3), -1, -3),
    refused("index 2 is out of range for dimension 0", T(2, 3), 0, 2),
    refused("0-d", T(), 0, 0),
)
op("unsqueeze unsqueeze_copy", call(T(2, 3), 0), call(T(2, 3), -1), refused("-2 to 1", T(2), 2))
op(
    "squeeze squeeze_copy",
    call(T(1, 2, 1)),
    call(T(1, 2, 1), -1),
    call(T(1, 2, 1), dim=(0, 1)),
    call(T(1, 2), ()),
    refused("at most once", T(1, 2), (0, -2)),
)
op(
    "diagonal diagonal_copy",
    call(T(3, 4)),
    call(T(3, 2, 4), -1, 2, 0),
    call(T(3, 4), offset=9),
    refused("at most once", T(3, 3), 0, 1, -1),
)
op(
    "Tensor.unfold unfold_copy",
    call(T(2, 6), 1, 3, 2),
    call(T(4, 2), 0, 2, 1),
    call(T(3), -1, 0, 2),
    call(T(), 0, 1, 1),
    refused("size must be from 0 to the dimension's 3", T(3), 0, 4, 1),
    refused("step must be positive", T(3), 0, 1, 0),
)
op(
    "as_strided as_strided_copy",
    call(T(3, 3), (2, 2), (1, 2)),
    call(T(6), (3, 2), (1, 1), 2),
    call(T(4), (2, 3), (0, 1), storage_offset=1),
    refused("needs 20 bytes, but the storage has 16", T(4), (3,), (2,)),
    refused("stride must not be negative", T(4), (2,), (-1,)),
    refused("equally long", T(4), (2,), (1, 1)),
)
