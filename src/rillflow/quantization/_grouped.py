"""`quantize`: a model's linear layers in int8, with a scale for each group of weights."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable
from typing import Any, TypeVar, cast

from rillflow import nn
from rillflow._core.annotations import Tensor
from rillflow._core.checks import describe
from rillflow.quantization._layers import GROUP_SIZE, Int8Embedding, Int8Linear, checked_group_size
from rillflow.quantization._packing import Packed, quantized
from rillflow.quantization._replacing import model_to_change, naming, never_called, replace
from rillflow.quantization._stored import float_weight

M = TypeVar("M", bound=nn.Module)


def _is_transposed_linear(layer: nn.Module) -> bool:
    """GPT-2's layers in transformers keep their weights as (inputs, outputs)."""
    cls = type(layer)
    return cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")


def _is_plain_embedding(layer: nn.Module) -> bool:
    return type(layer) is nn.Embedding and layer.max_norm is None


def _excluded(model: nn.Module, exclude: Any) -> set[nn.Module]:
    """The modules that `exclude` names, and all below them."""
    members, found = list(model.named_modules(remove_duplicate=False)), set[nn.Module]()
    chosen: list[Any]
    for item in [exclude] if isinstance(exclude, str | type) else exclude:
        if isinstance(item, type):
            chosen = [x for _, x in members if isinstance(x, item)]
        elif not isinstance(item, str):
            raise TypeError(f"quantize: exclude must hold names and classes, not {describe(item)}")
        elif not (chosen := [x for path, x in members if fnmatch.fnmatchcase(path, item)]):
            raise ValueError(f"quantize: exclude has {item!r}, which names no module of the model")
        found.update(x for top in chosen for x in top.modules())
    return found


def _identity(matrix: Tensor) -> tuple[Any, ...]:
    """Equal for tied weights, even where loading made two parameters of one memory."""
    return id(matrix._storage), matrix._offset, matrix._spec


def _linear(layer: nn.Module, matrix: Tensor, packed: Packed, group_size: int | None) -> nn.Module:
    outputs, inputs = matrix.shape
    new = Int8Linear(inputs, outputs, False, group_size, dtype=matrix.dtype, _packed=packed)
    new._is_transposed = _is_transposed_linear(layer)
    if layer.bias is not None:
        new.bias = nn.Parameter(layer.bias.detach().clone(), requires_grad=False)
    return new


def quantize(
    model: M,
    *,
    group_size: int | None = GROUP_SIZE,
    exclude: str | type | Iterable[str | type] = (),
    inplace: bool = False,
) -> M:
    """A copy of a model, or with `inplace` the model itself, whose linear layers run in int8.

    Each `group_size` of an output's weights get one scale, or with None all of them. Inputs are
    rounded in the same groups at each call. It converts `nn.Linear` and transformers' `Conv1D`, but
    not their subclasses, and an `nn.Embedding` that is tied to one of them. `exclude` has the
    modules to leave alone: classes, or paths such as "lm_head" and "*.attention".

    >>> model = nn.Sequential(nn.Linear(128, 32), nn.ReLU(), nn.Linear(32, 2))
    >>> small, x = flow.quantize(model, exclude="2"), flow.randn(5, 128)
    >>> [type(layer).__name__ for layer in small]
    ['Int8Linear', 'ReLU', 'Linear']
    >>> flow.allclose(small(x), model(x), atol=0.02)
    True
    """
    group_size = checked_group_size("quantize", group_size)
    root = model_to_change("quantize", model, inplace)
    excluded = _excluded(root, exclude) | never_called(root)
    layers = [(path, x) for path, x in root.named_modules() if x not in excluded]
    matrices: dict[tuple[Any, ...], Packed] = {}
    successors: dict[nn.Module, nn.Module] = {}
    for path, layer in layers:
        if type(layer) is nn.Linear or _is_transposed_linear(layer):
            with naming("quantize", path):
                weight = float_weight(layer)
            matrix = weight.mT if _is_transposed_linear(layer) else weight
            if (key := _identity(matrix)) not in matrices:
                matrices[key] = quantized(matrix, group_size)
            successors[layer] = _linear(layer, matrix, matrices[key], group_size)
    for path, layer in layers:
        if _is_plain_embedding(layer) and (packed := matrices.get(_identity(layer.weight))):
            with naming("quantize", path):
                count, width = float_weight(layer).shape
            successors[layer] = Int8Embedding(
                count,
                width,
                layer.padding_idx,
                group_size,
                dtype=layer.weight.dtype,
                _packed=packed,
            )
    if inplace and root in successors:
        raise ValueError("quantize: a single layer cannot be replaced in place; use the result")
    return cast(M, replace(root, successors))
