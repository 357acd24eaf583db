"""Checking derivatives against finite differences.

A complex number counts as two real ones, so no function needs to be holomorphic.
"""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from rillflow._core.batching import Batch, batch_result, into_batch
from rillflow._core.checks import INEXACT, check_positive
from rillflow._core.dtype import complex128, float64
from rillflow._core.modes import enable_grad
from rillflow._core.tensor import Tensor
from rillflow._operators import stack, tensor, zeros_like
from rillflow._ops.sparse.storage import coalesced, from_values, is_sparse, pattern_of, values_of
from rillflow._tensor.gradients import grad
from rillflow.autograd._linearization import forward_product

__all__ = ["GradcheckError", "gradcheck", "gradgradcheck"]


class GradcheckError(RuntimeError):
    """A derivative is wrong."""


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def _is_tracked(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _reals(x: Tensor) -> np.ndarray:
    wide = x.detach().to_dense().to("cpu", complex128 if x.is_complex() else float64, copy=True)
    return wide.reshape(-1).numpy().view(np.float64)


def _from_reals(values: np.ndarray, like: Tensor) -> Tensor:
    values = values.view(np.complex128) if like.is_complex() else values
    return tensor(values.reshape(like.shape)).to(like)


class _Probe:
    """The directions in which a tensor is examined: each of its axes, or a random one."""

    def __init__(self, x: Tensor, rng: np.random.Generator | None) -> None:
        self.tensor, self.size = x, x.numel() * (1 + x.is_complex())
        self.random = None if rng is None else rng.standard_normal((1, self.size))
        if self.random is not None:
            self.random /= np.linalg.norm(self.random) or 1
        self.count = self.size if rng is None else 1

    def directions(self) -> Iterator[Tensor]:
        for i in range(self.count):
            values = np.eye(1, self.size, i) if self.random is None else self.random
            yield _from_reals(values, self.tensor)

    def components(self, values: Tensor | None) -> np.ndarray:
        """How far a tensor of this shape goes in each direction."""
        if values is None:
            return np.zeros(self.count)
        return _reals(values) if self.random is None else self.random @ _reals(values)


_Probes: TypeAlias = dict[int, _Probe]
_Matrices: TypeAlias = dict[int, np.ndarray]


def _by_differences(
    evaluate: Callable[[], Sequence[Any]], input: _Probe, outputs: _Probes, eps: float
) -> _Matrices:
    """For each output, a matrix with a row for each of its directions."""
    # The input itself is moved, as the function may reach it by another way than its argument.
    data, centre = input.tensor.data, input.tensor.detach().clone()
    matrices = {i: np.zeros((output.count, input.count)) for i, output in outputs.items()}
    try:
        for column, direction in enumerate(input.directions()):
            for step in eps, -eps:
                data.copy_(centre + step * direction)
                results = evaluate()
                for i, output in outputs.items():
                    matrices[i][:, column] += output.components(results[i]) * np.sign(step)
    finally:
        data.copy_(centre)
    return {i: matrix / (2 * eps) for i, matrix in matrices.items()}


def _by_backward(output: _Probe, inputs: _Probes) -> _Matrices:
    """The same matrices, for each input."""
    matrices = {j: np.zeros((output.count, x.count)) for j, x in inputs.items()}
    for row, direction in enumerate(output.directions() if output.tensor.requires_grad else ()):
        for j, components in _pulled_back(output, inputs, direction).items():
            matrices[j][row] = components
    return matrices


def _gradients(output: _Probe, inputs: _Probes, seed: Tensor) -> Sequence[Tensor | None]:
    tensors = [x.tensor for x in inputs.values()]
    return grad(output.tensor, tensors, seed, retain_graph=True, allow_unused=True)


def _pulled_back(output: _Probe, inputs: _Probes, seed: Tensor) -> _Matrices:
    grads = _gradients(output, inputs, seed)
    return {j: x.components(found) for (j, x), found in zip(inputs.items(), grads, strict=True)}


def _pushed(
    function: Callable[..., Sequence[Any]], arguments: Sequence[Any], position: int, tangent: Tensor
) -> list[Tensor]:
    """The tangent of each result that is a tensor, and of a 0 in the place of any other."""

    def of_one(given: list[Tensor]) -> list[Tensor]:
        results = function(*arguments[:position], *given, *arguments[position + 1 :])
        return [y if isinstance(y, Tensor) else tensor(0.0) for y in results]

    return forward_product("gradcheck", of_one, [arguments[position]], [tangent.clone()])


def _by_forward(push: Callable[[Tensor], Any], input: _Probe, outputs: _Probes) -> _Matrices:
    """The same matrices, for each output."""
    matrices = {i: np.zeros((output.count, input.count)) for i, output in outputs.items()}
    for column, direction in enumerate(input.directions()):
        tangents = push(direction)
        for i, output in outputs.items():
            matrices[i][:, column] = output.components(tangents[i])
    return matrices


def _under_vmap(
    name: str, product: Callable[[Tensor], Sequence[Any]], like: Tensor
) -> Iterator[str]:
    """The fault of a product with a vector, if it does not give the same under `vmap`."""
    size = _reals(like).size
    vectors = [
        _from_reals(row, like) for row in np.random.default_rng(0).standard_normal((2, size))
    ]
    try:
        with Batch(len(vectors), "same") as batch:
            results = product(into_batch(stack(vectors), batch))
            mapped = [None if x is None else batch_result(x, batch) for x in results]
    except RuntimeError as error:
        yield f"under vmap, {name} fails: {error}"
        return
    if not all(
        x is None or np.allclose(_reals(x[i]), _reals(y), equal_nan=True)
        for i, vector in enumerate(vectors)
        for x, y in zip(mapped, product(vector), strict=True)
    ):
        yield f"under vmap, {name} gives other results"


class _Check:
    """A function at one point, and its Jacobians by finite differences. The methods list faults."""

    def __init__(
        self,
        function: Callable[..., Sequence[Any]],
        arguments: Sequence[Any],
        rng: np.random.Generator | None,
        eps: float,
        tolerances: tuple[float, float],
    ) -> None:
        self.function, self.arguments, self.tolerances = function, arguments, tolerances
        self.inputs = {j: _Probe(x, rng) for j, x in enumerate(arguments) if _is_tracked(x)}
        results = {i: y for i, y in enumerate(function(*arguments)) if isinstance(y, Tensor)}
        # If nothing was recorded at all, the function claims to be constant, and is held to that.
        chosen = [i for i, y in results.items() if y.requires_grad]
        chosen = chosen or [i for i, y in results.items() if y.dtype._kind in INEXACT]
        self.outputs = {i: _Probe(results[i], rng) for i in chosen}
        self.numerical = {
            j: _by_differences(lambda: function(*arguments), x, self.outputs, eps)
            for j, x in self.inputs.items()
        }

    def _compared(self, mode: str, i: int, j: int, matrix: np.ndarray) -> Iterator[str]:
        if not np.allclose(matrix, expected := self.numerical[j][i], *self.tolerances):
            yield (
                f"in {mode} mode the Jacobian of output {i} for input {j} is\n{matrix}\nbut finite"
                f" differences give\n{expected}"
            )

    def reverse(self, nondet_tol: float, batched: bool) -> Iterator[str]:
        inputs = self.inputs
        for i, output in self.outputs.items():
            analytical, again = _by_backward(output, inputs), _by_backward(output, inputs)
            for j, matrix in analytical.items():
                yield from self._compared("reverse", i, j, matrix)
                if not np.allclose(matrix, again[j], 0, nondet_tol):
                    yield (
                        f"the Jacobian of output {i} for input {j} changes between passes by more"
                        f" than nondet_tol, {nondet_tol}"
                    )
            if not output.tensor.requires_grad:
                continue
            at_zero = _pulled_back(output, inputs, zeros_like(output.tensor))
            if any(components.any() for components in at_zero.values()):
                yield f"backward gives a gradient although that of output {i} is zero"
            pull = functools.partial(_gradients, output, inputs)
            if batched:
                yield from _under_vmap(f"backward from output {i}", pull, output.tensor)

    def forward(self, batched: bool) -> Iterator[str]:
        for j, input in self.inputs.items():
            push = functools.partial(_pushed, self.function, self.arguments, j)
            for i, matrix in _by_forward(push, input, self.outputs).items():
                yield from self._compared("forward", i, j, matrix)
            if batched:
                yield from _under_vmap(f"forward mode from input {j}", push, input.tensor)


def _of_values(func: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Any, Any]:
    """The same function with dense results, and with its sparse inputs' values in their place."""
    merged = {
        j: coalesced(x.detach()) for j, x in enumerate(arguments) if _is_tracked(x) and is_sparse(x)
    }

    def dense(*given: Any) -> list[Any]:
        rebuilt = (
            from_values(pattern_of(merged[j]), x) if j in merged else x for j, x in enumerate(given)
        )
        return [y.to_dense() if is_sparse(y) else y for y in _as_tuple(func(*rebuilt))]

    leaves = {j: values_of(x).clone().requires_grad_() for j, x in merged.items()}
    return dense, [leaves.get(j, x) for j, x in enumerate(arguments)]


def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_batched_forward_grad: bool = False,
    check_forward_ad: bool = False,
    check_backward_ad: bool = True,
    fast_mode: bool = False,
    masked: bool | None = None,
) -> bool:
    """Whether `func(*inputs)` has the right derivative for each input that requires gradients.

    The default tolerances suit float64. `fast_mode` compares along one random direction only.
    The `check_` switches choose the modes, and whether each is also tried under `vmap`. Undefined
    gradients are always tried, and dtypes cannot go wrong, so those two switches do nothing.
    Only a sparse input's entries are varied, as with `masked=True`.

    >>> x = flow.tensor([0.5, 2.0], dtype=flow.float64, requires_grad=True)
    >>> flow.autograd.gradcheck(flow.log, x)
    True
    >>> flow.autograd.gradcheck(lambda x: x * x.detach(), x, raise_exception=False)
    False
    """
    if not (check_forward_ad or check_backward_ad):
        raise ValueError("gradcheck: check_forward_ad or check_backward_ad must be true")
    if (check_batched_grad and not check_backward_ad) or (
        check_batched_forward_grad and not check_forward_ad
    ):
        raise ValueError("gradcheck: a mode can be checked under vmap only if it is checked itself")
    check_positive("gradcheck: eps", eps, ValueError)
    arguments = _as_tuple(inputs)
    tracked = list(filter(_is_tracked, arguments))
    if not tracked:
        raise ValueError("gradcheck: at least one input must require gradients")
    func, arguments = _of_values(func, arguments)
    tracked = list(filter(_is_tracked, arguments))
    if any(x._spec.is_expanded for x in tracked):
        raise RuntimeError("gradcheck: an expanded input cannot be varied by element; clone it")
    if coarse := {str(x.dtype) for x in tracked if x.dtype not in (float64, complex128)}:
        warnings.warn(f"gradcheck: {min(coarse)} is too coarse for differences", stacklevel=2)
    rng = np.random.default_rng(0) if fast_mode else None
    with enable_grad(), np.errstate(all="ignore"):
        check = _Check(func, arguments, rng, eps, (rtol, atol))
        faults = itertools.chain(
            check.reverse(nondet_tol, check_batched_grad) if check_backward_ad else (),
            check.forward(check_batched_forward_grad) if check_forward_ad else (),
        )
        fault = next(faults, None)
    if fault and raise_exception:
        raise GradcheckError(f"gradcheck: {fault}")
    return not fault


