"""A model's graph for TensorBoard: the primitives of one call, grouped by their modules."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from rillflow._core.modes import no_grad
from rillflow._core.pytree import tree_leaves
from rillflow._core.tensor import Tensor
from rillflow.nn.modules.module import Module
from rillflow.utils._observer import observing
from rillflow.utils.tensorboard._library import messages


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


class _Drawing:
    def __init__(self, model: Module) -> None:
        self.graph = messages("graph").GraphDef(versions={"producer": 22})
        root = type(model).__name__
        state = *model.named_parameters(root), *model.named_buffers(root)
        self._state = {id(x): path for path, x in state}
        # By the `id` of a tensor, or of its storage for an alias. It is kept, so `id`s are unique.
        self._sources: dict[int, tuple[str, Tensor]] = {}
        self._uses: Counter[str] = Counter()

    def add(self, path: str, op: str, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        self._uses[path] += 1
        name = path.replace(".", "/") + (f"_{n}" if (n := self._uses[path]) > 1 else "")
        sources = list(map(self._source, inputs))
        node = self.graph.node.add(name=name, op=op, input=sources)
        for index, x in enumerate(results):
            node.attr["_output_shapes"].list.shape.add(dim=[{"size": n} for n in x.shape])
            self._sources[id(x)] = source = f"{name}:{index}" if index else name, x
            if any(x is operand for operand in inputs) or id(x._storage) not in self._sources:
                self._sources[id(x._storage)] = source

    def _source(self, x: Tensor) -> str:
        if id(x) not in self._sources and id(x._storage) not in self._sources:
            is_state = id(x) in self._state
            self.add(
                self._state.get(id(x), "constant"), "Parameter" if is_state else "Const", (), [x]
            )
        return (self._sources.get(id(x)) or self._sources[id(x._storage)])[0]

    def observe(
        self, name: str, operands: Sequence[Any], result: Any, paths: Sequence[str]
    ) -> None:
        self.add(".".join([*paths[-1:], f"[{name}]"]), name, _tensors(operands), _tensors(result))


def graph_of(model: Module, inputs: Any) -> Any:
    """The `GraphDef` of one call in evaluation mode. A tuple or a list holds the arguments."""
    arguments = inputs if isinstance(inputs, tuple | list) else () if inputs is None else (inputs,)
    drawing, flags = _Drawing(model), [(module, module.training) for module in model.modules()]
    for x in _tensors(arguments):
        drawing.add("input.x", "Input", (), [x])
    try:
        model.eval()
        with no_grad(), observing(drawing.observe):
            result = model(*arguments)
    finally:
        for module, is_training in flags:
            module.training = is_training
    for x in _tensors(result):
        drawing.add("output.y", "Output", [x], ())
    return drawing.graph
