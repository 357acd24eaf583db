"""Loss scaling (Micikevicius et al., 2018), which keeps float16 gradients from vanishing."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable
from typing import Any

from rillflow._core.checks import check_positive, describe
from rillflow._core.device import Device
from rillflow._core.dispatch.foreach import at_once, share_a_gpu
from rillflow._core.dtype import float16, float32
from rillflow._core.modes import no_grad
from rillflow._core.tensor import Tensor
from rillflow._ops.creation.data import tensor
from rillflow._ops.pointwise.arithmetic import mul_p
from rillflow._ops.reduce.many_norms import norms_at_once
from rillflow._ops.shape.shaping import stack
from rillflow.amp.autocast_mode import obstacle_on

__all__ = ["GradScaler", "StaticGradScaler"]

_LARGEST_SCALE = 2.0**128 - 2.0**104  # The largest float32.
_STATE = {
    "scale": "_scale", "growth_factor": "_growth_factor", "backoff_factor": "_backoff_factor",
    "growth_interval": "_growth_interval", "_growth_tracker": "_good_steps",
}  # fmt: skip


def _are_finite(grads: list[Tensor]) -> bool | Tensor:
    """A GPU's answer stays there, so that nothing waits for it before the step."""
    if (largest := norms_at_once(grads, math.inf)) is not None:
        return largest.isfinite().all()
    flags = ((x.coalesce().values() if x.is_sparse else x).isfinite().all() for x in grads)
    return stack([*flags]).all() if share_a_gpu(grads) else all(flags)


