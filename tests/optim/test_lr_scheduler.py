"""Schedules against PyTorch's, and OneFlow's against their formulas."""

import inspect
import io
import math

import numpy as np
import pytest
import torch

import rillflow as flow
from rillflow._core import dialect
from rillflow.optim import lr_scheduler
from tests.table.running import assert_clear

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore:.*lr_scheduler.step")


class Fading:
    def __init__(self, pace):
        self.pace = pace

    def __call__(self, epoch):
        return 1 / (1 + self.pace * epoch)


# Each takes the module of schedules, an optimizer and more keywords.
SIMPLE = {
    "step": lambda s, o, **k: s.StepLR(o, 3, 0.5, **k),
    "multi-step": lambda s, o, **k: s.MultiStepLR(o, [5, 0, 2, 5], 0.5, **k),
    "exponential": lambda s, o, **k: s.ExponentialLR(o, 0.9, **k),
    "constant": lambda s, o, **k: s.ConstantLR(o, 0.5, 7, **k),
    "linear": lambda s, o, **k: s.LinearLR(o, 0.2, 0.9, 7, **k),
    "linear to zero": lambda s, o, **k: s.LinearLR(o, 1.0, 0.0, 7, **k),
    "polynomial": lambda s, o, **k: s.PolynomialLR(o, 8, 2.0, **k),
    "lambda": lambda s, o, **k: s.LambdaLR(o, [lambda epoch: 0.9**epoch, Fading(0.5)], **k),
    "multiplicative": lambda s, o, **k: s.MultiplicativeLR(o, lambda epoch: 0.9 + epoch / 99, **k),
    "cosine": lambda s, o, **k: s.CosineAnnealingLR(o, 4, 0.01, **k),
    "restarts": lambda s, o, **k: s.CosineAnnealingWarmRestarts(o, 3, **k),
    "slowing restarts": lambda s, o, **k: s.CosineAnnealingWarmRestarts(o, 2, 2, 0.01, **k),
    "cyclic": lambda s, o, **k: s.CyclicLR(o, [0.1, 0.2], 0.7, 2, 3, **k),
    "halving": lambda s, o, **k: s.CyclicLR(o, 0.1, 0.7, 2, mode="triangular2", **k),
    "shrinking": lambda s, o, **k: s.CyclicLR(o, 0.1, 0.7, 2, None, "exp_range", 0.9, **k),
    "custom": lambda s, o, **k: s.CyclicLR(
        o, 0.1, 0.7, 2, scale_fn=Fading(1), cycle_momentum=False, **k
    ),
    "one cycle": lambda s, o, **k: s.OneCycleLR(o, [0.5, 1.0], 16, **k),
    "three phases": lambda s, o, **k: s.OneCycleLR(
        o, 0.5, None, 4, 4, 0.25, "linear", three_phase=True, **k
    ),
}


def sequence(s, o, *names, milestones=(3, 8)):
    return s.SequentialLR(o, [SCHEDULES[name](s, o) for name in names], list(milestones))


def chain(s, o, *names):
    return s.ChainedScheduler([SCHEDULES[name](s, o) for name in names])


SCHEDULES = SIMPLE | {
    "warm-up": lambda s, o: sequence(s, o, "linear", "cosine", "exponential"),
    "sequence": lambda s, o: sequence(s, o, "constant", "slowing restarts", "lambda"),
    "no warm-up": lambda s, o: sequence(s, o, "linear", "cosine", "step", milestones=(0, 8)),
    "multiplying sequence": lambda s, o: sequence(s, o, "step", "multiplicative", "polynomial"),
    "chain": lambda s, o: chain(s, o, "constant", "exponential", "cosine", "linear"),
    "sequence in a chain": lambda s, o: chain(s, o, "warm-up", "step"),
}


def new_optimizer(framework, name="SGD", lr=1.0):
    groups = [{"params": [framework.zeros(1, requires_grad=True)], "lr": lr * k} for k in (1, 0.3)]
    return getattr(framework.optim, name)(groups)


