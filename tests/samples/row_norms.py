import torch

from tests.table import T, call, layer, op, refused

op(
    "F.layer_norm",
    call(T(3, 5), (5,), T(5), T(5)),
    call(T(2, 2, 3, 4), [3, 4], T(3, 4), eps=0.1),
    call(T(9), (9,), bias=T(9)),
    call(T(2, 3), (2, 3)),
    refused(r"normalized_shape must be the last .* \(3, 5\), got \(3,\)", T(3, 5), (3,)),
    refused("normalized_shape must be the last one or more", T(3, 5), ()),
    refused(r"weight must have shape \(5,\)", T(3, 5), (5,), T(1, 5)),
    refused("bias must have the input's dtype", T(3, 5), (5,), None, T(5, dtype="float64")),
    refused("floating-point", T(3, 5, dtype="int64"), (5,)),
)
op(
    "F.rms_norm",
    call(T(3, 5), (5,), T(5)),
    call(T(2, 2, 3, 4), [3, 4], T(3, 4), eps=0.1),
    call(T(9, low=-1e-3, high=1e-3), (9,)),
    refused("normalized_shape must be the last", T(3, 5), (3,)),
    refused(r"weight must have shape \(5,\)", T(3, 5), (5,), T(4)),
    refused("floating-point", T(3, 5, dtype="int64"), (5,)),
)
op(
    "F.group_norm",
    call(T(2, 6, 5), 3, T(6), T(6)),
    call(T(2, 4, 3, 2), 1, eps=0.1),
    call(T(3, 8), 2, T(8)),
    call(T(1, 2, 2, 2, 2), 2, T(2), None),
    refused("num_groups must divide the input's 6 channels, got 4", T(2, 6, 5), 4),
    refused("num_groups must be positive", T(2, 6, 5), -2),
    refused("more than one value", T(1, 2), 2),
    refused("2 or more dimensions", T(6), 2),
    refused(r"weight must have shape \(6,\)", T(2, 6, 5), 3, T(3)),
)
op(
    "native_layer_norm",
    call(T(3, 5), (5,), T(5), T(5), 1e-5),
    call(T(2, 2, 3, 4), [3, 4], None, None, 0.1),
    refused("normalized_shape must be the last", T(3, 5), (3,), None, None, 0.1),
)
op(
    "native_group_norm",
    call(T(2, 6, 5), T(6), T(6), 2, 6, 5, 3, 1e-5),
    call(T(2, 4, 3, 2), None, None, 2, 4, 6, 1, 0.1),
    call(T(1, 2), None, None, 1, 2, 1, 2, 0.1),
    refused("must hold the input's 12 elements", T(2, 2, 3), None, None, 2, 2, 2, 1, 0.1),
    differs={"strided": "PyTorch takes only a contiguous input"},
)

layer(
    "LayerNorm",
    call(5).on(T(3, 5)),
    call((3, 4), 0.1, bias=False).on(T(2, 3, 4)),
    call([4], elementwise_affine=False).on(T(2, 3, 4)),
    refused("must not be negative", -1).on(T(3, 5)),
)
layer("RMSNorm", call(5).on(T(3, 5)), call((3, 4), 0.1, False).on(T(2, 3, 4)))
layer(
    "RMSLayerNorm",
    call(5).on(T(2, 3, 5)),
    call(5, 0.1).on(T(5)),
    reference=lambda hidden_size, eps=1e-6: torch.nn.RMSNorm(hidden_size, eps),
)
layer(
    "GroupNorm",
    call(3, 6).on(T(2, 6, 5)),
    call(2, 4, 0.1, bias=False).on(T(2, 4, 3, 2)),
    call(1, 4, affine=False).on(T(2, 4)),
    refused("num_groups must divide num_channels, 6, got 4", 4, 6).on(T(2, 6)),
)
