"""A job of one process communicates without MPI."""

import pytest

import rillflow as flow
from rillflow import distributed as dist


def test_collectives_give_the_rank_its_own_data():
    x, objects = flow.arange(6.0).view(2, 3).t(), [None]
    dist.all_reduce(total := x.clone(), dist.ReduceOp.AVG, async_op=True).wait()
    dist.all_gather(gathered := [flow.empty(3, 2)], x)
    dist.all_gather_object(objects, "own")
    assert flow.equal(total, x) and flow.equal(gathered[0], x) and objects == ["own"]


def test_sizes_are_still_compared():
    with pytest.raises(RuntimeError, match="rank 0 sends 8 bytes to rank 0, which expects 12"):
        dist.all_gather([flow.empty(3)], flow.ones(2))


def test_there_is_nobody_to_receive_from():
    with pytest.raises(RuntimeError, match=r"recv: the group must have a second rank"):
        dist.recv(flow.empty(1))
