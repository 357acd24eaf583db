"""Files that earlier releases wrote. Never write them again: add new ones for a new version."""

import pickle
from pathlib import Path

import pytest
from PIL import Image

import rillflow as flow
from rillflow._cli import main
from rillflow._cli.classifier import Checkpoint
from tests.picture_folders import write_classes

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("name", ["zip-3.pt", "legacy-1001.pt"])
def test_checkpoint(name):
    state = flow.load(STORED / name)
    assert state["matrix"].tolist() == [[0, 1, 2], [3, 4, 5]]
    state["matrix"] += 1
    assert state["column"].tolist() == [2, 5]
    assert type(state["parameter"]) is flow.nn.Parameter and state["parameter"].requires_grad
    assert (state["bfloat16"].dtype, state["bfloat16"].item()) == (flow.bfloat16, 1.5)
    assert (state["uint16"].dtype, state["uint16"].item()) == (flow.uint16, 65535)
    assert state["plain"] == [3, "best", flow.Size([2, 3]), flow.float64, flow.device("cpu")]


def test_tensor_pickle():
    integers, parameter = pickle.loads((STORED / "tensors-1.pickle").read_bytes())
    assert (integers.dtype, integers.tolist()) == (flow.int16, [[1, 3], [2, 4]])
    assert integers.tag == "kept" and integers.stride() == (1, 2)
    assert type(parameter) is flow.nn.Parameter and parameter.requires_grad
    assert parameter.tolist() == [0.5]


@pytest.mark.parametrize("name", ["sparse-1.pickle", "sparse-1.pt"])
def test_sparse_tensors(name):
    path = STORED / name
    tensors = flow.load(path) if path.suffix == ".pt" else pickle.loads(path.read_bytes())
    assert [x.layout for x in tensors] == [flow.sparse_coo, flow.sparse_csr, flow.sparse_csc]
    assert [x.to_dense().tolist() for x in tensors] == [[[0, 1, 2], [3, 0, 0]]] * 3


def test_generator_state():
    state = flow.tensor(list((STORED / "generator-1.bin").read_bytes()), dtype=flow.uint8)
    generator = flow.Generator().set_state(state)
    assert generator.initial_seed() == 2026
    assert flow.randint(1000, (4,), generator=generator).tolist() == [452, 138, 996, 953]


def test_classifier_version_1(tmp_path, capsys):
    """To keep it small, its tensors are one zero, expanded. Only the classifier has a bias."""
    path = STORED / "classifier-1.pt"
    checkpoint = Checkpoint.load(path)
    assert (checkpoint.epoch, checkpoint.epochs) == (1, 2)
    assert (checkpoint.recipe.model, checkpoint.recipe.lr) == ("resnet8", pytest.approx(0.02))
    Image.new("RGB", (9, 9)).save(picture := tmp_path / "a.png")
    assert main(["predict", "--checkpoint", str(path), str(picture)]) == 0
    assert capsys.readouterr().out.endswith("red (73.1%)\n")


def test_classifier_version_1_resumes(tmp_path):
    pictures, result = write_classes(tmp_path / "pictures"), tmp_path / "next.pt"
    line = ["train", pictures, "--resume", STORED / "classifier-1.pt", "--checkpoint", result]
    assert main(list(map(str, line))) == 0
    assert Checkpoint.load(result).epoch == 2


def test_sharded_version_1():
    """Five ranks wrote it. Two of them held no column."""
    state = flow.distributed.checkpoint.load(checkpoint_id=STORED / "sharded-1")
    for name in "rows", "columns", "whole":
        assert state[name].is_global and state[name].flatten().tolist() == list(range(15))
    assert state["local"].is_local and (state["local"].tolist(), state["step"]) == ([7], 3)


def test_ofrecord():
    first, second = flow.ofrecord.read(STORED / "ofrecord-1.bin")
    assert first.pop("bytes") == [b"\x00\xff", "é".encode()]
    assert {name: (x.dtype.name, x.tolist()) for name, x in first.items()} == {
        "float": ("float32", [1.5]),
        "double": ("float64", [0.1]),
        "int32": ("int32", [-1, 2]),
        "int64": ("int64", [2**40]),
    }
    assert {name: x.tolist() for name, x in second.items()} == {"int64": [7, 8]}
