"""Why a primitive cannot be exported. A test checks that each other one can."""

from __future__ import annotations

from rillflow._core.callers import user_line
from rillflow._graph.ir import Origin
from rillflow.export._tosa.ir import Value

_PRIMITIVES_BY_REASON = {
    "TOSA has no random numbers (is the module in training mode?)": """
        uniform log_gamma_quantile poisson_quantile binomial_quantile
        bounded parameter relative_weights cumulative_shares promptness""",
    "TOSA has no sorting": "argsort topk_indices kthvalue_index lexsort",
    "the shape or the number of steps depends on values": """
        nonzero nms gcd lcm""",
    "TOSA has no complex numbers": "fft rfft irfft view_as_real view_as_complex",
    "TOSA has no matrix factorisations or solvers": """
        cholesky cofactors det eigen eigenvalues swap_rows cholesky_solve ldl ldl_solve lu
        matrix_exp pinv qr geqrf singular_values slogdet solve triangular_solve svd""",
    "TOSA lacks this special function": """
        airy_ai airy_slope bessel digamma erfcx erfinv igamma igammac lgamma log_ndtr ndtri
        polygamma polynomial zeta""",
    "TOSA cannot read the bits of an element": "exponent ldexp nextafter view_dtype",
    "only a backward pass needs it, and export is for inference": """
        affine_grads channel_sums batch_norm_input_grad conv_weight_grad""",
    "TOSA has no sparse tensors": "spmm sddmm",
    "TOSA cannot reach the table of a one_embedding": "table_lookup table_gradient table_step",
    "a TOSA program runs on one device": "all_reduce exchange transfer",
}

REFUSED = {
    name: reason for reason, names in _PRIMITIVES_BY_REASON.items() for name in names.split()
}

FOR_OPERANDS = {
    "dtype": "TOSA has no {}",
    "empty": "TOSA has no empty tensors",
    "integer convolution": "TOSA convolves no integers but quantised ones",
    "byte images": "images of bytes are resampled in a fixed point that TOSA lacks",
    "wide": "with narrow_int64, each value must fit int32, got {}",
    "state": "it changes a parameter or buffer, and a TOSA program has no state (call eval()?)",
}
"""The reasons that depend on more than the primitive."""


def refusal(origin: Origin, reason: object) -> NotImplementedError:
    return NotImplementedError(
        f"export.tosa: cannot export {origin.operator}, at {origin.line}: {reason}"
    )


def origin_of(x: Value) -> Origin:
    return x.node.origin if x.node else Origin("the model", user_line())
