"""Putting quantized layers in the place of a model's own."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping

from rillflow._core.checks import describe
from rillflow.nn.modules.module import _HOOK_TABLES, Module
from rillflow.nn.modules.multihead import MultiheadAttention
from rillflow.quantization._stored import Quantized


def model_to_change(owner: str, model: Module, inplace: bool) -> Module:
    if not isinstance(model, Module):
        raise TypeError(f"{owner}: model must be a Module, not {describe(model)}")
    return model if inplace else copy.deepcopy(model)


def never_called(model: Module) -> set[Module]:
    """The layers whose parents take their weights, and so would not run them in int8."""
    return {x.out_proj for x in model.modules() if isinstance(x, MultiheadAttention)}


@contextlib.contextmanager
def naming(owner: str, path: str) -> Iterator[None]:
    """Say which layer an error is about."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        layer = f"the layer {path!r}" if path else "the layer"
        raise type(error)(f"{owner}: cannot quantize {layer}: {error}") from None


def _copy_additions(old: Module, new: Quantized) -> None:
    """Whatever a program or a library has put on a layer, beside its weights."""
    vars(new).update({name: x for name, x in vars(old).items() if not hasattr(new, name)})
    parameters = old._parameters.items()
    converted = {k for k, _ in parameters if new._stands_for(k) or hasattr(new, k)}
    new._parameters.update({k: x for k, x in parameters if k not in converted})
    new._buffers.update(old._buffers)
    new._non_persistent_buffers_set.update(old._non_persistent_buffers_set)
    new._modules.update(old._modules)


def replace(model: Module, successors: Mapping[Module, Module]) -> Module:
    """Swap layers wherever they are used. Their hooks, modes and other members carry over."""
    for old, new in successors.items():
        vars(new).update({table: vars(old)[table] for table in _HOOK_TABLES}, training=old.training)
        if isinstance(new, Quantized):
            _copy_additions(old, new)
    for parent in list(model.modules()):
        children = parent._modules.items()
        parent._modules.update({name: successors[x] for name, x in children if x in successors})
    return successors.get(model, model)
