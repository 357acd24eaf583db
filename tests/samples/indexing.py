from tests.table import T, call, given, indices, mask, op, refused

SOME = given([[0.0, 1.0, 2.0], [3.0, 0.0, 0.0]])

op(
    "gather",
    call(T(3, 4), 1, indices(3, 5, below=4)),
    call(T(3, 4), -2, given([[2, 0]], "int32")),
    refused("index 4 is out of range for dimension 0, of size 4", T(4), 0, given([4])),
    refused("must fit within", T(2, 4), 1, indices(3, 1, below=4)),
    refused("index must be", T(4), 0, T(2)),
)
op(
    "index_select",
    call(T(4, 3), 0, indices(5, below=4)),
    call(T(2, 3, 2), -2, given([2, 0], "int32")),
    call(T(2, 3), 1, given(1)),
    refused("index -1 is out of range", T(3), 0, given([-1])),
)
op(
    "take",
    call(T(3, 4), indices(2, 3, below=12)),
    call(T(3), given(-1)),
    refused("index 3 is out of range", T(3), given([3])),
)
op(
    "take_along_dim",
    call(T(3, 4), indices(3, 2, below=4), 1),
    call(T(3, 1, 2), given([[[-1], [0]]]), 0),
    refused("indices must have 2 dimensions", T(2, 3), given([0]), 0),
)
op(
    "take_along_dim",
    call(T(2, 3), indices(2, 2, below=6)),
    differs={"strided": "Without dim, PyTorch fails on tensors that it cannot view as vectors"},
)
op("nonzero", call(SOME), call(SOME, as_tuple=True), reads_values=True)
op(
    "nonzero_static",
    call(SOME, size=2),
    call(SOME, size=20, fill_value=7),
    call(T(3), size=0),
    refused("size must not be negative", SOME, size=-1),
)
op("argwhere", call(SOME), reads_values=True)
op(
    "masked_select",
    call(T(3, 4), mask(3, 4)),
    call(T(3, 1), mask(4)),
    refused("mask must be", T(3), T(3)),
    reads_values=True,
)
op(
    "unravel_index",
    call(indices(2, 3, below=24), (2, 3, 4)),
    call(given([7, -1], "int32"), 5),
    call(given(5), (2**30, 2**31 - 1)),  # No tensor could have this shape.
    refused("positive", given([0]), (2, 0)),
)
