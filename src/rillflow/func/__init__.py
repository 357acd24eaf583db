"""Transformations of functions, which compose: `vmap(grad(f))` gives a gradient per example.

Arguments and results may be pytrees, such as tuples and dicts. A result requires gradients only if
something that went into it does. With `has_aux`, the function returns a pair, and the second of
the two is passed along without being differentiated.
"""

from rillflow.func._derivatives import (
    grad,
    grad_and_value,
    hessian,
    jacfwd,
    jacrev,
    jvp,
    linearize,
    vjp,
)
from rillflow.func._modules import replace_all_batch_norm_modules_, stack_module_state
from rillflow.func._vmap import vmap
from rillflow.nn.utils.stateless import functional_call

__all__ = [
    "functional_call", "grad", "grad_and_value", "hessian", "jacfwd", "jacrev", "jvp", "linearize",
    "replace_all_batch_norm_modules_", "stack_module_state", "vjp", "vmap",
]  # fmt: skip