def gradgradcheck(
    func: Callable[..., Any],
    inputs: Any,
    grad_outputs: Any = None,
    *,
    gen_non_contig_grad_outputs: bool = False,
    check_fwd_over_rev: bool = False,
    check_rev_over_rev: bool = True,
    **options: Any,
) -> bool:
    """`gradcheck`, with the same options, on the backward pass of a function.

    That is a function of the inputs and of `grad_outputs`, which are random unless given.

    >>> x = flow.tensor([0.5, 2.0], dtype=flow.float64, requires_grad=True)
    >>> flow.autograd.gradgradcheck(flow.log, x)
    True
    """
    options |= {"check_forward_ad": check_fwd_over_rev, "check_backward_ad": check_rev_over_rev}
    arguments = _as_tuple(inputs)
    if not any(map(_is_tracked, arguments)):
        raise ValueError("gradgradcheck: at least one input must require gradients")

    def outputs_at(values: Sequence[Any]) -> list[Tensor]:
        with enable_grad():
            return list(filter(_is_tracked, _as_tuple(func(*values))))

    def backward(*both: Any) -> list[Tensor]:
        values, seeds = both[: len(arguments)], both[len(arguments) :]
        tracked = list(filter(_is_tracked, values))
        return grad(outputs_at(values), tracked, seeds, create_graph=True, allow_unused=True)

    if grad_outputs is None:
        rng = np.random.default_rng(0)
        seeds = [_from_reals(rng.uniform(-1, 1, _reals(y).size), y) for y in outputs_at(arguments)]
        if gen_non_contig_grad_outputs:
            seeds = [x.new_empty((*x.shape, 2))[..., 0].copy_(x).detach() for x in seeds]
        grad_outputs = [x.requires_grad_() for x in seeds]
    return gradcheck(backward, (*arguments, *_as_tuple(grad_outputs)), **options)
