"""Recurrent layers, and the cells that take one step of them."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Sequence
from typing import Any

from rillflow._core.annotations import DeviceLike, DType, Shape, Tensor
from rillflow._core.checks import (
    INEXACT,
    as_int,
    check_choice,
    check_kind,
    check_positive,
    check_shape,
    describe,
    either,
)
from rillflow._core.dispatch import autocast
from rillflow._core.dispatch.entry import entry
from rillflow._core.dispatch.overrides import overridable
from rillflow._core.dtype import computing_dtype, float32
from rillflow._core.modes import modes
from rillflow._ops.nn.gates import MODES
from rillflow._ops.shape.shaping import cat, stack
from rillflow._ops.shape.views import detached_view
from rillflow.nn import functional as F
from rillflow.nn import init
from rillflow.nn.modules._layer import Layer, Member, checked_depth
from rillflow.nn.modules._recurrence import Cell, Runs, State, runs_of
from rillflow.nn.utils.rnn import PackedSequence, _checked_batch_sizes

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNBase", "RNNCell", "RNNCellBase"]

_NONLINEARITIES = {"tanh": "RNN_TANH", "relu": "RNN_RELU"}


class _Recurrent(Layer):
    """The parameters and checks that layers and cells share."""

    input_size: int
    hidden_size: int
    bias: bool

    def _add_weights(
        self, suffix: str, gates: int, inputs: int, projection: int = 0, **placement: Any
    ) -> dict[str, str]:
        """Register one cell's parameters. The result has the full name for each role."""
        rows = gates * as_int(f"{self._get_name()}: hidden_size", self.hidden_size)
        shapes: dict[str, Shape] = {"weight_ih": (rows, inputs)}
        shapes["weight_hh"] = rows, projection or self.hidden_size
        if self.bias:
            shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
        if projection:
            shapes["weight_hr"] = projection, self.hidden_size
        for role, shape in shapes.items():
            self.register_parameter(role + suffix, self._parameter(*shape, **placement))
        return {role: role + suffix for role in shapes}

    def reset_parameters(self) -> None:
        """Draw every parameter uniformly from within one over the root of the hidden size."""
        bound = self.hidden_size**-0.5 if self.hidden_size else 0.0
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)

    def _check_input(self, input: Tensor, weight: Tensor, *ranks: int) -> None:
        name = f"{self._get_name()}: input"
        if not isinstance(input, Tensor):
            raise TypeError(f"{name} must be a tensor, not {describe(input)}")
        shape = tuple(input.shape)
        if len(shape) not in ranks:
            raise ValueError(f"{name} must have {either(ranks)} dimensions, got shape {shape}")
        _check_dtype(name, input, weight, "the weights")
        check_kind(name, input.dtype, INEXACT)
        if shape[-1] != self.input_size:
            raise RuntimeError(f"{name} must end in {self.input_size} features, got shape {shape}")

    def _checked_state(self, hx: Any, shapes: Sequence[Shape], input: Tensor) -> State:
        """The given state or else zeros."""
        if hx is None:
            return tuple(input.new_zeros(shape) for shape in shapes)
        name, paired = self._get_name(), len(shapes) == 2
        if paired and not (isinstance(hx, Tensor | tuple | list) and len(hx) == 2):
            raise RuntimeError(f"{name}: hx must be a pair, the hidden state and the cell")
        state = tuple(hx) if paired else (hx,)
        for position, (x, shape) in enumerate(zip(state, shapes, strict=True)):
            key = f"{name}: hx[{position}]" if paired else f"{name}: hx"
            if not isinstance(x, Tensor):
                raise TypeError(f"{key} must be a tensor, not {describe(x)}")
            check_shape(key, x, shape)
            _check_dtype(key, x, input, "the input")
        return state


class _WrongDType(ValueError, RuntimeError):
    """A dtype error with two bases, since PyTorch's layers and cells raise different types."""


