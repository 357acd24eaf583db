"""`freeze`, which gives a module its own tensors and ends its training."""

from __future__ import annotations

import copy
import operator
from collections.abc import Sequence
from typing import Any

from rillflow._core.checks import describe
from rillflow.jit._script import ScriptModule


class FrozenModule(ScriptModule):
    """It has no parameters, buffers or children. Their values are part of its program."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        vars(self).update(
            _frozen=copy.deepcopy(module).eval().requires_grad_(False), training=False
        )

    def __getattr__(self, name: str) -> Any:
        if "_frozen" not in vars(self) or name.startswith("__"):
            return super().__getattr__(name)
        return getattr(self._frozen, name)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._frozen._apply(*args, **kwargs)
        return self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._frozen(*args, **kwargs)


def freeze(
    mod: ScriptModule, preserved_attrs: Sequence[str] | None = None, optimize_numerics: bool = True
) -> ScriptModule:
    """A copy of a module in evaluation mode, which has no parameters and cannot train.

    Every attribute and method is preserved. `optimize_numerics` is a hint, which does nothing.
    """
    if not isinstance(mod, ScriptModule):
        raise RuntimeError(f"freeze: needs what jit.trace or jit.script gave, not {describe(mod)}")
    if mod.training:
        raise RuntimeError("freeze: the module must be in evaluation mode; call eval() first")
    for name in preserved_attrs or ():
        try:
            operator.attrgetter(name)(mod)
        except AttributeError:
            raise RuntimeError(f"freeze: the module has no {name} to preserve") from None
    return mod if isinstance(mod, FrozenModule) else FrozenModule(mod)


def optimize_for_inference(
    mod: ScriptModule, other_methods: Sequence[str] | None = None
) -> ScriptModule:
    """`freeze`, after `eval()`. It makes nothing faster; `compile` does."""
    return freeze(mod.eval() if isinstance(mod, ScriptModule) else mod, other_methods)
