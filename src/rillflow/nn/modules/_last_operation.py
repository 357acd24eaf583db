"""The old backward hook, which sees the gradients of a module's last operation as PyTorch has it.

PyTorch's operations are not our primitives: some take their operands in another order, and some are
several nodes here. Where the two cannot be matched, `grad_input` raises when it is read, so a hook
that only wants `grad_output` works on any module.
"""

from __future__ import annotations

import functools
import sys
import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn

from rillflow._core.autograd.graph import Grads, Node
from rillflow._core.autograd.vjp import PrimitiveNode
from rillflow._core.dialect import own_module
from rillflow._core.modes import modes, switched
from rillflow._core.tensor import Tensor

Hook = Callable[[tuple[Any, ...], tuple[Any, ...]], Any]
Places = Sequence[int | None]
"""For each of PyTorch's operands, its position among ours. None stands for one with no gradient."""

_OF_ONE_OPERAND = """celu elu embedding gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu
    logsigmoid mish pick relu resample sigmoid silu softmax softplus softshrink tanh threshold"""
_PLACES: dict[str, Places] = dict.fromkeys(_OF_ONE_OPERAND.split(), (0,)) | {
    "batch_norm": (0, 3, 4),
    "masked_scale": (1, None),
}
_CONVOLUTIONS = ("conv", "conv_input_grad")
# Composites end in these too, so they count only if the operator that was called is no other.
_ARITHMETIC = ("abs", "add", "cat", "div", "exp", "log", "mul", "neg", "sub", "sum", "view")
_ARITHMETIC_OPERATORS = (
    *_ARITHMETIC, "binary", "flatten", "reshape", "true_divide", "unary", "unflatten", "view_as",
)  # fmt: skip
_ADAPTIVE = ("AdaptiveAvgPool2d", "AdaptiveAvgPool3d")
_SEE_THROUGH = ("Dropout", "Flatten", "Identity", "Unflatten")

_plain_arithmetic: weakref.WeakSet[Node] = weakref.WeakSet()


class _Unmatched(tuple[Any, ...]):
    """A `grad_input` that cannot be read."""

    def refuse(self, *arguments: object) -> NoReturn:
        raise NotImplementedError(
            "register_backward_hook: the module's last operation is not recorded as in PyTorch, so"
            " the hook can only read grad_output; use register_full_backward_hook"
        )

    __getitem__ = __iter__ = __len__ = __contains__ = __add__ = refuse

    def __repr__(self) -> str:
        return "<grad_input, which only register_full_backward_hook can give for this module>"


class _WithBias(Node):
    """A product and the addition of its bias, as one node."""

    __slots__ = ("_product",)

    def __init__(self, addition: Node, product: Node) -> None:
        edge = addition.edges[1]
        if edge and _primitive(product) in _CONVOLUTIONS:
            edge = edge[0].edges[0]  # Past the view that lines the bias up with the channels.
        super().__init__((*product.edges, edge), product.specs)
        self._product = product
        self.sequence = addition.sequence - 0.5  # type: ignore[assignment]  # After its operands.
        addition.edges = (self, 0), None

    def backward(self, grads: Grads, needs: Sequence[bool]) -> Sequence[Tensor | None]:
        grad: Any = grads[0]
        others = [dim for dim in range(grad.ndim) if dim != 1]
        return *self._product.backward(grads, needs[:2]), grad.sum(others) if needs[2] else None

    def release(self) -> None:
        self._product.release()


def _primitive(node: Node | None) -> str:
    return node.call.primitive.name if isinstance(node, PrimitiveNode) else ""


def _call(node: Any) -> Any:
    return node.call


def _last_layer(module: Any) -> str:
    """The name of the built-in layer that a module is or ends with, if that is known."""
    forward = getattr(module.forward, "__func__", None)
    if forward is None or not own_module(forward).startswith("rillflow.nn.modules."):
        return ""
    name = next(c.__name__ for c in type(module).__mro__ if own_module(c).startswith("rillflow."))
    if name == "Sequential":
        return _last_layer(module[-1]) if len(module) else ""
    return "" if name in _SEE_THROUGH else name


