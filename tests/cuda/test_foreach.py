"""Many tensors in a few launches: optimizers, clipping, loss scaling and `_foreach_*`."""

import math

import pytest

import rillflow as flow
from rillflow import nn, optim
from rillflow.mock_torch._foreach import FUNCTIONS
from tests.cuda.test_interop import described
from tests.table.running import assert_close

SHAPES = (8, 4, 3, 3), (5000,), (3, 7), (), (0, 2)
TAKE_LISTS = "Adadelta", "Adagrad", "Adam", "Adamax", "RAdam"


@pytest.fixture
def shapes(request):
    return [*SHAPES, *[(256, 256, 3, 3), (1000, 2049)] * request.config.option.cuda]


@pytest.fixture
def waits(gpu):
    noted, hooks = [], flow.empty(1, device="cuda").device._backend.after_waiting
    hooks.append(note := lambda: noted.append(1))
    yield noted
    hooks.remove(note)


def parameters_for(shapes, dtype=flow.float32):
    here = [nn.Parameter(flow.randn(shape).to(dtype)) for shape in shapes]
    return here, [nn.Parameter(x.detach().cuda()) for x in here]


def give_gradients(here, there):
    """A convolution's lies channels-last, privately."""
    for x, y in zip(here, there, strict=True):
        x.grad = flow.randn_like(x)
        y.grad = x.grad.cuda()
        if x.ndim == 4:
            y.grad = flow.zeros_like(y) + y.grad.contiguous(memory_format=flow.channels_last)
            assert y.grad._storage.is_private


@pytest.mark.parametrize(
    ("name", "options", "most"),
    [
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1, "dampening": 0.2}, 2),
        ("SGD", {"lr": flow.tensor(0.1), "weight_decay": 0.1, "maximize": True}, 6),
        ("AdamW", {}, 2),
        ("RMSprop", {"momentum": 0.5, "centered": True}, 24),
        ("Adam", {"weight_decay": 0.1, "amsgrad": True}, 4),
    ],
)
def test_a_step_takes_few_launches(request, launches, waits, shapes, name, options, most):
    if most > 2:
        request.getfixturevalue("thorough")
    both = parameters_for(shapes)
    optimizers = [getattr(optim, name)(x, **{"lr": 0.05, **options}) for x in both]
    for _ in range(3):
        give_gradients(*both)
        launches.clear()
        for optimizer in optimizers:
            optimizer.step()
    assert set(launches) == {"map_many"} and len(launches) <= most and not waits
    assert [x._version for x in both[1]] == [3] * len(shapes)
    assert_close(both[1], both[0], tolerance=1e-4)


@pytest.mark.usefixtures("thorough")
def test_more_tensors_than_a_launch_holds_at_different_steps(launches):
    both = parameters_for([(n,) for n in range(1, 100)])
    optimizers = [optim.AdamW(x, 0.05) for x in both]
    for first in 2, 2, 0, 0:
        give_gradients(both[0][first:], both[1][first:])
        launches.clear()
        for optimizer in optimizers:
            optimizer.step()
    assert launches == ["map_many"] * 3
    assert_close(both[1], both[0], tolerance=1e-4)


@pytest.mark.parametrize("name", [*TAKE_LISTS, "ASGD", "LAMB", "NAdam", "Rprop"])
@pytest.mark.usefixtures("thorough")
def test_no_step_waits(launches, waits, name):
    both = parameters_for([(4, 4), (4,)])
    optimizers = [getattr(optim, name)(x) for x in both]
    for step in range(2):
        give_gradients(*both)
        waits.clear()
        launches.clear()
        for optimizer in optimizers:
            optimizer.step()
        assert not waits and (name not in TAKE_LISTS or not step or set(launches) == {"map_many"})
        state = optimizers[1].state_dict()  # As if it were loaded with `map_location`.
        state["state"] = {
            i: {k: x.cuda() for k, x in one.items()} for i, one in state["state"].items()
        }
        optimizers[1].load_state_dict(state)
    assert_close(both[1], both[0], tolerance=1e-4)


@pytest.mark.parametrize(("order", "dtype"), [(2, flow.float32), (math.inf, flow.bfloat16)])
@pytest.mark.usefixtures("thorough")
def test_clipping_and_zeroing(launches, waits, shapes, order, dtype):
    both = parameters_for([x for x in shapes if 0 not in x], dtype)
    for _ in range(2):
        give_gradients(*both)
        launches.clear()
        norms = [nn.utils.clip_grad_norm_(x, 1.0, order) for x in both]
    assert not waits and launches.count("norm_parts") == 1 and launches[-1] == "map_many"
    assert_close(*((norm, [x.grad for x in xs]) for norm, xs in zip(norms, both, strict=True)))
    for _ in range(2):
        give_gradients(*both)
        launches.clear()
        optim.SGD(both[1]).zero_grad(set_to_none=False)
    assert set(launches) == {"map_many"} and not any(x.grad.cpu().any() for x in both[1])


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_scaler_waits_once_and_skips_an_overflow(waits, bad):
    both = parameters_for(SHAPES[:3])
    optimizers = [optim.SGD(x, 1.0) for x in both]
    scalers = [flow.amp.GradScaler(device, 4.0, growth_interval=2) for device in ("cpu", "cuda")]
    for step in range(4):
        give_gradients(*both)
        waits.clear()
        for parameters, optimizer, scaler in zip(both, optimizers, scalers, strict=True):
            if step == 2:
                parameters[1].grad[-3:-2].fill_(bad)
            scaler.unscale_(optimizer)
            assert not waits
            scaler.step(optimizer)
            scaler.update()
        assert len(waits) == 1 and scalers[1].get_scale() == [4, 8, 4, 4][step]
    assert_close(both[1], both[0])


@pytest.mark.usefixtures("thorough")
def test_foreach_functions(launches):
    def program(a, b):
        FUNCTIONS["_foreach_lerp_"](a, b, 0.25)
        FUNCTIONS["_foreach_sub_"](a, b, alpha=2)
        return FUNCTIONS["_foreach_addcmul"](a, b, b, value=3), FUNCTIONS["_foreach_norm"](a, 1)

    for _ in range(2):
        a, b = flow.randn(50), flow.randn(50)
        launches.clear()
        there = program(a.cuda().split([8, 7, 35]), b.cuda().split([8, 7, 35]))
        assert_close(there, program(a.split([8, 7, 35]), b.split([8, 7, 35])))
    assert "map" not in launches


def test_read_only_memory_is_left_as_it_is(gpu):
    for _ in range(3):
        originals = [flow.zeros(4, device="cuda") for _ in range(2)]
        shared = [flow.as_tensor(described(x, data=(x.data_ptr(), True))) for x in originals]
        with pytest.warns(UserWarning, match="read-only memory"):
            FUNCTIONS["_foreach_add_"](shared, 1)
        assert flow.cat(shared).tolist() == [1] * 8 and not flow.cat(originals).any()


def test_tensors_that_overlap_are_written_in_turn(gpu):
    x, leaves = flow.zeros(8, device="cuda"), parameters_for([(2,), (2,)])[1]
    for _ in range(3):
        FUNCTIONS["_foreach_add_"]([x[:6], x[4:]], 1)
        with pytest.raises(RuntimeError, match="leaf"):
            FUNCTIONS["_foreach_add_"](leaves, 1)
    assert x.tolist() == [3, 3, 3, 3, 6, 6, 3, 3]
