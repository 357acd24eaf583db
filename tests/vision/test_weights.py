"""Whose weights a program gets, from servers of our own, and how checkpoints are searched."""

import argparse
import collections
import hashlib
import http.server
import io
import pickle
import threading

import huggingface_hub.constants
import numpy as np
import pytest
import safetensors.numpy
import torch
from PIL import Image

import rillflow as flow
from rillflow._core import dialect
from rillflow.vision import models
from rillflow.vision.models import ResNet50_Weights, _builders, _hub, _weights
from rillflow.vision.models._checkpoints import state_in

V1, V2, TIMM = ResNet50_Weights.IMAGENET1K_V1, ResNet50_Weights.DEFAULT, "timm/resnet50.a1_in1k"


@pytest.fixture
def chosen(monkeypatch):
    """The weights that a call asks for, in a dialect."""
    monkeypatch.setattr(
        _builders, "load_weights", lambda x, _, weights, *rest: found.append(weights)
    )
    monkeypatch.setattr(models.ResNet, "__init__", lambda *args, **options: None)
    found = []

    def choose(package, *args, name="resnet50", **options):
        with dialect.selected(package), flow.device("meta"):
            models.get_model_builder(name)(*args, **options)
        return found.pop() if found else None

    return choose


@pytest.mark.parametrize(
    ("args", "options", "expected"),
    [
        ((), {"pretrained": True}, [V1, V1, TIMM]),
        ((True, False), {}, [V1, V1, TIMM]),
        ((), {"weights": True}, [V1, V1, TIMM]),
        ((), {"pretrained": V2}, [V1, V1, TIMM]),  # To torchvision it is only a true value.
        ((), {"weights": "DEFAULT"}, [V2, V1, TIMM]),
        ((), {"weights": "IMAGENET1K_V1"}, [V1] * 3),
        ((), {"weights": "ResNet50_Weights.DEFAULT"}, [V2] * 3),
        ((), {"weights": V2}, [V2] * 3),
        ((V2,), {}, [V2] * 3),
        ((), {"weights": "mine.pt"}, ["mine.pt"] * 3),
        ((), {"weights": False}, [None] * 3),
        ((), {}, [None] * 3),
    ],
)
def test_the_dialect_decides_whose_weights_are_meant(chosen, args, options, expected):
    assert [chosen(x, *args, **options) for x in ("torch", "oneflow", "rillflow")] == expected


@pytest.mark.parametrize(
    ("package", "options", "error", "message"),
    [
        ("torch", {"weights": "IMAGENET1K_V3"}, KeyError, "has IMAGENET1K_V1, IMAGENET1K_V2"),
        ("torch", {"weights": models.ResNet18_Weights.DEFAULT}, TypeError, "one of ResNet50_W"),
        ("torch", {"weights": V1, "num_classes": 5}, ValueError, "needs num_classes 1000, got 5"),
        ("oneflow", {"name": "swin_t", "pretrained": True}, ValueError, "from flowvision"),
    ],
)
def test_weights_that_do_not_exist_or_fit_are_refused(chosen, package, options, error, message):
    with pytest.raises(error, match=message):
        chosen(package, **options)


def test_every_model_has_weights_that_can_be_named_and_pickled():
    names = models.list_models()
    assert len(names) == 49
    for weights in (x for name in names for x in models.get_model_weights(name)):
        assert models.get_weight(str(weights)) is weights is pickle.loads(pickle.dumps(weights))


