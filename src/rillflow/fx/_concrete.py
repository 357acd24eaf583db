"""The arguments with which a function is traced: placeholders, and `concrete_args`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from rillflow._core.callers import warn
from rillflow._core.dtype import DType
from rillflow._core.pytree import TreeSpec, tree_flatten
from rillflow._tensor.assertion import _assert
from rillflow.fx._names import Namespace, is_identifier
from rillflow.fx._pytree import tree_flatten_spec
from rillflow.fx._source import CodeGen
from rillflow.fx.node import has_side_effect
from rillflow.fx.proxy import Proxy, TracerBase

_Function = Callable[..., Any]
_Parameter = inspect.Parameter
_STARS: dict[Any, str] = {_Parameter.VAR_POSITIONAL: "*", _Parameter.VAR_KEYWORD: "**"}


class PHBase:
    """In `concrete_args`, it marks a part of an argument that stays an input."""

    def __repr__(self) -> str:
        return "PH"


PH = PHBase()


@has_side_effect
def _assert_is_none(value: Any, message: str) -> Any:
    if isinstance(value, Proxy):
        return value.tracer.create_proxy("call_function", _assert_is_none, (value, message), {})
    return _assert(value is None, message)


class _NestedCodeGen(CodeGen):
    """The function takes and returns containers, and the graph has their leaves."""

    def __init__(self, parameters: list[str], in_spec: TreeSpec) -> None:
        names = Namespace()
        names.used |= {"self", *(x.lstrip("*") for x in parameters)}
        self._parameters = [
            x if x != "self" and is_identifier(x.lstrip("*")) else names.create_name(x)
            for x in parameters
        ]
        self.in_spec, self.out_spec = in_spec, TreeSpec()

    def _parameter_names(self) -> list[str]:
        return [x.lstrip("*") for x in self._parameters]

    def gen_fn_def(self, free_vars: list[str], maybe_return_annotation: str) -> str:
        head = super().gen_fn_def(self._parameters, maybe_return_annotation)
        leaves = ", ".join(x.split()[0].lstrip("*") for x in free_vars if x != "*")
        given = ", ".join(self._parameter_names())
        return f"{head}\n    [{leaves}] = _flatten_inputs([{given}], _in_spec)"

    def generate_output(self, output_args: Any) -> str:
        return f"return _out_spec.unflatten({output_args!r})"

    def process_inputs(self, *args: Any) -> Any:
        return tree_flatten_spec(list(args), self.in_spec)

    def process_outputs(self, outputs: Any) -> Any:
        return self.out_spec.unflatten(outputs)

    def additional_globals(self) -> list[tuple[str, Any]]:
        specs = [("_in_spec", self.in_spec), ("_out_spec", self.out_spec)]
        return [("_flatten_inputs", tree_flatten_spec), *specs]


def _by_position(function: _Function, parameters: list[_Parameter]) -> _Function:
    """The function, taking one value for each parameter. That of `*args` is the whole tuple."""
    if all(x.kind <= x.POSITIONAL_OR_KEYWORD for x in parameters):
        return function
    if not any(x.kind in _STARS for x in parameters):

        def call(*values: Any) -> Any:
            pairs = list(zip(parameters, values, strict=True))
            keywords = {x.name: value for x, value in pairs if x.kind is x.KEYWORD_ONLY}
            return function(*values[: len(values) - len(keywords)], **keywords)

    else:  # No call can bind a proxy to `*args`, so the code gets plain parameters.
        code = function.__code__.replace(
            co_argcount=len(parameters),
            co_posonlyargcount=0,
            co_kwonlyargcount=0,
            co_flags=function.__code__.co_flags & ~(inspect.CO_VARARGS | inspect.CO_VARKEYWORDS),
        )
        plain = FunctionType(code, function.__globals__, closure=function.__closure__)

        def call(*values: Any) -> Any:
            return plain(**{x.name: value for x, value in zip(parameters, values, strict=True)})

    call.__annotations__ = getattr(function, "__annotations__", {})
    return call


def _default(parameter: _Parameter) -> tuple[Any, ...]:
    return () if parameter.default is parameter.empty else (parameter.default,)


def _specialized(tracer: TracerBase, name: str, parameter: _Parameter, given: Any) -> Any:
    """A given value, with a placeholder for each leaf, and a check that calls pass the same."""
    leaves, spec = tree_flatten(given)
    default = _default(parameter) if spec.is_leaf() else ()
    values = []
    for number, leaf in enumerate(leaves, 1):
        proxy: Any = tracer.create_proxy("placeholder", f"{name.lstrip('*')}_{number}", default, {})
        values.append(proxy if isinstance(leaf, PHBase) else leaf)
        if isinstance(leaf, PHBase):
            continue
        if leaf is None:
            _assert_is_none(proxy, f"{name} was traced as None, and cannot be anything else")
        elif isinstance(leaf, bool | int | float | str | DType) and leaf == leaf:
            _assert(proxy == leaf, f"{name} was traced as {leaf!r}, and cannot be anything else")
        else:
            warn(f"concrete_args: calls cannot be checked to pass the {name} that was traced")
    return spec.unflatten(values)


def _by_name(names: list[str], concrete_args: Any) -> dict[str, Any]:
    if isinstance(concrete_args, tuple):
        if len(names) == 1 and names[0].startswith("*"):
            return {names[0]: concrete_args}
        if len(concrete_args) != len(names):
            raise RuntimeError(
                f"concrete_args: needs one value for each of {names}, got {len(concrete_args)}"
            )
        return dict(zip(names, concrete_args, strict=True))
    if unknown := [name for name in concrete_args or () if name not in names]:
        warn(f"concrete_args: the function has no parameters {unknown}")
    return concrete_args or {}


def create_arguments(
    tracer: TracerBase, function: _Function, bound: list[Any], concrete_args: Any
) -> tuple[_Function, list[Any]]:
    """What to call for a trace, and its arguments. `bound` has the first, which are no inputs."""
    parameters = list(inspect.signature(function).parameters.values())
    is_plain = isinstance(function, FunctionType) and not hasattr(function, "__wrapped__")
    if not is_plain:  # A decorator would unpack the proxy, so the graph takes no further arguments.
        parameters = [x for x in parameters if x.kind not in _STARS]
    if any(x.kind in _STARS for x in parameters[: len(bound)]) or len(parameters) < len(bound):
        raise RuntimeError("trace: forward must have the module as its first parameter")
    inputs = {_STARS.get(x.kind, "") + x.name: x for x in parameters[len(bound) :]}
    given = _by_name(list(inputs), concrete_args)
    is_nested = not all(tree_flatten(given[name])[1].is_leaf() for name in inputs if name in given)
    values = []
    for name, parameter in inputs.items():
        if name in given:
            values.append(_specialized(tracer, name, parameter, given[name]))
            continue
        annotation = None if parameter.annotation is parameter.empty else parameter.annotation
        default = _default(parameter)
        values.append(tracer.create_proxy("placeholder", name, default, {}, type_expr=annotation))
    call = _by_position(function, parameters)
    if not is_nested:
        return call, [*bound, *values]
    codegen = _NestedCodeGen(list(inputs), tree_flatten(values)[1])
    tracer.graph.set_codegen(codegen)

    def flattened(*values: Any) -> list[Any]:
        leaves, codegen.out_spec = tree_flatten(call(*values))
        return leaves

    return flattened, [*bound, *values]
