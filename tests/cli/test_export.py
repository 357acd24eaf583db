"""`rillflow export`."""

from pathlib import Path

import onnxruntime
import pytest

import rillflow as flow
from rillflow._cli.classifier import Checkpoint, Recipe


@pytest.fixture
def model():
    recipe = Recipe("resnet8", ["blue", "red"], "photographs", 12, batch_size=4, lr=0.1, seed=0)
    model = recipe.build().eval()
    Checkpoint(recipe, 1, 1, 1.0, model.state_dict(), {}).save(Path("checkpoint.pt"))
    return model


def test_it_writes_the_checkpoints_model(command, model):
    for line, path, batch in [("", "checkpoint.mlir", 1), ("--output a --batch-size 3", "a", 3)]:
        status, out, err = command(f"export {line}")
        assert (status, err) == (0, "") and out.startswith(path)
        assert Path(path).read_text() == flow.export.tosa(model, flow.rand(batch, 3, 12, 12)).text


def test_failures_take_one_line(command, model):
    Path("notes.txt").write_text("no checkpoint")
    assert "does not exist" in command("export --checkpoint missing.pt").complaint()
    assert "notes.txt" in command("export --checkpoint notes.txt").complaint()
    assert "nowhere" in command("export --output nowhere/model.mlir").complaint()
    assert "the checkpoint itself" in command("export --output checkpoint.pt").complaint()


def test_onnx_takes_any_batch(command, model):
    status, out, err = command("export --format onnx")
    assert (status, err) == (0, "") and out.startswith("checkpoint.onnx") and "(batch, 3" in out
    x = flow.rand(3, 3, 12, 12)
    (logits,) = onnxruntime.InferenceSession("checkpoint.onnx").run(
        ["logits"], {"pictures": x.numpy()}
    )
    flow.testing.assert_close(flow.tensor(logits), model(x).detach(), rtol=1e-4, atol=1e-4)
