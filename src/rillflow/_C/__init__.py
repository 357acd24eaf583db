"""OneFlow's low-level operators, which its programs call as if they were public.

`_names` lists them. Under `torch`, this module has PyTorch's names instead, from the aliases.
"""

from typing import Any

from rillflow import _lazy
from rillflow._core import dialect
from rillflow._core.dispatch import overrides as _overrides

# A library may hold PyTorch's module past the aliases' end, and subclass tensors with these.
DisableTorchFunction = _overrides.DisableTorchFunction
DisableTorchFunctionSubclass = _overrides.DisableTorchFunctionSubclass
_disabled_torch_function_impl = _overrides.NO_OVERRIDE

TOP_LEVEL = """
    FunctionConfig as_strided_ contiguous deform_conv2d distributed_partial_fc_sample
    function_config global_to_global local_to_global new_empty new_full new_zeros normal_ pad
    roi_align softshrink stateful_op to_global to_local view
""".split()  # noqa: SIM905
"""The names that OneFlow has at the top level too, and PyTorch does not."""


def __getattr__(name: str) -> Any:
    if not name.startswith("_") and dialect.current().has_oneflow_forms:
        found = _lazy.module(f"{__name__}._names").find(name)
        if found is not None:
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
