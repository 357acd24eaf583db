"""OneFlow's way to ONNX."""

import importlib

import numpy as np
import onnxruntime
import pytest

import rillflow as flow
from rillflow import mock_torch, nn
from rillflow.onnx.oneflow2onnx import util


class Inference(nn.Graph):
    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten()).eval()

    def build(self, x):
        return self.model(x)


@pytest.fixture
def graph():
    (graph := Inference())._compile(flow.randn(1, 1, 4, 4))
    return graph


def test_the_alias_gives_the_module():
    with mock_torch.enable():
        assert importlib.import_module("oneflow_onnx.oneflow2onnx.util") is util


def test_a_compiled_graph_is_written_to_a_folder(graph, tmp_path):
    assert graph.is_compiled
    path, cleanup = util.export_onnx_model(graph, onnx_model_path=tmp_path, dynamic_batch_size=True)
    cleanup()
    assert path == str(tmp_path / "model.onnx")
    (result,) = onnxruntime.InferenceSession(path).run(
        None, {"x": (x := flow.randn(3, 1, 4, 4)).numpy()}
    )
    np.testing.assert_allclose(result, graph(x).numpy(), atol=1e-5)
    with pytest.raises(RuntimeError, match=r"graph._compile\(x\)"):
        util.export_onnx_model(Inference(), onnx_model_path=tmp_path)


def test_saved_weights_must_be_the_graphs(graph, tmp_path):
    options = {"onnx_model_path": tmp_path / "a.onnx", "flow_weight_dir": tmp_path / "weights"}
    for owner in graph, graph.model:
        flow.save(owner.state_dict(), options["flow_weight_dir"])
        util.convert_to_onnx_and_check(graph, **options, dynamic_batch_size=True)
    nn.init.zeros_(graph.model[0].weight)
    with pytest.raises(ValueError, match="other weights"):
        util.convert_to_onnx_and_check(graph, **options)


def test_the_check_fails_on_a_difference(tmp_path, capsys):
    class Different(nn.Graph):
        def build(self, x):
            return x, x + 5 * flow.onnx.is_in_onnx_export()

    (graph := Different())._compile(flow.ones(2))
    with pytest.raises(AssertionError, match="2 of output 1"):
        util.convert_to_onnx_and_check(graph, onnx_model_path=tmp_path)
    assert "output 1 at (0,)" in capsys.readouterr().out
