from tests.table import T, call, given, indices, op, refused

WAYS = ("amax", "amin", "prod", "mean")
ROWS = given([2, 0, 2, 2])

op(
    "scatter_reduce",
    *(call(T(3, 4), 1, indices(3, 5, below=4), T(3, 5), way) for way in (*WAYS, "sum")),
    *(call(T(3), 0, ROWS, T(4), way, include_self=False) for way in (*WAYS, "sum")),
    call(given([1.0, 0.0, 2.0]), 0, ROWS, given([2.0, 1.0, 2.0, 0.0]), "amax"),
    refused("reduce must be", T(3), 0, ROWS, T(4), "median"),
    differs={"forward mode": "PyTorch gives zeros for a product"},
)
op(
    "index_reduce",
    *(call(T(3, 2), 0, ROWS, T(4, 2), way) for way in WAYS),
    *(call(T(2, 3), -1, ROWS, T(2, 4), way, include_self=False) for way in WAYS),
    refused("reduce must be", T(3), 0, ROWS, T(4), "sum"),
    differs={"bool": "PyTorch has a kernel for it only with include_self"},
)
# PyTorch does not check offsets, and crashes on spoiled ones. `test_segments.py` has those.
op(
    "segment_reduce",
    *(call(T(5, 2), way, lengths=given([2, 1, 2])) for way in (*WAYS, "sum")),
    refused("needs lengths or offsets", T(3), "sum"),
    refused("must add up to 3", T(3), "sum", lengths=given([1, 1])),
    reads_values=True,
)
