"""Where the classes and functions that stored pickles name are now.

A pickle imports a module and takes a name from it. `Finder` answers for a module that is gone. One
that still exists, but has lost a name, sets `__getattr__ = _moved.names_of(__name__)`.

Paths are below `rillflow`, and a colon leads from a module to a class. Rows point to public paths
where there are any, so that a later move leaves them true.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

_TOP, _TENSOR, _FUNCTIONAL = "", ":Tensor", "nn.functional"


def _rows(module: str, place: str, names: str) -> dict[str, str]:
    """Rows of `NAMES` for some names that went to one place."""
    return {f"{module}:{name}": f"{place}{name}" for name in names.split()}


MODULES: dict[tuple[str, ...], str] = {
    (_TOP, _TENSOR, _FUNCTIONAL): """
        _ops.arithmetic _ops.comparison _ops.complex_numbers _ops.constructors _ops.conversion
        _ops.convolution _ops.coordinates _ops.counting _ops.cumulative _ops.diagonals
        _ops.differences _ops.distance _ops.dlpack _ops.einsum _ops.elementary _ops.exchange
        _ops.extremes _ops.floats _ops.generator _ops.grids _ops.histograms _ops.indexing
        _ops.integration _ops.matmul _ops.moments _ops.norms _ops.padding _ops.printing
        _ops.protocols _ops.quantiles _ops.quantization _ops.ranking _ops.rearranging _ops.reduction
        _ops.regions _ops.row_norms _ops.sampling _ops.scatter_reductions _ops.scattering
        _ops.searching _ops.selection _ops.shaping _ops.short_time _ops.shuffling _ops.softmax
        _ops.sorting _ops.stacking _ops.storage _ops.subscript _ops.switches _ops.threads
        _ops.top_level _ops.unique _ops.variates _ops.views _ops.windows
    """,
    (_FUNCTIONAL, _TOP): """
        _ops.activation _ops.attention _ops.ctc _ops.deformable _ops.dropout _ops.embedding
        _ops.grid_sampling _ops.linear _ops.loss_binary _ops.loss_classes _ops.loss_margin
        _ops.loss_regression _ops.multihead _ops.normalization _ops.patches _ops.pooling
        _ops.resampling
    """,
    (_TENSOR,): "_ops.residence _ops.sparse",
    (_TOP, "linalg"): "_ops.products",
    (_TOP, "special"): "_ops.special",
    ("fft",): "_ops.fourier",
    ("autograd", "autograd.graph", _TOP, _TENSOR): "_ops.gradients",
    ("distributed",): "_distributed.process_group",
    ("nn.graph", "compiler"): "nn.graph._compile nn.graph._config nn.graph._graph",
    ("jit",): "mock_torch._scripting",
    ("masked",): "mock_torch._masked",
    ("utils._pytree",): "mock_torch._pytree",
    ("vision.ops",): "mock_torch._layers",
    ("vision.transforms.v2.functional",): "mock_torch._transforms",
    ("vision.transforms",): "vision.transforms._chance vision.transforms._placing",
}
"""The places to look in, in order, and the modules, now gone, whose names are there."""

_NOW_ONLY_METHODS = """
    absolute_ add_ addbmm_ addcdiv_ addcmul_ addmm_ addr_ arctan2_ atan2_ baddbmm_ bitwise_and_
    bitwise_left_shift_ bitwise_not_ bitwise_or_ bitwise_right_shift_ bitwise_xor_ copysign_
    cumprod_ cumsum_ digamma_ div_ divide_ eq_ erfinv_ float_power_ floor_divide_ fmod_ ge_ greater_
    greater_equal_ gt_ heaviside_ hypot_ igamma_ igammac_ index_add_ index_copy_ index_fill_
    index_reduce_ le_ less_ less_equal_ lgamma_ logical_and_ logical_not_ logical_or_ logical_xor_
    lt_ masked_fill_ masked_scatter_ mul_ multiply_ mvlgamma_ ne_ nextafter_ not_equal_ pow_ put_
    remainder_ renorm_ scatter_ scatter_add_ scatter_reduce_ sgn_ sign_ silu_ sub_ subtract_ tril_
    triu_ true_divide_
