import io
import sys
from importlib import import_module as imported

import numpy as np
import pytest
import torch
from PIL import Image

import rillflow as flow
from rillflow.mock_torch import enable
from rillflow.utils.tensorboard import SummaryWriter


@pytest.fixture
def tensorboard():
    return pytest.importorskip("tensorboard")


def events(folder):
    loader = imported("tensorboard.backend.event_processing.event_file_loader")
    files = [list(loader.LegacyEventFileLoader(str(x)).Load()) for x in folder.glob("*tfevents*")]
    files.sort(key=lambda file: file[0].wall_time)  # By their names, the tenth is before the ninth.
    return [event for file in files for event in file]


def pixels(content):
    return np.array(Image.open(io.BytesIO(content))).tolist()


def meaning(event):
    """An event without its time, and with decoded pictures and maps."""
    event.wall_time, decoded = 0, []
    for value in event.summary.value:
        if value.HasField("image"):
            decoded.append(pixels(value.image.encoded_image_string))
            value.image.ClearField("encoded_image_string")
        if (data := value.metadata.plugin_data).plugin_name == "hparams":
            plugin = imported("tensorboard.plugins.hparams.plugin_data_pb2").HParamsPluginData
            decoded.append(plugin.FromString(data.content))
            data.ClearField("content")
        if value.tensor.tensor_content or value.tensor.int64_val:
            array = imported("tensorboard.util.tensor_util").make_ndarray(value.tensor)
            decoded.append((array.dtype, array.tolist()))
            value.ClearField("tensor")
    return event, decoded


def contents(root):
    found = {str(x.relative_to(root)): x for x in [root, *root.rglob("*")] if "tfev" not in x.name}
    return {
        name: list(map(meaning, events(x))) if x.is_dir() else x.read_text()
        for name, x in found.items()
        if x.suffix != ".png"
    }


CALLS = """
    w.add_scalar("a b", t(1).requires_grad_(), 2), w.add_scalar("c", np.float32(2), t(1).long())
    w.add_scalar("a", 0.1, new_style=True), w.add_scalar("a", 0.1, 1, 5.0, True, True)
    w.add_scalars("p/q", {"a": 1, "b": t(1).bfloat16()}, 3), w.close(), w.add_scalar("a", 1)
    w.add_text("t", "*é*\\n", 1), w.add_tensor("T", (t(2, 3) * 9).long())
    w.add_histogram("h", t(50) - 0.5), w.add_histogram("h", t(4, 5), 1, bins=7)
    w.add_histogram("h", t(50), bins=12, max_bins=4), w.add_histogram("h", t(9), bins="auto")
    w.add_histogram_raw("h", 0, 1, 3, 2, 2, [0.5, 1], [1, 2])
    w.add_image("i", t(3, 4, 5) * 2 - 0.5), w.add_image("i", t(4, 5), dataformats="HW")
    w.add_image("i", (t(4, 5, 4) * 255).byte(), dataformats="HWC"), w.add_image("i", t(1, 2, 2))
    w.add_images("i", t(11, 3, 2, 3)), w.add_images("i", t(2, 2, 3, 1), dataformats="NHWC")
    w.add_image_with_boxes("b", t(3, 9, 9), np.array([[1, 2, 6, 7]]))
    w.add_audio("s", t(1, 20) * 2 - 1, sample_rate=8000)
    w.add_pr_curve("pr", t(30) > 0.5, t(30)), w.add_pr_curve("pr", t(9) > 0.5, t(9), 1, 5, 2.0)
    w.add_pr_curve_raw("pr", *t(6, 3).numpy(), num_thresholds=3)
    w.add_mesh("m", t(1, 4, 3), t(1, 4, 3), t(1, 2, 3).long(), {"b": 1, "a": 2})
    w.add_custom_scalars({"c": {"x": ["Multiline", ["a"]], "y": ["Margin", ["a", "b", "c"]]}})
    w.add_custom_scalars_marginchart(["a", "b", "c"]), w.add_custom_scalars_multilinechart(["a"])
    w.add_hparams({"a": 0.1, "s": "x", "b": True, "n": None}, {"m": 1}, {"s": ["x", "y"]}, "r", 2)
    w.add_embedding(t(3, 2), list("abc"), t(3, 3, 4, 4), 7, "e/f"), w.add_embedding(t(2, 2))
    w.add_embedding(t(2, 2), [["a", 1], ["b", 2]], metadata_header=["x", "y"])
"""


