"""Names and arguments that only OneFlow has."""

import torch

import rillflow as flow
from tests.table import T, call, layer, op, refused, tested_apart


def product(function):
    def reference(a, b, transpose_a=False, transpose_b=False, alpha=1):
        result = function(a.mT if transpose_a else a, b.mT if transpose_b else b)
        return result * alpha

    return reference


class FusedMLP(torch.nn.Module):
    def __init__(self, first, hidden, last, skip_final_activation=False):
        super().__init__()
        self.widths, self.skips = [first, *hidden, last], skip_final_activation
        for i, width in enumerate(self.widths[1:]):
            setattr(self, f"weight_{i}", torch.nn.Parameter(torch.empty(width, self.widths[i])))
            setattr(self, f"bias_{i}", torch.nn.Parameter(torch.empty(width)))

    def forward(self, x):
        for i in range(len(self.widths) - 1):
            weight, bias = getattr(self, f"weight_{i}"), getattr(self, f"bias_{i}")
            x = torch.nn.functional.linear(x.relu() if i else x, weight, bias)
        return x if self.skips else x.relu()


def channels_last(name):
    def reference(x, *args, data_format):
        if data_format != "channels_last" or x.ndim != 4:
            raise RuntimeError("not a batch of images with their channels last")
        return (
            getattr(torch.nn.functional, name)(x.movedim(-1, 1), *args).movedim(1, -1).contiguous()
        )

    return reference


for name in "matmul", "bmm":
    op(
        name,
        call(T(2, 4, 3), T(2, 2, 4), True, True, 2),
        call(T(2, 3, 4), T(2, 2, 4), transpose_b=True),
        refused("cannot be multiplied", T(2, 3, 4), T(2, 4, 2), transpose_a=True),
        reference=product(getattr(torch, name)),
    )
for name in "avg_pool2d", "adaptive_max_pool2d":
    op(
        f"F.{name}",
        call(T(2, 4, 6, 3), 2, data_format="channels_last"),
        refused("data_format must be", T(2, 4, 6, 3), 2, data_format="NHWC"),
        reference=channels_last(name),
    )
op(
    "F.interpolate_like",
    call(T(1, 2, 3, 4), T(1, 1, 5, 6, dtype="float32", grad=False), "bilinear"),
    reference=lambda x, like, mode: torch.nn.functional.interpolate(x, like.shape[2:], mode=mode),
    differs={"0-d": "the reference finds the empty size wrong before the input"},
)
op(
    "argmax",
    call(T(3, 4), 1, dtype=flow.int32),
    reference=lambda x, dim, dtype: x.argmax(dim).to(dtype),
)
layer(
    "FusedMLP",
    call(3, [4, 2], 2).on(T(2, 3)),
    call(3, [], 2, skip_final_activation=True).on(T(2, 3)),
    reference=FusedMLP,
)
tested_apart(
    "F.depend Tensor.contiguous_ Tensor.is_view Tensor.to_consistent Tensor.kaiming_normal_"
    " Tensor.kaiming_uniform_ Tensor.orthogonal_ Tensor.trunc_normal_ Tensor.xavier_normal_"
    " Tensor.xavier_uniform_",
    "oneflow_forms/test_names.py",
)
