"""Schedules for learning rates. Call a schedule's `step` after the optimizer's.

>>> optimizer = flow.optim.SGD([flow.zeros(1, requires_grad=True)], lr=1.0)
>>> schedule = flow.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)
>>> for epoch in range(4):
...     print(schedule.get_last_lr(), end="")
...     optimizer.step()
...     schedule.step()
[1.0][1.0][0.5][0.5]
"""

from rillflow.optim.lr_scheduler._base import LRScheduler
from rillflow.optim.lr_scheduler._combined import ChainedScheduler, SequentialLR
from rillflow.optim.lr_scheduler._cosine import (
    CosineAnnealingLR,
    CosineAnnealingWarmRestarts,
    CosineDecayLR,
)
from rillflow.optim.lr_scheduler._cycles import CyclicLR, OneCycleLR
from rillflow.optim.lr_scheduler._factors import (
    ConstantLR,
    ExponentialLR,
    LambdaLR,
    LinearLR,
    MultiplicativeLR,
    MultiStepLR,
    PolynomialLR,
    StepLR,
)
from rillflow.optim.lr_scheduler._plateau import ReduceLROnPlateau
from rillflow.optim.lr_scheduler._warmup import WarmupLR
from rillflow.optim.optimizer import Optimizer

_LRScheduler = LRScheduler  # Its older name, which libraries still subclass.
WarmUpLR = WarmupLR