def _checked(returned: Any, count: int) -> Sequence[Any]:
    if not isinstance(returned, tuple | list):
        raise TypeError(
            f"backward: a module's hook must return a tuple or None, not {type(returned).__name__}"
        )
    if len(returned) != count:
        raise RuntimeError(
            f"backward: a module's hook must return {count} gradients or None, got {len(returned)}"
        )
    return returned


def _hook_operands(
    node: Node, hook: Hook, places: Places, transposed: int | None = None, results: int = 1
) -> None:
    """`transposed` is the position of an operand that PyTorch's operation gets transposed."""

    def turned(place: int | None, grad: Any) -> Any:
        return grad.t() if place == transposed and isinstance(grad, Tensor) else grad

    def adapted(grads: tuple[Any, ...], incoming: tuple[Any, ...]) -> Any:
        shown = tuple(None if place is None else turned(place, grads[place]) for place in places)
        if (returned := hook(shown, (incoming[0], *[None] * (results - 1)))) is None:
            return None
        changed = dict(zip(places, _checked(returned, len(places)), strict=True))
        return [turned(place, changed.get(place, grad)) for place, grad in enumerate(grads)]

    node.register_hook(adapted)


def _hook_chain(last: Node, first: Node, hook: Hook) -> None:
    """For an operation of one operand that is two nodes here."""
    seen: list[Any] = [None]
    last.register_hook(lambda _, incoming: seen.__setitem__(0, incoming))

    def on_first(grads: tuple[Any, ...], _: object) -> Any:
        incoming, seen[0] = seen[0], None
        return hook(grads, incoming)

    _hook_operands(first, on_first, (0,))


def _hook_reshape(node: Node, hook: Hook, shape: Sequence[int]) -> None:
    """For an operation that PyTorch ends by reshaping a result of this shape."""

    def adapted(incoming: tuple[Any, ...]) -> Any:
        grad = incoming[0].reshape(shape)
        for each in hooks:
            if (returned := each((grad,), incoming)) is not None:
                (grad,) = _checked(returned, 1)
        return (None if grad is None else grad.reshape(incoming[0].shape),)

    hooks = node.metadata.setdefault("module_hooks", [])  # All of them see the same grad_output.
    if not hooks:
        node.register_prehook(adapted)
    hooks.append(hook)


def _hook_unmatched(node: Node, hook: Hook) -> None:
    def adapted(_: object, incoming: tuple[Any, ...]) -> None:
        if (returned := hook(unmatched := _Unmatched(), incoming)) is not unmatched:
            return None if returned is None else unmatched.refuse()

    node.register_hook(adapted)


def _pads_evenly(convolution: Node) -> bool:
    """Otherwise PyTorch pads the input first."""
    sliding = _call(convolution).attrs["sliding"]
    return _primitive(convolution) != "conv" or sliding.before == sliding.after


def _hook_biased(node: Node, inner: Node, hook: Hook, layer: str) -> bool:
    """For an addition whose first operand is a product."""
    shape, addend = node.specs[0].shape, _call(node).operands[1].shape
    if isinstance(inner, _WithBias):  # Another hook has been here.
        joined, product = inner, inner._product
    elif _primitive(inner) == "matmul":
        if layer != "Linear" or len(shape) != 2:
            return False
        joined, product = _WithBias(node, inner), inner
    elif (edge := node.edges[1]) and _primitive(edge[0]) != "view":
        return False
    elif addend == (shape[1], *[1] * (len(shape) - 2)) and _pads_evenly(inner):
        joined, product = _WithBias(node, inner), inner
    else:
        return False
    _hook_operands(joined, hook, (2, 0, 1) if _primitive(product) == "matmul" else (0, 1, 2))
    return True


