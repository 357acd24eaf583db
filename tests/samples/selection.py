from math import inf, nan

from tests.table import T, call, given, mask, op, refused

TIES = given([1.0, 0.0, 2.0]), given([1.0, 1.0, 0.0])

op(
    "where",
    call(mask(3, 4), T(3, 1), T(4)),
    call(mask(3), T(3), 2),
    call(mask(3), 1.5, T(3)),
    call(mask(3), 1, 0),
    refused("must be rillflow.bool", T(3), T(3), T(3)),
    refused("other 300 does not fit", mask(3), T(3, dtype="uint8"), 300),
)
op("where", call(mask(3, 4)), reads_values=True)
op("Tensor.where", call(T(3, 4), mask(4), T(3, 1)), call(T(3), mask(3), 0))
op(
    "masked_fill",
    call(T(3, 4), mask(4), 1.5),
    call(T(4), mask(3, 4), T()),
    call(T(3), mask(3), -inf),
    refused("mask must be rillflow.bool", T(3), T(3, dtype="uint8"), 0),
    refused("value must have 0 dimensions", T(3), mask(3), T(1)),
    refused("does not fit", T(3, dtype="float16"), mask(3), -1e9),
)
op(
    "maximum minimum fmax fmin",
    call(T(3, 4), T(4)),
    call(*TIES),
    call(
        given([nan, 1.0, nan], "float32", grad=False), given([1.0, nan, nan], "float32", grad=False)
    ),
    refused("other must be a tensor", T(3), 0),
    differs={"forward mode": "at a tie of fmax, PyTorch's two modes disagree"},
)
op(
    "heaviside",
    call(given([-1.0, 0.0, 2.0], grad=False), T(2, 3, grad=False)),
    refused("one dtype", T(3), T(3, dtype="float64")),
)
op(
    "clamp",
    call(T(3, 4), -1, 1),
    call(TIES[0], 0.0, 2.0),
    call(T(3), min=0.5),
    call(T(3), max=1),
    call(T(3), 1, 0),
    call(T(3, 4), T(4), T(3, 1)),
    refused("min or max must be given", T(3)),
    refused("max 300 does not fit", T(3, dtype="uint8"), max=300),
)
op("clamp_min clamp_max", call(T(3, 4), 0.5), call(T(3, 4), T(4)), call(*TIES))
