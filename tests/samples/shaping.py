import torch

from tests.table import T, call, given, layer, op, refused

op(
    "reshape",
    call(T(2, 3), (-1,)),
    call(T(2, 3, 4), shape=(6, 2, -1)),
    call(T(1), ()),
    refused("no single size for -1", T(2, 3), (4, -1)),
    refused("does not hold", T(2, 3), (5,)),
)
op("Tensor.dim_order", call(T(2, 3, 2)))
op("Tensor.resize", call(T(2, 3), 3, 2), refused("does not hold", T(2, 3), 5))
op(
    "Tensor.reshape_as Tensor.view_as",
    call(T(2, 3), T(2, 1, 3)),
    refused("does not hold", T(2, 3), T(5)),
)
op("Tensor.expand_as", call(T(3), T(2, 3)), refused("cannot be expanded", T(2, 3), T(3)))
op("is_same_size", call(T(2, 3), T(2, 3)), call(T(2, 3), T(3)))
op(
    "flatten",
    call(T(2, 3, 2)),
    call(T(2, 3, 2, 2), 1, -2),
    call(T(2, 3), start_dim=1),
    refused("must not come after", T(2, 3), 1, 0),
)
op("ravel", call(T(2, 3)))
op(
    "unflatten",
    call(T(2, 6), 1, (2, 3)),
    call(T(4, 2), -2, (-1, 1, 2)),
    refused("must multiply to 6", T(2, 6), 1, (2, 2)),
)
op(
    "transpose swapaxes transpose_copy",
    call(T(2, 3), 0, -1),
    call(T(2, 3, 4), 2, 1),
    call(T(2, 3), 1, 1),
    refused("must be from -2 to 1", T(2, 3), 0, 2),
)
op("transpose", call(T(2, 3, 4), (2, 0, 1)), reference=torch.permute)
op("t t_copy", call(T(2, 3)), call(T(3)), refused("0, 1 or 2 dimensions", T(2, 2, 2)))
op("Tensor.T", call(T(2, 3)), call(T(2, 3, 4)))
op("Tensor.mT", call(T(2, 3, 4)), refused("matrices", T(3)))
op(
    "movedim",
    call(T(2, 3, 4), 0, -1),
    call(T(2, 3, 4, 1), (3, 0), (0, 1)),
    refused("equally long", T(2, 3), (0, 1), (0,)),
)
op(
    "broadcast_shapes",
    call((3, 1), (2,), 1),
    call(),
    refused("do not broadcast", (2,), (3,)),
    refused("negative", (-1,), (1,)),
)
op("broadcast_tensors", call(T(2, 1), T(3), T()), refused("do not broadcast", T(2), T(3)))
op(
    "cat",
    call([T(2, 3), T(1, 3)]),
    call((T(2, 1), T(2, 0), T(2, 3)), dim=-1),
    call([T(0), T(2, 3)], 1),
    call([T(2), T(3, dtype="int32"), T(1, dtype="float64")]),
    refused(r"tensor 1 has \(2, 2\)", [T(2, 3), T(2, 2)]),
    refused("0-d", [T(), T()]),
    refused("must not be empty", []),
    refused("list or tuple of tensors", T(2, 3)),
)
op(
    "stack",
    call([T(2, 3), T(2, 3)]),
    call((T(2), T(2, dtype="int64"), T(2)), -1),
    refused("shapes must be equal", [T(2), T(3)]),
    refused("must not be empty", []),
)
op(
    "split",
    call(T(5, 2), 2),
    call(T(2, 6), [1, 0, 5], -1),
    call(T(3), 7),
    call(T(0, 2), 0),
    refused("must add up to dimension 0's 5", T(5), [2, 2]),
    refused("must be positive", T(5), 0),
)
op(
    "split_with_sizes split_with_sizes_copy",
    call(T(5, 2), [2, 3]),
    refused("negative", T(5), [6, -1]),
)
op("split_copy", call(T(5, 2), 2))
op(
    "chunk",
    call(T(5, 2), 2),
    call(T(2, 4), 3, dim=1),
    call(T(2), 5),
    refused("chunks must be positive", T(2), 0),
)
op("unbind unbind_copy", call(T(3, 2)), call(T(2, 3), -1), refused("0-d", T()))


def _broadcast_like(x, like, broadcast_axes=None):
    if broadcast_axes is not None:
        x = x.reshape(like.sum(broadcast_axes, keepdim=True).shape)
    return x.expand(like.shape).clone(memory_format=torch.contiguous_format)


op(
    "broadcast_like",
    call(T(3, 1), T(2, 3, 2)),
    call(T(3, 1, 1), T(3, 2, 2), broadcast_axes=[1, 2]),
    call(given([1.0, 2.0]), T(2, 3), [1]),
    refused(r"x must hold shape \(2, 1\)", T(3), T(2, 3), [1]),
    reference=_broadcast_like,
)
layer("Flatten", call().on(T(2, 3, 2)), call(0, 1).on(T(2, 3, 2)))
layer("Unflatten", call(1, (2, 3)).on(T(2, 6)), call(-1, [-1, 2]).on(T(4)))
