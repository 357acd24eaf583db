import torch

from tests.table import T, call, layer, op, refused


def statistics(channels):
    return T(channels, grad=False), T(channels, low=0.5, grad=False)


op(
    "F.batch_norm",
    call(T(4, 3, 5), *statistics(3), T(3), T(3), training=True, momentum=0.3),
    call(T(2, 3, 4, 2), *statistics(3), T(3), T(3), eps=0.1),
    call(T(5, 3), None, None, training=True),
    call(T(5, 3), *statistics(3), bias=T(3)),
    call(T(0), *statistics(0), training=True),
    refused("more than one value", T(1, 3), None, None, training=True),
    refused(r"weight must have shape \(3,\)", T(4, 3), *statistics(3), T(2)),
    refused("needed when not training", T(4, 3), None, None),
)
op(
    "F.instance_norm",
    call(T(2, 3, 5), *statistics(3), T(3), T(3), momentum=0.3),
    call(T(2, 3, 4, 2), eps=0.1),
    call(T(2, 3, 5), *statistics(3), use_input_stats=False),
    refused("more than one position", T(2, 3, 1)),
)
op(
    "batch_norm instance_norm",
    call(T(2, 3, 5), T(3), T(3), *statistics(3), True, 0.3, 0.1, False),
    call(T(2, 3, 5), None, T(3), *statistics(3), False, 0.3, 0.1, True),
)


def fused(plain):
    class Fused(plain):
        def forward(self, x, addend=0):
            return (super().forward(x) + addend).relu()

    return Fused


for rank in (1, 2, 3):
    x = T(2, 3, *(4, 2, 2)[:rank])
    layer(
        f"BatchNorm{rank}d InstanceNorm{rank}d",
        call(3).on(x),
        call(3, 0.1, 0.3, affine=True, track_running_stats=True).on(x),
        call(3, track_running_stats=True).eval().on(x),
        call(3, affine=False, track_running_stats=False).eval().on(x),
        refused("must have .* dimensions", 3).on(T(3)),
    )
    layer(f"BatchNorm{rank}d", call(3, momentum=None).on(x), reads_values=True)
    layer(f"InstanceNorm{rank}d", call(3).on(T(*x.shape[1:])))
    reference = fused(getattr(torch.nn, f"BatchNorm{rank}d"))
    layer(f"FusedBatchNorm{rank}d", call(3).on(x), call(3).on(x, x), reference=reference)
layer("SyncBatchNorm", call(3).on(T(2, 3, 4)), call(3).eval().on(T(2, 3)))
op(
    "native_batch_norm",
    call(T(4, 3, 5), T(3), T(3), *statistics(3), True, 0.3, 0.1),
    call(T(2, 3), None, T(3), *statistics(3), False, 0.3, 0.1),
    call(T(1, 3), None, None, None, None, True, 0.3, 0.1),
    refused("size must be positive", T(0, 3), None, None, None, None, True, 0.3, 0.1),
)