def new_schedule(framework, name, *args, **kwargs):
    return SCHEDULES[name](framework.optim.lr_scheduler, new_optimizer(framework, *args), **kwargs)


def settings(schedule):
    groups = schedule.optimizer.param_groups
    momenta = [g["betas"][0] if "betas" in g else g["momentum"] for g in groups]
    return list(map(float, [*(g["lr"] for g in groups), *schedule.get_last_lr(), *momenta]))


def course(schedule, steps=14):
    found = [settings(schedule)]
    for _ in range(steps):
        schedule.step()
        found.append(settings(schedule))
    return np.array(found)


def assert_same(actual, expected):
    np.testing.assert_allclose(actual, expected, 1e-9, 1e-12)


def through_a_file(state, source, destination):
    source.save(state, file := io.BytesIO())
    return destination.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("name", torch.optim.lr_scheduler.__all__)
def test_arguments_and_defaults_are_pytorchs(name):
    ours, theirs = (
        [
            (p.name, p.kind, p.default)
            for p in inspect.signature(getattr(s, name)).parameters.values()
        ]
        for s in (lr_scheduler, torch.optim.lr_scheduler)
    )
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize("optimizer", ["SGD", "Adam"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_rates_and_momenta(name, optimizer):
    assert_same(*(course(new_schedule(f, name, optimizer)) for f in (flow, torch)))


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_rate_that_is_a_tensor_stays_that_tensor(name):
    optimizer = new_optimizer(flow, lr=flow.ones((), dtype=flow.float64))
    rate = optimizer.param_groups[0]["lr"]
    assert_same(course(SCHEDULES[name](lr_scheduler, optimizer)), course(new_schedule(flow, name)))
    assert optimizer.param_groups[0]["lr"] is rate


@pytest.mark.parametrize(("source", "destination"), [(flow, torch), (torch, flow)])
@pytest.mark.parametrize("name", SCHEDULES)
def test_checkpoints_interchange(name, source, destination):
    first, second = new_schedule(source, name), new_schedule(destination, name)
    course(first, 5)
    states = through_a_file((first.optimizer.state_dict(), first.state_dict()), source, destination)
    second.optimizer.load_state_dict(states[0])
    second.load_state_dict(states[1])
    assert_same(course(second, 9), course(first, 9))


@pytest.mark.parametrize("last_epoch", [3, 5, 6])
@pytest.mark.parametrize("name", SIMPLE)
def test_resuming_at_last_epoch(name, last_epoch):
    def resumed(framework):
        course(first := new_schedule(framework, name), last_epoch)
        module = framework.optim.lr_scheduler
        return course(SIMPLE[name](module, first.optimizer, last_epoch=last_epoch), 6)

    assert_same(resumed(flow), resumed(torch))


@pytest.mark.parametrize("name", SIMPLE)
def test_resuming_at_last_step(name):
    assert_same(
        course(new_schedule(flow, name, last_step=4), 5), course(new_schedule(flow, name), 10)[5:]
    )


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.parametrize("name", SIMPLE)
def test_stepping_to_an_epoch(name):
    def visits(framework):
        schedule = new_schedule(framework, name)
        epochs = (9, 2.5, None, 6) if "restarts" in name else (9, 2, None, 6)
        return [schedule.step(epoch) or settings(schedule) for epoch in epochs]

    assert_same(visits(flow), visits(torch))


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_state_dict_has_pytorchs_keys(name):
    ours, theirs = (new_schedule(f, name).state_dict().keys() for f in (flow, torch))
    assert theirs - ours <= {"_get_lr_called_within_step"}


def test_oneflows_linear_schedule_may_start_at_zero():
    optimizer, rates = flow.optim.SGD([flow.ones(1)], 8.0), []
    with dialect.selected("oneflow"):
        schedule = lr_scheduler.LinearLR(optimizer, start_factor=0, total_iters=4)
    for _ in range(6):
        rates += schedule.get_last_lr()
        optimizer.step()
        schedule.step()
    assert rates == [0, 2, 4, 6, 8, 8]


def test_a_callable_objects_state_is_saved():
    first, second = (lr_scheduler.LambdaLR(new_optimizer(flow), Fading(pace)) for pace in (1, 2))
    second.load_state_dict(first.state_dict())
    assert_same(course(second), course(first))


@pytest.mark.parametrize(
    "options",
    [
        {"patience": 1},
        {"patience": 0, "cooldown": 2, "factor": 0.5, "min_lr": [0.2, 0.0]},
        {"mode": "max", "patience": 1, "threshold": 0.3},
        {"mode": "max", "patience": 0, "threshold": 0.3, "threshold_mode": "abs", "eps": 0.01},
        {"patience": 0, "threshold": 0.3, "threshold_mode": "abs"},
    ],
    ids=str,
)
def test_plateau(options):
    def rates(first, second):
        schedule, found = (
            first.optim.lr_scheduler.ReduceLROnPlateau(new_optimizer(first), **options),
            [],
        )
        for i, metric in enumerate([2, 1.9, 2.4, 2.4, 1, math.nan, 3, 0.9, 0.95, 4, 0.1, 1]):
            if i == 6:
                states = schedule.optimizer.state_dict(), schedule.state_dict()
                schedule = second.optim.lr_scheduler.ReduceLROnPlateau(new_optimizer(second))
                schedule.optimizer.load_state_dict(states[0])
                schedule.load_state_dict(states[1])
            schedule.step(flow.tensor(float(metric)))
            found.append(settings(schedule))
        return found

    assert_same([rates(flow, torch), rates(torch, flow)], [rates(torch, torch)] * 2)


ONEFLOW = [
    (lambda s, o: s.CosineDecayLR(o, 2, 0.2), [1, 0.6, 0.2, 0.2]),
    (lambda s, o: s.PolynomialLR(o, decay_batch=2), [1, 0.50005, 1e-4, 1e-4]),
    (
        lambda s, o: s.PolynomialLR(o, decay_batch=2, end_learning_rate=0.2, cycle=True),
        [1, 0.6, 0.2, 0.4, 0.2],
    ),
    (
        lambda s, o: s.CosineAnnealingWarmRestarts(o, 2, decay_rate=0.5, restart_limit=2),
        [1, 0.5, 0.5, 0.25, 0, 0],
    ),
    (
        lambda s, o: s.SequentialLR(
            o, [s.ConstantLR(o, 0.1), s.ExponentialLR(o, 0.5)], [2], interval_rescaling=False
        ),
        [0.1, 0.1, 0.25, 0.125],
    ),
]


@pytest.mark.parametrize(("make", "rates"), ONEFLOW)
def test_oneflows_forms(make, rates):
    schedule = make(lr_scheduler, new_optimizer(flow))
    assert_same(course(schedule, len(rates) - 1)[:, 0], rates)
    assert schedule.last_step == len(rates) - 1


@pytest.mark.parametrize("part", ["chain", "warm-up"])
def test_combinations_in_a_sequence_run_as_they_would_alone(part):
    """PyTorch is no oracle: it starts an inner sequence one epoch in."""
    schedule = sequence(lr_scheduler, new_optimizer(flow), part, part, milestones=[10])
    assert_same(course(schedule, 19), [*course(new_schedule(flow, part), 9)] * 2)


def test_verbose_prints(capsys):
    lr_scheduler.ExponentialLR(new_optimizer(flow), 0.5, verbose=True).step()
    assert capsys.readouterr().out.endswith("ExponentialLR: rates [0.5, 0.15] at step 1\n")


def test_a_users_schedule():
    class Harmonic(lr_scheduler._LRScheduler):
        def get_lr(self):
            return [lr / self._step_count for lr in self.base_lrs]

    assert_same(course(Harmonic(new_optimizer(flow)), 2)[:, 0], [1, 1 / 2, 1 / 3])


@pytest.mark.parametrize(
    ("error", "make"),
    [
        (TypeError, lambda s, o: s.StepLR(None, 1)),
        (KeyError, lambda s, o: s.StepLR(o, 1, last_epoch=3)),
        (ValueError, lambda s, o: s.LambdaLR(o, [abs])),
        (ValueError, lambda s, o: s.ConstantLR(o, 2.0)),
        (ValueError, lambda s, o: s.LinearLR(o, 0.0)),
        (ValueError, lambda s, o: s.CosineAnnealingWarmRestarts(o, 2.5)),
        (ValueError, lambda s, o: s.CosineAnnealingWarmRestarts(o, 2).step(-1)),
        (ValueError, lambda s, o: s.CyclicLR(o, 0.1, 1.0, mode="square")),
        (ValueError, lambda s, o: s.OneCycleLR(o, 1.0)),
        (ValueError, lambda s, o: s.OneCycleLR(o, [1.0], 5)),
        (ValueError, lambda s, o: course(s.OneCycleLR(o, 1.0, 5), 6)),
        (ValueError, lambda s, o: s.ReduceLROnPlateau(o, factor=1.0)),
        (ValueError, lambda s, o: s.ReduceLROnPlateau(o, "least")),
        (ValueError, lambda s, o: s.ChainedScheduler([])),
        (ValueError, lambda s, o: s.ChainedScheduler([s.ReduceLROnPlateau(o)])),
        (ValueError, lambda s, o: s.SequentialLR(o, [s.StepLR(o, 1)], [1])),
    ],
)
def test_refusals(error, make):
    for framework in torch, flow:
        with pytest.raises(error) as caught:
            make(framework.optim.lr_scheduler, new_optimizer(framework))
    if error is not KeyError:
        assert_clear(caught.value)


@pytest.mark.parametrize("inner", ["warm-up", "sequence", "chain", "sequence in a chain"])
def test_a_pytorch_program_gets_pytorchs_start_of_a_nested_schedule(inner):
    def rates(fw):
        s = fw.optim.lr_scheduler
        return course(sequence(s, new_optimizer(fw), inner, "cosine", milestones=[11]))

    with dialect.selected("torch"):
        assert_same(rates(flow), rates(torch))


@pytest.mark.parametrize("base", ["LRScheduler", "StepLR", "CosineAnnealingWarmRestarts"])
def test_a_users_schedule_reads_pytorchs_state(base):
    def seen_by(fw):
        class Mine(getattr(fw.optim.lr_scheduler, base)):
            def get_lr(self):
                stepped = getattr(self.optimizer, "_opt_called", False)
                seen.append((self._get_lr_called_within_step, self._is_initial, stepped))
                seen.append((self.last_epoch, getattr(self, "_last_lr", None)))
                return [g["initial_lr"] / 2**self.last_epoch for g in self.optimizer.param_groups]

        seen, optimizer = [], new_optimizer(fw)
        optimizer._hooks = optimizer._parameters = []
        schedule = Mine(optimizer, *[2] * (base != "LRScheduler"))
        optimizer.zero_grad(), optimizer.step(), schedule.step(), schedule.get_lr()
        return seen, schedule.state_dict()["_get_lr_called_within_step"]

    assert seen_by(flow) == seen_by(torch)


def test_a_subclass_hears_of_each_plateau():
    class Noting(lr_scheduler.ReduceLROnPlateau):
        def _reduce_lr(self, epoch):
            epochs.append(epoch)
            super()._reduce_lr(epoch)

    epochs, schedule = [], Noting(new_optimizer(flow), factor=0.5, patience=1)
    for _ in range(5):
        schedule.step(1.0)
    assert epochs == [3, 5] and schedule.get_last_lr() == [0.25, 0.075]
