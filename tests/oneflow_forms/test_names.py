"""OneFlow's own modules, methods and schedules, which every dialect has."""

import importlib

import numpy as np
import pytest
import torch

import rillflow as flow
from rillflow import nn
from rillflow.mock_torch import enable
from rillflow.nn import functional as F
from rillflow.optim import lr_scheduler as schedules


def sgd():
    return flow.optim.SGD([{"params": [flow.ones(1)], "lr": lr} for lr in (1.0, 2.0)])


def rates(schedule, count):
    found = []
    for _ in range(count):
        first, second = (group["lr"] for group in schedule.optimizer.param_groups)
        assert [first, second] == schedule.get_last_lr() and second == pytest.approx(2 * first)
        found.append(first)
        schedule.step()
    return found


WARMUPS = [
    ({}, [0.5, 0.375, 0.25, 0.125, 0.0625]),
    ({"warmup_prefix": True}, [0.5, 0.75, 1, 0.5, 0.25]),
    ({"warmup_method": "constant"}, [0.5, 0.5, 0.25, 0.125, 0.0625]),
    ({"warmup_iters": 0}, [1, 0.5, 0.25, 0.125, 0.0625]),
]


@pytest.mark.parametrize(("options", "expected"), WARMUPS)
def test_a_warm_up_meets_its_schedule_and_resumes(options, expected):
    def build(**more):
        settings = {"warmup_factor": 0.5, "warmup_iters": 2} | options | more
        return schedules.WarmUpLR(schedules.ExponentialLR(sgd(), 0.5), **settings)

    assert rates(build(), 5) == expected
    for done in range(1, 4):
        assert rates(build(last_step=done - 1), 5 - done) == expected[done:]
        rates(first := build(), done - 1)
        (resumed := build()).load_state_dict(first.state_dict())
        resumed.step()
        assert rates(resumed, 5 - done) == expected[done:]
        (jumped := build()).step(done)
        assert rates(jumped, 5 - done) == expected[done:]


def test_a_warm_up_of_an_optimizer():
    assert rates(schedules.WarmupLR(sgd(), 0, 2), 4) == [0, 0.5, 1, 1]
    with pytest.raises(ValueError, match="warmup_method must be 'linear' or 'constant'"):
        schedules.WarmupLR(sgd(), warmup_method="cosine")
    with pytest.raises(TypeError, match="must be an Optimizer"):
        schedules.WarmupLR([])


def test_a_schedule_may_be_written_as_in_oneflow():
    class Halving(nn.optimizer.lr_scheduler.LRScheduler):
        def get_lr(self, base_lr, step):
            return base_lr / 2**step

        def update_lrs(self, lrs):
            super().update_lrs([3 * lr for lr in lrs])

    assert rates(Halving(sgd(), -1, False), 3) == [3, 1.5, 0.75]


@pytest.mark.parametrize(
    "name",
    [
        "kaiming_normal_", "kaiming_uniform_", "orthogonal_", "trunc_normal_", "xavier_normal_",
        "xavier_uniform_",
    ],
)  # fmt: skip
def test_initialisers_are_methods(name):
    flow.manual_seed(1)
    expected = getattr(nn.init, name)(flow.empty(3, 4))
    flow.manual_seed(1)
    assert flow.equal(getattr(nn.Parameter(flow.empty(3, 4)), name)(), expected)


def test_methods():
    base = flow.arange(6.0).view(2, 3).clone()
    x = base.T
    assert x.is_view() and not base.is_view()
    assert x.contiguous_() is x and x.is_contiguous() and flow.equal(x, base.T)
    with pytest.raises(RuntimeError, match="has a history"):
        base.requires_grad_().T.contiguous_()
    with pytest.raises(RuntimeError, match="use to_global"):
        x.to_consistent()
    assert F.depend(x, [base]) is x
    with pytest.raises(TypeError, match="depend must be a tensor"):
        F.depend(x, 1)
    assert flow.ones(2).bernoulli(dtype=flow.int8).dtype is flow.char


