"""From one function to its public forms: function, method, in-place form and `out=`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from enum import Flag, auto
from types import FunctionType
from typing import Any, TypeVar, cast

from rillflow._core.dispatch import mutation, overrides
from rillflow._core.dispatch.entry import entry
from rillflow._core.duals import is_differentiated
from rillflow._core.methods import TensorMethods
from rillflow._core.modes import modes
from rillflow._core.tensor import Tensor

F = TypeVar("F", bound=Callable[..., Any])


class Form(Flag):
    """Where an operator appears. `INPLACE` adds a form `name_` that writes to its input."""

    FLOW = auto()
    METHOD = auto()
    PROPERTY = auto()
    NN = auto()
    LINALG = auto()
    FFT = auto()
    SPECIAL = auto()
    SPARSE = auto()
    INPLACE = auto()

    # Publishing asks for the same few sets thousands of times, and `Flag` is slow at it.
    __hash__ = object.__hash__
    __and__ = functools.cache(Flag.__and__)


FLOW, METHOD, PROPERTY, NN = Form.FLOW, Form.METHOD, Form.PROPERTY, Form.NN
LINALG, FFT, SPECIAL, INPLACE = Form.LINALG, Form.FFT, Form.SPECIAL, Form.INPLACE
SPARSE = Form.SPARSE
EVERYWHERE = FLOW | METHOD | INPLACE
_FUNCTIONS, _MEMBERS = FLOW | NN | LINALG | FFT | SPECIAL | SPARSE, METHOD | PROPERTY

PATHS = {
    FLOW: "", METHOD: "Tensor", PROPERTY: "Tensor", NN: "nn.functional", LINALG: "linalg",
    FFT: "fft", SPECIAL: "special", SPARSE: "sparse",
}  # fmt: skip
NAMESPACES: dict[Form, dict[str, Callable[..., Any]]] = {form: {} for form in PATHS}

_IN_PLACE_FUNCTIONS = {
    FLOW: """
        abs acos acosh addmv arccos arccosh arcsin arcsinh arctan arctanh asin asinh atan atanh ceil
        celu clamp clamp_max clamp_min clip conj_physical cos cosh deg2rad erf erfc exp exp2 expm1
        fix floor frac gcd i0 index_put lcm ldexp lerp log log10 log1p log2 logit nan_to_num neg
        negative rad2deg reciprocal relu round rrelu rsqrt selu sigmoid sin sinc sinh sqrt square
        tan tanh threshold trunc xlogy
    """,
    NN: "celu elu hardtanh leaky_relu relu rrelu selu threshold",
}
"""The in-place forms that PyTorch or OneFlow has as functions. The others are only methods."""

_NO_TENSORS = ("bool", "complex", "float", "int", "str", "DType", "np.ndarray")


def operator(
    forms: Form, *, name: str | None = None, aliases: Sequence[str] = (), planned: bool = True
) -> Callable[[F], F]:
    """Publish a function as an operator.

    A function that ends in a primitive may declare `out` and pass it on; its in-place form then
    writes directly. For any other, the result is computed and copied. One that is not `planned`,
    or that returns no tensor, never looks for a plan.
    """

    def publish(function: F) -> F:
        own_name = name or function.__name__
        has_plans = planned and function.__annotations__.get("return") not in _NO_TENSORS
        public = entry(own_name, function, has_plans)
        member = _member(forms, public, has_plans)
        for alias in (own_name, *aliases):
            install(forms & _FUNCTIONS, alias, public)
            install(forms & _MEMBERS, alias, member)
            if INPLACE in forms:
                in_place = entry(f"{alias}_", _in_place(function, alias))
                places = forms & _in_place_forms(alias)
                install(places & _FUNCTIONS, f"{alias}_", in_place)
                install(places & _MEMBERS, f"{alias}_", _member(places, in_place, True))
        return cast(F, public)

    return publish


def _member(forms: Form, public: Any, planned: bool) -> Callable[..., Any]:
    """The method of a function has its own entry, as overrides tell `Tensor.add` from `add`."""
    if forms & _FUNCTIONS and forms & _MEMBERS:
        return entry(public.__name__, public.__wrapped__, planned)
    return public


@functools.cache
def _namespaces_in(forms: Form) -> tuple[Form, ...]:
    return tuple(forms & ~INPLACE)


def install(forms: Form, name: str, function: Callable[..., Any]) -> None:
    """Put a function, as it is, under a name in each of the namespaces."""
    for form in _namespaces_in(forms):
        if name in NAMESPACES[form]:
            raise ValueError(f"{name} is defined twice")
        NAMESPACES[form][name] = function
        if form is METHOD:
            setattr(TensorMethods, name, function)
        elif form is PROPERTY:
            setattr(TensorMethods, name, descriptor := property(function))
            overrides.ROUTES[function] = overrides.reported_as(descriptor.__get__)


def name_publicly() -> None:
    """Give each operator its first public path, so that pickles outlast a move of its module."""
    named: set[FunctionType] = set()
    for form in FLOW, NN, LINALG, FFT, SPECIAL, SPARSE, METHOD:
        module, prefix = f"rillflow.{PATHS[form]}".rstrip("."), ""
        if form is METHOD:
            module, prefix = "rillflow", "Tensor."
        for name, function in NAMESPACES[form].items():
            if isinstance(function, FunctionType) and function not in named:
                named.add(function)
                function.__module__, function.__qualname__ = module, prefix + name


def _in_place_forms(name: str) -> Form:
    forms = METHOD
    for form, names in _IN_PLACE_FUNCTIONS.items():
        if name in names.split():
            forms |= form
    return forms


def _in_place(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def directly(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        return function(input, *args, out=input, **kwargs)

    @functools.wraps(function)
    def by_copy(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        # While recording, the function may save its input, which must not see the write.
        recording = modes.grad and _any_differentiated((input, *args, *kwargs.values()))
        result = function(input.clone() if recording else input, *args, **kwargs)
        mutation.check_writable(input, result._spec, result._requires_grad)
        return input.copy_(result)

    form = directly if "out" in (function.__kwdefaults__ or ()) else by_copy
    form.__doc__ = f"Like `{name}`, but writes the result into its first tensor."
    return form


def _any_differentiated(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_any_differentiated, value))
    return is_differentiated(value)
