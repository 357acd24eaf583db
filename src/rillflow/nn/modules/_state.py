"""A module's state dict: writing it and loading it."""

from __future__ import annotations

import functools
import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rillflow._core import dialect
from rillflow._core.hooks import Hooks, RemovableHandle, add_hook
from rillflow._core.modes import no_grad
from rillflow._core.tensor import Tensor
from rillflow.nn.modules._conversion import Convertible
from rillflow.nn.parameter import Parameter

_EXTRA_STATE = "_extra_state"
_HOOK_TABLES = (
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


class IncompatibleKeys(NamedTuple):
    """What `load_state_dict` could not match."""

    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not any(self):
            return "<every key matched>"
        missing, unexpected = self
        return f"IncompatibleKeys(missing_keys={missing}, unexpected_keys={unexpected})"


def _without_module(hook: Callable[..., None], module: Any, *arguments: Any) -> None:
    hook(*arguments)


class Stateful(Convertible):
    """The part of `Module` that saves and restores its tensors."""

    _version = 1
    _state_dict_pre_hooks: Hooks
    _state_dict_hooks: Hooks
    _load_state_dict_pre_hooks: Hooks
    _load_state_dict_post_hooks: Hooks

    def __init__(self) -> None:
        super().__init__()
        vars(self).update({table: OrderedDict() for table in _HOOK_TABLES})

    def get_extra_state(self) -> Any:
        """Override this, and `set_extra_state`, to keep other values in the state dict."""
        raise NotImplementedError(f"{type(self).__name__} has no extra state")

    def set_extra_state(self, state: Any) -> None:
        """Restore what `get_extra_state` gave."""
        raise NotImplementedError(f"{type(self).__name__} has no extra state")

    def register_state_dict_pre_hook(self, hook: Callable[..., None]) -> RemovableHandle:
        """Call `hook(module, prefix, keep_vars)` before the state dict is written."""
        return add_hook(self._state_dict_pre_hooks, hook)

    def register_state_dict_post_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(module, state_dict, prefix, local_metadata)` after it is written."""
        return add_hook(self._state_dict_hooks, hook)

    def register_load_state_dict_pre_hook(self, hook: Callable[..., None]) -> RemovableHandle:
        """Call `hook(module, *arguments of _load_from_state_dict)` before loading."""
        return add_hook(self._load_state_dict_pre_hooks, hook)

    def register_load_state_dict_post_hook(self, hook: Callable[..., None]) -> RemovableHandle:
        """Call `hook(module, incompatible_keys)` after loading. It may edit the lists."""
        return add_hook(self._load_state_dict_post_hooks, hook)

    # Libraries register their hooks under these older names.
    _register_state_dict_hook = register_state_dict_post_hook

    def _register_load_state_dict_pre_hook(
        self, hook: Callable[..., None], with_module: bool = False
    ) -> RemovableHandle:
        adapted = hook if with_module else functools.partial(_without_module, hook)
        return self.register_load_state_dict_pre_hook(adapted)

    def _own_state(self) -> dict[str, Tensor]:
        members, passing = self._parameters | self._buffers, self._non_persistent_buffers_set
        return {name: x for name, x in members.items() if x is not None and name not in passing}

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        for name, tensor in self._own_state().items():
            destination[prefix + name] = tensor if keep_vars else tensor.detach()
        if type(self).get_extra_state is not Stateful.get_extra_state:
            destination[prefix + _EXTRA_STATE] = self.get_extra_state()

    def state_dict(
        self, destination: Any = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """The parameters and persistent buffers by dotted path. They share the module's memory.

        >>> list(nn.Linear(2, 3).state_dict())
        ['weight', 'bias']
        """
        if destination is None:
            destination = OrderedDict()
            destination._metadata = OrderedDict()
        metadata = {"version": self._version}
        getattr(destination, "_metadata", {})[prefix[:-1]] = metadata
        for hook in self._state_dict_pre_hooks.values():
            hook(self, prefix, keep_vars)
        self._save_to_state_dict(destination, prefix, keep_vars)
        for name, child in self._modules.items():
            if child is not None:
                child.state_dict(
                    destination=destination, prefix=f"{prefix}{name}.", keep_vars=keep_vars
                )
        for hook in self._state_dict_hooks.values():
            if (changed := hook(self, destination, prefix, metadata)) is not None:
                destination = changed
        return destination

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Load this module's own tensors. Subclasses override it to read older layouts."""
        reports = missing_keys, unexpected_keys, error_msgs
        for hook in list(self._load_state_dict_pre_hooks.values()):
            hook(self, state_dict, prefix, local_metadata, strict, *reports)
        own: dict[str, Any] = self._own_state()
        if type(self).set_extra_state is not Stateful.set_extra_state:
            own[_EXTRA_STATE] = None
        for name, tensor in own.items():
            key = prefix + name
            if key not in state_dict:
                missing_keys += [key] if strict else []
            elif name == _EXTRA_STATE:
                self.set_extra_state(state_dict[key])
            elif fault := self._load_tensor(name, tensor, state_dict[key], local_metadata):
                error_msgs.append(f"{key} {fault}")
        for key in state_dict if strict else ():
            if key.startswith(prefix):
                name, dot, _ = key[len(prefix) :].partition(".")
                if name not in (self._modules if dot else own):
                    unexpected_keys.append(key)

    def _load_tensor(
        self, name: str, tensor: Tensor, value: Any, metadata: dict[str, Any]
    ) -> str | None:
        """Load one tensor, or say what is wrong with it."""
        if isinstance(value, np.ndarray) and dialect.current().converts_operands:
            value = tensor.new_tensor(value, device="cpu" if tensor.is_meta else None)
        if not isinstance(value, Tensor):
            return f"must be a tensor, not {type(value).__name__}"
        if not tensor.ndim and value.shape == (1,):
            value = value[0]
        if value.shape != tensor.shape:
            return (
                f"has a size mismatch: {tuple(value.shape)} in the state dict,"
                f" {tuple(tensor.shape)} in the module"
            )
        if not metadata.get("assign_to_params_buffers"):
            if value.is_meta and not tensor.is_meta:
                return "is on the meta device, so it has no values to load"
            if tensor.is_meta and not value.is_meta:
                advice = "is on the meta device and stays empty; pass assign=True"
                warnings.warn(f"load_state_dict: {name} {advice}", stacklevel=2)
            with no_grad():
                tensor.copy_(value)
        elif isinstance(tensor, Parameter):
            parameter = value if isinstance(value, Parameter) else Parameter(value, False)
            setattr(self, name, parameter.requires_grad_(tensor.requires_grad))
        else:
            setattr(self, name, value)
        return None

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Copy a state dict's values in, or with `assign`, take its tensors themselves.

        With `strict`, the keys must match the module's exactly.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"load_state_dict: expected a mapping, not {type(state_dict).__name__}")
        report, faults = IncompatibleKeys([], []), list[str]()
        versions = getattr(state_dict, "_metadata", None) or {}

        def load(module: Stateful, entries: dict[str, Any], prefix: str) -> None:
            metadata = {**versions.get(prefix[:-1], {}), "assign_to_params_buffers": assign}
            module._load_from_state_dict(entries, prefix, metadata, True, *report, faults)
            for name, child in module._modules.items():
                if child is not None:
                    path = f"{prefix}{name}."
                    load(child, {k: v for k, v in entries.items() if k.startswith(path)}, path)
            for hook in module._load_state_dict_post_hooks.values():
                hook(module, report)

        load(self, OrderedDict(state_dict), "")
        for kind, keys in zip(("missing", "unexpected"), report, strict=True):
            if strict and keys:
                faults.append(f"{kind} keys: {', '.join(keys)}")
        if faults:
            heading = f"load_state_dict: the state does not fit {type(self).__name__}:"
            raise RuntimeError("\n  ".join([heading, *faults]))
        return report
