"""Applying styles to the parts of a model."""

from __future__ import annotations

import fnmatch
import warnings
from collections.abc import Mapping
from typing import TypeVar

from rillflow._core.checks import describe
from rillflow.distributed.device_mesh import DeviceMesh, _chosen
from rillflow.distributed.tensor.parallel.style import ParallelStyle
from rillflow.nn import Module

__all__ = ["parallelize_module"]

M = TypeVar("M", bound=Module)


def _matching(module: Module, path: str) -> list[Module]:
    found = [module]
    for pattern in path.split(".") if path else ():
        children = (pair for parent in found for pair in parent.named_children())
        found = [child for name, child in children if fnmatch.fnmatchcase(name, pattern)]
    return found


def parallelize_module(
    module: M,
    device_mesh: DeviceMesh | None = None,
    parallelize_plan: ParallelStyle | Mapping[str, ParallelStyle] | None = None,
    *,
    src_data_rank: int | None = 0,
) -> M:
    """Apply a style to a module, or several to its parts by their dotted paths, in place.

    A path may have wildcards, as in "layers.*.up". The mesh must have one dimension.
    `src_data_rank` is as in `distribute_tensor`.
    """
    if (mesh := _chosen(device_mesh)).ndim != 1:
        raise ValueError(
            f"parallelize_module: the mesh must have one dimension, as mesh['tp'] has; got {mesh}"
        )
    if parallelize_plan is None:
        warnings.warn("parallelize_module: with no plan, nothing is sharded", stacklevel=2)
        return module
    plan = parallelize_plan if isinstance(parallelize_plan, Mapping) else {"": parallelize_plan}
    for style in plan.values():
        if not isinstance(style, ParallelStyle):
            raise TypeError(
                f"parallelize_module: a plan must hold ParallelStyles, not {describe(style)}"
            )
    for path, style in plan.items():
        style.src_data_rank = src_data_rank
        if not (parts := _matching(module, path)):
            warnings.warn(f"parallelize_module: no submodule matches {path!r}", stacklevel=2)
        for part in parts:
            applied = style._apply(part, mesh)
            if not isinstance(parallelize_plan, Mapping):
                return applied  # type: ignore[return-value]
    return module
