"""Running a sample under rillflow or PyTorch, and comparing what comes out."""

import dataclasses
import dis
import functools
import re
import traceback
import warnings
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import rillflow as flow
from tests.table.rows import HALF, Fixed, T

TOLERANCES = {
    "float16": 4e-3, "bfloat16": 3e-2, "float32": 2e-5, "complex64": 2e-5,
    "float64": 1e-9, "complex128": 1e-9,
}  # fmt: skip
"""Relative to each element, plus as much of the largest element."""

REFUSALS = (NotImplementedError, RuntimeError, IndexError, ValueError, TypeError, OverflowError)
_CONSTANTS = (flow.dtype, flow.memory_format, flow.layout)
_PYTORCH_CONSTANTS = (torch.dtype, torch.memory_format, torch.layout, torch.device)


class Comparisons:
    """How many the helpers here have made. A case of the table that adds none fails."""

    count = 0


def mapped(function, value):
    """Apply a function to each leaf of nested tuples, lists and dicts."""
    if type(value) in (tuple, list):
        return type(value)(mapped(function, item) for item in value)
    if type(value) is dict:
        return {key: mapped(function, item) for key, item in value.items()}
    return function(value)


def mapped_sample(function, sample):
    args, kwargs, inputs = mapped(function, (sample.args, sample.kwargs, sample.inputs))
    return dataclasses.replace(sample, args=args, kwargs=kwargs, inputs=inputs)


def leaves(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [leaf for item in value for leaf in leaves(item)]
    return [value]


def name_of(constant):
    return str(constant).rpartition(".")[2]


def is_tensor(value):
    return isinstance(value, flow.Tensor | torch.Tensor)


def is_inexact(tensor):
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def to_numpy(tensor):
    tensor = tensor.detach()
    tensor = tensor.to_dense() if tensor.is_sparse else tensor
    if isinstance(tensor, torch.Tensor):
        tensor = tensor.resolve_conj().resolve_neg()
    tensor = tensor.cpu() if tensor.is_cuda else tensor
    return np.array((tensor.float() if name_of(tensor.dtype) in HALF else tensor.clone()).numpy())


def draw(spec, dtype, rng):
    """The values of a described tensor, in the widest type of their kind."""
    if spec.values is not None:
        return spec.values
    if dtype == "bool":
        array = rng.random(spec.shape) < 0.5
    elif "int" in dtype:
        low = int(np.ceil(max(spec.low, 0) if dtype.startswith("u") else spec.low))
        array = rng.integers(low, max(low + 1, int(np.ceil(spec.high))), spec.shape)
    else:
        array = rng.uniform(spec.low, spec.high, spec.shape)
        if "complex" in dtype:
            array = array + 1j * rng.uniform(-1, 1, spec.shape)
    return np.asarray(array if spec.make is None else spec.make(np.asarray(array)))


def _strided(tensor):
    """The same values with reversed dimensions, gaps and an offset in memory."""
    dims = tuple(reversed(range(tensor.ndim)))
    memory = tensor.new_zeros([2 * tensor.shape[dim] + 1 for dim in dims])
    return memory[(slice(1, None, 2),) * tensor.ndim].permute(dims).copy_(tensor).detach()


def resolve(framework, name):
    """The function that a row's name stands for."""
    path = re.sub(r"^F\.", "nn.functional.", name).split(".")
    if path[0] == "Tensor":

        def member(tensor, *args, **kwargs):
            found = getattr(tensor, path[1])
            return found(*args, **kwargs) if callable(found) else found

        return member
    return functools.reduce(getattr, path, framework)


class Run:
    """A sample's tensors under one framework. Equal options give equal values under both."""

    def __init__(
        self,
        framework,
        row,
        sample,
        dtype="float32",
        *,
        strided=False,
        grad=False,
        device="cpu",
        seed=0,
    ):
        self.framework, self.row, self.dtype, self.tensors = framework, row, dtype, []
        self._rng, self._strided, self._grad = np.random.default_rng(seed), strided, grad
        self._device, self.before_call = device, lambda: None
        self.sample = mapped_sample(self._argument, sample)
        self.arguments = list(self.tensors)

    def tensor(self, array, dtype):
        if not np.size(array):  # PyTorch would keep the zero strides of an empty array.
            return self.framework.zeros(np.shape(array), dtype=getattr(self.framework, dtype))
        with warnings.catch_warnings(action="ignore"):
            return self.framework.tensor(np.array(array)).to(getattr(self.framework, dtype))

    def _argument(self, value):
        if isinstance(value, _CONSTANTS):
            return getattr(self.framework, name_of(value))
        if not isinstance(value, T):
            return value.value if isinstance(value, Fixed) else value
        dtype = value.dtype or self.dtype
        tensor = self.tensor(draw(value, dtype, self._rng), dtype).to(self._device)
        tensor = _strided(tensor) if self._strided else tensor
        self.tensors.append(tensor.requires_grad_(self._grad and value.grad and is_inexact(tensor)))
        return tensor

    def _layer(self):
        """The layer, with the same parameters under both frameworks."""
        build = self._function(f"nn.{self.row.name}")
        layer = build(*self.sample.args, **self.sample.kwargs).train(not self.sample.evaluating)
        if self.dtype in ("float64", *HALF):
            layer.to(getattr(self.framework, self.dtype))
        for _, parameter in sorted(layer.named_parameters(), key=lambda pair: pair[0]):
            values = self._rng.uniform(-0.7, 0.7, tuple(parameter.shape))
            parameter.data.copy_(self.framework.tensor(values))
        layer.requires_grad_(self._grad).to(self._device)
        self.tensors += [p for _, p in sorted(layer.named_parameters(), key=lambda pair: pair[0])]
        return layer

    def _function(self, name):
        if self.framework is torch and self.row.reference:
            return self.row.reference
        if self.row.program:
            return functools.partial(self.row.program, self.framework)
        return resolve(self.framework, name)

    def __call__(self, function=None):
        """The result. A layer's comes with its state, by name."""
        sample = self.sample
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning if self.framework is flow else Warning)
            if self.row.is_layer:
                layer = self._layer()
                self.before_call()
                result = layer(*sample.inputs[0], **sample.inputs[1])
                state = sorted(layer.state_dict().items())
            else:
                self.before_call()
                result = (function or self._function(self.row.name))(*sample.args, **sample.kwargs)
                state = []
        return (self.row.then(result) if self.row.then else result), state

    def outcome(self, function=None):
        try:
            return Outcome(*self(function))
        except Exception as error:
            return Outcome(error=error)


