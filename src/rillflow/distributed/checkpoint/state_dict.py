"""State dicts that look alike however a model is wrapped or sharded.

Their keys are the paths in the bare model, and an optimizer's parameters go by those paths too.
All ranks must make these calls.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from rillflow._comm import world
from rillflow._core.annotations import Tensor
from rillflow._core.dispatch.errors import reporting
from rillflow._core.modes import no_grad
from rillflow._core.pytree import tree_map
from rillflow._operators import zeros_like
from rillflow.compiler._compile import CompiledModule
from rillflow.distributed.checkpoint._whole import Source, gathered
from rillflow.distributed.fsdp import FSDPModule
from rillflow.nn import Module
from rillflow.nn.modules._state import IncompatibleKeys
from rillflow.nn.parallel import DistributedDataParallel
from rillflow.optim import Optimizer

__all__ = [
    "StateDictOptions", "get_model_state_dict", "get_optimizer_state_dict", "get_state_dict",
    "set_model_state_dict", "set_optimizer_state_dict", "set_state_dict",
]  # fmt: skip

Optimizers: TypeAlias = Optimizer | Iterable[Optimizer]
State: TypeAlias = dict[str, Any]


@dataclass
class StateDictOptions:
    """What the state dicts of this module hold.

    `full_state_dict` gives whole, plain tensors; with `cpu_offload` too, only rank 0 gets them and
    the others an empty dict. With `broadcast_from_rank0`, only rank 0's state is loaded.
    `ignore_frozen_params` leaves out parameters that need no gradients. `strict` is as in
    `load_state_dict`. `flatten_optimizer_state_dict` gives keys such as "state.fc.weight.step".
    """

    full_state_dict: bool = False
    cpu_offload: bool = False
    ignore_frozen_params: bool = False
    keep_submodule_prefixes: bool = True
    strict: bool = True
    broadcast_from_rank0: bool = False
    flatten_optimizer_state_dict: bool = False


def _checked(options: StateDictOptions | None) -> StateDictOptions:
    options = options or StateDictOptions()
    if options.broadcast_from_rank0 and not options.full_state_dict:
        raise ValueError("broadcast_from_rank0 needs full_state_dict")
    if not options.keep_submodule_prefixes:
        raise NotImplementedError("keep_submodule_prefixes must be true; pass the submodule itself")
    return options


def _is_wrapper(module: Module, child: str) -> bool:
    return (
        (child == "module" and isinstance(module, DistributedDataParallel))
        or (child == "_orig_mod" and isinstance(module, CompiledModule))
        or child == "_checkpoint_wrapped_module"
    )


def _child(module: Module, name: str) -> Module:
    child = module._modules.get(name)
    return child if isinstance(child, Module) else Module()


def _bare_path(model: Module, path: str) -> str:
    """A key without the names that wrappers add. Some wrappers leave theirs out themselves."""
    kept, module = list[str](), model
    for name in path.split("."):
        while name not in module._modules and (
            inner := next((x for x in module._modules if _is_wrapper(module, x)), None)
        ):
            module = _child(module, inner)
        kept += [] if _is_wrapper(module, name) else [name]
        module = _child(module, name)
    return ".".join(kept)


def _paths(model: Module) -> dict[Tensor, str]:
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    return {x: _bare_path(model, path) for path, x in model.named_parameters()}


def _finished(state: State, options: StateDictOptions) -> State:
    if options.full_state_dict:
        is_kept = not options.cpu_offload or world.rank() == 0
        state = tree_map(lambda x: gathered(x, is_kept), state)
        if not is_kept:
            return {}
    if options.cpu_offload:
        state = tree_map(lambda x: x.cpu() if isinstance(x, Tensor) and x.is_cuda else x, state)
    return state


def _frozen(model: Module, options: StateDictOptions) -> set[str]:
    named = model.named_parameters(remove_duplicate=False) if options.ignore_frozen_params else ()
    return {_bare_path(model, path) for path, x in named if not x.requires_grad}


@reporting
def get_model_state_dict(model: Module, *, options: StateDictOptions | None = None) -> State:
    """A model's state dict, without the prefixes of `DistributedDataParallel` and `compile`."""
    options = _checked(options)
    state = {_bare_path(model, key): value for key, value in model.state_dict().items()}
    frozen = _frozen(model, options)
    return _finished({key: x for key, x in state.items() if key not in frozen}, options)


@reporting
def set_model_state_dict(
    model: Module, model_state_dict: Mapping[str, Any], *, options: StateDictOptions | None = None
) -> IncompatibleKeys:
    """Load what `get_model_state_dict` gave. Whole tensors are sharded as the model's are.

    Tensors of the model that are on the meta device get memory, and keep their identity.
    """
    options = _checked(options)
    source = Source(model_state_dict, options.broadcast_from_rank0)
    own, frozen = model.state_dict(keep_vars=True), _frozen(model, options)
    keys = {_bare_path(model, key): key for key in own}
    state = {key: own[key] for path, key in keys.items() if path in frozen}
    for path, value in source.outline.items():
        key = keys.get(path, path)
        state[key] = source.value_for(value, own.get(key))
    for key, value in state.items():
        target: Any = own.get(key)
        are_tensors = isinstance(target, Tensor) and isinstance(value, Tensor)
        if are_tensors and target.is_meta and not value.is_meta and value.shape == target.shape:
            target.data = value.detach().to(target.dtype, copy=True)
    return model.load_state_dict(state, strict=options.strict)