@pytest.mark.parametrize("call", list(map(str.strip, CALLS.strip().splitlines())))
def test_logs_are_those_of_pytorch(call, tmp_path, tensorboard):
    for fw in torch, flow:
        random = np.random.default_rng(0).random
        with imported(f"{fw.__name__}.utils.tensorboard").SummaryWriter(
            tmp_path / fw.__name__, purge_step=1
        ) as writer:
            eval(call, {"w": writer, "np": np, "t": lambda *n: fw.tensor(random(n, np.float32))})  # noqa: B023
    assert contents(tmp_path / "rillflow") == contents(tmp_path / "torch")


def test_films_figures_and_sprites_keep_their_pixels(tmp_path, tensorboard):
    figure = pytest.importorskip("matplotlib.figure").Figure((0.2, 0.1), 100, facecolor="blue")
    film = flow.arange(3.0).view(1, 3, 1, 1, 1).expand(2, 3, 1, 4, 5) / 2
    with SummaryWriter(tmp_path) as writer:
        writer.add_video("film", film, fps=10)
        writer.add_figure("figure", figure)
        writer.add_embedding(flow.eye(2), ["a\tb", "c\n"], film[0, 1:], tag="..")
    gif, png = (x.summary.value[0].image.encoded_image_string for x in events(tmp_path)[1:])
    with Image.open(io.BytesIO(gif)) as frames:
        assert (frames.n_frames, frames.size, frames.info["duration"]) == (3, (10, 4), 100)
        frames.seek(2)
        assert frames.convert("L").getextrema() == (255, 255)
    assert pixels(png) == [[[0, 0, 255]] * 20] * 10
    folder = tmp_path / "00000/%2e."
    assert (folder / "metadata.tsv").read_text() == "a b\nc \n"
    sprite = np.array(pixels((folder / "sprite.png").read_bytes()))
    assert sprite[::4, ::5, 0].tolist() == [[127, 255], [0, 0]]


def test_a_graph_leads_from_the_input_to_the_output(tmp_path, tensorboard):
    nn = flow.nn
    model = nn.Sequential(nn.Linear(4, 2), nn.ReLU(inplace=True), nn.BatchNorm1d(2))
    model[0].eval()
    with SummaryWriter(tmp_path) as writer:
        writer.add_graph(model, flow.ones(3, 4))
    graph = imported("tensorboard.compat.proto.graph_pb2").GraphDef
    nodes = {x.name: x for x in graph.FromString(events(tmp_path)[-1].graph_def).node}
    chain = ["output/y"]
    while nodes[chain[-1]].input:
        chain.append(nodes[chain[-1]].input[0])
    layers = "Sequential/2/[batch_norm]", "Sequential/1/[relu]", "Sequential/0/[linear]"
    assert chain == ["output/y", *layers, "input/x"]
    assert nodes[layers[2]].input[1:] == ["Sequential/0/weight", "Sequential/0/bias"]
    assert [x.training for x in model] == [False, True, True] and not model[2].num_batches_tracked


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: w.add_scalar("a", flow.ones(2)), "one number"),
        (lambda w: w.add_image("a", flow.ones(4, 4)), "dataformats"),
        (lambda w: w.add_image("a", flow.ones(5, 4, 3)), "channels"),
        (lambda w: w.add_histogram("a", flow.ones(0)), "empty"),
        (lambda w: w.add_embedding(flow.eye(2), ["a"]), "2 labels"),
        (lambda w: w.add_hparams({"a": [1]}, {}), "hyperparameter 'a'"),
    ],
)
def test_a_bad_value_writes_nothing(call, message, tmp_path, tensorboard):
    with SummaryWriter(tmp_path) as writer, pytest.raises(ValueError, match=message):
        call(writer)
    assert len(events(tmp_path)) == len(list(tmp_path.iterdir())) == 1


def test_without_the_library_pytorchs_import_fails_as_it_does_there(monkeypatch, tmp_path):
    for name in ["tensorboard", *(x for x in sys.modules if x.startswith("tensorboard."))]:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match="pip install"):
        SummaryWriter(tmp_path)
    with enable(), pytest.raises(ModuleNotFoundError, match="pip install"):
        imported("torch.utils.tensorboard")
