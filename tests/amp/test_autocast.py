"""Autocast: which dtype each operator takes, and where the mode holds."""

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import rillflow as flow
from rillflow._core.dispatch.autocast import POLICIES
from rillflow._core.dispatch.operator import NAMESPACES
from tests.scenarios import agrees, filled, grads_of, leaf, refusal, values
from tests.table.passes import rows_where
from tests.table.running import Run, assert_close, is_tensor, leaves, name_of


def result_dtypes(fw, row, dtype):
    run = Run(fw, row, row.good[0], dtype)
    with fw.autocast("cpu"):
        outcome = run.outcome()
    results = leaves(outcome.result)
    return outcome.error or [name_of(x.dtype) if is_tensor(x) else None for x in results]


# In PyTorch, the dtype of these follows from what they happen to be made of.
INCIDENTAL = {
    "F.affine_grid", "GRU", "GRUCell", "LSTM", "LSTMCell", "LocalResponseNorm", "ReflectionPad3d",
    "corrcoef", "cov", "linalg.matrix_power", "linalg.pinv", "pca_lowrank", "svd_lowrank",
}  # fmt: skip


def test_every_operator_gives_pytorchs_dtypes(row):
    for dtype in sorted({"float32", "bfloat16"} - {*row.differs, *row.lacks}):
        expected, actual = (result_dtypes(fw, row, dtype) for fw in (torch, flow))
        if not isinstance(expected, Exception):
            assert_close(actual, expected, values=not row.reference and row.name not in INCIDENTAL)


class FakeGpuRun(Run):
    def tensor(self, array, dtype):
        return torch.empty(np.shape(array), dtype=getattr(torch, dtype), device="cuda")


# PyTorch cannot run these without a GPU, or refuses them. Its attention weights stay in float32.
NO_ORACLE = {
    "F.binary_cross_entropy", "F.gaussian_nll_loss", "F.grid_sample", "grid_sampler",
    "F.multi_head_attention_forward",
}  # fmt: skip


def has_policy_on_gpus(row):
    namespace, _, name = row.name.rpartition(".")
    is_left_out = namespace == "masked" or row.name in NO_ORACLE or row.reference
    return name in POLICIES["cuda"] and not is_left_out


@pytest.mark.repetition
@rows_where(has_policy_on_gpus)
def test_a_gpus_policies_give_pytorchs_dtypes(row, monkeypatch):
    monkeypatch.setitem(POLICIES, "cpu", POLICIES["cuda"])
    for dtype in "float32", "bfloat16":
        with FakeTensorMode(allow_non_fake_inputs=True), torch.autocast("cuda", enabled=False):
            torch.set_autocast_dtype("cuda", torch.bfloat16)  # A block would look for a GPU.
            torch.set_autocast_enabled("cuda", True)
            results = leaves(FakeGpuRun(torch, row, row.good[0], dtype, device=None)()[0])
        assert_close(result_dtypes(flow, row, dtype), [name_of(x.dtype) for x in results])


def test_every_policy_is_for_an_operator_that_exists():
    names = {function.__name__ for table in NAMESPACES.values() for function in table.values()}
    assert sorted({*POLICIES["cpu"], *POLICIES["cuda"]} - names) == []


@agrees
def test_what_autocast_leaves_alone(fw):
    x = values(fw, 2, 2, dtype="float32")
    with fw.autocast("cpu"):
        results = x.double() @ x.double(), x.long() @ x.long(), x.clone().addmm_(x, x), x + 1
        return results, fw.mm(x, x, out=fw.empty(2, 2)), x @ x.bfloat16(), fw.cat([x, x @ x]).dtype


@agrees
def test_blocks_nest_and_decorate(fw):
    x = fw.ones(2, 2)

    def state():
        return (x @ x).dtype, fw.is_autocast_enabled("cpu"), fw.get_autocast_dtype("cpu")

    seen = [state(), fw.autocast("cpu")(state)(), fw.cpu.amp.autocast()(state)()]
    with fw.autocast("cpu", fw.float16):
        with fw.autocast("cpu", enabled=False):
            seen += state(), fw.autocast("cpu")(state)()
        seen += refusal(fw.mm, x, x[:1]), state()
    return seen, state(), refusal(fw.autocast, "nowhere"), refusal(fw.autocast, fw.device("cpu"))


@pytest.mark.parametrize("arguments", [("mps",), ("cpu", flow.float64)])
def test_what_cannot_be_done_warns_and_stays_off(arguments):
    with pytest.warns(UserWarning, match="stays off"), flow.autocast(*arguments):
        assert (flow.ones(1, 1) @ flow.ones(1, 1)).dtype is flow.float32


@agrees
def test_parameters_get_gradients_of_their_own_dtype(fw):
    nn = fw.nn
    model = nn.Sequential(nn.Conv1d(1, 2, 2), nn.BatchNorm1d(2), nn.Flatten(), nn.Linear(4, 3))
    with fw.autocast("cpu"):
        logits = filled(fw, model, "float32")(values(fw, 2, 1, 3, dtype="float32"))
        loss = nn.functional.cross_entropy(logits, fw.tensor([0, 2]))
    loss.backward()
    dtypes = [grad.dtype for grad in grads_of(model).values()]
    return logits, loss.dtype, dtypes, model[3].weight.grad.bfloat16()


@pytest.mark.parametrize("cast_inputs", [None, "float32"])
@agrees
def test_custom_functions(fw, cast_inputs):
    seen = []

    class Square(fw.autograd.Function):
        @staticmethod
        @fw.amp.custom_fwd(device_type="cpu", cast_inputs=cast_inputs and fw.float32)
        def forward(ctx, x):
            seen.append((x.dtype, fw.is_autocast_enabled("cpu")))
            return x @ x

        @staticmethod
        @fw.amp.custom_bwd(device_type="cpu")
        def backward(ctx, grad):
            seen.append((grad.dtype, fw.is_autocast_enabled("cpu")))
            return grad

    with fw.autocast("cpu"):
        y = Square.apply(x := leaf(fw, 2, 2, dtype="bfloat16"))
    y.sum().backward()
    return seen, y, x.grad
