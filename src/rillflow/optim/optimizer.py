"""The base class of optimizers."""

from __future__ import annotations

import copy
import functools
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from enum import Enum
from typing import Any, TypeAlias

from rillflow._core import dialect
from rillflow._core.checks import describe
from rillflow._core.hooks import Hooks, RemovableHandle, add_hook
from rillflow._core.tensor import Tensor
from rillflow._tensor.gradients import clear_gradients
from rillflow.nn.utils import clip_grad_norm_

__all__ = [
    "Optimizer", "ParamGroup", "ParamsT", "StateDict", "register_optimizer_step_post_hook",
    "register_optimizer_step_pre_hook", "required",
]  # fmt: skip

Group: TypeAlias = dict[str, Any]
Hook: TypeAlias = Callable[..., Any]
ParamsT: TypeAlias = Iterable[Tensor] | Iterable[Group] | Iterable[tuple[str, Tensor]]
StateDict: TypeAlias = dict[str, Any]

required = Enum("Default", ["required"]).required  # type: ignore[attr-defined]
"""The default of a hyperparameter that every group must set."""

_EVENTS = (
    "step_pre", "step_post", "state_dict_pre", "state_dict_post", "load_state_dict_pre",
    "load_state_dict_post",
)  # fmt: skip
_BEFORE_ANY_STEP: Hooks = OrderedDict()
_AFTER_ANY_STEP: Hooks = OrderedDict()


def register_optimizer_step_pre_hook(hook: Hook) -> RemovableHandle:
    """Like `Optimizer.register_step_pre_hook`, for all optimizers."""
    return add_hook(_BEFORE_ANY_STEP, hook)


def register_optimizer_step_post_hook(hook: Hook) -> RemovableHandle:
    """Like `Optimizer.register_step_post_hook`, for all optimizers."""
    return add_hook(_AFTER_ANY_STEP, hook)


def _with_step_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        self: Optimizer = args[0]
        if type(self).step is not hooked:  # A subclass's step has run the hooks already.
            return step(*args, **kwargs)
        for hook in (*_BEFORE_ANY_STEP.values(), *Optimizer._hooks(self, "step_pre").values()):
            if (changed := hook(self, args, kwargs)) is not None:
                if not (isinstance(changed, tuple) and len(changed) == 2):
                    raise RuntimeError(
                        f"step: a hook must return None or (args, kwargs), not {describe(changed)}"
                    )
                args, kwargs = changed
        self._opt_called = True
        loss = step(*args, **kwargs)
        for hook in (*Optimizer._hooks(self, "step_post").values(), *_AFTER_ANY_STEP.values()):
            hook(self, args, kwargs)
        return loss

    vars(hooked)["_wrapped_by_lr_sched"] = True  # Schedules take it to mean `_opt_called` is kept.
    return hooked


class ParamGroup(dict[str, Any]):
    """A group in OneFlow's dialect: the dict `parameters`, completed by `default_options`."""

    def __init__(self, parameters: Group, default_options: Group | None = None) -> None:
        super().__init__(default_options or {}, **parameters)

    @property
    def parameters(self) -> list[Tensor]:
        """The entry "params"."""
        return self["params"]


def _in_dialect(group: Group) -> Group:
    return ParamGroup(group) if dialect.current().has_oneflow_optimizers else group


