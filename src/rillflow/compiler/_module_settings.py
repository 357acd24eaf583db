"""Applies each module's `GraphModule` settings: pipeline stages and activation checkpoints."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rillflow._core.pytree import tree_map
from rillflow._core.tensor import Tensor
from rillflow._distributed.placement import Placement
from rillflow._transforms.tracing import GraphTracer
from rillflow.compiler._config import GraphModule
from rillflow.nn.modules.module import Module
from rillflow.utils.checkpoint import checkpoint


def _configured(roots: Iterable[Module]) -> dict[Module, GraphModule]:
    known = GraphModule._known
    return {module: known[module] for root in roots for module in root.modules() if module in known}


def _placement(module: Module, settings: GraphModule) -> Placement | None:
    """A stage with no placement of its own is where its parameters are."""
    own = (x.placement for x in module.parameters() if x.is_global)
    return settings.stage_placement or (None if settings.stage_id is None else next(own, None))


def _move_inputs(placement: Placement, module: Module, args: Any, kwargs: Any) -> Any:
    def move(x: Any) -> Any:
        if not isinstance(x, Tensor) or x.is_local:
            return x
        return x.to_global(placement) if len(x.sbp) == len(placement._shape) else x.to(placement)

    return tree_map(move, (args, kwargs))


def _checkpointed(
    tracer: GraphTracer, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    def contexts() -> Any:
        return contextlib.nullcontext(), tracer.discarding_writes()

    function = functools.partial(forward, **kwargs)
    return checkpoint(function, *args, use_reentrant=False, context_fn=contexts)


@contextlib.contextmanager
def module_settings(tracer: GraphTracer, roots: Iterable[Module]) -> Iterator[None]:
    """In the block, stages move their inputs, and checkpointed modules keep no activations."""
    with contextlib.ExitStack() as undo:
        for module, settings in _configured(roots).items():
            if (placement := _placement(module, settings)) is not None:
                hook = functools.partial(_move_inputs, placement)
                handle = module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
                undo.enter_context(handle)
            if settings.activation_checkpointing:
                own = vars(module)
                undo.callback(own.update, {"forward": own["forward"]} if "forward" in own else {})
                undo.callback(own.pop, "forward")
                own["forward"] = functools.partial(_checkpointed, tracer, module.forward)
        yield


def stages_of(roots: Iterable[Module]) -> dict[Placement, int]:
    """The position of each placement that holds a stage."""
    found = [
        (settings.stage_id, placement)
        for module, settings in _configured(roots).items()
        if settings.stage_id is not None and (placement := _placement(module, settings))
    ]
    ordered = dict.fromkeys(placement for _, placement in sorted(found, key=lambda pair: pair[0]))
    return {placement: position for position, placement in enumerate(ordered)}
