"""What OneFlow's programs expect of a graph."""

import copy
import importlib

import pytest

import rillflow as flow
from rillflow import nn
from rillflow._core import dialect
from rillflow.mock_torch import enable
from rillflow.optim import lr_scheduler as schedules

SCHEDULES = {
    "chainable": lambda x: schedules.StepLR(x, 2, 0.5),
    "nested": lambda x: schedules.WarmupLR(schedules.ExponentialLR(x, 0.5), warmup_iters=2),
    "sequential": lambda x: schedules.SequentialLR(
        x, [schedules.LinearLR(x, total_iters=2), schedules.ExponentialLR(x, 0.5)], [2]
    ),
    "with momentum": lambda x: schedules.OneCycleLR(x, 1.0, total_steps=8),
}


class Descent(nn.Graph):
    """The gradient is 1, so without momentum a step's length is its rate."""

    def __init__(self, schedule=lambda optimizer: None, lr=1.0, **group):
        super().__init__()
        self.model = nn.ParameterList([nn.Parameter(flow.zeros(()))])
        optimizer = flow.optim.SGD([{"params": self.model.parameters(), **group}], lr)
        self.group, self.schedule = optimizer.param_groups[0], schedule(optimizer)
        self.add_optimizer(optimizer, lr_sch=self.schedule)

    def build(self):
        assert self.config.training
        (self.model[0] * 1).backward()

    def step_length(self):
        before = self.model[0].item()
        self()
        return before - self.model[0].item()


@pytest.mark.parametrize("steps_too", [False, True])
@pytest.mark.parametrize("name", SCHEDULES)
def test_under_oneflow_a_graph_follows_its_own_copy_of_the_schedule(name, steps_too):
    with dialect.selected("oneflow"):
        eager, expected = Descent(SCHEDULES[name]), []
        (weight := eager.model[0]).grad = flow.ones(())
        for _ in range(6):
            before = weight.item()
            eager.schedule.optimizer.step()
            eager.schedule.step()
            expected.append(before - weight.item())
        graph, lengths = Descent(SCHEDULES[name]), []
        for _ in range(3):
            rate = graph.group["lr"]
            lengths.append(graph.step_length())
            assert graph.group["lr"] == rate
            if steps_too:  # As LiBai does, for its log.
                graph.schedule.step()
        assert graph.schedule.last_epoch == 3 * steps_too
        resumed = Descent(SCHEDULES[name])
        resumed.load_state_dict(copy.deepcopy(graph.state_dict()))
        for other in resumed, copy.deepcopy(graph):
            assert lengths + [other.step_length() for _ in range(3)] == pytest.approx(expected)


@pytest.mark.parametrize("way", ["traced", "tensor rate", "eager update"])
def test_lr_scale_multiplies_the_rate(way):
    graph = Descent(lr=flow.tensor(2.0) if way == "tensor rate" else 2.0)
    graph.set_grad_scaler(flow.amp.GradScaler() if way == "eager update" else None)
    assert graph.step_length() == 2
    for scale in 0.25, 0.5:
        graph.group["lr_scale"] = scale
        assert (graph.step_length(), graph.group["lr"]) == (2 * scale, 2)


def test_under_torch_lr_scale_is_left_to_the_schedule():
    with dialect.selected("torch"):
        assert Descent(lr_scale=0.5).step_length() == 1


def test_a_parameter_answers_as_oneflows_proxy_does():
    weight = nn.Linear(1, 1).weight
    for _ in range(8):  # Enough for a plan.
        assert weight.to(flow.Tensor) is weight
        settings = weight.to(nn.graph.GraphTensor)
        assert isinstance(settings, nn.graph.GraphTensor)
    settings.set_stage(0, flow.placement.all("cpu"))
    with pytest.raises(ValueError, match="stage_id"):
        settings.set_stage(-1)


def test_what_libais_trainer_takes_from_inside():
    with enable(oneflow_only=True):
        oneflow = importlib.import_module("oneflow")
        assert not isinstance({}, oneflow.utils.data._utils.worker.ExceptionWrapper)
        assert oneflow._oneflow_internal.cpu_broadcast(b"name", 0) == b"name"


@pytest.mark.parametrize(("name", "expected"), [("rillflow", 1 + 0.5), ("oneflow", 1 + 1.5)])
def test_only_oneflows_sgd_ascends_the_weight_decay(name, expected):
    with dialect.selected(name):
        graph = Descent(momentum=0.9, maximize=True, weight_decay=0.5)
        nn.init.ones_(graph.model[0])
        graph()
    assert graph.model[0].item() == expected
