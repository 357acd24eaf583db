"""The optimizers that update a table's rows, at the end of each step that has its `shadow`."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from rillflow import _operators as flow
from rillflow import optim
from rillflow._core.checks import FLOATING, check_not_negative, describe
from rillflow._core.modes import no_grad
from rillflow._core.tensor import Tensor
from rillflow._ops.creation.data import host_number
from rillflow.one_embedding._primitives import table_step_p, whole
from rillflow.one_embedding._updates import RULES
from rillflow.optim._per_parameter import PerParameter, Scalar, check_number, scalar
from rillflow.optim.optimizer import (
    Group,
    ParamsT,
    StateDict,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

if TYPE_CHECKING:
    from rillflow.one_embedding._modules import Embedding


class Ftrl(PerParameter):
    """Follow the regularized leader (McMahan et al., 2013), in OneFlow's form.

    With n the sum of squared gradients, each weight's rate is `lr / (beta + n ** lr_power)`. The
    paper's rate has `lr_power=0.5`. `lambda1` and `lambda2` weigh the L1 and L2 penalties.
    `weight_decay` adds to an ordinary parameter's gradient, but shrinks a table's rows directly.

    >>> x = flow.zeros(2, requires_grad=True)
    >>> x.grad = flow.tensor([3.0, 0.5])
    >>> flow.one_embedding.Ftrl([x], 1.0, 0.0, 0.5, 16.0, lambda1=1.0).step()
    >>> x.detach()
    tensor([-0.4000,  0.0000])
    """

    _kinds = FLOATING

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        weight_decay: float = 0.0,
        lr_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        lambda1: float = 0.0,
        lambda2: float = 0.0,
        beta: float = 0.0,
    ) -> None:
        penalties = {"lambda1": lambda1, "lambda2": lambda2, "beta": beta}
        check_number("Ftrl: lr_power", lr_power)
        for name, value in penalties.items():
            check_number(f"Ftrl: {name}", value)
            check_not_negative(f"Ftrl: {name}", value, ValueError)
        super().__init__(
            params, lr=lr, weight_decay=weight_decay, lr_power=lr_power,
            initial_accumulator_value=initial_accumulator_value, **penalties,
        )  # fmt: skip

    def _check_group(self, group: Group) -> None:
        if group["lr_power"] < 0 and not group["initial_accumulator_value"]:
            raise ValueError("Ftrl: a negative lr_power needs a positive initial_accumulator_value")

    def _update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        if not (lr := _number(group["lr"])):  # The formula divides by it.
            return
        is_first = "accumulator_value" not in self.state[parameter]
        total, z = self._state(parameter, "accumulator_value", "z")
        if is_first:
            total.add_(group["initial_accumulator_value"])
        if group["weight_decay"]:
            grad = grad + parameter * group["weight_decay"]
        old = total ** group["lr_power"]
        new = total.addcmul_(grad, grad) ** group["lr_power"]
        z.add_(grad - (new - old) / lr * parameter)
        penalty = group["lambda1"]
        solved = (z.sign() * penalty - z) / ((new + group["beta"]) / lr + group["lambda2"])
        parameter.copy_(flow.where(z.abs() <= penalty, 0.0, solved))


class SmartDecayAdam(optim.Adam):
    """Adam, in which a table's row makes up for the steps that it missed.

    Its moments decay as if those steps had had no gradient, and it moves by their momentum. Rows
    get no bias correction. Each needs a `storage_dim` of three times its width, rounded up to an
    even number, plus 2. Other parameters get Adam's steps.
    """


def _number(value: Any) -> Any:
    return host_number(whole(scalar(value))) if isinstance(value, Tensor) else value


def _rule_for(optimizer: optim.Optimizer, group: Group) -> str | None:
    """None for an optimizer with steps of its own, even if it derives from one of these."""
    if type(optimizer).step is not PerParameter.step:
        return None
    rules = {
        optim.SGD._update: "sgd",
        optim.Adam._update: "smart_decay_adam" if isinstance(optimizer, SmartDecayAdam) else "adam",
        optim.Adagrad._update: "adagrad",
        Ftrl._update: "ftrl",
    }
    rule = rules.get(getattr(type(optimizer), "_update", None))  # type: ignore[arg-type]
    return "momentum" if rule == "sgd" and group["momentum"] else rule


def _settings(rule: str, group: Group, count: Tensor | None) -> dict[str, Any]:
    """A rule's numbers, from a group and from the count of steps before this one."""
    lr, decay = _number(group["lr"]), _number(group["weight_decay"])
    step = 1.0 if count is None else _number(count) + 1.0
    found = {"eps": group.get("eps"), "initial": group.get("initial_accumulator_value")}
    if rule == "adagrad":
        lr = lr / (1 + (step - 1) * group["lr_decay"])
    found.update(lr=lr, shrink=1.0 - lr * decay, decay=decay)
    if rule == "momentum":
        found.update(momentum=group["momentum"], nesterov=float(group["nesterov"]))
        found.update(share=1.0 - group["dampening"])
    elif rule == "ftrl":
        found.update({name: group[name] for name in ("lambda1", "lambda2", "beta")})
        found.update(power=group["lr_power"])
    elif "betas" in group:
        beta1, beta2 = map(_number, group["betas"])
        found.update(beta1=beta1, beta2=beta2, share1=1.0 - beta1, share2=1.0 - beta2)
        found.update(elapsed=step, correction=1.0)
        if rule == "adam" and group.get("do_bias_correction", True):
            found.update(lr=lr / (1 - beta1**step), correction=(1 - beta2**step) ** -0.5)
    return found


