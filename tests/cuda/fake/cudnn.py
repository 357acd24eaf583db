"""A fake of the compiled part of cuDNN's front end, for graphs of one operation.

A convolution has three engines: one on the tensor cores, which rounds to TF32; one whose sums come
in any order; and a plain one, which only the second heuristic offers. Attention keeps the faults
that cuDNN's has: a hidden row gives NaN, and its dropout follows positions in the call.
"""

import enum
import itertools
import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from tests.cuda.fake import driver
from tests.cuda.fake.cublasLt import tf32

data_type = SimpleNamespace(
    **{
        name: np.dtype(dtype)
        for name, dtype in dict(  # noqa: C408
            HALF="f2", BFLOAT16=ml_dtypes.bfloat16, FLOAT="f4", DOUBLE="f8", INT32="i4", INT64="i8"
        ).items()
    }
)
heur_mode = enum.Enum("heur_mode", "A FALLBACK")
numerical_note = enum.Enum(
    "numerical_note",
    "TENSOR_CORE DOWN_CONVERT_INPUTS REDUCED_PRECISION_REDUCTION FFT NONDETERMINISTIC WINOGRAD",
)
_TENSOR_CORE, _UNORDERED = {numerical_note.TENSOR_CORE}, {numerical_note.NONDETERMINISTIC}
_WORKSPACE = 96

_handles = []


class cudnnGraphNotSupportedError(Exception):
    pass


def _require(condition):
    if not condition:
        raise cudnnGraphNotSupportedError("no engine")


def backend_version():
    return 91901


def create_handle():
    assert driver.state.has_context
    _handles.append(SimpleNamespace(gpu=driver.state.gpu, stream=0))
    return len(_handles)


def set_stream(handle, stream):
    _handles[handle - 1].stream = stream


def _setter(name):
    def set_attribute(self, value):
        setattr(self, name, value)
        return self

    return set_attribute


class _Tensor(SimpleNamespace):
    set_output, set_dim, set_stride, _set_data_type, set_uid = map(
        _setter, ["is_output", "dim", "stride", "dtype", "uid"]
    )

    def lies(self, order):
        sizes = [self.dim[d] for d in order]
        return [self.stride[d] for d in order] == [*np.cumprod([1, *sizes[:0:-1]])[::-1]]


def _convolve(unknown, x, w, y, padding, stride, dilation):
    """Adds to one of the three, which starts as zeros."""
    groups, size = x.shape[1] // w.shape[1], x.shape[2:]
    padded = np.pad(x, [(0, 0), (0, 0), *((n, n) for n in padding)])
    images, features = (z.reshape(len(z), groups, -1, *z.shape[2:]) for z in (padded, y))
    filters = w.reshape(groups, -1, *w.shape[1:])
    for tap in np.ndindex(w.shape[2:]):
        spans = zip(tap, dilation, stride, y.shape[2:], strict=True)
        patch = images[..., *(slice(i * d, i * d + (n - 1) * s + 1, s) for i, d, s, n in spans)]
        weight, at = filters[..., *tap], "xyz"[: len(size)]
        if unknown == "y":
            features += np.einsum(f"ngc{at},gkc->ngk{at}", patch, weight)
        elif unknown == "x":
            patch += np.einsum(f"ngk{at},gkc->ngc{at}", features, weight)
        else:
            weight += np.einsum(f"ngk{at},ngc{at}->gkc", features, patch)
    inside = padded[..., *(slice(p, p + n) for p, n in zip(padding, size, strict=True))]
    return {"x": inside, "w": w, "y": y}[unknown]


