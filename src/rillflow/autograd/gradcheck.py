"""Checking derivatives against finite differences.

A complex number counts as two real ones, so no function needs to be holomorphic.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rillflow._core.checks import INEXACT, check_positive
from rillflow._core.dtype import complex128, float64
from rillflow._core.modes import enable_grad
from rillflow._core.tensor import Tensor
from rillflow._operators import tensor, zeros_like
from rillflow._tensor.gradients import grad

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


def _by_differences(
    evaluate: Callable[[], Sequence[Any]], input: _Probe, outputs: dict[int, _Probe], eps: float
) -> dict[int, np.ndarray]:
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


def _by_backward(output: _Probe, inputs: dict[int, _Probe]) -> dict[int, np.ndarray]:
    """The same matrices, for each input."""
    matrices = {j: np.zeros((output.count, x.count)) for j, x in inputs.items()}
    for row, direction in enumerate(output.directions() if output.tensor.requires_grad else ()):
        for j, components in _pulled_back(output, inputs, direction).items():
            matrices[j][row] = components
    return matrices


def _pulled_back(output: _Probe, inputs: dict[int, _Probe], seed: Tensor) -> dict[int, np.ndarray]:
    tensors = [x.tensor for x in inputs.values()]
    grads = grad(output.tensor, tensors, seed, retain_graph=True, allow_unused=True)
    return {j: x.components(found) for (j, x), found in zip(inputs.items(), grads, strict=True)}


def _faults(
    evaluate: Callable[[], Sequence[Any]],
    arguments: Sequence[Any],
    rng: np.random.Generator | None,
    eps: float,
    tolerances: tuple[float, float, float],
) -> Iterator[str]:
    atol, rtol, nondet_tol = tolerances
    inputs = {j: _Probe(x, rng) for j, x in enumerate(arguments) if _is_tracked(x)}
    results = {i: y for i, y in enumerate(evaluate()) if isinstance(y, Tensor)}
    # If nothing was recorded at all, the function claims to be constant, and is held to that.
    chosen = [i for i, y in results.items() if y.requires_grad]
    chosen = chosen or [i for i, y in results.items() if y.dtype._kind in INEXACT]
    outputs = {i: _Probe(results[i], rng) for i in chosen}
    numerical = {j: _by_differences(evaluate, x, outputs, eps) for j, x in inputs.items()}
    for i, output in outputs.items():
        analytical, again = _by_backward(output, inputs), _by_backward(output, inputs)
        for j, matrix in analytical.items():
            subject = f"the Jacobian of output {i} for input {j}"
            if not np.allclose(matrix, numerical[j][i], rtol, atol):
                yield f"{subject} is\n{matrix}\nbut finite differences give\n{numerical[j][i]}"
            if not np.allclose(matrix, again[j], 0, nondet_tol):
                yield f"{subject} changes between passes by more than nondet_tol, {nondet_tol}"
        if output.tensor.requires_grad:
            at_zero = _pulled_back(output, inputs, zeros_like(output.tensor))
            if any(components.any() for components in at_zero.values()):
                yield f"backward gives a gradient although that of output {i} is zero"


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
    Undefined gradients are always tried, and dtypes and batches cannot go wrong, so the three
    switches for those do nothing. Forward-mode checks, and `masked` sparse inputs, are refused.

    >>> x = flow.tensor([0.5, 2.0], dtype=flow.float64, requires_grad=True)
    >>> flow.autograd.gradcheck(flow.log, x)
    True
    >>> flow.autograd.gradcheck(lambda x: x * x.detach(), x, raise_exception=False)
    False
    """
    if check_forward_ad or check_batched_forward_grad or not check_backward_ad:
        raise NotImplementedError("gradcheck: only reverse mode can be checked")
    check_positive("gradcheck: eps", eps, ValueError)
    arguments = _as_tuple(inputs)
    tracked = list(filter(_is_tracked, arguments))
    if not tracked:
        raise ValueError("gradcheck: at least one input must require gradients")
    if masked or any(x.is_sparse for x in tracked):
        raise NotImplementedError("gradcheck: sparse inputs cannot be checked")
    if any(x._spec.is_expanded for x in tracked):
        raise RuntimeError("gradcheck: an expanded input cannot be varied by element; clone it")
    if coarse := {str(x.dtype) for x in tracked if x.dtype not in (float64, complex128)}:
        warnings.warn(f"gradcheck: {min(coarse)} is too coarse for differences", stacklevel=2)
    rng = np.random.default_rng(0) if fast_mode else None
    with enable_grad(), np.errstate(all="ignore"):
        faults = _faults(
            lambda: _as_tuple(func(*arguments)), arguments, rng, eps, (atol, rtol, nondet_tol)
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
    if check_fwd_over_rev or not check_rev_over_rev:
        raise NotImplementedError("gradgradcheck: only reverse mode can be checked")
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
