"""Limited-memory BFGS."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from rillflow import _operators as flow
from rillflow._core.checks import check_choice, check_not_negative, check_positive, describe
from rillflow._core.modes import enable_grad, no_grad
from rillflow._core.oneflow_forms import oneflow_form
from rillflow._core.tensor import Tensor
from rillflow.optim._line_search import Point, WolfeSearch
from rillflow.optim._per_parameter import Scalar, as_real, check_number
from rillflow.optim.optimizer import Group, Optimizer, ParamsT

__all__ = ["LBFGS"]


class _Objective:
    """The closure as a function of one flat vector. It counts its evaluations."""

    def __init__(self, closure: Callable[[], Any], parameters: list[Tensor]) -> None:
        self.closure, self.parameters, self.evaluations = closure, parameters, 0

    def __call__(self) -> tuple[Any, Tensor]:
        with enable_grad():
            loss = self.closure()
        if loss is None:
            raise TypeError("LBFGS: the closure must return the loss, not None")
        self.evaluations += 1
        grads = (flow.zeros_like(x) if x.grad is None else x.grad for x in self.parameters)
        return loss, flow.cat([as_real(grad.to_dense()).flatten() for grad in grads])

    def move(self, t: float, direction: Tensor) -> None:
        targets = list(map(as_real, self.parameters))
        for x, part in zip(targets, direction.split([x.numel() for x in targets]), strict=True):
            x.add_(part.view_as(x), alpha=t)

    def probe(self, t: float, direction: Tensor) -> Point:
        """Evaluate a step, and take it back exactly."""
        origin = [x.clone() for x in self.parameters]
        self.move(t, direction)
        loss, grad = self()
        for x, values in zip(self.parameters, origin, strict=True):
            x.copy_(values)
        return Point(t, float(loss), float(grad.dot(direction)), grad)


def _remember(state: dict[str, Any], grad: Tensor, history_size: int) -> None:
    """Add the latest step, and the gradient's change over it, if they show curvature."""
    change, step = grad - state["prev_flat_grad"], state["d"] * state["t"]
    if (curvature := change.dot(step)) > 1e-10:
        for key, entry in ("old_dirs", change), ("old_stps", step), ("ro", 1 / curvature):
            state[key] = [*state[key], entry][-history_size:]
        state["H_diag"] = curvature / change.dot(change)


def _direction(state: dict[str, Any], grad: Tensor) -> Tensor:
    """Minus the gradient, times the inverse Hessian that the history implies."""
    history = list(zip(state["old_dirs"], state["old_stps"], state["ro"], strict=True))
    direction, weights = -grad, []
    for change, step, ro in reversed(history):
        weights.append(step.dot(direction) * ro)
        direction.addcmul_(change, weights[-1], value=-1)
    direction.mul_(state["H_diag"])
    for change, step, ro in history:
        direction.addcmul_(step, weights.pop() - change.dot(direction) * ro)
    return direction


def _largest(x: Tensor) -> float:
    return float(x.abs().max()) if x.numel() else 0.0


class LBFGS(Optimizer):
    """Newton's method, with the curvature estimated from recent steps (Nocedal, 1980).

    One `step` makes up to `max_iter` iterations, and about `max_eval` calls of its closure. It ends
    early at a gradient within `tolerance_grad`, or a change within `tolerance_change`.

    >>> x = flow.zeros(1, requires_grad=True)
    >>> optimizer = flow.optim.LBFGS([x], line_search_fn="strong_wolfe")
    >>> def closure():
    ...     optimizer.zero_grad()
    ...     loss = (x - 3).square().sum()
    ...     loss.backward()
    ...     return loss
    >>> optimizer.step(closure).item(), round(x.item(), 4)
    (9.0, 3.0)
    """

    @oneflow_form(lr=1e-3)
    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
        *,
        contiguous_params: bool = False,
    ) -> None:
        check_number("LBFGS: lr", lr)
        check_not_negative("LBFGS: lr", float(lr), ValueError)
        check_positive("LBFGS: history_size", history_size, ValueError)
        check_choice("LBFGS: line_search_fn", line_search_fn, (None, "strong_wolfe"), RuntimeError)
        defaults = {
            "lr": lr,
            "max_iter": max_iter,
            "max_eval": max_iter * 5 // 4 if max_eval is None else max_eval,
            "tolerance_grad": tolerance_grad,
            "tolerance_change": tolerance_change,
            "history_size": history_size,
            "line_search_fn": line_search_fn,
        }
        super().__init__(params, defaults)

    def _check_group(self, group: Group) -> None:
        if self.param_groups or not group["params"]:
            raise ValueError("LBFGS: the parameters must be one group, which is not empty")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Iterate. `closure` sets the gradients and returns the loss; the first is returned."""
        if not callable(closure):
            raise TypeError(f"LBFGS: step needs a closure for the loss, not {describe(closure)}")
        (group,) = self.param_groups
        objective, state = _Objective(closure, group["params"]), self.state[group["params"][0]]
        with no_grad():
            loss, grad = objective()
            self._iterate(objective, state, float(loss), grad)
        state["func_evals"] = state.get("func_evals", 0) + objective.evaluations
        return loss

    def _iterate(self, objective: _Objective, state: Group, loss: float, grad: Tensor) -> None:
        (group,) = self.param_groups
        tolerance = group["tolerance_change"]
        for remaining in reversed(range(group["max_iter"])):
            if _largest(grad) <= group["tolerance_grad"]:
                return
            t = float(group["lr"])
            if state.get("n_iter"):
                _remember(state, grad, group["history_size"])
            else:  # Nothing is known about the scale yet, so the first step is cautious.
                state.update(n_iter=0, old_dirs=[], old_stps=[], ro=[], H_diag=1)
                t /= max(1.0, float(grad.abs().sum()))
            direction = _direction(state, grad)
            state["n_iter"] += 1
            state.update(d=direction, t=t, prev_flat_grad=grad, prev_loss=loss)
            if (slope := float(grad.dot(direction))) > -tolerance:
                return
            reach, budget = _largest(direction), group["max_eval"] - objective.evaluations
            if group["line_search_fn"]:
                probe = functools.partial(objective.probe, direction=direction)
                search = WolfeSearch(probe, Point(0.0, loss, slope, grad), budget)
                state["t"], loss, _, grad = search.run(t, reach)
            objective.move(state["t"], direction)
            if remaining and not group["line_search_fn"]:
                found, grad = objective()
                loss = float(found)
            settled = reach * state["t"] <= tolerance or abs(loss - state["prev_loss"]) < tolerance
            if settled or objective.evaluations >= group["max_eval"]:
                return