def _weights(read, q, k, stats, attn_scale, bias, use_causal_mask, **options):
    """The weights, dropout's factors, and the log-sum-exp."""
    scores = q @ k.mT * attn_scale + (0 if bias is None else read(bias))
    rows, columns = np.indices(scores.shape[2:])
    hidden = (columns > rows) & use_causal_mask
    if options.get("use_padding_mask"):
        hidden = hidden | (columns >= read(options["seq_len_kv"]))
    elif stats is not None:
        assert not scores.shape[3] % 128, "a partial tile can give NaN"
    scores = np.where(hidden, -np.inf, scores).astype("f4").astype("f8")
    if stats is None:
        peak = scores.max(3, keepdims=True)
        stats = peak + np.log(np.exp(scores - peak).sum(3, keepdims=True))
    weights, factors = np.exp(scores - stats), 1
    if options.get("use_padding_mask"):
        weights = np.where(rows < read(options["seq_len_q"]), weights, 0)
    if "dropout" in options:
        p, seed, offset = options["dropout"]
        assert type(p) is float and seed.dtype == offset.dtype == np.int64
        random = np.random.default_rng([int(read(x).item()) for x in (seed, offset)])
        factors = (random.random(scores.shape) >= p) / (1 - p)
    return weights, factors, stats


