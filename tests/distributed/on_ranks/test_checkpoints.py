"""Checkpoints of global tensors: whole in one file, and sharded."""

from pathlib import Path

import numpy as np
import pytest

import rillflow as flow
from rillflow import nn
from rillflow.distributed import checkpoint
from tests.distributed.layouts import MESH, RANK, ROW, WORLD, B, P, S, check, distribute, layouts

STORED = Path(__file__).parents[2] / "serialization/stored/sharded-1"
MATRIX, LAST = np.arange(15.0).reshape(5, 3), flow.placement("cpu", [WORLD - 1])
PLACES = [(where, sbp) for where in (MESH, LAST) for sbp in layouts(2, where)]


def state():
    matrices = [distribute(MATRIX, sbp, where) for where, sbp in PLACES]
    small = [distribute(np.array(2.0), [P], ROW), distribute(np.ones((0, 2)), [S(0)], ROW)]
    return {"matrices": matrices, "small": small, "local": flow.tensor([RANK]), "step": 3}


def test_one_rank_writes_and_another_reads(shared_path):
    flow.save(state(), path := shared_path / "state.pt", global_dst_rank=WORLD - 1)
    whole = flow.load(path)
    assert whole["local"].tolist() == [WORLD - 1] and whole["step"] == 3
    assert all(x.is_local and x.tolist() == MATRIX.tolist() for x in whole["matrices"])
    loaded = flow.load(None if RANK else path, global_src_rank=0)
    assert loaded["step"] == 3 and loaded["local"].placement == flow.placement("cpu", [0])
    check(loaded["matrices"][0].to_global(ROW, S(1)), MATRIX)
    everywhere = flow.load(path, global_src_rank=1, map_location=MESH)["matrices"][-1]
    assert everywhere.placement == MESH
    check(everywhere, MATRIX)


def test_a_global_model_loads_what_one_rank_has_read(shared_path):
    source, model = (nn.Linear(3, 5).to_global(ROW, B).to_global(sbp=x) for x in (S(0), S(1)))
    flow.save(source.state_dict(), shared_path / "model.pt", global_dst_rank=0)
    model.load_state_dict(flow.load(shared_path / "model.pt", global_src_rank=0))
    check(model.weight, source.weight)


def test_a_failure_of_the_one_rank_reaches_all(shared_path):
    with pytest.raises((FileNotFoundError, RuntimeError), match="missing"):
        flow.load(shared_path / "missing.pt", global_src_rank=0)
    with pytest.raises((FileNotFoundError, RuntimeError), match="missing"):
        flow.save(state(), shared_path / "missing/state.pt", global_dst_rank=1)
    with pytest.raises(ValueError, match="global_dst_rank must be from 0"):
        flow.save(state(), shared_path / "state.pt", global_dst_rank=WORLD)
    with pytest.raises((RuntimeError, ValueError), match="need global_dst_rank"):
        flow.save(state(), shared_path / f"{RANK}.pt")


def test_shards_come_back_as_they_lay(shared_path):
    checkpoint.save(state(), checkpoint_id=shared_path)
    loaded = checkpoint.load(checkpoint_id=shared_path)
    for x, (where, sbp) in zip(loaded["matrices"], PLACES, strict=True):
        assert (x.placement, x.sbp) == (where, tuple(B if one == P else one for one in sbp))
        check(x, MATRIX)
    check(loaded["small"][0], 2.0)
    check(loaded["small"][1], np.ones((0, 2)))
    assert loaded["local"].is_local and loaded["local"].tolist() == [RANK]
    assert loaded["step"] == 3


def test_shards_fill_tensors_of_any_layout(shared_path):
    checkpoint.save(state(), checkpoint_id=shared_path)
    blanks = [distribute(0 * MATRIX, sbp, where) for where, sbp in PLACES[:0:-1]]
    target = {"matrices": [*blanks, local := flow.zeros(5, 3)]}
    checkpoint.load(target, checkpoint_id=shared_path)
    for x in blanks:
        check(x, MATRIX)
    assert local.tolist() == MATRIX.tolist() and target["step"] == 3


