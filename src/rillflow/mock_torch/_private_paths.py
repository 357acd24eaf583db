"""Where libraries look for helpers that PyTorch keeps private, and that rillflow has elsewhere."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from typing import Any

import rillflow as flow
from rillflow.func import _introspection
from rillflow.mock_torch._foreach import grouped
from rillflow.mock_torch._hints import ignored, never, unchanged
from rillflow.mock_torch._internals import additive_mask
from rillflow.mock_torch._scripting import has_type
from rillflow.utils.data import _collate

_COLLATION = """collate collate_float_fn collate_int_fn collate_numpy_array_fn collate_str_fn
    collate_tensor_fn default_collate_fn_map"""

PRIVATE: dict[str, dict[str, Any]] = {
    "torch": {"_shape_as_tensor": lambda x: flow.tensor(x.shape, dtype=flow.int64, device="cpu")},
    "torch._C": {
        "_are_functorch_transforms_active": _introspection.are_transforms_active,
        "_is_tracing": never,
        "_jit_set_profiling_executor": ignored,
        "_jit_set_profiling_mode": ignored,
        "_len_torch_dispatch_stack": lambda: 0,
    },
    "torch._C._functorch": {
        "TransformType": _introspection.TransformType,
        "get_interpreter_stack": _introspection.get_interpreter_stack,
        "get_unwrapped": _introspection.get_unwrapped,
        "is_batchedtensor": _introspection.is_batchedtensor,
        "is_functorch_wrapped_tensor": _introspection.is_batchedtensor,
        "is_legacy_batchedtensor": lambda tensor: False,
    },
    "torch._dynamo": {"list_backends": lambda exclude_tags=(): ["inductor"]},
    "torch._jit_internal": {"_copy_to_script_wrapper": unchanged},
    "torch.backends": {"__allow_nonbracketed_mutation": contextlib.nullcontext},
    "torch.jit": {"isinstance": has_type},
    "torch.nn.functional": {
        "_canonical_mask": additive_mask,
        "_none_or_dtype": lambda x: x if x is None else x.dtype,
    },
    "torch.serialization": {
        "DEFAULT_PROTOCOL": 2,
        "MAP_LOCATION": Callable[..., Any] | flow.device | str | dict[str, str] | None,
    },
    "torch.utils._foreach_utils": {"_group_tensors_by_device_and_dtype": grouped},
    "torch.utils.data._utils.collate": {
        "np_str_obj_array_pattern": re.compile("[OSUa]"),
        **{name: getattr(_collate, name) for name in _COLLATION.split()},
    },
}
