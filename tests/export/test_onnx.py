"""Exporting to ONNX: layers at other sizes and in each opset, checks at run time, and files."""

import io
import os

import numpy as np
import onnx
import pytest

import rillflow as flow
import rillflow.nn.functional as F
from rillflow import nn
from rillflow.export import CaptureError, Dim
from rillflow.export._onnx import writing
from tests.export.onnx_tools import operators, runner
from tests.export.test_capture import BOTH, EVERYWHERE


def agree(program, model, *inputs, tolerance=1e-4):
    with flow.no_grad():
        expected = [flow.as_tensor(x) for x in flow.utils._pytree.tree_leaves(model(*inputs))]
    flow.testing.assert_close(runner(program)(*inputs), expected, rtol=tolerance, atol=tolerance)


def pictures():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.GroupNorm(2, 4), nn.Upsample(scale_factor=2),
        nn.ConvTranspose2d(4, 4, 3, 2, 1, 1), nn.AvgPool2d(3, 2, 1, ceil_mode=True), nn.Hardswish(),
        nn.Upsample(scale_factor=1.5, mode="bilinear"), nn.AdaptiveAvgPool2d((2, 3)), nn.Flatten(),
        nn.Linear(24, 2),
    )  # fmt: skip


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
        self.norm = nn.RMSNorm(8)

    def forward(self, x):
        x = self.layer(x, src_key_padding_mask=x[..., 0] > 0.5)
        heads = self.norm(x).unflatten(-1, (2, 4)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)


IMAGES = {0: "batch", 2: "height", 3: "width"}, [(1, 3, 16, 16), (3, 3, 9, 22)]
TEXT = {0: "batch", 1: "length"}, [(1, 5, 8), (3, 2, 8), (2, 1, 8)]
LAYERS = {
    "pictures": (pictures, *IMAGES, "Conv ConvTranspose MaxPool AveragePool Resize Gemm"),
    "attention": (Attending, *TEXT, "Softmax LayerNormalization Gelu"),
    "lstm": (lambda: nn.LSTM(8, 3, 2, batch_first=True, bidirectional=True), *TEXT, "LSTM"),
    "gru": (lambda: nn.GRU(8, 3), *TEXT, "GRU"),
}


@pytest.mark.parametrize("opset", [11, None, 23])
@pytest.mark.parametrize("name", LAYERS)
def test_layers_run_at_other_sizes(name, opset):
    make, axes, shapes, expected = LAYERS[name]
    model = make().eval()
    program = flow.export.onnx(model, flow.randn(shapes[0]), dynamic_shapes=[axes], opset=opset)
    for shape in shapes:
        agree(program, model, flow.randn(shape))
    if opset is None:
        assert set(expected.split()) <= operators(program).keys()
    if (name, opset) == ("attention", 23):
        assert {"Attention", "RMSNormalization"} <= operators(program).keys()


@pytest.mark.parametrize("name", EVERYWHERE)
def test_sizes_are_computed_in_the_graph(name):
    program = flow.export.onnx(EVERYWHERE[name], flow.randn(4, 4), dynamic_shapes=BOTH)
    for shape in (1, 1), (3, 7), (5, 2):
        agree(program, EVERYWHERE[name], flow.randn(shape))


def test_half_precision_stays_half():
    model = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.LayerNorm(4)).half()
    program = flow.export.onnx(model, x := flow.randn(2, 3, 4).half())
    agree(program, model, x, tolerance=2e-2)
    assert "Cast" not in operators(program)


def test_a_model_fails_where_it_would_be_wrong():
    def model(x, y):
        return x + y if x.shape[0] > 2 else x - y

    shapes = [[Dim("n", max=6)]] * 2
    program = flow.export.onnx(model, flow.ones(3), flow.ones(3), dynamic_shapes=shapes)
    assert program.conditions == ["n >= 3"]
    agree(program, model, flow.randn(6), flow.randn(6))
    for a, b, message in (
        (2, 2, "n >= 3, as decided at test_onnx.py"),
        (7, 7, "n <= 6"),
        (4, 1, "equal"),
    ):
        with pytest.raises(Exception, match=f"the model needs .*{message}"):
            runner(program)(flow.ones(a), flow.ones(b))
    assert os.path.dirname(__file__).encode() not in program.model_proto.SerializeToString()


def test_refusals_name_the_operator_and_the_line():
    with pytest.raises(NotImplementedError, match=r"export lgamma, at .*test_onnx.py.*special"):
        flow.export.onnx(lambda x: x.lgamma(), flow.ones(2))
    with pytest.raises(NotImplementedError, match="needs opset 18"):
        flow.export.onnx(lambda x: x & x, flow.ones(2).long(), opset=17)
    with pytest.raises(NotImplementedError, match="no state"):
        flow.export.onnx(nn.BatchNorm1d(2), flow.ones(3, 2))
    with pytest.raises(CaptureError, match=r"export\.onnx: n cannot vary.*test_onnx.py"):
        flow.export.onnx(lambda x: x * len(x), flow.ones(2), dynamic_shapes=[["n"]])
    with pytest.raises(ValueError, match="opset must be from 11"):
        flow.export.onnx(nn.ReLU(), flow.ones(2), opset=9)


def test_random_numbers_are_drawn_in_each_run():
    run = runner(flow.export.onnx(lambda x: flow.randn_like(x), flow.ones(4000)))
    (a,), (b,) = run(flow.ones(4000)), run(flow.ones(4000))
    assert not flow.equal(a, b)
    assert abs(a.mean()) < 0.1 and abs(a.std() - 1) < 0.1


