from math import inf

from tests.table import T, call, given, op, refused

op(
    "histc",
    call(T(3, 4), 4, -1, 1),
    call(T(9), 3),
    call(given([1.0, 1.0]), bins=3),
    refused("bins must be positive", T(3), 0),
    refused("must not end before", T(3), 2, 1, 0),
    refused("must be finite, got inf", given([1.0, inf]), 2),
)
op(
    "histogram",
    call(T(3, 4), 4, range=(-1.0, 1.0)),
    call(T(9), 3, weight=T(9, low=1), density=True),
    call(given([0.0, 1.0, 2.0, 4.0, 5.0]), given([0.0, 1.0, 4.0])),
    call(given([1.0, 1.0]), 3),
    refused("weight must have shape", T(3), 2, weight=T(2)),
)
op(
    "histogramdd",
    call(T(9, 2), [2, 3], range=(-1.0, 1.0, -2.0, 1.5)),
    call(T(2, 5, 3), 2, weight=T(2, 5, low=1), density=True),
    refused("bins must have 2 entries", T(3, 2), [2, 2, 2]),
    refused("range must hold 4 numbers", T(3, 2), [2, 2], range=(0.0, 1.0)),
    refused("2 or more dimensions", T(3), [2]),
)
op(
    "histogramdd",
    call(T(9, 2), [given([-2.0, 0.0, 1.0]), given([-1.0, 1.0])], density=True),
    differs={"memory": "PyTorch returns the given edges themselves, where its histogram copies"},
)
