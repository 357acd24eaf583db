"""The PyTorch names that libraries use, and that are not part of rillflow's API.

Each path lists those that work. The index has PyTorch's other names, but not torchvision's: a
string of those gives placeholders.
"""

from __future__ import annotations

import re
import typing
from collections.abc import Mapping
from functools import partial
from typing import Any

import rillflow as flow
from rillflow import compiler
from rillflow._core import sizes
from rillflow._core.dispatch import overrides
from rillflow._tensor import printing
from rillflow.compiler._compile import CompiledModule
from rillflow.mock_torch import _foreach, _internals, _library
from rillflow.mock_torch._hints import ignored, ignored_within, unchanged
from rillflow.mock_torch._private_paths import PRIVATE
from rillflow.nn.modules._state import IncompatibleKeys
from rillflow.nn.modules.module import _every_module, _missing_forward
from rillflow.optim.optimizer import _AFTER_ANY_STEP, _BEFORE_ANY_STEP
from rillflow.profiler import _recorder
from rillflow.serialization._counterparts import PICKLED

LACKING = object()


def _names(lacking: str = "", /, **working: Any) -> dict[str, Any]:
    return dict.fromkeys(lacking.split(), LACKING) | working


def _all(names: str, value: Any) -> dict[str, Any]:
    return dict.fromkeys(names.split(), value)


