import math

from tests.table import T, call, given, layer, op, refused

op(
    "matmul",
    call(T(3, 4), T(4, 2)),
    call(T(3), T(3)),
    call(T(2, 2, 3), T(3)),
    call(T(3), T(2, 3, 4)),
    call(T(2, 3, 4), T(4, 2)),
    call(T(2, 1, 2, 3), T(3, 3, 2)),
    call(T(2, 0, dtype="float32"), T(0, 3, dtype="float32")),
    refused("cannot be multiplied", T(2, 3), T(2, 3)),
    refused("do not broadcast", T(2, 2, 3), T(3, 3, 2)),
    refused("one dtype", T(2, 3), T(3, 2, dtype="float64")),
    refused("1 or more dimensions", T(), T(3)),
)
op("mm", call(T(3, 4), T(4, 2)), refused("mat2 must have 2 dimensions", T(3, 4), T(4)))
op("bmm", call(T(2, 3, 4), T(2, 4, 2)), refused("batch sizes", T(2, 3, 4), T(1, 4, 2)))
op("mv", call(T(3, 4), T(4)), refused("vec must have 1", T(3, 4), T(4, 1)))
op("dot vdot", call(T(4), T(4)), refused("cannot be multiplied", T(4), T(1)))
op("outer", call(T(3), T(4)), call(T(3, dtype="int64"), T(2)), refused("vec2", T(3), T(2, 2)))

NOT_BROADCAST = dict.fromkeys(["empty-first", "empty-last"], "PyTorch keeps the shape of the input")

for name, shape, *factors in [
    ("addmm", (3, 2), T(3, 4), T(4, 2)),
    ("addmv", (3,), T(3, 4), T(4)),
    ("addr", (3, 2), T(3), T(2)),
    ("addbmm", (3, 2), T(2, 3, 4), T(2, 4, 2)),
    ("baddbmm", (2, 3, 2), T(2, 3, 4), T(2, 4, 2)),
]:
    op(
        name,
        call(T(*shape), *factors),
        call(T(shape[-1]), *factors, beta=2, alpha=3),
        call(T(shape[-1]), *factors),
        call(T(), *factors, beta=0.5, alpha=2.5),
        call(
            given([math.nan], "float32", grad=False),
            *(x.but(dtype="float32") for x in factors),
            beta=0,
        ),
        refused("must broadcast to the product's shape", T(2, *shape), *factors),
        differs=NOT_BROADCAST if name == "addmv" else {},
    )

op(
    "F.linear",
    call(T(2, 3), T(4, 3), T(4)),
    call(T(2, 2, 3), T(4, 3)),
    call(T(2, 2, 3), T(4, 3), T(4)),
    call(T(3), T(4, 3), T(4)),
    call(T(3), T(4, 3), T(1)),
    call(T(2, 3), T(3)),
    refused("bias must broadcast", T(2, 3), T(4, 3), T(3)),
    refused("the weight's 3 features", T(2, 4), T(4, 3)),
    refused("one dtype", T(2, 3, dtype="float64"), T(4, 3)),
    trips_on="the number of sizes provided (2)",  # It flattens the batch, but not such a bias.
)
layer("Linear", call(3, 4).on(T(2, 3)), call(3, 2, bias=False).on(T(2, 2, 3)))
layer("Identity", call(7, unused=True).on(T(2, 3)))
