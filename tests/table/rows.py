"""The language of the sample table."""

import dataclasses
import importlib
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

__all__ = [
    "COMPLEX", "HALF", "INTEGER", "Fixed", "T", "call", "given", "indices", "layer", "mask", "op",
    "refused", "tested_apart",
]  # fmt: skip

HALF, INTEGER, COMPLEX = (
    ("float16", "bfloat16"),
    ("bool", "uint8", "int32", "int64"),
    ("complex64",),
)
DTYPES = ("float32", "float64", *HALF, *INTEGER, *COMPLEX)


class T:
    """A random tensor. Without a `dtype` it is *free*: each test chooses one.

    Its values lie from `low` to `high`. `make` turns that array into one with some structure, such
    as a positive definite matrix. With `grad=False`, no derivative is taken for it.
    """

    def __init__(self, *shape, low=-2, high=2, dtype=None, make=None, grad=True):
        self.shape, self.low, self.high, self.dtype = shape, low, high, dtype
        self.make, self.grad, self.values = make, grad, None

    def but(self, **changes):
        other = T()
        vars(other).update(vars(self), **changes)
        return other

    def __repr__(self):
        what = ", ".join(map(str, self.shape)) if self.values is None else self.values.tolist()
        return f"T({what}{f', dtype={self.dtype}' if self.dtype else ''})"


def given(values, dtype=None, *, grad=True):
    """A tensor of these values. Floats are free; other values keep their dtype."""
    array = np.array(values)
    dtype = dtype or (None if array.dtype.kind == "f" else array.dtype.name)
    return T(*array.shape, dtype=dtype, grad=grad).but(values=array)


def indices(*shape, below):
    return T(*shape, low=0, high=below, dtype="int64")


def mask(*shape):
    return T(*shape, dtype="bool")


@dataclass(frozen=True)
class Fixed:
    """An argument that the fuzzer leaves alone, such as a count of iterations."""

    value: object


@dataclass(frozen=True)
class Sample:
    args: tuple
    kwargs: dict
    inputs: tuple = ((), {})
    """For a layer: the arguments of its call. `args` and `kwargs` go to its constructor."""
    refusal: str | None = None
    evaluating: bool = False

    def on(self, *args, **kwargs):
        """Call the layer with these arguments."""
        return dataclasses.replace(self, inputs=(args, kwargs))

    def eval(self):
        """Take the layer out of training mode."""
        return dataclasses.replace(self, evaluating=True)

    def __repr__(self):
        def listed(args, kwargs):
            return ", ".join([*map(repr, args), *(f"{k}={v!r}" for k, v in kwargs.items())])

        inputs = listed(*self.inputs)
        return f"call({listed(self.args, self.kwargs)}){f'.on({inputs})' if inputs else ''}"


def call(*args, **kwargs):
    """A good call. Dtypes and other constants are rillflow's; PyTorch gets its own of that name."""
    return Sample(args, kwargs)


def refused(pattern, /, *args, **kwargs):
    """A call that PyTorch refuses, and a regular expression that our message must contain."""
    return Sample(args, kwargs, refusal=pattern)


@dataclass(frozen=True)
class Row:
    name: str
    samples: tuple[Sample, ...]
    family: str
    is_layer: bool
    reference: Callable | None = None
    """The same function written in PyTorch, for a name that PyTorch lacks."""
    program: Callable | None = None
    """For a name that is no function of tensors: `program(framework, *arguments)`, which is one."""
    then: Callable | None = None
    """Makes a result comparable under both frameworks, as by multiplying factors back together."""
    random: bool = False
    """Values are not compared. Test their distribution apart."""
    reads_values: bool = False
    """It looks at elements in Python, as for a result's shape, so it cannot run on `meta`."""
    lacks: tuple[str, ...] = ()
    """Dtypes that PyTorch takes and we refuse. `docs/compatibility.md` lists them."""
    differs: dict[str, str] = field(default_factory=dict)
    """Where PyTorch is no oracle, and why. We must still not fault there.

    A key is a dtype, a name in `VARIANTS`, "strided", "memory" (aliasing and contiguity),
    "derivatives", "forward mode", "symmetry" (of the later samples' second derivatives),
    "refusals" (of spoiled samples) or "contents" (the result is unset memory).
    """
    trips_on: str | None = None
    """Words of an error that PyTorch meets inside itself, on a call that has a right answer."""

    @property
    def good(self):
        return [sample for sample in self.samples if sample.refusal is None]

    def __repr__(self):
        return f"{self.family}/{self.name}"


ROWS: list[Row] = []
TESTED_APART: dict[str, str] = {}


def _add(names, samples, is_layer, options):
    family = sys._getframe(2).f_globals["__name__"].rpartition(".")[2]
    ROWS.extend(Row(name, samples, family, is_layer, **options) for name in names.split())


def op(names, *samples, **options):
    """Rows for operators, named as in "add Tensor.view F.relu linalg.inv".

    A row covers the operator's aliases, and its method, in-place and `out=` forms. The first
    sample should be the plainest: the empty, 0-d and non-finite variants start from it.
    """
    _add(names, samples, False, options)


def layer(names, *samples, **options):
    """Rows for layers in `nn`. A sample is `call(constructor's arguments).on(inputs)`."""
    _add(names, samples, True, options)


def tested_apart(names, path):
    """Public names that are no function of tensors, and the file in `tests/` that tests them."""
    TESTED_APART.update(dict.fromkeys(names.split(), path))


def load(families=()):
    """The rows of some families, or all."""
    package = importlib.import_module("tests.samples")
    for name in families or [module.name for module in pkgutil.iter_modules(package.__path__)]:
        importlib.import_module(f"tests.samples.{name}")
    return [row for row in ROWS if not families or row.family in families]
