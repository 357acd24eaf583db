"""Sharded checkpoints in one process: what `load` fills, and the stored versions."""

import argparse
import collections
import dataclasses
import pickle
from pathlib import Path

import numpy as np
import pytest

import rillflow as flow
from rillflow import nn
from rillflow._core import dialect
from rillflow.distributed import checkpoint

STORED = Path(__file__).parents[1] / "serialization/stored"
Pair = collections.namedtuple("Pair", "tensor count")


@dataclasses.dataclass
class Config:
    width: int


@pytest.fixture(params=["rillflow", "torch"])
def package(request):
    with dialect.selected(request.param):
        yield request.param


@pytest.fixture
def restore(tmp_path):
    def restore(stored, target, **options):
        checkpoint.save(stored, checkpoint_id=tmp_path)
        return checkpoint.load(target, checkpoint_id=tmp_path, **options)

    return restore


def training(steps):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    for parameter in model.parameters():
        nn.init.constant_(parameter, 0.5)
    optimizer = flow.optim.Adam(model.parameters(), 0.1)
    schedule = flow.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
    state = {"model": model, "optimizer": optimizer, "schedule": schedule}
    for _ in range(steps):
        step(**state)
    return state


def step(model, optimizer, schedule):
    optimizer.zero_grad()
    model[0](flow.eye(2)).square().sum().backward()
    model(flow.eye(2))
    optimizer.step()
    schedule.step()
    return [x.tolist() for x in model.state_dict().values()], schedule.get_last_lr()


class Application:
    def __init__(self, parts):
        self.parts = parts

    def state_dict(self):
        return {name: part.state_dict() for name, part in self.parts.items()}

    def load_state_dict(self, state):
        for name, part in self.parts.items():
            part.load_state_dict(state[name])


@pytest.mark.parametrize("wrap", [dict, lambda x: {"app": Application(x)}, lambda x: {"a": [x]}])
@pytest.mark.parametrize("steps", [0, 1])
def test_objects_resume_through_their_state(wrap, steps, package, restore):
    first, second = training(2), training(steps)
    restore(wrap(first), wrap(second))
    for _ in range(2):
        assert step(**second) == step(**first)


def test_nested_values_are_restored_in_place(package, restore):
    def state(n):
        inner = {"step": n, 7: str(n), "losses": [0.5] * n, "best": n or None, "set": {n}}
        inner["milestones"] = collections.Counter([n, 9])
        return {"a": {"b": inner}, "list": [{"lr": n}, flow.tensor(n), n], "pair": Pair(x + n, n)}

    x = flow.zeros(1)
    target = state(0)
    inner, items, tensor = target["a"]["b"], target["list"], target["pair"].tensor
    assert restore(state(3), target) is target
    assert inner == state(3)["a"]["b"] and items == [{"lr": 3}, 3, 3]
    assert target["pair"].tensor is tensor and (tensor.item(), target["pair"].count) == (3, 3)


def test_entries_that_a_dict_lacks(package, restore):
    stored = {"part": {"a": 1, "b": 2}, "blank": {"c": flow.ones(1)}, "none": {"d": 4}, "more": 5}
    restore(stored, target := {"part": {"a": 0}, "blank": {}, "none": None})
    assert target == (stored if package == "rillflow" else target | {"part": {"a": 1}})
    assert ("more" in target) == (package == "rillflow")
    assert target["blank"]["c"].item() == 1 and target["none"] == {"d": 4}


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"epoch": 0}, r"\['epoch'\] is missing"),
        ({"inner": {"epoch": 0}}, r"\['inner'\]\['epoch'\] is missing"),
        ({"other": {"epoch": 0}}, r"\['other'\]\['epoch'\] is missing"),
        ({"inner": {"step": flow.zeros(())}}, "has no tensor there"),
        ({"inner": {"w": flow.zeros(1)}}, r"has shape \(2,\) there"),
        ({"other": flow.optim.SGD([flow.zeros(1)], 0.1)}, "whose state is not in"),
    ],
)
def test_a_state_that_does_not_fit_stays_as_it_was(wrong, message, package, restore):
    target = {"x": flow.zeros(1), "n": 0} | wrong
    with pytest.raises(RuntimeError, match=message):
        restore({"x": flow.ones(1), "n": 1, "inner": {"step": 1, "w": flow.ones(2)}}, target)
    assert (target["x"].item(), target["n"]) == (0, 0)