class GradScaler:
    """Scales the loss up, and skips the steps whose gradients overflow.

    The scale shrinks after each such step, and grows after `growth_interval` good ones in a row.
    The first argument may be a device, as in PyTorch, or be left out, as in OneFlow. A scaler for
    a device that is not there does nothing. On a GPU, `step` waits once.

    >>> layer = nn.Linear(2, 1)
    >>> optimizer = flow.optim.SGD(layer.parameters(), lr=0.1)
    >>> scaler = flow.amp.GradScaler("cpu", init_scale=8.0, growth_interval=1)
    >>> scaler.scale(layer(flow.ones(2)).sum()).backward()
    >>> scaler.step(optimizer)
    >>> scaler.update()
    >>> scaler.get_scale()
    16.0
    """

    _enabled: bool

    def __init__(self, *args: Any, device: str | Device = "cpu", **options: Any) -> None:
        if args and isinstance(args[0], str | Device):
            device, args = args[0], args[1:]
        self._configure(*args, **options)
        if self._enabled and (obstacle := obstacle_on(Device(device).type)):
            warnings.warn(f"GradScaler: {obstacle}, so it is off", stacklevel=2)
            self._enabled = False
        self._good_steps = 0
        # Since the last update, by optimizer: whether its gradients were finite, and if it stepped.
        self._finite: dict[int, bool | Tensor] = {}
        self._stepped: set[int] = set()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_good_steps" not in state:  # PyTorch wrote it, with its values under these names.
            self._scale = float(state.get("_init_scale", 1.0))
            self._good_steps = int(state.get("_init_growth_tracker", 0))
            self._finite, self._stepped = {}, set()

    def _configure(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if enabled:
            check_positive("GradScaler: init_scale", init_scale, ValueError)
            if not backoff_factor < 1 < growth_factor:
                raise ValueError(
                    "GradScaler: backoff_factor must be below 1 and growth_factor above it, got"
                    f" {backoff_factor} and {growth_factor}"
                )
        self._scale, self._enabled = float(init_scale), enabled
        self._growth_factor, self._backoff_factor = growth_factor, backoff_factor
        self._growth_interval = growth_interval

    def scale(self, outputs: Any) -> Any:
        """A loss, or each of a collection of them, times the scale."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, Tensor):
            return outputs * tensor(self._scale, dtype=float32)
        if not isinstance(outputs, Iterable) or isinstance(outputs, str):
            raise ValueError(f"GradScaler.scale: expected tensors, not {describe(outputs)}")
        scaled = map(self.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled

    @no_grad()
    def unscale_(self, optimizer: Any) -> None:
        """Divide an optimizer's gradients by the scale, as before clipping them."""
        if not self._enabled:
            return
        if id(optimizer) in self._finite:
            raise RuntimeError("GradScaler.unscale_: already done since the last update()")
        parameters = [x for group in optimizer.param_groups for x in group["params"]]
        grads = [x.grad for x in parameters if x.grad is not None]
        if any(grad.dtype is float16 for grad in grads):
            raise ValueError("GradScaler.unscale_: float16 gradients would vanish; use float32")
        self._finite[id(optimizer)] = _are_finite(grads)
        factor = 1 / self._scale if self._scale else math.inf
        if at_once(mul_p, grads, factor, out=[grads]) is None:
            for grad in grads:
                grad.mul_(factor)

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Unscale the gradients, and run `optimizer.step` unless they overflowed."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if "closure" in kwargs:
            raise RuntimeError("GradScaler.step: a closure's gradients could not be unscaled")
        if id(optimizer) in self._stepped:
            raise RuntimeError("GradScaler.step: already done since the last update()")
        if id(optimizer) not in self._finite:
            self.unscale_(optimizer)
        self._stepped.add(id(optimizer))
        self._finite[id(optimizer)] = is_finite = bool(self._finite[id(optimizer)])
        return optimizer.step(*args, **kwargs) if is_finite else None

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """End an iteration: adapt the scale, or set it to `new_scale`."""
        if not self._enabled:
            return
        if new_scale is not None:
            self._scale = float(new_scale)
        elif not self._finite:
            raise RuntimeError("GradScaler.update: no step() or unscale_() came before it")
        else:
            self._adapt(all(self._finite.values()))
        self._finite, self._stepped = {}, set()

    def _adapt(self, finite: bool) -> None:
        self._good_steps = self._good_steps + 1 if finite else 0
        if not finite:
            self._scale *= self._backoff_factor
        elif self._good_steps == self._growth_interval:
            self._good_steps = 0
            if self._scale * self._growth_factor <= _LARGEST_SCALE:
                self._scale *= self._growth_factor

    def is_enabled(self) -> bool:
        """Whether this scaler does anything."""
        return self._enabled

    def get_scale(self) -> float:
        """The factor on the loss."""
        return self._scale if self._enabled else 1.0

    def get_growth_factor(self) -> float:
        """What the scale is multiplied by after a run of good steps."""
        return self._growth_factor

    def set_growth_factor(self, new_factor: float) -> None:
        """See `get_growth_factor`."""
        self._growth_factor = new_factor

    def get_backoff_factor(self) -> float:
        """What the scale is multiplied by after an overflow."""
        return self._backoff_factor

    def set_backoff_factor(self, new_factor: float) -> None:
        """See `get_backoff_factor`."""
        self._backoff_factor = new_factor

    def get_growth_interval(self) -> int:
        """How many good steps in a row make the scale grow."""
        return self._growth_interval

    def set_growth_interval(self, new_interval: int) -> None:
        """See `get_growth_interval`."""
        self._growth_interval = new_interval

    def state_dict(self) -> dict[str, Any]:
        """The scale and its settings. It is empty if the scaler is off."""
        return {key: getattr(self, name) for key, name in _STATE.items()} if self._enabled else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` gave."""
        if not self._enabled:
            return
        if missing := [key for key in _STATE if key not in state_dict]:
            raise RuntimeError(f"GradScaler.load_state_dict: the state lacks {', '.join(missing)}")
        vars(self).update({name: state_dict[key] for key, name in _STATE.items()})


class StaticGradScaler(GradScaler):
    """A `GradScaler` whose scale never changes."""

    def __init__(self, scale_factor: float) -> None:
        check_positive("StaticGradScaler: scale_factor", scale_factor, ValueError)
        super().__init__(scale_factor)
        self.scale_factor = scale_factor

    def _adapt(self, finite: bool) -> None:
        pass