"""

NAMES: dict[str, str] = {
    **_rows("", ":Tensor.", _NOW_ONLY_METHODS),
    **_rows("", "nn.functional:", "avg_pool2d avg_pool3d"),
    **_rows("", "nn.functional:", "max_pool2d_with_indices max_pool3d_with_indices"),
    **_rows("_ops.creation", ":", "arange empty empty_strided eye full full_like linspace"),
    **_rows("_ops.creation", ":", "logspace ones scalar_tensor zeros"),
    **_rows("_ops.creation", ":Tensor.", "new_empty_strided new_full"),
    **_rows("_ops.random", ":", "Generator get_rng_state initial_seed manual_seed seed"),
    **_rows("_ops.random", ":", "set_rng_state rand randint randint_like randn randperm"),
    "_ops.products:cross": "linalg:cross",
    "_ops.exchange:_rebuild_on": "_tensor.pickling:_rebuild_on",
    "_ops.extremes:MinAndMax": "_ops.reduce.extremes:MinAndMax",
    "_ops.floats:MantissaAndExponent": "_ops.pointwise.floats:MantissaAndExponent",
    "_ops.histograms:Histogram": "_ops.reduce.histograms:Histogram",
    "_ops.reduction:ValuesAndIndices": "_ops.reduce.reduction:ValuesAndIndices",
    "_ops.storage:_Memory": "_tensor.storage:_Memory",
    "mock_torch._hints:annotate": "jit:annotate",
    "mock_torch._internals:assert_that": ":_assert",
    "mock_torch._internals:extreme": "_core.sizes:_extreme",
    "mock_torch._internals:masked_mean": "masked:mean",
    "mock_torch._internals:masked_var": "masked:var",
    "nn.graph._compile:CompiledModule": "compiler._compile:CompiledModule",
    "nn.graph._compile:_Compiled": "compiler._compile:_Compiled",
    "nn.graph._graph:_missing_build": "nn:Graph.build",
    "vision.transforms._chance:Sometimes": "vision.transforms._random_apply:RandomlyApplied",
}
"""What is private, was renamed, or left a module that still exists. These rows come first."""


@functools.cache
def _places() -> dict[str, tuple[str, ...]]:
    """Each old module's places, by its full name."""
    places: dict[str, tuple[str, ...]] = {path.partition(":")[0]: () for path in NAMES}
    places |= {old: new for new, modules in MODULES.items() for old in modules.split()}
    return {f"rillflow.{old}".rstrip("."): new for old, new in places.items()}


def _resolve(path: str) -> Any:
    module, _, names = path.partition(":")
    holder = importlib.import_module(f"rillflow.{module}".rstrip("."))
    return functools.reduce(getattr, names.split("."), holder) if names else holder


def find(module: str, name: str) -> Any:
    """What was once `name` in `module`, or None if the tables do not say."""
    if module not in _places():
        return None
    if name.startswith("__"):  # Not `__path__` and the like, which tools ask every module for.
        method = getattr(_resolve(_TENSOR), name, None) if _TENSOR in _places()[module] else None
        return method if isinstance(method, FunctionType) else None
    if path := NAMES.get(f"{module.partition('.')[2]}:{name}"):
        return _resolve(path)
    for place in map(_resolve, _places()[module]):
        if callable(value := getattr(place, name, None)):
            return value
    return None


def names_of(module: str) -> Callable[[str], Any]:
    """A `__getattr__` that gives a module's former names."""

    def former(name: str) -> Any:
        if (value := find(module, name)) is None:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return value

    return former


class Finder:
    """The last entry of `sys.meta_path`, so it is asked only about modules that do not exist."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _places() else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = names_of(module.__name__)


sys.meta_path.append(Finder())
