"""Mixed precision: the dtype that each operator's tensors take while autocast is on.

It applies once, at the outermost operator, so what a composite is made of never shows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from rillflow._core.dtype import DType, float32, float64
from rillflow._core.modes import modes
from rillflow._core.tensor import Tensor

Policy: TypeAlias = Callable[[DType, tuple[Any, ...], dict[str, Any]], DType | None]
"""From the low precision and a call's arguments, the dtype to convert them to, if any."""


def _is_eligible(value: Any) -> bool:
    if not isinstance(value, Tensor):
        return False
    return value.dtype.is_floating_point and value.dtype is not float64 and value.is_cpu


def _dtypes(value: Any) -> Iterator[DType]:
    if _is_eligible(value):
        yield value.dtype
    for item in value if type(value) in (list, tuple) else ():
        yield from _dtypes(item)


def converted(value: Any, dtype: DType) -> Any:
    """A value with its floating-point tensors, but for float64 ones, in `dtype`."""
    if type(value) in (list, tuple):
        return type(value)(converted(item, dtype) for item in value)
    if type(value) is dict:
        return {key: converted(item, dtype) for key, item in value.items()}
    return value.to(dtype) if _is_eligible(value) else value


def _low(low: DType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DType:
    return low


def _full(low: DType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DType:
    return float32


def _widest(low: DType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DType | None:
    return float32 if len(set(_dtypes([args, list(kwargs.values())]))) > 1 else None


def _by_padding_mode(low: DType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DType | None:
    mode = args[2] if len(args) > 2 else kwargs.get("mode")
    return float32 if mode in ("reflect", "replicate") else None


_NAMES: dict[Policy, str] = {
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
POLICIES = {name: policy for policy, names in _NAMES.items() for name in names.split()}


def run(
    name: str, operator: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call an operator under its policy, with autocast off for all that it calls."""
    low, modes.autocast = modes.autocast, None
    try:
        policy = POLICIES.get(name) if kwargs.get("out") is None else None
        if low and policy and (dtype := policy(low, args, kwargs)):
            args, kwargs = converted(args, dtype), converted(kwargs, dtype)
        return operator(*args, **kwargs)
    finally:
        modes.autocast = low
