"""`quantize_dynamic`: PyTorch's way to choose the layers to quantize."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from collections.abc import Set as AbstractSet
from typing import Any, TypeVar, cast

from rillflow import nn
from rillflow._core.callers import warn
from rillflow._core.checks import check_choice, describe
from rillflow._core.dtype import float16
from rillflow.nn.utils.parametrize import type_before_parametrizations
from rillflow.quantization import _configs, _recurrent
from rillflow.quantization._dtypes import qint8, quint8
from rillflow.quantization._dynamic_layers import Embedding, Linear
from rillflow.quantization._replacing import model_to_change, naming, never_called, replace

M = TypeVar("M", bound=nn.Module)

_PRODUCTS: dict[type, Any] = {
    nn.Linear: Linear,
    nn.LSTM: _recurrent.LSTM,
    nn.GRU: _recurrent.GRU,
    nn.RNNCell: _recurrent.RNNCell,
    nn.LSTMCell: _recurrent.LSTMCell,
    nn.GRUCell: _recurrent.GRUCell,
}
_SUCCESSORS = _PRODUCTS | {nn.Embedding: Embedding, nn.EmbeddingBag: None}
_CONFIGS = {
    qint8: _configs.default_dynamic_qconfig,
    float16: _configs.float16_dynamic_qconfig,
    quint8: _configs.float_qparams_weight_only_qconfig,
}


def _as_mapping(qconfig_spec: Any, dtype: Any) -> Mapping[Any, Any]:
    if isinstance(qconfig_spec, Mapping):
        return qconfig_spec
    check_choice("quantize_dynamic: dtype", dtype, _CONFIGS)
    if qconfig_spec is None:
        qconfig_spec = {nn.Embedding, nn.EmbeddingBag} if dtype is quint8 else set(_PRODUCTS)
    if not isinstance(qconfig_spec, AbstractSet | list | tuple):
        raise TypeError(
            f"quantize_dynamic: qconfig_spec must be a set or a dict, not {describe(qconfig_spec)}"
        )
    return dict.fromkeys(qconfig_spec, _CONFIGS[dtype])


def _configured(
    module: nn.Module, path: str, inherited: Any, spec: Mapping[Any, Any]
) -> Iterator[tuple[str, nn.Module, Any]]:
    """A module's own `qconfig` comes first, then its path's, its class's and its parent's."""
    config = spec.get(path, spec.get(type_before_parametrizations(module), inherited))
    config = getattr(module, "qconfig", config)
    yield path, module, config
    for name, child in module._modules.items():  # A shared layer may be chosen by any of its paths.
        if child is not None:
            yield from _configured(child, f"{path}.{name}" if path else name, config, spec)


def _converted(layer: nn.Module, config: Any, successor: Any) -> nn.Module:
    if successor is None:
        raise NotImplementedError(f"there is no quantized {type(layer).__name__}")
    configured = copy.copy(layer)  # The layer itself must stay as it is, should a later one fail.
    configured.qconfig = config
    return successor.from_float(configured)


def quantize_dynamic(
    model: M,
    qconfig_spec: Any = None,
    dtype: Any = qint8,
    mapping: Mapping[type, type] | None = None,
    inplace: bool = False,
) -> M:
    """A copy of a model, or with `inplace` the model itself, with smaller weights, for inference.

    `qconfig_spec` is a set of the classes and paths of the modules to convert to `dtype`, with all
    below them. By default those are the linear and recurrent layers. Or it is a dict that gives
    each a qconfig, or None to leave it alone. `mapping` replaces the table from float classes to
    those whose `from_float` converts them. `rillflow.quantize` is more accurate.

    >>> model = nn.Sequential(nn.Linear(4, 2), nn.ReLU())
    >>> flow.quantization.quantize_dynamic(model, {nn.Linear})[0].weight().dtype
    rillflow.qint8
    """
    spec, table = _as_mapping(qconfig_spec, dtype), _SUCCESSORS if mapping is None else mapping
    root = model_to_change("quantize_dynamic", model, inplace)
    paths = dict(root.named_modules(remove_duplicate=False))
    if unknown := sorted(key for key in spec if isinstance(key, str) and key not in paths):
        warn(f"quantize_dynamic: the model has no module named {', '.join(map(repr, unknown))}")
    successors: dict[nn.Module, nn.Module] = {}
    kept = never_called(root)
    for path, layer, config in _configured(root, "", None, spec):
        if config is None or (cls := type_before_parametrizations(layer)) not in table:
            continue
        if layer is root:
            warn("quantize_dynamic: only the layers inside a model are converted; wrap this one")
        elif layer not in successors and layer not in kept:
            with naming("quantize_dynamic", path):
                successors[layer] = _converted(layer, config, table[cls])
    replace(root, successors)
    return cast(M, root.eval())
