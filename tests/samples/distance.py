from math import inf

from tests.table import T, call, given, layer, op, refused

X = T(3, 4)

op(
    "F.normalize",
    call(X),
    call(T(2, 3, 2), 1.0, (0, 2)),
    call(T(4), inf, 0, 3.0),
    call(given([[0.0, 0.0]], "float32", grad=False)),
    refused("dim must be from -1 to 0", T(3)),
)
CLAMPED = {"symmetry": "the gradient ignores the clamp to eps"}
op(
    "cosine_similarity",
    call(X, X),
    call(T(2, 1, 3), T(4, 3), -1),
    call(X, T(1, 4), 0, 2.5),
    refused("eps must not be negative", X, X, eps=-1.0),
    differs=CLAMPED,
)
op("pairwise_distance", call(X, X), call(T(2, 1, 3), T(3), 1.0, 0.5, True), call(X, X, -inf))
op("dist", call(X, X), call(X, T(4), 3.0), call(X, X, 0))
op(
    "cdist",
    call(X, T(2, 4)),
    *(call(T(2, 1, 3, 2), T(2, 2, 2), p) for p in (0.0, 0.5, 1.0, 3.0)),
    call(X, T(2, 4), compute_mode="use_mm_for_euclid_dist"),
    call(T(26, 2), T(1, 2)),
    refused("rows must be equally long, got 4 and 3", X, T(2, 3)),
    refused("p must not be negative", X, X, -1.0),
    refused("compute_mode must be", X, X, compute_mode="fast"),
)
op("cdist", call(X, T(2, 4), inf), differs={"non-finite": "PyTorch's maximum passes over NaN"})
op(
    "pdist",
    call(X),
    *(call(T(4, 2), p) for p in (1.0, 1.5, inf)),
    call(T(1, 2)),
    refused("input must have 2 dimensions", T(3)),
)

layer("CosineSimilarity", call().on(X, X), call(0, 2.5).on(X, X), differs=CLAMPED)
layer("PairwiseDistance", call().on(X, X), call(1.0, 0.5, True).on(X, X))