class pygraph:
    def __init__(self, io_data_type, intermediate_data_type, compute_data_type, handle):
        assert (compute_data_type == "f8") == (io_data_type == "f8")
        self._gpu, self._tensors, self._steps = _handles[handle - 1].gpu, [], []
        self._engine, self._barred = None, set()

    def _step(self, name, after):
        assert self._steps[-1:] == after
        self._steps.append(name)

    def _make_tensor(self, dim, stride, data_type, uid):
        self._tensors.append(tensor := _Tensor(dim=dim, stride=stride, dtype=data_type, uid=uid))
        return tensor

    def _results(self, count):
        self._outputs = [_Tensor() for _ in range(count)]
        self._tensors += self._outputs
        return self._outputs

    def _convolution(self, unknown, padding, stride, dilation, **known):
        tensors = known | {unknown: self._results(1)[0]}
        x, w, y = (tensors[name] for name in "xwy")

        def check():
            rank, groups = len(x.dim), x.dim[1] // w.dim[1]
            assert x.dim[:2] == [y.dim[0], groups * w.dim[1]] and y.dim[1] == w.dim[0]
            assert x.dtype == w.dtype == y.dtype and min(padding) >= 0
            spans = zip(x.dim[2:], w.dim[2:], padding, stride, dilation, strict=True)
            assert y.dim[2:] == [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, p, s, d in spans]
            orders = [range(rank)] + [(0, *range(2, rank), 1)] * (x.dtype != "f8")
            _require(rank in (4, 5) and any(all(z.lies(o) for z in (x, w, y)) for o in orders))

        def compute(read):
            rounds = self._engine == _TENSOR_CORE and x.dtype == "f4"
            arrays = {name: read(z) for name, z in known.items()}
            arrays = {name: tf32(z.astype("f4")) if rounds else z for name, z in arrays.items()}
            arrays[unknown] = np.zeros(tensors[unknown].dim)
            given = (np.ascontiguousarray(arrays[name], "f8") for name in "xwy")
            result = _convolve(unknown, *given, padding, stride, dilation)
            return [result * (1 + 1e-7 * np.random.default_rng().normal() * self._is_unordered())]

        self._check, self._compute = check, compute
        self._offers = {heur_mode.A: [_TENSOR_CORE, _UNORDERED], heur_mode.FALLBACK: [set()]}
        if unknown != "w":
            self._offers[heur_mode.A][1] = set()
        return self._outputs[0]

    def _is_unordered(self):
        return self._engine == _UNORDERED and self._outputs[0].dtype == "f4"

    def conv_fprop(self, image, weight, **geometry):
        return self._convolution("y", x=image, w=weight, **geometry)

    def conv_dgrad(self, loss, filter, **geometry):
        return self._convolution("x", y=loss, w=filter, **geometry)

    def conv_wgrad(self, image, loss, **geometry):
        return self._convolution("w", x=image, y=loss, **geometry)

    def _attention(self, q, k, v, o, stats, others, widest, options):
        def check():
            for x in q, k, v, o, *others:
                _require(len(x.dim) == 4 and x.dtype.itemsize == 2 and x.stride[3] == 1)
                _require(all(n > 0 and not n % 8 for n in (*x.stride[:3], x.dim[3])))
                _require(x.dim[3] <= widest and x.dim[0] == q.dim[0] and not q.dim[1] % x.dim[1])
            assert o.dim == [*q.dim[:3], v.dim[3]] and k.dim[2:] == [v.dim[2], q.dim[3]]
            assert stats.dim == [*q.dim[:3], 1] and stats.lies(range(4)) and stats.dtype == "f4"
            assert type(options["attn_scale"]) is float
            if (bias := options["bias"]) is not None:
                assert bias.dtype == q.dtype and bias.dim[2:] == [q.dim[2], k.dim[2]]
                assert bias.lies(range(4)) and not bias.dim[3] % 8
            for x in filter(None, map(options.get, ["seq_len_q", "seq_len_kv"])):
                assert x.dim == [q.dim[0], 1, 1, 1] and x.dtype == "i4"

        self._check, self._offers = check, dict.fromkeys(heur_mode, (_TENSOR_CORE,))

    def sdpa(self, q, k, v, generate_stats, **options):
        def compute(read):
            keys, values = (read(x).repeat(q.dim[1] // x.dim[1], 1) for x in (k, v))
            weights, factors, stats = _weights(read, read(q), keys, None, **options)
            return (weights * factors) @ values, stats

        assert generate_stats is True
        self._compute = compute
        self._attention(q, k, v, *self._results(2), [], 256, options)
        return self._outputs

    def sdpa_backward(self, q, k, v, o, dO, stats, use_deterministic_algorithm, **options):
        def compute(read):
            queries, keys, values, result, g = map(read, (q, k, v, o, dO))
            weights, factors, _ = _weights(read, queries, keys, read(stats), **options)
            average = (g * result).sum(3, keepdims=True)
            grads = weights * (g @ values.mT * factors - average) * options["attn_scale"]
            return grads @ keys, grads.mT @ queries, (weights * factors).mT @ g

        assert o.stride == dO.stride and sys.modules["cudnn"] is sys.modules[__name__]
        self._compute = compute
        self._attention(q, k, v, o, stats, [dO, *self._results(3)], 128, options)
        return self._outputs

    def validate(self):
        self._step("validated", [])
        assert all(x.is_output for x in self._outputs)
        self._check()

    def build_operation_graph(self):
        self._step("built", ["validated"])

    def create_execution_plans(self, modes):
        self._step("planned", ["built"])
        self._engines = [*itertools.chain(*map(self._offers.get, modes))]

    def deselect_numeric_notes(self, notes):
        assert self._steps[-1] == "planned"
        self._barred |= set(notes)

    def deselect_workspace_greater_than(self, nbytes):
        assert _WORKSPACE <= nbytes < 2**63

    def check_support(self):
        _require(any(not notes & self._barred for notes in self._engines))

    def build_plans(self):
        self._engine = next(notes for notes in self._engines if not notes & self._barred)

    def get_execution_plan_count(self):
        return len(self._engines)

    def build_plan_at_index(self, index):
        _require(not self._engines[index] & self._barred)
        self._engine = self._engines[index]

    def get_workspace_size(self):
        return _WORKSPACE * len(self._engine)

    def _execute(self, addresses, workspace, handle):
        handle = _handles[handle - 1]
        assert handle.gpu == self._gpu == driver.state.gpu
        assert addresses.keys() == {x.uid for x in self._tensors}
        assert all(type(x) is int and not x % 16 for x in (workspace, *addresses.values()))

        def array(x):
            return driver.array_at(addresses[x.uid], x.dim, x.stride, x.dtype)

        def read(x):
            return array(x).astype("i8" if x.dtype.kind == "i" else "f8")

        def work():
            if size := self.get_workspace_size():
                driver.array_at(workspace, [size], [1], "u1")[:] = 255
            with np.errstate(all="ignore"):
                for x, values in zip(self._outputs, self._compute(read), strict=True):
                    array(x)[...] = values

        driver.enqueue(handle.stream, work)