def test_arguments_of_layers():
    x = flow.tensor([-2.0, 0.25], requires_grad=True)
    y = x * 1
    assert nn.Softshrink(1, inplace=True)(y) is y and y.tolist() == [-1, 0]
    assert flow.autograd.grad(y.sum(), x)[0].tolist() == [1, 0]
    assert nn.Dropout(1.0)(x, flow.ones(2)).tolist() == [1, 1]
    layer = nn.FusedMLP(2, [3], 2, [1.0], skip_final_activation=True)
    assert flow.equal(layer(x), layer.bias(1))
    with pytest.raises(ValueError, match="must have 1 rates"):
        nn.FusedMLP(2, [3], 2, [0.5, 0.5])


@pytest.mark.parametrize("is_global", [False, True])
def test_hardsigmoid_has_a_second_derivative_of_zeros(is_global):
    place = {"placement": flow.placement("cpu", [0]), "sbp": flow.sbp.split(0)} if is_global else {}
    x, seed = (flow.tensor([-4.0, 1.0], requires_grad=True, **place) for _ in range(2))
    (slope,) = flow.autograd.grad(F.hardsigmoid(x), x, seed, create_graph=True)
    by_x, by_seed = flow.autograd.grad(6 * slope.sum(), [x, seed])
    assert (by_x.tolist(), by_seed.tolist()) == ([0, 0], [0, 1])


def test_the_collective_layer_says_what_to_use():
    with pytest.raises(NotImplementedError, match=r"AllReduce .* use comm"):
        nn.AllReduce('device_tag: "cpu"')


def test_softsign_rounds_once():
    x = flow.linspace(0, 1, 200).bfloat16()
    assert flow.equal(F.softsign(x), F.softsign(x.float()).bfloat16())


def test_autocast_has_setters():
    x = flow.ones(1, 1)
    with flow.autocast("cpu", enabled=False):  # It puts all back.
        flow.set_autocast_cpu_enabled(True)
        assert (x @ x).dtype is flow.bfloat16
        flow.set_autocast_cpu_dtype(flow.float16)
        flow.set_autocast_gpu_dtype(flow.bfloat16)
        flow.set_autocast_cache_enabled(False)
        assert (x @ x).dtype is flow.float16 and flow.get_autocast_gpu_dtype() is flow.bfloat16
        assert not flow.is_autocast_cache_enabled()
        flow.set_autocast_enabled("cpu", False)
        assert (x @ x).dtype is flow.float32


def test_hints_and_conversions():
    flow.boxing.nccl.enable_use_compute_stream(True)
    with pytest.raises(ValueError, match="set_stream_num: val must not be negative"):
        flow.boxing.nccl.set_stream_num(-1)
    with flow.asyncs.thread(flow.asyncs.Thread()):
        assert flow.convert_oneflow_dtype_to_numpy_dtype(flow.half) is np.float16
    assert flow.framework.dtype.convert_numpy_dtype_to_oneflow_dtype("int32") is flow.int32
    assert flow.bfloat16 in flow.dtypes()
    with pytest.raises(NotImplementedError, match="no C"):
        flow.sysconfig.get_include()


@pytest.mark.parametrize("package", ["oneflow", "torch"])
def test_each_alias_has_its_own_private_names(package):
    with enable():
        low = importlib.import_module(f"{package}._C")
        assert hasattr(low, "fused_mlp") == (package == "oneflow")
        assert low._get_tracing_state() is None
        for name in "vjp", "jvp", "jacobian", "hessian", "hvp", "vhp", "is_grad_enabled":
            own = getattr(flow.autograd.functional, name, flow.is_grad_enabled)
            assert getattr(flow.autograd, name, None) is (own if package == "oneflow" else None)
        utils, parts = (
            importlib.import_module(f"{package}._utils"),
            [flow.ones(1, 2), flow.zeros(1)],
        )
        flat = utils._flatten_dense_tensors(parts)
        assert [x.tolist() for x in utils._unflatten_dense_tensors(flat, parts)] == [[[1, 1]], [0]]
        assert importlib.import_module(f"{package}.framework.tensor").Tensor is flow.Tensor


def test_a_tensor_of_the_real_pytorch_is_refused():
    with pytest.raises(TypeError, match="pad: input must be a tensor, not one of PyTorch's own"):
        F.pad(torch.ones(2), (1, 1))