def test_each_element_is_stored_once_and_old_shards_go(shared_path):
    for _ in range(2):
        checkpoint.save(
            [distribute(MATRIX, [x], ROW) for x in (S(0), B)], checkpoint_id=shared_path
        )
    shards = [flow.load(path) for path in shared_path.glob("*-*.pt")]
    assert len(shards) == WORLD and all(shards)
    assert (
        sum(x.untyped_storage().nbytes() for s in shards for x in s.values()) == 2 * MATRIX.nbytes
    )


def test_each_rank_gets_back_what_it_stored(shared_path):
    def own(value):
        stage = nn.ModuleDict({f"layer{RANK}": nn.Linear(1, 1)})
        nn.init.constant_(stage[f"layer{RANK}"].bias, value)
        same_keys = {"rows": flow.full((RANK + 1,), value), "seen": value, "list": [value]}
        return {f"stage{RANK}": flow.full((2,), value), "model": stage, "data": same_keys}

    last = distribute(MATRIX, [S(0)], LAST)
    only_last = {"last": last} if RANK == WORLD - 1 else {}
    checkpoint.save(own(RANK + 1.0) | only_last, checkpoint_id=shared_path)
    checkpoint.load(target := own(0.0) | {"stage1": flow.zeros(2)}, checkpoint_id=shared_path)
    assert target[f"stage{RANK}"].tolist() == [RANK + 1] * 2 and target["stage1"].tolist() == [2, 2]
    assert target["model"][f"layer{RANK}"].bias.item() == target["data"]["seen"] == RANK + 1
    assert target["data"]["rows"].tolist() == [RANK + 1] * (RANK + 1)
    assert target["data"]["list"] == [RANK + 1]
    everything = checkpoint.load(checkpoint_id=shared_path)
    assert [everything[f"stage{rank}"][0].item() - 1 for rank in range(WORLD)] == [*range(WORLD)]
    check(everything["last"], MATRIX)


def test_ranks_may_order_their_keys_differently_and_store_what_they_share_once(shared_path):
    parts = [(name, distribute(k * MATRIX, [P], ROW)) for k, name in enumerate("ab", 1)]
    parts += [("local", flow.ones(7, dtype=flow.bfloat16))]
    checkpoint.save(dict(parts[:: -1 if RANK else 1]), checkpoint_id=shared_path)
    loaded = checkpoint.load(checkpoint_id=shared_path)
    check(loaded["a"], MATRIX)
    check(loaded["b"], 2 * MATRIX)
    shards = [x for path in shared_path.glob("*-*.pt") for x in flow.load(path).values()]
    assert sum(x.nbytes for x in shards) == 2 * MATRIX.nbytes + 14


def test_a_group_saves_and_loads_without_the_others(shared_path):
    group = flow.distributed.new_group(members := range(1, WORLD))
    options = {"checkpoint_id": shared_path, "process_group": group}
    if RANK not in members:
        with pytest.raises(ValueError, match="must include this rank"):
            checkpoint.save({}, **options)
        return
    checkpoint.save({"x": flow.tensor([RANK]), "list": [RANK], RANK: 0}, **options)
    loaded = checkpoint.load(**options)
    assert loaded.pop("x").tolist() == loaded.pop("list") == [RANK] and {*loaded} == {*members}


def test_a_rank_saves_and_loads_alone(shared_path):
    checkpoint.save(whole := state(), checkpoint_id=shared_path)
    if RANK == 1:
        loaded = checkpoint.load(checkpoint_id=shared_path, no_dist=True)
        assert all(x.is_local and x.tolist() == MATRIX.tolist() for x in loaded["matrices"])
        assert loaded["local"].tolist() == [1]
        with pytest.raises(RuntimeError, match="all ranks must save it"):
            checkpoint.save(whole, checkpoint_id=shared_path, no_dist=True)
    for _ in range(3):  # At once, to one folder.
        flow.comm.barrier()
        checkpoint.save([flow.tensor(7)], checkpoint_id=shared_path, no_dist=True)
        flow.comm.barrier()
        assert checkpoint.load(checkpoint_id=shared_path)[0] == 7


