"""Mixed precision on a GPU. `tests/amp` compares each operator's dtype with PyTorch's."""

import copy
import weakref

import pytest

import rillflow as flow
from rillflow import nn
from rillflow.nn import functional as F
from rillflow.utils.checkpoint import checkpoint
from tests.table.running import assert_close

pytestmark = pytest.mark.usefixtures("gpu")


def test_each_device_has_its_own_precision():
    x = flow.ones(2, 2)
    y = x.cuda()

    def dtypes():
        return (x @ x).dtype, (y @ y).dtype

    for _ in range(7):  # Until there are plans.
        with flow.cuda.amp.autocast():
            assert dtypes() == (flow.float32, flow.float16)
            assert flow.is_autocast_enabled() and not flow.is_autocast_enabled("cpu")
            assert (y @ y).softmax(0).dtype is (y @ y).sum().dtype is flow.float32
            assert (y @ y).softmax(0, flow.float16).dtype is flow.float16
            with flow.autocast("cpu"):
                assert dtypes() == (flow.bfloat16, flow.float16)
                with flow.autocast("cuda", enabled=False):
                    assert dtypes() == (flow.bfloat16, flow.float32)
        with flow.autocast("cpu"):
            assert dtypes() == (flow.bfloat16, flow.float32)
    assert flow.cuda.is_bf16_supported()


@pytest.mark.parametrize(("cache", "casts"), [(True, 0), (False, 2)])
def test_a_block_converts_a_weight_once(launches, cache, casts):
    layer, x = nn.Linear(8, 8).cuda(), flow.ones(2, 8, device="cuda").half()
    with flow.autocast("cuda", cache_enabled=cache):
        for _ in range(7):
            launches.clear()
            layer(x)
        assert len(launches) == casts


def test_a_kept_weight_follows_writes_and_the_need_for_gradients():
    weight, x = nn.Parameter(flow.ones(1, 1, device="cuda")), flow.ones(1, 1, device="cuda")
    with flow.autocast("cuda"):
        with flow.no_grad():
            x @ weight
        for _ in range(2):
            (x @ weight).backward()
        assert weight.grad.item() == 2
        weight.data.mul_(3)
        assert (x @ weight).item() == 3
        weight.data = weight.data + 1
        assert (x @ weight).item() == 4
    alive = weakref.ref(weight)
    del weight
    assert alive() is None


@pytest.mark.parametrize("dtype", [flow.float16, flow.bfloat16], ids=str)
@pytest.mark.usefixtures("thorough")
def test_gradients_are_close_to_float32s(dtype):
    model = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 11))
    x, labels, there = flow.randn(24, 16), flow.randint(11, (24,)), copy.deepcopy(model).cuda()
    (expected := F.cross_entropy(model(x), labels)).backward()
    with flow.autocast("cuda", dtype):
        logits = checkpoint(there, x.cuda(), use_reentrant=False)
        loss = F.cross_entropy(logits, labels.cuda())
    loss.backward()
    assert (logits.dtype, loss.dtype) == (dtype, flow.float32)
    grads = [[x.grad for x in m.parameters()] for m in (there, model)]
    assert_close((loss, grads[0]), (expected, grads[1]), tolerance=2e-2)


@pytest.mark.usefixtures("thorough")
def test_recurrent_layers_give_the_low_precision():
    with flow.autocast("cuda"):
        assert nn.GRU(2, 2).cuda()(flow.ones(1, 1, 2).cuda().half())[0].dtype is flow.float16


def test_a_custom_function_converts_only_the_gpus_tensors():
    class Both(flow.autograd.Function):
        @staticmethod
        @flow.cuda.amp.custom_fwd(cast_inputs=flow.float32)
        def forward(ctx, x, y):
            assert (x.dtype, y.dtype) == (flow.float16, flow.float32)
            return y @ y

    x = flow.ones(2, 2).half()
    with flow.autocast("cuda"):
        assert Both.apply(x, x.cuda()).dtype is flow.float32


@pytest.mark.parametrize("dtype", [flow.float16, flow.bfloat16], ids=str)
def test_a_scaled_product_stays_in_half_precision_and_does_not_overflow(launches, dtype):
    a, addend = flow.full((2, 8, 64), 40.0, dtype=dtype), flow.randn(2, 1, 8).to(dtype)
    there = a.cuda()
    result = flow.baddbmm(addend.cuda(), there, there.mT, alpha=0.1)
    assert len(launches) == 1 + (dtype is flow.float16)
    assert_close(result, flow.baddbmm(addend, a, a.mT, alpha=0.1))


@pytest.mark.usefixtures("thorough")
def test_a_graph_trains_in_float16_as_eager_mode_does():
    model, x = nn.Linear(8, 8).cuda(), flow.randn(4, 8, device="cuda")
    twin = copy.deepcopy(model)

    class Training(nn.Graph):
        def __init__(self):
            super().__init__()
            self.model = twin
            self.add_optimizer(flow.optim.SGD(twin.parameters(), 0.1))
            self.config.enable_amp()
            self.set_grad_scaler(flow.amp.GradScaler(init_scale=16.0))

        def build(self, x):
            (y := self.model(x)).square().mean().backward()
            return y

    graph, optimizer = Training(), flow.optim.SGD(model.parameters(), 0.1)
    scaler = flow.cuda.amp.GradScaler(16.0)
    for _ in range(3):
        with flow.autocast("cuda"):
            loss = (y := model(x)).square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert_close(graph(x), y)
    assert y.dtype is flow.float16