class Scaling(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout = nn.Linear(32, 32), nn.Dropout()

    def forward(self, x, scale=None, shift=None):
        y = self.dropout(self.linear(x)) * scale
        return {"y": y, "nothing": None, "same": y, "given": x, "sum": y.sum(1) + shift}


def declared(values):
    shapes = ([n.dim_param or n.dim_value for n in x.type.tensor_type.shape.dim] for x in values)
    return dict(zip((x.name for x in values), shapes, strict=True))


def test_pytorchs_arguments():
    model, file = Scaling(), io.BytesIO()
    args = flow.ones(1, 32), {"shift": flow.ones(1), "scale": 2.0}
    axes = {"pixels": {0: "batch"}, "shift": {0: "batch"}, "y": [0]}
    names = {"input_names": ["pixels"], "output_names": ["y"], "dynamic_axes": axes}
    assert flow.onnx.export(model, args, file, opset_version=17, dynamo=False, **names) is None
    assert model.training and not flow.onnx.is_in_onnx_export()
    proto = onnx.load_from_string(file.getvalue())
    assert proto.opset_import[0].version == 17
    assert declared(proto.graph.input) == {"pixels": ["batch", 32], "shift": ["batch"]}
    assert list(declared(proto.graph.output)) == ["y", "output_1", "output_2", "output_3"]

    shapes = {"x": {0: Dim.DYNAMIC}}
    program = flow.onnx.export(model, args[:1], kwargs=args[1], dynamic_shapes=shapes, verify=True)
    expected = model.eval()(x := flow.randn(5, 32), **args[1])
    flow.testing.assert_close(
        program(x, **args[1]), [x for x in expected.values() if x is not None]
    )

    bare = flow.onnx.export(model.linear, x, export_params=False).model_proto
    assert list(declared(bare.graph.input)) == ["input", "weight", "bias"]
    assert not bare.graph.initializer
    with pytest.raises(NotImplementedError, match="custom_opsets"):
        flow.onnx.export(model.linear, x, custom_opsets={"a": 1})
    with pytest.raises(ValueError, match="different names"):
        flow.onnx.export(model.linear, x, input_names=["a"], output_names=["a"])


def test_the_model_can_tell_that_it_is_exported():
    seen = []
    flow.onnx.export(lambda x: seen.append(flow.onnx.is_in_onnx_export()) or x + 1, flow.ones(1))
    assert seen == [True]


def test_large_weights_go_to_a_second_file(tmp_path, monkeypatch):
    model, x = nn.Linear(32, 32), flow.randn(2, 32)
    program, weight = flow.export.onnx(model, x), model.weight.detach().numpy().copy()
    expected = model(x).detach()
    nn.init.zeros_(model.weight)
    program.save(tmp_path / "small.onnx")
    monkeypatch.setattr(writing, "LARGEST_MESSAGE", 4000)
    program.save(path := tmp_path / "large.onnx")
    assert sorted(os.listdir(tmp_path)) == ["large.onnx", "large.onnx.data", "small.onnx"]
    assert path.stat().st_size < 1000
    onnx.checker.check_model(path)
    np.testing.assert_array_equal(
        onnx.numpy_helper.to_array(onnx.load(path).graph.initializer[0]), weight
    )
    flow.testing.assert_close(program(x)[0], expected)
    with pytest.raises(ValueError, match="needs a path"):
        program.save(io.BytesIO())


def test_saved_programs_export_too():
    model, x, file = pictures().eval(), flow.randn(2, 3, 16, 16), io.BytesIO()
    shapes = [{0: Dim("batch"), 2: 2 * Dim("half")}]
    flow.export.save(flow.export.export(model, (x,), dynamic_shapes=shapes), file)
    saved = flow.export.load(io.BytesIO(file.getvalue()))
    agree(flow.onnx.export(saved), model, flow.randn(3, 3, 22, 16))
    for module in flow.jit.trace(model, x), flow.jit.script(model):
        program = flow.onnx.export(module, x, dynamic_shapes=[{0: "batch"}])
        agree(program, model, flow.randn(3, 3, 16, 16))


def test_the_mean_of_nothing_is_nan():
    program = flow.export.onnx(lambda x: x[:, 1:].mean(1), flow.ones(3, 4), dynamic_shapes=BOTH)
    assert runner(program)(flow.ones(2, 1))[0].isnan().tolist() == [True, True]
    assert runner(program)(flow.arange(4.0)[None])[0].tolist() == [2]


def test_names_that_read_like_formulas_or_defaults_are_kept_apart():
    def model(x, output):
        return (x[1:] * 2).sum() + (output * 2).sum()

    shapes = [{0: "n"}, {0: "n - 1"}]
    program = flow.export.onnx(model, flow.ones(4), flow.ones(3), dynamic_shapes=shapes)
    agree(program, model, flow.randn(4), flow.randn(2))
    axes = {"x": {0: "n"}, "a": {0: "out"}, "b": {0: "out"}}
    program = flow.onnx.export(
        lambda x: (x[1:], x[2:]), flow.ones(4), output_names=["a", "b"], dynamic_axes=axes
    )
    a, b = (x.type.tensor_type.shape.dim[0].dim_param for x in program.model_proto.graph.output)
    assert a == "out" != b