def _check_dtype(name: str, x: Tensor, like: Tensor, what: str) -> None:
    """Under autocast, half and single precision may meet."""
    if x.dtype is like.dtype:
        return
    is_alike = computing_dtype(x.dtype) is computing_dtype(like.dtype)
    if not (is_alike and autocast.precision(x.device.type)):
        raise _WrongDType(f"{name} must be {like.dtype}, like {what}, got {x.dtype}")


def _result_dtype(input: Tensor, lowered: bool) -> DType:
    """Autocast leaves the arithmetic in float32, but lowers a GPU's results and the `lowered`."""
    low = modes.autocast and autocast.precision(input.device.type)
    eligible = low and (lowered or input.is_cuda) and computing_dtype(input.dtype) is float32
    return low if low and eligible else input.dtype


def _returned(state: Sequence[Tensor], dtype: DType) -> Any:
    results = tuple(detached_view(x).to(dtype) for x in state)
    return results if len(results) > 1 else results[0]


class RNNBase(_Recurrent):
    """What `RNN`, `LSTM` and `GRU` share: `num_layers` recurrences, each fed by the one before.

    The input is (length, batch, features), or (batch, length, features) with `batch_first`, or
    (length, features), or a `PackedSequence`. A state is (layers * directions, [batch,] features),
    and starts as zeros. A call returns the last layer's hidden state at every step, in the input's
    form, and the final state. With `bidirectional`, a second recurrence runs from the end, and its
    features follow the first's. `dropout` applies between layers.
    """

    def __init__(
        self,
        mode: str,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.mode, self.input_size, self.hidden_size = mode, input_size, hidden_size
        self.num_layers = checked_depth(self._get_name(), num_layers, fewest=1)
        self.bias, self.batch_first, self.dropout = bias, batch_first, dropout
        self.bidirectional, self.proj_size = bidirectional, proj_size
        self._check_settings()
        directions, gates = ("", "_reverse") if bidirectional else ("",), MODES[mode].gates
        placement: dict[str, Any] = {"device": device, "dtype": dtype}
        self._weight_names: list[dict[str, str]] = []
        for layer in range(num_layers):
            inputs = len(directions) * (proj_size or hidden_size) if layer else input_size
            self._weight_names += [
                self._add_weights(f"_l{layer}{way}", gates, inputs, proj_size, **placement)
                for way in directions
            ]
        self._list_weights()
        self.reset_parameters()

    def _list_weights(self) -> None:
        """PyTorch's lists of the parameters' names, which libraries and its pickles go by."""
        self._all_weights = [list(names.values()) for names in self._weight_names]
        self._flat_weights_names = [name for names in self._all_weights for name in names]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_weight_names" not in state:  # PyTorch wrote it.
            self._weight_names = [
                {name.partition("_l")[0]: name for name in names} for names in state["_all_weights"]
            ]
            vars(self).setdefault("proj_size", 0)
            for cache in "_flat_weights", "_flat_weight_refs":  # They would go stale.
                vars(self).pop(cache, None)
        self._list_weights()

    def _check_settings(self) -> None:
        name, p = self._get_name(), self.dropout
        check_choice(f"{name}: mode", self.mode, MODES)
        for key in "input_size", "hidden_size":
            size = as_int(f"{name}: {key}", getattr(self, key))
            check_positive(f"{name}: {key}", size, ValueError)
        for key in "bias", "batch_first":  # These catch arguments that slipped out of position.
            if not isinstance(flag := getattr(self, key), bool):
                raise TypeError(f"{name}: {key} must be True or False, not {describe(flag)}")
        if isinstance(p, bool) or not isinstance(p, numbers.Real) or not 0 <= float(p) <= 1:
            raise ValueError(f"{name}: dropout must be a number from 0 to 1, got {describe(p)}")
        projection = as_int(f"{name}: proj_size", self.proj_size)
        if projection and self.mode != "LSTM":
            raise ValueError(f"{name}: only an LSTM takes a proj_size, got {projection}")
        if not 0 <= projection < self.hidden_size:
            raise ValueError(
                f"{name}: proj_size must be from 0 to {self.hidden_size - 1}, below hidden_size,"
                f" got {projection}"
            )
        if p and self.num_layers == 1:
            warnings.warn(f"{name}: dropout needs two layers to act between", stacklevel=4)

    @property
    def all_weights(self) -> list[list[Tensor]]:
        """The parameters of each layer and direction."""
        return [[getattr(self, name) for name in names.values()] for names in self._weight_names]

    def flatten_parameters(self) -> None:
        """A speed hint for cuDNN, which does nothing here."""

    def forward(self, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
        if isinstance(input, PackedSequence):
            return self._on_packed(input, hx)
        self._check_input(input, self.weight_ih_l0, 2, 3)
        swapped = self.batch_first and input.ndim == 3
        steps = input.transpose(0, 1) if swapped else input
        if not steps.shape[0]:
            raise RuntimeError(f"{self._get_name()}: a sequence must have a step, but has none")
        state = self._initial_state(hx, steps.shape[1:-1], input)
        dtype = _result_dtype(input, lowered=self.mode != "GRU")
        if input.ndim == 2:
            rows, state = _recurrence(
                input, [(steps.shape[0], 1)], [x.unsqueeze(1) for x in state], self
            )
            return rows.to(dtype), _returned([x.squeeze(1) for x in state], dtype)
        rows, state = _recurrence(steps.flatten(0, 1), [steps.shape[:2]], state, self)
        output = rows.to(dtype).view(*steps.shape[:2], rows.shape[1])
        output = output.transpose(0, 1) if swapped else output
        return detached_view(output), _returned(state, dtype)

    def _on_packed(self, input: PackedSequence, hx: Any) -> tuple[PackedSequence, Any]:
        data, batch_sizes, order, inverse = input
        self._check_input(data, self.weight_ih_l0, 2)
        sizes = _checked_batch_sizes(self._get_name(), input).tolist()
        state = _reordered(self._initial_state(hx, sizes[:1], data), order)
        rows, state = _recurrence(data, runs_of(sizes), state, self)
        dtype = _result_dtype(data, lowered=self.mode.startswith("RNN"))
        output = PackedSequence(rows.to(dtype), batch_sizes, order, inverse)
        return output, _returned(_reordered(state, inverse), dtype)

    def _initial_state(self, hx: Any, batch: Sequence[int], input: Tensor) -> State:
        sizes = [self.proj_size or self.hidden_size] + [self.hidden_size] * (self.mode == "LSTM")
        shapes = [(len(self._weight_names), *batch, n) for n in sizes]
        return tuple(x._upcast() for x in self._checked_state(hx, shapes, input))

    def _run(self, rows: Tensor, runs: Runs, state: Sequence[Tensor]) -> tuple[Tensor, State]:
        passes = (Cell.forwards, Cell.backwards) if self.bidirectional else (Cell.forwards,)
        rows, finals = rows._upcast(), list[State]()
        for layer in range(self.num_layers):
            rows, outputs = F.dropout(rows, self.dropout, self.training and layer > 0), []
            for index, run in enumerate(passes, layer * len(passes)):
                # By name, as parametrizations and pruning put other tensors in the weights' place.
                weights = {role: getattr(self, n) for role, n in self._weight_names[index].items()}
                start = tuple(x[index] for x in state)
                arguments = Cell(self.mode, **weights), rows, runs, start
                output, final = autocast.run(self._get_name(), run, arguments, {})
                outputs.append(output)
                finals.append(final)
            rows = cat(outputs, 1) if self.bidirectional else outputs[0]
        return rows, tuple(map(stack, zip(*finals, strict=True)))


# Overrides see a layer or a cell as one call, since its primitives would drop a subclass.


@overridable
def _recurrence(
    rows: Tensor, runs: Runs, state: Sequence[Tensor], layer: RNNBase
) -> tuple[Tensor, State]:
    return layer._run(rows, runs, state)


def _step_of_cell(
    mode: str, input: Tensor, state: State, weights: Sequence[Tensor | None], dtype: DType
) -> Any:
    roles = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
    cell = Cell(mode, **dict(zip(roles, weights, strict=True)))
    return _returned(cell.step(input._upcast(), tuple(x._upcast() for x in state)), dtype)


_cell_step = entry("cell", _step_of_cell)  # So all its steps have one plan.


def _reordered(state: State, order: Tensor | None) -> State:
    return state if order is None else tuple(x.index_select(1, order) for x in state)


class RNN(RNNBase):
    """Elman's recurrence, `h = nonlinearity(W_ih x + b_ih + W_hh h + b_hh)`; see `RNNBase`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        check_choice("RNN: nonlinearity", nonlinearity, _NONLINEARITIES)
        settings = input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(_NONLINEARITIES[nonlinearity], *settings, device=device, dtype=dtype)
        self.nonlinearity = nonlinearity


class LSTM(RNNBase):
    """Long short-term memory; see `RNNBase`. Its state is a pair, the hidden state and the cell.

    Weights stack the input, forget, cell and output gates. With `proj_size`, each step projects the
    hidden state down to that many features.

    >>> output, (hidden, cell) = nn.LSTM(3, 4, 2, bidirectional=True)(flow.randn(5, 1, 3))
    >>> output.shape, hidden.shape
    (rillflow.Size([5, 1, 8]), rillflow.Size([4, 1, 4]))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        settings = input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional
        super().__init__("LSTM", *settings, proj_size, device, dtype)


class GRU(RNNBase):
    """Gated recurrent units; see `RNNBase`. Weights stack the reset, update and new gates."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        settings = input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional
        super().__init__("GRU", *settings, device=device, dtype=dtype)


class RNNCellBase(_Recurrent):
    """What the cells share. A call takes ([batch,] features) and a state, and returns the next."""

    weight_ih, weight_hh, bias_ih, bias_hh = Member(), Member(), Member(), Member()

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool,
        num_chunks: int,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias
        self._add_weights("", num_chunks, input_size, device=device, dtype=dtype)
        for name in () if bias else ("bias_ih", "bias_hh"):
            self.register_parameter(name, None)
        self.reset_parameters()

    def _step(self, mode: str, input: Tensor, hx: Any) -> Any:
        weights = self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh
        self._check_input(input, weights[0], 1, 2)
        shape = *input._spec.shape[:-1], self.hidden_size
        state = self._checked_state(hx, [shape] * MODES[mode].states, input)
        dtype = _result_dtype(input, lowered=mode.startswith("RNN"))
        return _cell_step(mode, input, state, weights, dtype)


class RNNCell(RNNCellBase):
    """One step of an `RNN`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, 1, device, dtype)
        self.nonlinearity = nonlinearity

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        check_choice("RNNCell: nonlinearity", self.nonlinearity, _NONLINEARITIES, RuntimeError)
        return self._step(_NONLINEARITIES[self.nonlinearity], input, hx)


class LSTMCell(RNNCellBase):
    """One step of an `LSTM`.

    >>> hidden, cell = nn.LSTMCell(3, 4)(flow.randn(2, 3))
    >>> hidden.shape
    rillflow.Size([2, 4])
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, MODES["LSTM"].gates, device, dtype)

    def forward(self, input: Tensor, hx: Sequence[Tensor] | None = None) -> tuple[Tensor, Tensor]:
        return self._step("LSTM", input, hx)


class GRUCell(RNNCellBase):
    """One step of a `GRU`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, MODES["GRU"].gates, device, dtype)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return self._step("GRU", input, hx)
