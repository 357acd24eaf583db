"""Mixed precision: the dtype that each operator's tensors take while autocast is on.

It applies once, at the outermost operator, so what a composite is made of never shows. Each type of
device has its own precision and policies, which convert only its own tensors.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias, TypeVar

from rillflow._core.dispatch import overrides
from rillflow._core.dtype import DType, float32, float64
from rillflow._core.modes import modes
from rillflow._core.tensor import Tensor

F = TypeVar("F", bound=Callable[..., Any])


class Precisions(NamedTuple):
    """The low precision on each type of device, or None where autocast is off."""

    cpu: DType | None = None
    cuda: DType | None = None


def precision(device_type: str) -> DType | None:
    """This thread's, on a type of device."""
    return getattr(modes.autocast, device_type, None)


def with_precision(device_type: str, low: DType | None) -> Precisions | None:
    """This thread's `modes.autocast`, with one type of device changed."""
    changed = Precisions(*(low if x == device_type else precision(x) for x in Precisions._fields))
    return changed if any(changed) else None


class _Call(NamedTuple):
    device_type: str
    low: DType
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


Policy: TypeAlias = Callable[[_Call], DType | None]
"""The dtype to convert a call's tensors to, if any."""


def _is_eligible(value: Any, device_type: str) -> bool:
    if not isinstance(value, Tensor):
        return False
    dtype = value.dtype
    return dtype.is_floating_point and dtype is not float64 and value.device.type == device_type


def _dtypes(value: Any, device_type: str) -> Iterator[DType]:
    if _is_eligible(value, device_type):
        yield value.dtype
    for item in value if type(value) in (list, tuple) else ():
        yield from _dtypes(item, device_type)


def converted(value: Any, dtype: DType, device_type: str) -> Any:
    """A value with its floating-point tensors on a type of device, but for float64, in `dtype`."""
    if type(value) in (list, tuple):
        return type(value)(converted(item, dtype, device_type) for item in value)
    if type(value) is dict:
        return {key: converted(item, dtype, device_type) for key, item in value.items()}
    return value.to(dtype) if _is_eligible(value, device_type) else value


def _low(call: _Call) -> DType:
    return call.low


def _full(call: _Call) -> DType:
    return float32


def _widest(call: _Call) -> DType | None:
    dtypes = set(_dtypes([call.args, list(call.kwargs.values())], call.device_type))
    return float32 if len(dtypes) > 1 else None


def _by_padding_mode(call: _Call) -> DType | None:
    mode = call.args[2] if len(call.args) > 2 else call.kwargs.get("mode")
    return float32 if mode in ("reflect", "replicate") else None


def _unless_given(call: _Call) -> DType | None:
    """For an operator that takes a `dtype`."""
    return None if DType in map(type, (*call.args, *call.kwargs.values())) else float32


def _by_interpolation_mode(call: _Call) -> DType | None:
    names = [x for x in (*call.args, *call.kwargs.values()) if type(x) is str]
    return None if "area" in names else float32