class Optimizer:
    """Groups of parameters, each with its hyperparameters, and some state for each parameter.

    `params` holds tensors, (name, tensor) pairs, or dicts with a "params" entry and their own
    hyperparameters. Subclasses define `step`.
    """

    _opt_called: bool

    def __init__(self, params: ParamsT, defaults: Group) -> None:
        name = type(self).__name__
        if isinstance(params, Tensor) or not isinstance(params, Iterable):
            raise TypeError(
                f"{name}: params must be an iterable of tensors or of dicts, not {describe(params)}"
            )
        self.defaults = defaults
        for event in _EVENTS:
            Optimizer._hooks(self, event)
        self.state: dict[Tensor, Any] = defaultdict(dict)
        self.param_groups: list[Group] = []
        entries: list[Any] = list(params)
        if not (entries or dialect.current().has_oneflow_optimizers):
            raise ValueError(f"{name}: params is empty")
        for group in entries if entries and isinstance(entries[0], dict) else [{"params": entries}]:
            self.add_param_group(group)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "step" in vars(cls):
            cls.step = _with_step_hooks(cls.step)  # type: ignore[method-assign]

    def _patch_step_function(self) -> None:
        """Wrappers call this to get step hooks, which every subclass here has already."""

    def __getstate__(self) -> dict[str, Any]:
        return {"defaults": self.defaults, "state": self.state, "param_groups": self.param_groups}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __repr__(self) -> str:
        groups = (
            f"\nParameter Group {number}\n"
            + "".join(f"    {key}: {group[key]}\n" for key in sorted(group.keys() - {"params"}))
            for number, group in enumerate(self.param_groups)
        )
        return f"{type(self).__name__} ({''.join(groups)})"

    def add_param_group(self, param_group: Group) -> None:
        """Add parameters. Hyperparameters that the group leaves out take the defaults."""
        name = type(self).__name__
        if not isinstance(param_group, dict) or isinstance(param_group.get("params"), set | None):
            raise TypeError(f"{name}: a group must be a dict whose 'params' are in a fixed order")
        given = param_group["params"]
        params: list[Any] = [given] if isinstance(given, Tensor) else list(given)
        if pairs := [entry for entry in params if isinstance(entry, tuple)]:
            if len(pairs) != len(params):
                raise ValueError(f"{name}: all of a group's parameters must have names, or none")
            param_group["param_names"], params = map(list, zip(*pairs, strict=True))
        self._check_newcomers(params, "param_names" in param_group)
        param_group["params"] = params
        for key, default in self.defaults.items():
            if param_group.setdefault(key, default) is required:
                raise ValueError(f"{name}: {key} has no default, so each group must set it")
        self._check_group(param_group)
        self.param_groups.append(_in_dialect(param_group))

    def _check_newcomers(self, params: list[Any], have_names: bool) -> None:
        name, differentiable = type(self).__name__, self.defaults.get("differentiable")
        for parameter in params:
            if not isinstance(parameter, Tensor):
                raise TypeError(f"{name}: only tensors can be optimized, not {describe(parameter)}")
            if not (parameter.is_leaf or differentiable or parameter.retains_grad):
                raise ValueError(
                    f"{name}: only leaves can be optimized, but a parameter is the result of an"
                    " operator; detach it, and then call requires_grad_()"
                )
        if self.param_groups and have_names != ("param_names" in self.param_groups[0]):
            raise ValueError(f"{name}: all groups must name their parameters, or none")
        if not set(params).isdisjoint(Optimizer._parameters(self)):
            raise ValueError(f"{name}: a parameter may be in one group only")
        if len(set(params)) != len(params):
            warnings.warn(f"{name}: a parameter is listed twice, and will move twice", stacklevel=3)

    def _check_group(self, group: Group) -> None:
        """Refuse a new group that this kind of optimizer cannot work with."""

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the parameters' gradients, or fill them with zeros."""
        clear_gradients(Optimizer._parameters(self), set_to_none)

    def clip_grad(self, error_if_nonfinite: bool = False) -> None:
        """Limit the gradients' joint norm in each group that has a "clip_grad_max_norm".

        Its "clip_grad_norm_type" says which norm, by default the Euclidean one.
        """
        for group in self.param_groups:
            if (limit := group.get("clip_grad_max_norm")) is not None:
                order = group.get("clip_grad_norm_type", 2.0)
                clip_grad_norm_(
                    group["params"], limit, order, error_if_nonfinite=error_if_nonfinite
                )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters. A `closure` recomputes the loss, which is then returned."""
        raise NotImplementedError(f"{type(self).__name__} defines no step")

    def _hooks(self, event: str) -> Hooks:
        """Made on demand, since wrappers and unpickled optimizers never ran `__init__`.

        This and `_parameters` are called through the class: subclasses use both names for data.
        """
        return vars(self).setdefault(f"_optimizer_{event}_hooks", OrderedDict())

    def _through_hooks(self, event: str, state_dict: StateDict) -> StateDict:
        for hook in list(Optimizer._hooks(self, event).values()):
            changed = hook(self, state_dict)
            state_dict = state_dict if changed is None else changed
        return state_dict

    def _call_hooks(self, event: str) -> None:
        for hook in list(Optimizer._hooks(self, event).values()):
            hook(self)

    def register_step_pre_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(optimizer, args, kwargs)` before each step. It may return new arguments."""
        return add_hook(Optimizer._hooks(self, "step_pre"), hook)

    def register_step_post_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(optimizer, args, kwargs)` after each step."""
        return add_hook(Optimizer._hooks(self, "step_post"), hook)

    def register_state_dict_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer)` before `state_dict`."""
        return add_hook(Optimizer._hooks(self, "state_dict_pre"), hook, prepend=prepend)

    def register_state_dict_post_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer, state_dict)` after `state_dict`. It may return a replacement."""
        return add_hook(Optimizer._hooks(self, "state_dict_post"), hook, prepend=prepend)

    def register_load_state_dict_pre_hook(
        self, hook: Hook, prepend: bool = False
    ) -> RemovableHandle:
        """Call `hook(optimizer, state_dict)` before loading. It may return a replacement."""
        return add_hook(Optimizer._hooks(self, "load_state_dict_pre"), hook, prepend=prepend)

    def register_load_state_dict_post_hook(
        self, hook: Hook, prepend: bool = False
    ) -> RemovableHandle:
        """Call `hook(optimizer)` after `load_state_dict`."""
        return add_hook(Optimizer._hooks(self, "load_state_dict_post"), hook, prepend=prepend)

    def state_dict(self) -> StateDict:
        """The state and the groups, with numbers in place of the parameters. PyTorch loads it."""
        self._call_hooks("state_dict_pre")
        numbers = {
            parameter: number for number, parameter in enumerate(Optimizer._parameters(self))
        }
        state = {
            numbers[key] if isinstance(key, Tensor) else key: value
            for key, value in self.state.items()
        }
        groups = [
            {**group, "params": [numbers[parameter] for parameter in group["params"]]}
            for group in self.param_groups
        ]
        return self._through_hooks("state_dict_post", {"state": state, "param_groups": groups})

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Continue from a copy of what `state_dict` gave, for groups of the same sizes."""
        state_dict = self._through_hooks("load_state_dict_pre", dict(state_dict))
        if missing := {"state", "param_groups"} - state_dict.keys():
            raise KeyError(f"load_state_dict: an optimizer's state must have {sorted(missing)}")
        saved = copy.deepcopy(state_dict["param_groups"])
        own, theirs = ([len(g["params"]) for g in groups] for groups in (self.param_groups, saved))
        if own != theirs:
            raise ValueError(
                f"load_state_dict: the optimizer's groups have {own} parameters, but the state's"
                f" have {theirs}"
            )
        numbers = (number for group in saved for number in group["params"])
        owners = dict(zip(numbers, Optimizer._parameters(self), strict=True))
        state: dict[Any, Any] = defaultdict(dict)
        for key, value in state_dict["state"].items():
            state[owners.get(key, key)] = _copy_for(owners[key], value) if key in owners else value
        groups = []
        for old, new in zip(self.param_groups, saved, strict=True):
            names = {"param_names": old["param_names"]} if "param_names" in old else {}
            # An older checkpoint lacks the hyperparameters that were added since.
            groups.append(_in_dialect({**self.defaults, **names, **new, "params": old["params"]}))
        self.__setstate__({"state": state, "param_groups": groups})
        self._call_hooks("load_state_dict_post")


def _copy_for(parameter: Tensor, value: Any, key: Any = None) -> Any:
    """Some state, with the parameter's device and precision. A step count stays on the host."""
    if isinstance(value, dict):
        return {name: _copy_for(parameter, item, name) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_copy_for(parameter, item) for item in value)
    if not isinstance(value, Tensor):
        return value
    if key == "step":
        return value._spec.to_plain(value).detach().to("cpu", copy=True)
    follows = value.is_floating_point() and parameter.is_floating_point()
    dtype = parameter.dtype if follows else value.dtype
    if not parameter.is_global:
        return value.detach().to(device=parameter.device, dtype=dtype, copy=True)
    is_sharded_alike = value.shape == parameter.shape
    state = parameter.new_empty(value.shape, dtype=dtype)
    state = state.to_global(sbp=parameter.sbp) if is_sharded_alike else state
    return state.copy_(value.detach().to(parameter._spec.device))