def _hook_matched(node: Node, hook: Hook, layer: str) -> bool:
    """Put the hook on, if we know the operation that PyTorch would have recorded last."""
    name, shape = _primitive(node), node.specs[0].shape
    if not name:  # A `Function` has the same node in both.
        if is_function := hasattr(node, "_function"):
            node.register_hook(hook)
        return is_function
    if node in _plain_arithmetic and not layer:
        if places := _arithmetic_places(node):
            _hook_operands(node, hook, places)
        return bool(places)
    operands, inner = _call(node).operands, node.edges[0][0] if node.edges[0] else None
    if (name == "linear" or layer == "Linear") and len(shape) != 2:
        if name == "linear" and operands[2] is not None and not operands[0].is_contiguous:
            return False
        _hook_reshape(node, hook, (-1, shape[-1]))
    elif name == "linear":
        _hook_operands(node, hook, (0, 1) if operands[2] is None else (2, 0, 1), transposed=1)
    elif name == "matmul" and len(shape) == 2:
        _hook_operands(node, hook, (0, 1))
    elif name in _CONVOLUTIONS and _pads_evenly(node):
        _hook_operands(node, hook, (0, 1, None))
    elif name == "add" and inner and _adds_bias(node, inner):
        return _hook_biased(node, inner, hook, layer)
    elif name == "div" and inner and _averages(inner, layer):
        _hook_chain(node, inner, hook)
    elif name == "group_norm" and layer.startswith("InstanceNorm"):
        _hook_reshape(node, hook, (1, -1, *shape[2:]))
    elif name == "group_norm":
        _hook_operands(node, hook, (0, 1, 2), results=3)
    elif name == "row_norm" and _call(node).attrs["centred"]:
        _hook_operands(node, hook, (0, 1, 2))
    elif (name == "max_pool" and len(shape) > 3) or (name == "mean" and layer in _ADAPTIVE):
        _hook_operands(node, hook, (0,))
    elif name in _PLACES and layer != "PReLU":
        _hook_operands(node, hook, _PLACES[name])
    else:
        return False
    return True


def _adds_bias(addition: Node, inner: Node) -> bool:
    """Whether a product gets an addend of lower rank, as it would from a layer."""
    addend = _call(addition).operands[1]
    is_product = isinstance(inner, _WithBias) or _primitive(inner) in (*_CONVOLUTIONS, "matmul")
    return is_product and 0 < len(addend.shape) < len(addition.specs[0].shape)


def _averages(inner: Node, layer: str) -> bool:
    """Whether a division's numerator is the sums of a pooling."""
    if _primitive(inner) == "conv":
        return _call(inner).operands[1].is_expanded and inner.specs[0].ndim > 3
    return _primitive(inner) == "sum" and layer in _ADAPTIVE


def _arithmetic_places(node: Node) -> Places | None:
    """PyTorch puts a number last, or leaves it out, or ends with another operation."""
    operands = _call(node).operands
    if not operands[0].is_number:
        return range(len(operands))
    return {"add": (1, None), "mul": (1, None), "sub": (1,)}.get(_primitive(node))


def _note_arithmetic(node: Node) -> None:
    if _primitive(node) not in _ARITHMETIC:
        return
    called = ""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        home = frame.f_globals.get("__name__", "")
        if not home.startswith(("rillflow._core.", "rillflow._ops.", "rillflow._tensor.")):
            break
        if home.startswith("rillflow._ops."):
            called = frame.f_code.co_qualname.partition(".")[0]
    if called in _ARITHMETIC_OPERATORS:
        _plain_arithmetic.add(node)


def noting_arithmetic() -> AbstractContextManager[None]:
    """In the block, arithmetic that a `forward` calls is told from a composite's last step."""
    modes.notes_origins = True
    return switched(on_record=_note_arithmetic)


def hook_last_operation(module: Any, result: Any, hook: Callable[..., Any]) -> None:
    """Put a module's hook on the operation that gave its first tensor."""
    if isinstance(result, Mapping):
        result = [value for value in result.values() if isinstance(value, Tensor)]
    if isinstance(result, tuple | list) and result:
        hook_last_operation(module, result[0], hook)
    elif isinstance(result, Tensor) and (node := result.grad_fn) is not None:
        bound = functools.partial(hook, module)
        if not _hook_matched(node, bound, _last_layer(module)):
            _hook_unmatched(node, bound)
