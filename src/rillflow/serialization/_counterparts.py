"""rillflow's equivalents of names in PyTorch's pickles that have no path of their own here.

`load` looks them up here. The import aliases answer with the same objects, for plain `pickle`.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from rillflow import fft, linalg, nn, special
from rillflow._core.annotations import Tensor
from rillflow._ops.random.generator import Generator
from rillflow._ops.reduce.reduction import ValuesAndIndices
from rillflow.nn import functional as F
from rillflow.nn.modules._state import IncompatibleKeys
from rillflow.serialization._rebuilders import TENSOR_GLOBALS
from rillflow.serialization._unpickler import embedded
from rillflow.serialization._version import Version

_NATIVE = (
    "avg_pool2d", "avg_pool3d", "elu_", "gelu", "hardtanh_", "leaky_relu_", "linear", "one_hot",
    "scaled_dot_product_attention", "softplus", "softshrink",
)  # fmt: skip
"""The functions of `functional` that PyTorch pickles under the name of its native module."""
_SELECTIONS = ("cummax", "cummin", "kthvalue", "max", "median", "min", "mode", "sort", "topk")


class WrappedHook:
    """A hook that runs before a state dict is loaded. Stored pickles name this class."""

    hook: Callable[..., Any]
    with_module: bool

    def __call__(self, module: nn.Module, *arguments: Any) -> Any:
        return self.hook(module, *arguments) if self.with_module else self.hook(*arguments)


class VersionHook:
    """Replaces the hooks by which PyTorch's spectral norm detects state dicts from before 1.0.

    Ours reads only today's, so they have nothing to do. Stored pickles name this class.
    """

    def __call__(self, *arguments: Any) -> None:
        pass


def _functions(namespace: ModuleType, prefix: str = "") -> dict[str, Any]:
    return {prefix + name: getattr(namespace, name) for name in namespace.__all__}


COUNTERPARTS: dict[str, dict[str, Any]] = {
    "torch._C": {
        "Generator": Generator,
        "TensorBase": Tensor,
        "_TensorBase": Tensor,
        "_VariableFunctionsClass": importlib.import_module("rillflow"),
    },
    "torch._C._fft": _functions(fft, "fft_"),
    "torch._C._linalg": _functions(linalg, "linalg_"),
    "torch._C._special": _functions(special, "special_"),
    "torch._C._nn": {name: getattr(F, name) for name in _NATIVE} | {"log_sigmoid": F.logsigmoid},
    "torch.amp.grad_scaler": {"_refresh_per_optimizer_state": dict},
    "torch.nn.modules.module": {"_IncompatibleKeys": IncompatibleKeys, "_WrappedHook": WrappedHook},
    "torch.nn.utils.spectral_norm": {
        "SpectralNormLoadStateDictPreHook": VersionHook,
        "SpectralNormStateDictHook": VersionHook,
    },
    "torch.torch_version": {"TorchVersion": Version},
}


def _rebuilders(module: str) -> dict[str, Any]:
    paths = {path: path.rpartition(".") for path in TENSOR_GLOBALS}
    return {name: TENSOR_GLOBALS[path] for path, (home, _, name) in paths.items() if home == module}


PICKLED = COUNTERPARTS | {
    "torch._tensor": _rebuilders("torch._tensor"),
    "torch._utils": _rebuilders("torch._utils"),
    "torch.serialization": _rebuilders("torch.serialization"),
    "torch.storage": {"_load_from_bytes": embedded},
}
"""All that the aliases add: with the functions that rebuild tensors, which `load` knows anyway."""


def counterpart(module: str, name: str) -> Any:
    """The equivalent of a PyTorch name that is not at the same path in rillflow, or None."""
    if module.startswith("torch.nn.modules.") and name in vars(nn):
        return vars(nn)[name]
    if module == "torch.return_types" and name in _SELECTIONS:
        return lambda fields, extra=None: ValuesAndIndices(*fields)
    return COUNTERPARTS.get(module, {}).get(name)
