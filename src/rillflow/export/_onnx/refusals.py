"""Why a primitive cannot be exported. A test checks that each other one can."""

from __future__ import annotations

from rillflow._graph.ir import Origin

BACKWARD = "only a backward pass needs it, and export is for inference"

_PRIMITIVES_BY_REASON = {
    "ONNX cannot draw from this distribution": """
        twisted log_gamma_quantile poisson_quantile binomial_quantile
        bounded parameter relative_weights cumulative_shares promptness""",
    "the shape or the number of steps depends on values": """
        nonzero nms gcd lcm lexsort combinations""",
    "ONNX cannot compute with complex numbers": "fft rfft irfft view_as_real view_as_complex",
    "ONNX has no matrix factorisations or solvers": """
        cholesky cofactors det eigen eigenvalues swap_rows cholesky_solve ldl ldl_solve lu
        matrix_exp pinv qr geqrf singular_values slogdet solve triangular_solve svd""",
    "ONNX lacks this special function": """
        airy_ai airy_slope bessel digamma erfcx erfinv igamma igammac lgamma log_ndtr ndtri
        polygamma polynomial zeta""",
    "ONNX cannot read the bits of an element": "exponent ldexp nextafter view_dtype",
    BACKWARD: "affine_grads batch_norm_input_grad conv_weight_grad",
    "ONNX cannot compute with sparse tensors": "spmm sddmm",
    "ONNX cannot reach the table of a one_embedding": "table_lookup table_gradient table_step",
    "an ONNX model runs on one device": "all_reduce exchange",
}

REFUSED = {
    name: reason for reason, names in _PRIMITIVES_BY_REASON.items() for name in names.split()
}

FOR_OPERANDS = {
    "dtype": "ONNX cannot compute with {}",
    "opset": "it needs opset {} or later",
    "types": "ONNX's {} takes no {} in opset {}",
    "random integers": "ONNX draws no random integers (is the module in training mode?)",
    "integer convolution": "ONNX convolves no integers but quantised ones",
    "byte images": "images of bytes are resampled in a fixed point that ONNX lacks",
    "varying window": "in ONNX, the size of a window, a stride or a hidden state cannot vary",
    "varying resize": "at sizes that vary, ONNX lacks this filter or would round this scale_factor",
    "history": "ONNX's recurrent layers give only each step's output and the last state",
    "state": "it changes a parameter or buffer, and an ONNX model has no state (call eval()?)",
}
"""The reasons that depend on more than the primitive."""


def refusal(origin: Origin, reason: object) -> NotImplementedError:
    return NotImplementedError(
        f"export.onnx: cannot export {origin.operator}, at {origin.line}: {reason}"
    )
