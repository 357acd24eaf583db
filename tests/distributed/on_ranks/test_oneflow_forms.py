"""What OneFlow's programs expect of global tensors."""

import numpy as np
import pytest

import rillflow as flow
from rillflow import nn
from rillflow._core import dialect
from tests.distributed.layouts import RANK, ROW, WORLD, B, P, S, check, distribute

DATA = np.arange(12, dtype=np.float32).reshape(4, 3) - 2


def test_the_constructor_takes_a_placement():
    for sizes in (4, 3), [flow.Size((4, 3))]:
        x = flow.Tensor(*sizes, placement=ROW, sbp=S(1))
        assert (x.shape, x.placement, x.sbp) == ((4, 3), ROW, (S(1),))
    for data in DATA, DATA.tolist(), flow.tensor(DATA), distribute(DATA, P, ROW):
        check(x := flow.Tensor(data, placement=ROW, sbp=S(0)), DATA)
        assert x.sbp == (S(0),)
    assert flow.LongTensor([1, 2], placement=ROW, sbp=B).dtype is flow.int64
    assert flow.equal(flow.Tensor(x, device="cpu"), flow.tensor(DATA))
    with pytest.raises(ValueError, match="together"):
        flow.Tensor(2, placement=ROW)


def test_an_array_beside_a_global_tensor_is_broadcast():
    x = distribute(DATA, S(0), ROW)
    check(x * DATA, DATA**2)
    check(DATA[0] - x, DATA[0] - DATA)
    check(x > DATA[1], DATA[1] < DATA)
    with pytest.raises(RuntimeError, match="checksum"):
        x + np.full(3, RANK)


def test_in_a_graph_a_local_tensor_beside_a_global_one_is_broadcast():
    x, offset = distribute(DATA, S(0), ROW), flow.full((3,), 1.0 + RANK)
    graph = nn.Graph.trace(lambda x: x * flow.arange(3) + offset)
    check(graph(x), DATA * np.arange(3) + 1)
    offset += 1
    check(graph(x), DATA * np.arange(3) + 2)
    with pytest.raises(RuntimeError, match="to_global"):
        x + offset


def test_only_under_oneflow_type_as_takes_the_sbp():
    shard, model = flow.full((1,), RANK), distribute(DATA, S(0), ROW)
    check(shard.type_as(model), [0.0])
    with dialect.selected("oneflow"):
        check(x := shard.type_as(model), np.arange(WORLD))
        assert (x.dtype, x.sbp) == (flow.float32, (S(0),))
        assert flow.equal(x.type_as(shard), shard)
        check(x.sum().type_as(model), sum(range(WORLD)))


@pytest.mark.parametrize("order", [0, 1, 2])
def test_a_clipped_norm_is_whole_on_every_rank(order):
    x = distribute(DATA, S(0), ROW).requires_grad_()
    x.grad = distribute(DATA, S(0), ROW)
    expected = 1 if order == 0 else np.linalg.norm(DATA.ravel(), order)
    assert nn.utils.clip_grad_norm_(x, 1.0, order).to_local().item() == pytest.approx(expected)


def test_comm_gathers_and_scatters_by_elements():
    flow.comm.all_gather_into_tensor(whole := flow.zeros(WORLD, 3, 2), flow.ones(2, 3) * RANK)
    assert whole.flatten().tolist() == np.repeat(range(WORLD), 6).tolist()
    flow.comm.reduce_scatter_tensor(part := flow.zeros(2, 3), whole)
    assert (part == RANK * WORLD).all()
    with pytest.raises(RuntimeError, match="join or stack"):
        flow.comm.all_gather_into_tensor(flow.zeros(WORLD, 5), part)
