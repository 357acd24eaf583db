"""The compiled parts of an installed torchvision, whose own Python runs on the aliases.

Its libraries are linked against PyTorch's, and are never loaded. The module that would load them
is replaced by one that publishes rillflow's operators under `torch.ops`.
"""

from __future__ import annotations

import importlib.abc
from collections.abc import Callable, Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from rillflow._core.tensor import Tensor
from rillflow.mock_torch._library import custom_op

_LIBRARIES = ("_C", "_C_stable", "image", "image_stable")


def _with_size(pool: Callable[..., Tensor], *, is_pair: bool) -> Callable[..., Any]:
    """The second of a pair of results serves only torchvision's own backward kernels."""

    def call(input: Tensor, rois: Tensor, scale: float, height: int, width: int, *rest: Any) -> Any:
        pooled = pool(input, rois, (height, width), scale, *rest)
        return (pooled, None) if is_pair else pooled

    return call


def _operators() -> dict[str, Callable[..., Any]]:
    from rillflow._C._images import deform_conv2d
    from rillflow.vision import io, ops
    from rillflow.vision.ops._rotated import rotated_iou

    def deform(input: Tensor, *rest: Any) -> Tensor:
        return deform_conv2d(input, *rest).to(input.dtype)  # Under autocast too.

    image = "decode_gif decode_image decode_png decode_webp encode_jpeg encode_png read_file"
    return {
        "torchvision::box_iou_rotated": rotated_iou,
        "torchvision::deform_conv2d": deform,
        "torchvision::nms": ops.nms,
        "torchvision::ps_roi_align": _with_size(ops.ps_roi_align, is_pair=True),
        "torchvision::ps_roi_pool": _with_size(ops.ps_roi_pool, is_pair=True),
        "torchvision::roi_align": _with_size(ops.roi_align, is_pair=False),
        "torchvision::roi_pool": _with_size(ops.roi_pool, is_pair=True),
        "image::decode_jpeg": lambda data, mode, turn=False: io.decode_jpeg(
            data, mode, "cpu", turn
        ),
        "image::decode_jpegs_cuda": io.decode_jpeg,
        "image::encode_jpegs_cuda": io.encode_jpeg,
        "image::write_file": io.write_file,
        **{f"image::{name}": getattr(io, name) for name in image.split()},
    }


def _load_library(name: str) -> bool:
    if name not in _LIBRARIES:
        raise ImportError(f"rillflow lacks torchvision's library {name}")
    return True


_REPLACED: dict[str, dict[str, Any]] = {
    "torchvision.extension": {
        "_HAS_OPS": True,
        "_assert_has_ops": lambda: None,
        "_check_cuda_version": lambda: -1,
        "_has_ops": lambda: True,
        "_load_library": _load_library,
    },
    # These teach PyTorch about the native operators. Ours are composites, which need none of it.
    "torchvision._autograd_registrations": {},
    "torchvision._meta_registrations": {},
    "torchvision.ops._register_onnx_ops": {"_register_custom_op": lambda: None},
}


class _Loader(importlib.abc.Loader):
    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ not in _REPLACED:
            raise ImportError(f"{module.__name__} is compiled for PyTorch", name=module.__name__)
        vars(module).update(_REPLACED[module.__name__])
        if module.__name__ == "torchvision.extension":
            for name, function in _operators().items():
                custom_op(name, function, mutates_args=())


def find_spec(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """The spec of a module of torchvision's that must not load as it is. Others give None."""
    spec = PathFinder.find_spec(name, path) if path else None
    if spec and (name in _REPLACED or isinstance(spec.loader, ExtensionFileLoader)):
        return ModuleSpec(name, _Loader(), origin=spec.origin)
    return None