def _from(module: object, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


_DISABLING = _from(overrides, "DisableTorchFunction DisableTorchFunctionSubclass")
_COMPILER_HINTS = _all("allow_in_graph assume_constant_result", unchanged)

_TABLE: dict[str, dict[str, Any]] = {
    "torch": _names(
        **_foreach.FUNCTIONS,
        **_DISABLING,
        **_all("_check _check_tensor_all", partial(_internals.check_with, RuntimeError)),
        **_all("_check_with _check_tensor_all_with", _internals.check_with),
        _assert_async=_internals.assert_nonzero,
        _convert_indices_from_coo_to_csr=_internals.compressed_indices,
        _convert_indices_from_csr_to_coo=_internals.coordinates,
        _softmax_backward_data=_internals.softmax_backward,
        get_device_module=_internals.device_module,
        legacy_contiguous_format=flow.contiguous_format,
        ops=_library.ops,
        **_from(sizes, "SymFloat SymInt sym_float sym_int sym_max sym_min"),
    ),
    "torch._C": _names(
        **_DISABLING,
        _TensorMeta=type(flow.Tensor),
        _disabled_torch_function_impl=overrides.NO_OVERRIDE,
        _get_accelerator=_internals.accelerator,
        _get_tracing_state=ignored,
        _log_api_usage_once=ignored,
    ),
    "torch._C._nn": _names(_parse_to=_internals.parse_to),
    "torch._tensor_str": _names(
        **_from(printing, "get_printoptions printoptions"),
        PRINT_OPTS=printing._options,
        _tensor_str=printing.values_text,
    ),
    "torch._oneflow_internal": _names(Tensor=flow.Tensor, cpu_broadcast=_internals.broadcast_bytes),
    "torch.types": _names(
        Device=flow.device | str | int | None, Number=int | float | bool, _dtype=flow.dtype
    ),
    "functorch": _from(flow.func, "grad grad_and_value hessian jacfwd jacrev jvp vjp vmap"),
    # Compilers and exporters.
    "torch.compiler": _names(**_COMPILER_HINTS, cudagraph_mark_step_begin=ignored),
    "torch._dynamo": _names(
        **_COMPILER_HINTS,
        **_from(compiler, "disable explain graph_break is_compiling reset"),
        **_all("mark_dynamic mark_static mark_static_address", ignored),
        OptimizedModule=CompiledModule,
    ),
    "torch._dynamo.config": _names(cache_size_limit=8, recompile_limit=8, patch=ignored_within),
    "torch._inductor.config": _names(patch=ignored_within),
    "torch._dynamo.eval_frame": _names(OptimizedModule=CompiledModule),
    "torch.fx.experimental.symbolic_shapes": _all(
        "guard_or_false guard_or_true guard_size_oblivious statically_known_true", bool
    ),
    "torch.jit": _names(
        **_all("_overload _overload_method _script_if_tracing", unchanged), Final=typing.Final
    ),
    "torch.library": _names(
        **_from(_library, "custom_op register_autograd register_fake register_kernel"),
        **_all("impl_abstract register_vmap", _library.register_fake),
    ),
    # Layers, optimizers and tools.
    "torch.hub": _names(
        HASH_REGEX=re.compile(r"-([0-9a-f]*)\."),
        _get_torch_home=_internals.hub_home,
    ),
    "torch.nn.modules.module": _names(
        _EXTRA_STATE_KEY_SUFFIX="_extra_state",
        _IncompatibleKeys=IncompatibleKeys,
        _addindent=lambda text, spaces: text.replace("\n", "\n" + " " * spaces),
        _forward_unimplemented=_missing_forward,
        _global_backward_hooks=_every_module._backward_hooks,
        _global_backward_pre_hooks=_every_module._backward_pre_hooks,
        _global_forward_hooks=_every_module._forward_hooks,
        _global_forward_pre_hooks=_every_module._forward_pre_hooks,
    ),
    "torch.nn.parameter": _names(_ParameterMeta=type(flow.nn.Parameter)),
    "torch.nn.modules.transformer": _names(_get_activation_fn=partial(getattr, flow.nn.functional)),
    "torch.nn.attention.flex_attention": _names(_DEFAULT_SPARSE_BLOCK_SIZE=128),
    "torch.optim.lr_scheduler": _names(
        EPOCH_DEPRECATION_WARNING="step: an epoch as the argument is deprecated",
        _enable_get_lr_call=_internals.within_step,
        _warn_get_lr_called_within_step=_internals.warn_outside_step,
    ),
    "torch.optim.optimizer": _names(
        _get_scalar_dtype=_internals.scalar_dtype,
        _get_value=lambda x: x.item() if isinstance(x, flow.Tensor) else x,
        _global_optimizer_post_hooks=_AFTER_ANY_STEP,
        _global_optimizer_pre_hooks=_BEFORE_ANY_STEP,
        _default_to_fused_or_foreach=lambda *args, **kwargs: (False, False),
        _use_grad_for_differentiable=_internals.with_grad_if_differentiable,
    ),
    "torch.autograd": _names(
        _disable_profiler=_recorder.stop_recording, _profiler_enabled=_recorder.is_recording
    ),
    "torch.profiler": _names(kineto_available=lambda: True),  # It tells of `profiler.profile`.
    "torch.profiler.profiler": _names(
        _default_schedule_fn=lambda step: flow.profiler.ProfilerAction.RECORD
    ),
    "torch.nn.init": _names(
        _no_grad_fill_=flow.nn.init.constant_,
        _no_grad_normal_=flow.nn.init.normal_,
        _no_grad_trunc_normal_=flow.nn.init.trunc_normal_,
        _no_grad_uniform_=flow.nn.init.uniform_,
        _no_grad_zero_=flow.nn.init.zeros_,
    ),
    "torch._utils": _names(
        _element_size=lambda dtype: dtype.itemsize,
        _flatten_dense_tensors=_internals.flatten_all,
        _unflatten_dense_tensors=_internals.unflatten_like,
    ),
    "torch._dynamo.utils": _names(is_compile_supported=lambda device_type: False),
    "torch.jit.annotations": {f"BroadcastingList{n}": list for n in (1, 2, 3)},
    "torchvision.datasets": _names("KMNIST"),
}

# Where PyTorch defines the classes that rillflow defines elsewhere.
HOMES = {
    "torch": _from(flow, "OutOfMemoryError"),
    "torch._C": _from(flow, "Generator") | _from(flow.linalg, "LinAlgError"),
    "torch.autograd.grad_mode": _from(flow, "enable_grad inference_mode no_grad set_grad_enabled"),
    "torch.nn.modules.activation": _from(flow.nn, "MultiheadAttention"),
    "torch.nn.modules.batchnorm": _from(flow.nn, "LazyBatchNorm1d LazyBatchNorm2d LazyBatchNorm3d"),
    "torch.nn.modules.channelshuffle": _from(flow.nn, "ChannelShuffle"),
    "torch.nn.modules.conv": _from(flow.nn, "LazyConv1d LazyConv2d LazyConv3d")
    | _from(flow.nn, "LazyConvTranspose1d LazyConvTranspose2d LazyConvTranspose3d"),
    "torch.nn.modules.instancenorm": _from(
        flow.nn, "LazyInstanceNorm1d LazyInstanceNorm2d LazyInstanceNorm3d"
    ),
    "torch.nn.modules.linear": _from(flow.nn, "LazyLinear"),
    "torch.optim": _from(flow.optim, "Adafactor Muon"),
    "torch.storage": _from(flow, "TypedStorage UntypedStorage"),
}
_TABLE |= {
    path: _TABLE.get(path, {}) | HOMES.get(path, {}) | PICKLED.get(path, {}) | PRIVATE.get(path, {})
    for path in HOMES | PICKLED | PRIVATE
}


def _parents(path: str) -> list[str]:
    return [path[:end] for end, character in enumerate(path) if character == "."]


PACKAGES = {parent for path in _TABLE for parent in _parents(path)}
MODULES = PACKAGES | set(_TABLE)


def names_in(path: str) -> Mapping[str, Any]:
    return _TABLE.get(path, {})
