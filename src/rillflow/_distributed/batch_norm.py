"""Batch norm of local tensors, with the statistics of several ranks' batches, of any sizes."""

from __future__ import annotations

from rillflow._core.annotations import Tensor
from rillflow._core.dispatch.errors import reporting
from rillflow._core.modes import no_grad
from rillflow._distributed.reshard import all_reduce_p
from rillflow._ops.nn.normalization import all_but_channels, check_vectors, per_channel
from rillflow._ops.shape.shaping import stack


@reporting(name="SyncBatchNorm")
def batch_norm_over(
    ranks: tuple[int, ...],
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    """Each rank sums around its own mean, so that a large mean costs no precision."""
    check_vectors(input, running_mean, running_var, weight, bias)
    x, dims = input._upcast(), all_but_channels(input.ndim)
    own_count = x.numel() // (x.shape[1] or 1)
    centre = x.detach().sum(dims) / max(own_count, 1)
    centred, shift = x - per_channel(centre, x), centre.double()
    linear, square = centred.sum(dims).double(), centred.square().sum(dims).double()
    terms = shift.new_full(shift.shape, own_count), linear + own_count * shift
    sums = stack([*terms, square + shift * (linear + terms[1])])
    count, total, squares = all_reduce_p(sums, ranks=ranks, order=(0, 1))
    mean = total / count
    variance = (squares / count - mean * mean).clamp_min(0)
    if running_mean is not None and running_var is not None:
        with no_grad():
            unbiased = variance * count / (count - 1).clamp_min(1)
            running_mean.data.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.data.lerp_(unbiased.to(running_var.dtype), momentum)
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    offset = (shift - mean) * scale + (0 if bias is None else bias)
    scale, offset = (per_channel(vector.to(x.dtype), x) for vector in (scale, offset))
    return offset.addcmul(centred, scale).to(input.dtype)