_ON_CPU: dict[Policy, str] = {
    _low: """
        addbmm addmm baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d
        conv_transpose2d conv_transpose3d einsum inner linear matmul mm multi_dot
        multi_head_attention_forward prelu scaled_dot_product_attention tensordot vecdot
    """,
    _full: """
        adaptive_avg_pool3d adaptive_max_pool3d adaptive_max_pool3d_with_indices avg_pool3d
        fractional_max_pool2d fractional_max_pool2d_with_indices fractional_max_pool3d
        fractional_max_pool3d_with_indices grid_sample grid_sampler grid_sampler_2d grid_sampler_3d
        lp_pool3d max_pool3d max_unpool1d max_unpool2d max_unpool3d

        binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy
        ctc_loss hinge_embedding_loss huber_loss kl_div l1_loss linear_cross_entropy
        margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss nll_loss
        poisson_nll_loss smooth_l1_loss soft_margin_loss triplet_margin_loss

        cholesky cholesky_ex cholesky_inverse cholesky_solve cond eig eigh eigvals eigvalsh geqrf
        householder_product inv inv_ex inverse lstsq lu lu_solve matrix_rank ormqr pca_lowrank
        pinverse qr solve svd svd_lowrank svdvals tensorinv tensorsolve triangular_solve

        fft fft2 fftn hfft ifft ifft2 ifftn ihfft irfft irfft2 irfftn rfft rfft2 rfftn stft

        cdist fake_quantize_per_tensor_affine nanquantile polar prod quantile trace view_as_complex
        view_as_complex_copy
    """,
    _widest: "cat index_copy stack",
    _by_padding_mode: "pad",
}
_ON_CUDA: dict[Policy, str] = {
    _low: """
        addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc
        conv_transpose1d conv_transpose2d conv_transpose3d convolution einsum linear matmul mm
        multi_dot multi_head_attention_forward mv prelu scaled_dot_product_attention vecdot
    """,
    _full: """
        acos asin cosh erfinv exp expm1 log log10 log1p log2 pow reciprocal rsqrt sinh softplus
        square tan

        cdist cosine_similarity cumulative_trapezoid dist group_norm gumbel_softmax layer_norm
        local_response_norm logsumexp lp_pool1d lp_pool2d lp_pool3d native_layer_norm normalize
        pairwise_distance pdist renorm rms_norm sum_to_size trapezoid upsample_bilinear
        upsample_nearest

        binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy
        gaussian_nll_loss hinge_embedding_loss huber_loss kl_div l1_loss margin_ranking_loss
        mse_loss multi_margin_loss multilabel_margin_loss multilabel_soft_margin_loss nll_loss
        poisson_nll_loss smooth_l1_loss soft_margin_loss triplet_margin_loss
        triplet_margin_with_distance_loss linear_cross_entropy
    """,
    _unless_given: """
        cumprod cumsum log_softmax matrix_norm norm prod softmax softmin sum vector_norm
    """,
    _widest: """
        addcdiv addcmul atan2 bilinear cross dot grid_sample grid_sampler index_put scatter_add
        tensordot vdot
    """,
    _by_interpolation_mode: "interpolate upsample",
}
POLICIES = {
    device_type: {name: policy for policy, names in table.items() for name in names.split()}
    for device_type, table in zip(Precisions._fields, (_ON_CPU, _ON_CUDA), strict=True)
}


class _Widened:
    """Stands for a tensor's conversion to float32."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def widens(function: F) -> F:
    """Mark a composite that needs no float32 copy of its first argument. It calls `unwrapped`."""
    vars(function)["_widens"] = True
    return function


def unwrapped(input: Any) -> tuple[Tensor, DType]:
    """Such a composite's first argument, and the dtype that it is to be taken in."""
    return (input.tensor, float32) if type(input) is _Widened else (input, input._spec.dtype)


def _is_widened(x: Any) -> bool:
    is_plain = _is_eligible(x, "cuda") and not x._spec.kind
    return is_plain and x.dtype._is_half and x._spec.numel > 0


def run(
    name: str,
    operator: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    widens: bool = False,
) -> Any:
    """Call an operator under its policies, with autocast off for all that it calls."""
    precisions, modes.autocast = modes.autocast, None
    try:
        for device_type, low in zip(Precisions._fields, precisions or (), strict=False):
            policy = POLICIES[device_type].get(name) if kwargs.get("out") is None else None
            if low and policy and (dtype := policy(_Call(device_type, low, args, kwargs))):
                if widens and device_type == "cuda" and args and _is_widened(args[0]):
                    args = _Widened(args[0]), *args[1:]
                args, kwargs = converted([args, kwargs], dtype, device_type)
        return operator(*args, **kwargs)
    finally:
        modes.autocast = precisions


class _Weights(threading.local):
    kept: dict[int, tuple[Tensor, tuple[Any, ...], Tensor]] | None = None
    """By a GPU's weight: itself, what its conversion depended on, and that. None keeps nothing."""


weights = _Weights()


def _kept_conversion(x: Any, low: DType, kept: dict[int, Any]) -> Any:
    if type(x) not in overrides.PLAIN_TENSORS or not x._requires_grad or x._node or x._view:
        return x
    if x._spec.dtype is not float32 or x._spec.kind or not x.is_cuda:
        return x
    state = low, modes.grad, x._spec, x._storage, x._offset, x._storage.stamp
    if (known := kept.get(id(x))) is None or known[1] != state:
        known = kept[id(x)] = x, state, x.to(low)
    return known[2]


def lowers(name: str) -> bool:
    """Whether an operator converts a GPU's weights to the low precision."""
    return POLICIES["cuda"].get(name) is _low


def with_kept_weights(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Such an operator's arguments, with each weight converted once for a block, until it changes.

    This comes before the plans, since a plan would convert the weight in each run.
    """
    kept, low = weights.kept, precision("cuda")
    if kept is None or low is None or modes.key is None or modes.queue is not None:
        return args
    if "out" in kwargs or overrides.applies(args, kwargs):
        return args
    return tuple([_kept_conversion(x, low, kept) for x in args])
