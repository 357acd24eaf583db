import torch

from tests.table import T, call, given, layer, op, refused

WIDE = T(3, 8, low=-30, high=30)
KINKS = given([-6.0, -3.0, -1.0, -0.5, 0.0, 0.5, 1.0, 3.0, 6.0])
FLOATS_ONLY = refused("input must be floating-point", T(3, dtype="int64"))

op("sigmoid F.tanhshrink", call(T(3, 4)), call(WIDE))
op("F.softsign", call(T(3, 4)), call(KINKS))
op("F.logsigmoid", call(T(3, 4)), call(WIDE), call(given([-800.0, 0.0, 800.0])), FLOATS_ONLY)
op(
    "F.silu F.mish",
    call(T(3, 4)),
    call(WIDE),
    call(T(3, grad=False), inplace=True),
    FLOATS_ONLY,
    differs={"forward mode": "PyTorch conjugates the slope of a complex silu"},
)
op(
    "F.relu F.relu6",
    call(T(3, 4, low=-8, high=8)),
    call(KINKS),
    call(T(3, grad=False), inplace=True),
    refused("input must be integer or floating-point", T(3, dtype="bool")),
)
op(
    "F.hardsigmoid F.hardswish",
    call(T(3, 4, low=-5, high=5)),
    call(T(3, grad=False), inplace=True),
    FLOATS_ONLY,
)
op("F.selu", call(T(3, 4)), call(WIDE), call(T(3, grad=False), inplace=True), FLOATS_ONLY)
op("F.elu", call(T(3, 4)), call(given([-900.0, 900.0]), 0.5), call(T(3), alpha=-2), FLOATS_ONLY)
op("F.celu", call(T(3, 4)), call(WIDE, 0.5), refused("alpha must not be 0", T(3), 0), FLOATS_ONLY)
op("F.leaky_relu", call(T(3, 4)), call(KINKS, 0.2), call(T(3), negative_slope=2), FLOATS_ONLY)
op(
    "F.prelu",
    call(T(2, 3, 4), T(3)),
    call(T(5), T(1)),
    call(T(2, 3), T()),
    refused("each of the input's 3 channels; got 2", T(2, 3), T(2)),
    refused("one dtype", T(2, 3), T(3, dtype="float64")),
)
op(
    "F.prelu",
    call(KINKS, T(1)),
    differs={"derivatives": "at 0, PyTorch's second takes the other side than its first"},
)
op(
    "F.rrelu",
    call(T(3, 4)),
    call(T(3, 4), 0.25, 0.25, training=True),
    refused("in order", T(3), 0.5, 0.1),
)
op("F.threshold", call(T(3, 4), 1, 3), call(KINKS, 0.5, -2.5))
op(
    "F.hardtanh",
    call(T(3, 4)),
    call(KINKS, -0.5, 3.0),
    call(T(5, high=5), 0, 3),
    refused("must not exceed", T(3), 1.0, 0.0),
)
op("F.hardshrink", call(T(3, 4)), call(KINKS, 1.0), FLOATS_ONLY)
op("F.softshrink", call(T(3, 4)), call(KINKS, 1.0), refused("not be negative", T(3), -1.0))
op("F.softplus", call(T(3, 4)), call(WIDE), call(T(8), beta=2.0, threshold=1.0), FLOATS_ONLY)
op(
    "F.gelu",
    call(T(3, 4)),
    call(T(3, 4), approximate="tanh"),
    call(WIDE),
    call(WIDE, approximate="tanh"),
    refused("approximate must be 'none' or 'tanh'", T(3), approximate="erf"),
    FLOATS_ONLY,
)
op("F.glu", call(T(3, 4)), call(T(2, 3), 0), refused("even size, got 3", T(2, 3)))


def floating(function):
    """PyTorch's expression for one of OneFlow's activations, which take only floats."""

    def checked(x):
        torch.nn.functional.gelu(x)
        return function(x)

    return checked


quick_gelu = floating(lambda x: x * (1.702 * x).sigmoid())
square_relu = floating(lambda x: x.relu().square())
op("quick_gelu", call(T(3, 4)), call(WIDE), reference=quick_gelu)
op("square_relu", call(T(3, 4)), call(KINKS), reference=square_relu)


def as_layer(function):
    def build():
        module = torch.nn.Identity()
        module.forward = function
        return module

    return build


X = T(3, 4, low=-4, high=7)
layer("QuickGELU", call().on(X), reference=as_layer(quick_gelu))
layer("SquareReLU", call().on(X), reference=as_layer(square_relu))
layer("Sigmoid Tanh LogSigmoid Softsign Tanhshrink", call().on(X))
layer(
    "ReLU ReLU6 SELU SiLU Mish Hardsigmoid Hardswish",
    call().on(X),
    call(inplace=True).on(X.but(grad=False)),
)
layer("ELU CELU LeakyReLU", call().on(X), call(0.5, inplace=True).on(X.but(grad=False)))
layer("Hardshrink Softshrink", call().on(X), call(1.5).on(X))
layer("Hardtanh", call().on(X), call(-2.0, 3.0).on(X), call(min_value=-2.0, max_value=3.0).on(X))
layer("Threshold", call(1.0, 4.0).on(X))
layer("Softplus", call().on(X), call(2.0, 3.0).on(X))
layer("GELU", call().on(X), call("tanh").on(X))
layer("GLU", call().on(X), call(0).on(T(2, 3)))
layer("PReLU", call().on(X), call(4, 0.1).on(X))
layer("RReLU", call().on(X).eval(), call(0.25, 0.25).on(X))