def test_the_transforms_are_those_of_the_evaluation():
    pixels = np.random.default_rng(0).integers(0, 256, (300, 450, 3), np.uint8)
    picture = Image.fromarray(pixels)
    cut = picture.resize((348, 232), Image.Resampling.BILINEAR).crop((62, 4, 286, 228))
    expected = (np.asarray(cut) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    np.testing.assert_allclose(V2.transforms()(picture).permute(1, 2, 0), expected, atol=1e-6)
    batch = V2.transforms()(flow.tensor(pixels).permute(2, 0, 1)[None])
    np.testing.assert_allclose(batch[0].permute(1, 2, 0), expected, atol=1.01 / 255 / 0.224)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Both Hugging Face and the publisher. Each path has a list of statuses, and then its bytes."""
    answers = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            queue = answers.get(self.path, [404])
            answer = queue.pop(0) if len(queue) > 1 else queue[0]
            status, body = (200, answer) if isinstance(answer, bytes) else (answer, b"")
            self.send_response(status)
            headers = {"Content-Length": len(body), "ETag": '"1"', "X-Repo-Commit": "0" * 40}
            for header in (headers | {"Retry-After": 0}).items():
                self.send_header(*header)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", url)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hf"))
        monkeypatch.setattr(_weights, "_PUBLISHER", url)
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
        monkeypatch.setenv("no_proxy", "*")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield answers
        server.shutdown()


COPY = "/timm/resnet50.tv2_in1k/resolve/main/model.safetensors"
COPIED = safetensors.numpy.save({"from": np.float32([1])})


def published():
    torch.save({"from": torch.tensor([2.0])}, file := io.BytesIO())
    return file.getvalue()


def test_a_busy_hub_is_asked_again(site):
    site[COPY] = [429, 503, COPIED]
    assert V2.get_state_dict()["from"].item() == 1


def test_a_hub_that_stays_busy_is_given_up(site):
    site[COPY] = [503]
    with pytest.raises(ConnectionError, match="503"):
        _hub.read_repository(V2.value.copy)


def test_the_file_in_pytorchs_cache_comes_first(site, tmp_path, monkeypatch):
    site[COPY] = [COPIED]
    (folder := tmp_path / "torch/hub/checkpoints").mkdir(parents=True)
    (folder / "resnet50-11ad3fa6.pth").write_bytes(published())
    assert V2.get_state_dict()["from"].item() == 2


def test_without_a_copy_the_publishers_file_is_fetched_and_checked(site):
    stem = f"tiny-{hashlib.sha256(published()).hexdigest()[:8]}"
    site[f"/{stem}.pth"] = site["/resnet50-11ad3fa6.pth"] = [published()]
    tiny = _weights.WeightsEnum("Tiny", {"V1": _weights.Weights(stem, 0, 0, copy="timm/tiny")})
    assert tiny.V1.get_state_dict()["from"].item() == 2
    with pytest.raises(RuntimeError, match="must start with 11ad3fa6"):
        V2.get_state_dict()


def test_weights_that_cannot_be_had_are_not_replaced_by_others(site):
    site[f"/{TIMM}/resolve/main/model.safetensors"] = [COPIED]
    message = r"IMAGENET1K_V2: .*tv2_in1k.*resnet50-11ad3fa6\.pth"
    with dialect.selected("torch"), flow.device("meta"), pytest.raises(OSError, match=message):
        models.resnet50(weights="DEFAULT")


NAMES = "conv.weight", "block.conv.weight", "fc.bias"


def state(value=1, template="{}"):
    return {template.format(name): flow.tensor(value) for name in NAMES}


CHECKPOINTS = {
    "plain": state(),
    "DDP": state(1, "module.{}"),
    "compiled DDP": state(1, "_orig_mod.module.{}"),
    "a compiled part": {x.replace("block.", "block._orig_mod."): y for x, y in state().items()},
    "nested": {"epoch": 3, "best": flow.tensor(0), "state_dict": state(1, "module.{}")},
    "any key": {"optimizer": {"state": {0: {"step": flow.tensor(0)}}}, "mine": {"a": state()}},
    "with an average": {"model_ema": state(0), "model": state()},
    "Lightning": {"state_dict": state(1, "backbone.{}") | {"loss.weight": flow.tensor(0)}},
}


@pytest.mark.parametrize("checkpoint", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_weights_are_found_in_a_checkpoint(checkpoint):
    found = state_in(checkpoint, NAMES, "a.pt")
    assert {name: x.item() for name, x in found.items()} == dict.fromkeys(NAMES, 1)


def test_a_checkpoint_may_hold_its_scripts_options_but_no_code(tmp_path):
    checkpoint = {"args": argparse.Namespace(lr=0.1, out=tmp_path), "model": {"a": torch.ones(1)}}
    checkpoint |= {"best": np.float64(0.9), "log": collections.defaultdict(list, a=[np.ones(2)])}
    torch.save(checkpoint, path := tmp_path / "a.pt")
    assert _hub.read_weights(path)["model"]["a"].item() == 1
    torch.save(checkpoint | {"hook": print}, path)
    with pytest.raises(pickle.UnpicklingError, match="print"):
        _hub.read_weights(path)


def test_two_models_in_a_checkpoint_are_not_chosen_between():
    with pytest.raises(ValueError, match="several models, under 'student', 'teacher'"):
        state_in({"student": state(), "teacher": state()}, NAMES, "a.pt")


def test_a_larger_models_weights_are_kept_whole_so_that_loading_refuses_them():
    assert "more.bias" in state_in({"net": state() | {"more.bias": flow.ones(1)}}, NAMES, "a.pt")