def _unsupported(optimizer: optim.Optimizer, embedding: Embedding) -> NotImplementedError:
    return NotImplementedError(
        f"{type(optimizer).__name__} cannot update the rows of {embedding.embedding_name!r}; give"
        " its shadow to SGD, Adam, AdamW, Adagrad, Ftrl or SmartDecayAdam"
    )


def _check_supported(optimizer: optim.Optimizer, group: Group, embedding: Embedding) -> str:
    name, width = type(optimizer).__name__, embedding.embedding_dim
    if (rule := _rule_for(optimizer, group)) is None:
        raise _unsupported(optimizer, embedding)
    for option in ("amsgrad", "differentiable"):
        if group.get(option):
            raise NotImplementedError(f"{name}: {option} must be False for a table's rows")
    if (needed := RULES[rule].storage_dim(width)) > embedding.storage_dim:
        option = f"storage_dim={needed}" if needed % width else f"size_factor={needed // width}"
        raise ValueError(
            f"{name} needs {needed} values in each row of {embedding.embedding_name!r}, which has"
            f" {embedding.storage_dim}; set {option} in its store options"
        )
    return rule


_embeddings: weakref.WeakValueDictionary[int, Embedding] = weakref.WeakValueDictionary()
_prepared: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()


def _group_of(optimizer: optim.Optimizer, embedding: Embedding) -> Group | None:
    shadow = embedding.shadow
    return next((g for g in optimizer.param_groups if any(x is shadow for x in g["params"])), None)


def _embeddings_of(optimizer: optim.Optimizer) -> Iterator[tuple[Embedding, Group]]:
    """In the order in which they were made, which all ranks share."""
    for embedding in list(_embeddings.values()):
        if (group := _group_of(optimizer, embedding)) is not None:
            yield embedding, group


def _before_step(optimizer: optim.Optimizer, *arguments: object) -> None:
    """Refuse before anything moves. Other classes of optimizer may wrap one that can do it."""
    for embedding, group in (
        _embeddings_of(optimizer) if isinstance(optimizer, PerParameter) else ()
    ):
        if embedding.shadow.requires_grad:
            rule = _check_supported(optimizer, group, embedding)
            count = optimizer.state.get(embedding.shadow, {}).get("step")
            found = _prepared.setdefault(optimizer, {})
            found[embedding._number] = rule, _settings(rule, group, count)


@no_grad()
def _after_step(optimizer: optim.Optimizer, *arguments: object) -> None:
    prepared = _prepared.pop(optimizer, {}) if isinstance(optimizer, PerParameter) else {}
    for embedding, group in _embeddings_of(optimizer):
        if (norm := embedding.shadow.grad) is None:
            continue
        if embedding._number not in prepared:
            if embedding._table.gradient and embedding.shadow.requires_grad:
                _check_was_skipped(optimizer, embedding)
            continue
        rule, settings = prepared[embedding._number]
        embedding.shadow.zero_()  # The step moved it, which a penalty on all parameters would see.
        if rule != "ftrl" or settings["lr"]:
            numbers = [settings[name] for name in RULES[rule].settings]
            sign = -1.0 if group.get("maximize") else 1.0
            table_step_p(whole(norm), *numbers, table=embedding._number, rule=rule, sign=sign)


def _check_was_skipped(optimizer: optim.Optimizer, embedding: Embedding) -> None:
    """A wrapper may skip its inner optimizer's step, as when it accumulates gradients."""
    if not any(isinstance(x, optim.Optimizer) for x in vars(optimizer).values()):
        raise _unsupported(optimizer, embedding)


@functools.cache
def _add_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def follow_optimizers(embedding: Embedding) -> None:
    """From now on, each step of an optimizer that has its shadow updates its rows."""
    _embeddings[embedding._number] = embedding
    _add_hooks()


class Optimizer(optim.Optimizer):
    """An optimizer that is checked at once to suit some embeddings, and otherwise acts as it does.

    OneFlow's eager programs need this wrapper. Here the optimizer alone updates the rows too.
    """

    def __init__(self, optimizer: optim.Optimizer, embeddings: Iterable[Embedding]) -> None:
        if not isinstance(optimizer, optim.Optimizer):
            raise TypeError(f"Optimizer: optimizer must be an Optimizer, not {describe(optimizer)}")
        self.optimizer, self.embeddings = optimizer, list(embeddings)
        for embedding in self.embeddings:
            if not any(embedding is known for known in _embeddings.values()):
                raise TypeError(f"Optimizer: expected embeddings, not {describe(embedding)}")
            if (group := _group_of(optimizer, embedding)) is None:
                name = embedding.embedding_name
                raise ValueError(f"Optimizer: the optimizer must have the shadow of {name!r}")
            _check_supported(optimizer, group, embedding)

    def __getattr__(self, name: str) -> Any:
        if name not in ("defaults", "param_groups", "state"):
            raise AttributeError(f"'Optimizer' object has no attribute {name!r}")
        return getattr(self.optimizer, name)

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer, "embeddings": self.embeddings}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters, and the rows that have gradients."""
        return self.optimizer.step(closure)

    def add_param_group(self, param_group: Group) -> None:
        """Add parameters to the optimizer."""
        self.optimizer.add_param_group(param_group)

    def state_dict(self) -> StateDict:
        """The optimizer's state. That of the rows is in the embeddings' snapshots."""
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Continue from what `state_dict` gave."""
        self.optimizer.load_state_dict(state_dict)