@dataclass
class Outcome:
    result: object = None
    state: object = ()
    error: Exception | None = None


def _kind(value):
    """What must be the same in two results, before their values are worth comparing."""
    if is_tensor(value):
        return f"a {name_of(value.dtype)} tensor of shape {tuple(value.shape)}"
    if isinstance(value, np.ndarray):
        return f"a {value.dtype} array of shape {value.shape}"
    if isinstance(value, tuple | list):
        return f"a sequence of {len(value)}"
    if isinstance(value, Mapping):
        return f"a mapping of {list(value)}"
    for name in "dtype", "layout", "memory_format", "device":
        if isinstance(value, getattr(flow, name) | getattr(torch, name)):
            return f"a {name}"
    return f"of type {type(value).__name__}"


def _assert_same_kind(actual, expected, path):
    kinds = _kind(actual), _kind(expected)
    assert kinds[0] == kinds[1], f"{path} is {kinds[0]}, not {kinds[1]}"


def is_nested(value):
    return isinstance(value, tuple | list | Mapping)


def paired_items(actual, expected, path):
    """The items of two containers, which must have the same keys, and each pair's path."""
    _assert_same_kind(actual, expected, path)
    if isinstance(expected, torch.Size):
        assert isinstance(actual, flow.Size | torch.Size), f"{path} is {actual!r}, not a Size"
    keys = expected if isinstance(expected, Mapping) else range(len(expected))
    return [(actual[key], expected[key], f"{path}[{key!r}]") for key in keys]


def _assert_elements_close(actual, expected, dtype, tolerance, path):
    if dtype not in TOLERANCES:
        np.testing.assert_array_equal(actual, expected, path)
        return
    rtol = max(tolerance, TOLERANCES[dtype])
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0.1)
    np.testing.assert_allclose(actual, expected, rtol, rtol * scale, err_msg=path)


def _is_same_leaf(actual, expected, tolerance):
    if isinstance(expected, float | complex | np.inexact):
        return np.isclose(actual, expected, max(tolerance, 1e-6), 0, equal_nan=True)
    if isinstance(expected, (str, *_CONSTANTS, *_PYTORCH_CONSTANTS)):
        return len({str(x).replace("rillflow.", "torch.") for x in (actual, expected)}) == 1
    return actual == expected


def assert_close(actual, expected, *, values=True, tolerance=0.0, path="result"):
    """Two results have the same nesting, keys, types, dtypes, shapes and, if asked, values.

    A list may stand for a tuple, and our constants and our name in a string for PyTorch's. Against
    PyTorch, tensors must also have the same device, and a `Size` must be one.
    """
    if is_nested(expected):
        for ours, theirs, where in paired_items(actual, expected, path):
            assert_close(ours, theirs, values=values, tolerance=tolerance, path=where)
        return
    Comparisons.count += 1
    _assert_same_kind(actual, expected, path)
    if is_tensor(expected):
        if isinstance(expected, torch.Tensor):
            assert actual.device.type == expected.device.type, f"{path} is on {actual.device}"
        if values:
            arrays = to_numpy(actual), to_numpy(expected)
            _assert_elements_close(*arrays, name_of(expected.dtype), tolerance, path)
    elif values and isinstance(expected, np.ndarray):
        _assert_elements_close(actual, expected, expected.dtype.name, tolerance, path)
    elif values:
        assert _is_same_leaf(actual, expected, tolerance), f"{path} is {actual!r}, not {expected!r}"


def assert_clear(error):
    """Our own `raise` made the error, and it starts with an operator's or a layer's name."""
    Comparisons.count += 1
    frames = list(traceback.walk_tb(error.__traceback__))
    last = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    code = frames[-1][0].f_code
    ours = code.co_filename.startswith(flow.__path__[0])
    deliberate = ours and dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    if not (deliberate and isinstance(error, REFUSALS) and re.match(r"[\w.]+: \S", str(error))):
        raise AssertionError(f"not a clear refusal: {error!r}") from error


def assert_raises(kind, function, *args, match=None):
    Comparisons.count += 1
    with pytest.raises(kind, match=match):
        function(*args)


def assert_refused_alike(ours, theirs):
    """We refuse clearly, and with TypeError or NotImplementedError only where PyTorch does."""
    assert ours is not None, f"no error, but PyTorch says {theirs!r}"
    assert_clear(ours)
    for special in (TypeError, NotImplementedError):
        assert isinstance(theirs, special) or not isinstance(ours, special), f"{ours!r}, {theirs!r}"


def is_gap_in_pytorch(error, dtype):
    """Whether PyTorch only lacks a kernel for a half or complex dtype. We may have one."""
    if "MKL FFT error" in str(error):  # Its library cannot transform an empty batch.
        return True
    lacking = re.search(
        "not implemented for|not support|[Uu]nsupported|[Ll]ow precision", str(error)
    )
    return bool(lacking) and dtype in (*HALF, "complex64", "complex128")
