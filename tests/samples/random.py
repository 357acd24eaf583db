import rillflow as flow
from tests.table import T, call, op, refused
from tests.table.rows import tested_apart

op(
    "rand randn",
    call(2, 3),
    call((2, 0), dtype=flow.float64),
    call(size=(3,), dtype=flow.complex64),
    call((), dtype=flow.bfloat16, requires_grad=True),
    refused("floating-point", 2, dtype=flow.int64),
    refused("negative", -2),
    random=True,
)
op(
    "rand_like randn_like",
    call(T(2, 3)),
    call(T(1, 3, 2, 2), dtype=flow.float16, memory_format=flow.channels_last),
    random=True,
)
op(
    "randint",
    call(5, (2, 3)),
    call(-3, 3, (4,), dtype=flow.int8),
    call(high=2, size=(), dtype=flow.bool),
    call(-(2**61), 2**61 + 5, size=(2,)),
    refused("less than high", 3, 3, (2,)),
    refused("does not fit", 300, (2,), dtype=flow.uint8),
    random=True,
)
op("randint_like", call(T(2, 3), 2), call(T(2), 1, 4, dtype=flow.int32), random=True)
op(
    "randperm",
    call(5),
    call(0, dtype=flow.float32),
    refused("negative", -1),
    refused("cannot tell 3000 integers apart", 3000, dtype=flow.float16),
    random=True,
)
tested_apart(
    "manual_seed seed initial_seed get_rng_state set_rng_state", "ops/random/test_random.py"
)
