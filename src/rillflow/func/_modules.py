"""Preparing modules for `vmap`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from rillflow._core.checks import describe
from rillflow._core.tensor import Tensor
from rillflow._operators import stack
from rillflow.nn.modules.batchnorm import _BatchNorm
from rillflow.nn.modules.module import Module


def stack_module_state(models: Iterable[Module]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The parameters, and the buffers, of like models, stacked into new leaves for `vmap`.

    >>> parameters, buffers = flow.func.stack_module_state([nn.Linear(3, 2) for _ in range(5)])
    >>> parameters["weight"].shape
    rillflow.Size([5, 2, 3])
    """
    models = list(models) if isinstance(models, Iterable) else models
    if not (isinstance(models, list) and all(isinstance(model, Module) for model in models)):
        raise TypeError("stack_module_state: models must be a sequence of modules")
    if len({(type(model), model.training) for model in models}) != 1:
        raise RuntimeError(
            "stack_module_state: needs one or more models, all of one class and in one mode"
        )

    def joined(states: list[dict[str, Any]]) -> dict[str, Tensor]:
        if any(state.keys() != states[0].keys() for state in states):
            raise RuntimeError("stack_module_state: the models' tensors must have the same names")
        return {
            name: stack([state[name].detach() for state in states]).requires_grad_(x.requires_grad)
            for name, x in states[0].items()
        }

    parameters = joined([dict(model.named_parameters()) for model in models])
    return parameters, joined([dict(model.named_buffers()) for model in models])


def replace_all_batch_norm_modules_(root: Module) -> Module:
    """Drop the running statistics of a module's batch norms, which mapped examples cannot share.

    >>> flow.func.replace_all_batch_norm_modules_(nn.BatchNorm1d(2)).track_running_stats
    False
    """
    if not isinstance(root, Module):
        raise TypeError(
            f"replace_all_batch_norm_modules_: root must be a module, not {describe(root)}"
        )
    for module in root.modules():
        if isinstance(module, _BatchNorm):
            module.running_mean = module.running_var = module.num_batches_tracked = None
            module.track_running_stats = False
    return root
