from tests.table import T, call, layer, op, refused

SPARE = {"refusals": "in 3-d alone, PyTorch wants one more position than the windows need"}

op(
    "F.adaptive_avg_pool1d F.adaptive_max_pool1d F.adaptive_max_pool1d_with_indices"
    " adaptive_max_pool1d",
    call(T(2, 3, 7), 3),
    call(T(3, 6), [2]),
    call(T(1, 2, 3), 5),
    refused("must not be negative", T(1, 2, 3), -1),
)
op(
    "F.adaptive_avg_pool2d F.adaptive_max_pool2d F.adaptive_max_pool2d_with_indices",
    call(T(2, 3, 7, 5), (3, 4)),
    call(T(2, 4, 6), (None, 2)),
    call(T(2, 3, 4, 5), 1),
    refused("empty (in a spatial dimension|only in its batch)", T(1, 2, 0, 3), 2),
    differs={"empty-last": "PyTorch averages no pixels to NaN, if the output size is 1"},
)
op(
    "F.adaptive_avg_pool3d F.adaptive_max_pool3d F.adaptive_max_pool3d_with_indices",
    call(T(2, 2, 5, 3, 4), (2, 4, 3)),
    call(T(2, 4, 2, 4), 2),
    refused("input must have 4 or 5 dimensions", T(3, 3, 3), 2),
    differs={"refusals": "PyTorch averages images of no channels, but not volumes"},
)
op(
    "F.fractional_max_pool2d F.fractional_max_pool2d_with_indices",
    call(T(2, 3, 7, 9), 2, (4, 5), _random_samples=T(2, 3, 2, low=0, high=1, grad=False)),
    call(T(2, 8, 6), (3, 2), None, (0.5, 0.7), True, T(1, 2, 2, low=0, high=1, grad=False)),
    call(T(3, 7, 9), 2, (4, 5), _random_samples=T(2, 3, 2, low=0, high=1, grad=False)),
    refused("no room", T(1, 1, 4, 4), 2, 4),
    refused("exactly one of", T(1, 1, 4, 4), 2),
)
op(
    "F.fractional_max_pool3d F.fractional_max_pool3d_with_indices",
    call(T(1, 2, 6, 5, 7), 2, (3, 1, 4), None, True, T(1, 2, 3, low=0, high=1, grad=False)),
    differs=SPARE,
)

layer("AdaptiveAvgPool1d AdaptiveMaxPool1d", call(3).on(T(2, 3, 7)))
layer(
    "AdaptiveAvgPool2d AdaptiveMaxPool2d",
    call((2, None)).on(T(2, 3, 5, 4)),
    refused("output_size must not be negative", (2, -1)).on(T(1, 3, 3)),
)
layer("AdaptiveAvgPool3d", call(2).on(T(2, 3, 5, 4)))
layer("AdaptiveMaxPool3d", call(2, return_indices=True).on(T(2, 3, 5, 4)))
layer(
    "FractionalMaxPool2d",
    call(2, output_ratio=0.5).on(T(2, 3, 6, 7)),
    refused("output_ratio must be", 2, output_ratio=1.5),
    random=True,
)
layer(
    "FractionalMaxPool3d",
    call(2, 2, _random_samples=T(1, 2, 3, low=0, high=1, grad=False)).on(T(1, 2, 5, 4, 6)),
    differs=SPARE,
)
