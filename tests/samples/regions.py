import rillflow as flow
from tests.table import T, call, op, refused

op(
    "select_scatter",
    call(T(2, 3), T(3), 0, 1),
    call(T(2, 3), T(2, dtype="int64"), -1, -1),
    refused(r"src must have shape \(3,\)", T(2, 3), T(1), 0, 0),
)
op(
    "slice_scatter",
    call(T(2, 3), T(2, 3)),
    call(T(2, 6), T(2, 2), 1, 1, -1, 2),
    call(T(4), T(1), start=3),
    refused(r"src must have shape \(2,\)", T(4), T(3), end=2),
)
op(
    "diagonal_scatter",
    call(T(3, 3), T(3)),
    call(T(3, 2, 4), T(2, 3), -1, 2, 0),
    refused(r"src must have shape \(3,\)", T(3, 3), T(2)),
)


def _slice(x, triples):
    return x[tuple(slice(*triple) for triple in triples)]


def _slice_update(x, update, triples):
    if (region := _slice(x, triples)).shape != update.shape:
        raise RuntimeError("an update does not broadcast")
    region.copy_(update)
    return x


op(
    "slice",
    call(T(3, 6), [(None, None, None), (1, 5, 2)]),
    call(T(3, 2), [[-2, None, 1]]),
    refused(r"\(start, stop, step\)", T(3), [(0, 1)]),
    reference=_slice,
)
op(
    "slice_update",
    call(T(3, 5, grad=False), T(3, 2), [(None, None, None), (1, 5, 2)]),
    refused(r"update must have shape \(2,\)", T(3), T(3), [(0, 2, 1)]),
    reference=_slice_update,
)
op(
    "as_strided_scatter",
    call(T(3, 4), T(2, 2), (2, 2), (1, 2)),
    call(T(6), T(3, dtype="int64"), (3,), (2,), storage_offset=1),
    call(T(4), T(), (), (), 3),
    refused(r"src must have shape \(2,\)", T(4), T(1), (2,), (1,)),
    refused("needs 20 bytes, but the storage has 16", T(4), T(3), (3,), (2,)),
    refused("must not repeat an element", T(4), T(3), (3,), (0,)),
    differs={
        "derivatives": "PyTorch's for input is wrong; tests/ops/shape/test_regions.py has ours"
    },
)
op("alias_copy", call(T(2, 3)))
op(
    "view_copy",
    call(T(2, 3), (3, -1)),
    refused("does not hold the input's 3 elements", T(3), (2, 2)),
)
op(
    "view_copy",
    call(T(2, 2, dtype="int32"), dtype=flow.int16),
    differs={"strided": "PyTorch copies only after viewing, so it needs contiguous rows"},
)
op("slice_copy", call(T(4, 3)), call(T(2, 6), -1, 1, -1, 2))