def _listed(optimizers: Optimizers) -> list[Optimizer]:
    return [optimizers] if isinstance(optimizers, Optimizer) else list(optimizers)


@no_grad()
def _init_optim_state(optim: Optimizer) -> None:
    """Have a new optimizer make its state, by one step with no gradient and a rate of zero.

    One that has state, or whose parameters have gradients, is left alone.
    """
    parameters = Optimizer._parameters(optim)
    if optim.state or any(x.grad is not None for x in parameters):
        return
    rates = [(group, group["lr"]) for group in optim.param_groups if "lr" in group]
    try:
        for x in parameters:
            x.grad = zeros_like(x) if x.requires_grad else None
        for group, rate in rates:
            group["lr"] = rate * 0
        optim.step()
    finally:
        for group, rate in rates:
            group["lr"] = rate
        optim.zero_grad()


def _paths_in(optimizer: Optimizer, paths: Mapping[Tensor, str]) -> list[str]:
    if any(x not in paths for x in Optimizer._parameters(optimizer)):
        raise ValueError(
            "the optimizer has a parameter that the model lacks; make it after sharding the model"
        )
    return [paths[x] for x in Optimizer._parameters(optimizer)]


def _flattened(state: State) -> State:
    flat = {f"state.{p}.{key}": x for p, own in state["state"].items() for key, x in own.items()}
    for group in state["param_groups"]:
        settings = {key: x for key, x in group.items() if key != "params"}
        flat |= {f"param_groups.{p}.{k}": x for p in group["params"] for k, x in settings.items()}
    return flat


def _by_parameter(state: Mapping[str, Any]) -> tuple[State, State]:
    """From a state of either form, each parameter's own state and its group's settings."""
    if "param_groups" in state:
        groups = {path: group for group in state["param_groups"] for path in group["params"]}
        return state.get("state", {}), groups
    found: dict[str, State] = {"state": {}, "param_groups": {}}
    for key, value in state.items():
        kind, _, rest = key.partition(".")
        path, _, name = rest.rpartition(".")
        found.get(kind, {}).setdefault(path, {})[name] = value
    return found["state"], found["param_groups"]


@reporting
def get_optimizer_state_dict(
    model: Module, optimizers: Optimizers, *, options: StateDictOptions | None = None
) -> State:
    """The joint state of a model's optimizers, by the parameters' paths.

    One that has not stepped yet first takes a step that moves nothing, so that it has tensors for
    a checkpoint to fill.
    """
    options, paths = _checked(options), _paths(model)
    joint: State = {"state": {}, "param_groups": []}
    for optimizer in _listed(optimizers):
        names = _paths_in(optimizer, paths)
        _init_optim_state(optimizer)
        own = optimizer.state_dict()
        joint["state"] |= {names[i] if type(i) is int else i: x for i, x in own["state"].items()}
        for group in own["param_groups"]:
            joint["param_groups"].append(group | {"params": [names[i] for i in group["params"]]})
    return _finished(_flattened(joint) if options.flatten_optimizer_state_dict else joint, options)


@reporting
def set_optimizer_state_dict(
    model: Module,
    optimizers: Optimizers,
    optim_state_dict: Mapping[str, Any],
    *,
    options: StateDictOptions | None = None,
) -> None:
    """Load what `get_optimizer_state_dict` gave. Whole tensors are sharded as the model's are."""
    options, paths = _checked(options), _paths(model)
    source = Source(optim_state_dict, options.broadcast_from_rank0)
    states, settings = _by_parameter(source.outline)
    for optimizer in _listed(optimizers):
        names, own = _paths_in(optimizer, paths), optimizer.state_dict()
        if options.strict and (missing := [name for name in names if name not in settings]):
            raise KeyError(f"the optimizer's state lacks the parameters {missing}")
        for i, x in enumerate(Optimizer._parameters(optimizer)):
            if names[i] in states:
                own["state"][i] = source.value_for(states[names[i]], x if x.ndim else None)
            elif names[i] in settings:
                own["state"].pop(i, None)
        for group in own["param_groups"]:
            found = (settings[names[i]] for i in group["params"] if names[i] in settings)
            stored: State = next(found, {})
            kept = {key: x for key, x in stored.items() if key not in ("params", "param_names")}
            group.update(source.value_for(kept, None))
        optimizer.load_state_dict(own)


def get_state_dict(
    model: Module, optimizers: Optimizers, *, options: StateDictOptions | None = None
) -> tuple[State, State]:
    """`get_model_state_dict` and `get_optimizer_state_dict`."""
    of_optimizers = get_optimizer_state_dict(model, optimizers, options=options)
    return get_model_state_dict(model, options=options), of_optimizers


def set_state_dict(
    model: Module,
    optimizers: Optimizers,
    *,
    model_state_dict: Mapping[str, Any],
    optim_state_dict: Mapping[str, Any],
    options: StateDictOptions | None = None,
) -> IncompatibleKeys:
    """`set_model_state_dict` and `set_optimizer_state_dict`."""
    report = set_model_state_dict(model, model_state_dict, options=options)
    set_optimizer_state_dict(model, optimizers, optim_state_dict, options=options)
    return report
