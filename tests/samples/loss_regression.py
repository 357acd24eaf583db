from tests.table import COMPLEX, INTEGER, T, call, given, layer, op, refused

X, POSITIVE = T(3, 4), T(3, 4, low=0.2, high=3)

for name in ("F.mse_loss", "F.l1_loss"):
    op(
        name,
        call(X, X),
        call(X, T(4), reduction="none"),
        call(X, X, size_average=False),
        call(X, X, reduce=False, reduction="sum"),
        call(X, X, weight=POSITIVE),
        refused("reduction must be", X, X, reduction="batchmean"),
        refused("weight must have the input's shape", X, X, weight=T(4)),
        refused("broadcast", X, T(3)),
        lacks=INTEGER + COMPLEX if name == "F.mse_loss" else (),
    )
op(
    "F.smooth_l1_loss",
    call(X, X),
    call(X, X, reduction="none", beta=0.5),
    call(X, X, False, beta=0.0),
    refused("beta must not be negative", X, X, beta=-1.0),
    lacks=INTEGER + COMPLEX,
)
op(
    "F.huber_loss",
    call(X, X),
    call(X, X, "none", 0.5),
    call(X, X, "sum", weight=POSITIVE),
    refused("delta must be positive", X, X, delta=0.0),
)
op(
    "F.kl_div",
    call(X, POSITIVE),
    call(X, T(4), reduction="batchmean", log_target=True),
    call(T(3), given([0.0, 0.25, 0.75], grad=False), reduction="none"),
    refused("reduction must be", X, X, reduction="max"),
)
op(
    "F.poisson_nll_loss",
    call(X, POSITIVE),
    call(POSITIVE, POSITIVE, False, True, eps=0.1, reduction="none"),
    call(T(3), given([0.0, 1.0, 4.0], grad=False), full=True, reduction="sum"),
)
CLAMPED = {"symmetry": "the gradient ignores the clamp to eps"}
op(
    "F.gaussian_nll_loss",
    call(X, X, POSITIVE),
    call(X, X, T(3, low=0.1), True, 1.0, "none"),
    call(X, X, T(3, 1, low=0.1), reduction="sum"),
    call(X, X, 0.5),
    refused("var must not be negative", X, X, T(3, 4, high=-1)),
    refused("var must have the input's shape", X, X, T(4, low=1)),
    lacks=INTEGER,
    differs=CLAMPED,
)

layer("MSELoss L1Loss", call().on(X, X), call(size_average=False).on(X, X))
layer("SmoothL1Loss", call().on(X, X), call(reduction="none", beta=2.0).on(X, X))
layer(
    "HuberLoss",
    call().on(X, X),
    call("sum", 2.0).on(X, X),
    refused("delta must be a real number", delta=1j).on(X, X),
)
layer("KLDivLoss", call().on(X, POSITIVE), call(reduction="batchmean", log_target=True).on(X, X))
layer("PoissonNLLLoss", call().on(X, POSITIVE), call(False, True, eps=0.1).on(POSITIVE, POSITIVE))
layer(
    "GaussianNLLLoss",
    call().on(X, X, POSITIVE),
    call(full=True, eps=1.0).on(X, X, POSITIVE),
    differs=CLAMPED,
)