def test_tied_strided_and_meta_tensors(restore, tmp_path):
    weight, tied = flow.arange(6.0).reshape(2, 3), flow.zeros(2, 3)
    target = {"a": tied, "b": tied, "t": flow.empty(3, 2, dtype=flow.int64, device="meta")}
    restore({"a": weight, "b": weight, "t": weight.T, "row": weight[1]}, target)
    assert target["a"] is target["b"] is tied and tied.tolist() == weight.tolist()
    assert target["t"].dtype is flow.int64 and target["t"].tolist() == weight.T.tolist()
    assert target["row"].tolist() == [3, 4, 5]
    shards = flow.load(next(tmp_path.glob("*-0.pt"))).values()
    assert len({x.data_ptr() for x in shards}) == 2
    with pytest.raises(RuntimeError, match=r"\['w'\] must be a tensor with dense values"):
        checkpoint.save({"w": weight.to("meta")}, checkpoint_id=tmp_path)


def test_common_values_load_without_trust(restore):
    generator = np.random.RandomState(1)
    values = {
        "best": np.float32(0.5),
        np.int64(2): argparse.Namespace(root=Path("x")),
        "b": b"\xff",
    }
    loaded = restore(values | {"numpy": generator.get_state()}, None)
    (other := np.random.RandomState()).set_state(loaded.pop("numpy"))
    assert loaded == values and type(loaded["best"]) is np.float32
    assert other.rand() == generator.rand()


def test_other_classes_need_an_object_to_replace_or_trust(restore):
    stored = {"config": Config(3), "step": 1}
    assert restore(stored, {"config": Config(0)}) == stored
    assert restore(stored, None, weights_only=False) == stored
    with pytest.raises(pickle.UnpicklingError, match="weights_only=False"):
        restore(stored, {"config": None})
    with dialect.selected("torch"):
        assert restore(stored, {"step": 0}) == {"step": 1}


def test_version_1_with_pickled_objects(package):
    """It holds `training(2)`, as objects."""
    checkpoint.load(resumed := training(0), checkpoint_id=STORED / "sharded-1-objects")
    found, expected = step(**resumed), step(**training(2))
    for x, y in zip([*found[0], found[1]], [*expected[0], expected[1]], strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-5)
    trusted = checkpoint.load(checkpoint_id=STORED / "sharded-1-objects", weights_only=False)
    assert isinstance(trusted["model"], nn.Sequential) and trusted["schedule"].last_epoch == 2


def test_version_1_keeps_values_that_it_lacks():
    target = {"step": 0, "newer": 5}
    checkpoint.load(target, checkpoint_id=STORED / "sharded-1")
    assert (target["step"], target["newer"]) == (3, 5)


def test_version_2():
    """Two ranks wrote it."""
    with pytest.warns(UserWarning, match=r"different values as state_dict\['local'\]"):
        state = checkpoint.load(checkpoint_id=STORED / "sharded-2")
    assert state["rows"].is_global and state["rows"].flatten().tolist() == list(range(15))
    assert [state["stages"][rank].tolist() for rank in range(2)] == [[1, 1], [2, 2]]
    assert (state["local"].tolist(), state["step"], state["betas"]) == ([7], 3, (0.9, 0.99))
    assert state["array"].tolist() == [0, 1, 2]


def test_a_url_is_not_taken_for_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="has mounted"):
        checkpoint.save({"step": 1}, checkpoint_id="s3://bucket/run")
    with pytest.raises(ValueError, match="has mounted"):
        checkpoint.FileSystemWriter("gs://bucket/run")
    checkpoint.save({"step": 1}, checkpoint_id=f"file://{tmp_path}/run")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    assert checkpoint.load(checkpoint_id="run") == {"step": 1}