def test_a_failed_save_leaves_the_old_checkpoint(shared_path):
    checkpoint.save([distribute(MATRIX, [S(0)], ROW)], checkpoint_id=shared_path)
    with pytest.raises(Exception, match="lambda"):
        checkpoint.save([distribute(-MATRIX, [S(0)], ROW), lambda: 0], checkpoint_id=shared_path)
    check(checkpoint.load(checkpoint_id=shared_path)[0], MATRIX)


def test_shards_of_another_world_size():
    """Five ranks wrote it."""
    loaded = checkpoint.load(checkpoint_id=STORED)
    for name, sbp in {"rows": S(0), "columns": S(1), "whole": B}.items():
        assert (loaded[name].placement, loaded[name].sbp) == (ROW, (sbp,))
        check(loaded[name], MATRIX)


@pytest.mark.parametrize("sharded", [True, False, "objects"])
def test_training_resumes_in_another_layout(sharded, shared_path):
    def build(sbp):
        model = nn.Linear(3, 5).to_global(ROW, B).to_global(sbp=sbp)
        return model, flow.optim.Adam(model.parameters(), 0.1)

    def step(model, optimizer):
        optimizer.zero_grad()
        model(distribute(MATRIX, [S(0)], ROW).float()).square().sum().backward()
        optimizer.step()
        return model.weight

    step(*(first := build(S(0))))
    states, second = [x.state_dict() for x in first], build(S(1))
    if sharded == "objects":
        checkpoint.save(first, checkpoint_id=shared_path)
        checkpoint.load(second, checkpoint_id=shared_path)
        states = [x.state_dict() for x in second]
    elif sharded:
        checkpoint.save(states, checkpoint_id=shared_path)
        states = checkpoint.load(checkpoint_id=shared_path)
    else:
        flow.save(states, shared_path / "state.pt", global_dst_rank=0)
        states = flow.load(shared_path / "state.pt", global_src_rank=0)
    for part, stored in zip(second, states, strict=True):
        part.load_state_dict(stored)
    assert second[1].state[second[0].weight]["exp_avg"].sbp == (S(1),)
    check(step(*second), step(*first))


def test_bad_checkpoints_fail_on_every_rank(shared_path):
    with pytest.raises(FileNotFoundError, match="no sharded checkpoint"):
        checkpoint.load(checkpoint_id=shared_path)
    with pytest.raises(RuntimeError, match="must be one folder for all ranks"):
        checkpoint.save({"step": 1}, checkpoint_id=shared_path / str(RANK))
    for sbp in S(0), P:
        with pytest.raises(RuntimeError, match="the ranks disagree"):
            checkpoint.save({RANK: distribute(MATRIX, [sbp], ROW)}, checkpoint_id=shared_path)
    checkpoint.save({"w": distribute(MATRIX, [S(0)], ROW)}, checkpoint_id=shared_path)
    with pytest.raises(RuntimeError, match=r"state_dict\['w'\] has shape \(2,\)"):
        checkpoint.load({"w": flow.ones(2)}, checkpoint_id=shared_path)
    with pytest.raises(RuntimeError, match="has no tensor there"):
        checkpoint.load({"v": flow.ones(2)}, checkpoint_id=shared_path)
    if RANK == 0:
        next(shared_path.glob("*-1.pt")).unlink()
    flow.comm.barrier()
    with pytest.raises((FileNotFoundError, RuntimeError), match=r"-1\.pt"):
        checkpoint.load(checkpoint_id=shared_path)
