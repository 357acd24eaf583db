"""Where libraries look for helpers that PyTorch keeps private, and that rillflow has elsewhere."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from typing import Any

import rillflow as flow
from rillflow import _lazy
from rillflow._backends.cuda import gpus
from rillflow._comm.futures import Future
from rillflow._core.modes import modes
from rillflow.func import _introspection
from rillflow.mock_torch._foreach import grouped
from rillflow.mock_torch._hints import ignored, never, unchanged
from rillflow.mock_torch._internals import additive_mask, device_module
from rillflow.nn.modules._tree import registration_hooks
from rillflow.nn.parameter import _Uninitialized
from rillflow.nn.utils.stateless import swap_tensor
from rillflow.utils.data import _collate

_RPC = "rillflow.distributed.rpc.api"
_COLLATION = """collate collate_float_fn collate_int_fn collate_numpy_array_fn collate_str_fn
    collate_tensor_fn default_collate_fn_map"""


def _is_structseq(obj: object) -> bool:
    return isinstance(obj, tuple) and hasattr(type(obj), "n_sequence_fields")


PRIVATE: dict[str, dict[str, Any]] = {
    "torch": {
        "Future": Future,
        "_has_compatible_shallow_copy_type": lambda a, b: a.layout is b.layout,
        "_shape_as_tensor": lambda x: flow.tensor(x.shape, dtype=flow.int64, device="cpu"),
    },
    "torch.__future__": {
        "get_overwrite_module_params_on_conversion": never,
        "get_swap_module_params_on_conversion": never,
    },
    "torch._C": {
        "_are_functorch_transforms_active": _introspection.are_transforms_active,
        "_is_alias_of": lambda a, b: a._storage.memory is b._storage.memory,
        "_is_torch_function_mode_enabled": lambda: bool(modes.function_modes),
        "_is_tracing": lambda: _lazy.module("rillflow.jit").is_tracing(),
        "_jit_set_profiling_executor": ignored,
        "_jit_set_profiling_mode": ignored,
        "_len_torch_dispatch_stack": lambda: 0,
        "_len_torch_function_stack": lambda: len(modes.function_modes),
    },
    "torch._C._distributed_rpc": {
        "_is_current_rpc_agent_set": lambda: _lazy.module(_RPC)._is_current_rpc_agent_set(),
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
    "torch._guards": {"active_fake_mode": ignored},
    "torch._jit_internal": {"_copy_to_script_wrapper": unchanged},
    "torch._utils": {
        "_get_available_device_type": lambda: "cuda" if flow.cuda.is_available() else None,
        "_get_device_module": device_module,
    },
    "torch.backends": {
        "__allow_nonbracketed_mutation": contextlib.nullcontext,
        "flags_frozen": never,
    },
    "torch.cuda": {"_is_in_bad_fork": lambda: gpus._is_forked},
    "torch.nn.functional": {
        "_canonical_mask": additive_mask,
        "_none_or_dtype": lambda x: x if x is None else x.dtype,
    },
    "torch.nn.modules.module": {
        f"_global_{kind}_registration_hooks": registration_hooks[f"_{kind}s"]
        for kind in ("buffer", "module", "parameter")
    },
    "torch.nn.parameter": {"UninitializedTensorMixin": _Uninitialized},
    "torch.nn.utils._named_member_accessor": {"swap_tensor": swap_tensor},
    "torch.serialization": {
        "DEFAULT_PROTOCOL": 2,
        "MAP_LOCATION": Callable[..., Any] | flow.device | str | dict[str, str] | None,
    },
    "torch.utils._foreach_utils": {"_group_tensors_by_device_and_dtype": grouped},
    "torch.utils._pytree": {"is_structseq_instance": _is_structseq},
    "torch.utils.data._utils.collate": {
        "np_str_obj_array_pattern": re.compile("[OSUa]"),
        **{name: getattr(_collate, name) for name in _COLLATION.split()},
    },
}
