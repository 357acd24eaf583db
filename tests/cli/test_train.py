"""`rillflow train` and `rillflow predict`, on tiny folders."""

import argparse
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import rillflow as flow
from rillflow._cli import digits, training
from rillflow._cli import pictures as splits
from rillflow._cli.classifier import FORMAT, VERSION, Checkpoint
from tests.interrupts import ctrl_c_enabled
from tests.picture_folders import write_classes

TINY = "--model resnet8 --image-size 12 --batch-size 4"
CHECKPOINT = Path("checkpoint.pt")


def same_weights(first, second):
    a, b = (flow.load(path)["model"] for path in (first, second))
    return all(flow.equal(a[name], b[name]) for name in a)


def test_training_learns_and_predict_uses_the_result(command, pictures):
    status, out, err = command(f"train pictures {TINY} --epochs 4")
    assert (status, err) == (0, "")
    assert "16 pictures of 2 classes, with 4 held out" in out
    assert "validation accuracy 100.0%" in out.splitlines()[-2]
    assert torch.load(CHECKPOINT)["recipe"]["classes"] == ["blue", "red"]

    lines = command("predict pictures --top 5").out.splitlines()
    assert len(lines) == 20
    for line in lines:
        path, labels = line.split(": ")
        assert labels.startswith(Path(path).parent.name) and labels.count("%") == 2


def test_a_resumed_run_ends_like_an_unbroken_one(command, pictures, monkeypatch):
    command(f"train pictures {TINY} --epochs 3 --checkpoint unbroken.pt")
    step = training.Run._step

    def interrupted(run, images, labels, progress):
        if progress > 0.5:
            raise KeyboardInterrupt
        return step(run, images, labels, progress)

    with monkeypatch.context() as patch:
        patch.setattr(training.Run, "_step", interrupted)
        assert command(f"train pictures {TINY} --epochs 3").status == 130
    assert not same_weights("unbroken.pt", CHECKPOINT)
    assert "epoch 1/3" not in command("train --resume pictures").out
    assert same_weights("unbroken.pt", CHECKPOINT)
    assert "has finished 3 epochs" in command("train pictures --resume").out
    assert "epoch 4/4" in command("train pictures --resume unbroken.pt --epochs 4").out


def test_resuming_refuses_other_choices(command, pictures, tmp_path):
    command(f"train pictures {TINY} --epochs 1")
    assert "has --batch-size 4" in command("train pictures --resume --batch-size 8").complaint()
    write_classes(tmp_path / "others", 2, ["green", "red"])
    assert "blue, red" in command("train others --resume").complaint()


def test_another_runs_checkpoint_is_kept(command, pictures):
    CHECKPOINT.write_text("precious")
    command(f"train pictures {TINY} --epochs 2")
    assert [path.read_text() for path in Path().glob("checkpoint.*.pt")] == ["precious"]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_ctrl_c_stops_training_and_leaves_a_whole_checkpoint(pictures, workers):
    line = f"-m rillflow train pictures {TINY} --epochs 100000 --workers {workers}"
    with subprocess.Popen(
        [sys.executable, *line.split()],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # Shells may ignore it.
    ) as child:
        try:
            next(line for line in child.stdout if line.startswith("epoch 2/"))
            os.killpg(child.pid, signal.SIGINT)  # A terminal signals the workers too.
            _, err = child.communicate(timeout=20)
        finally:
            child.kill()
    assert child.returncode == 130
    assert err == "rillflow train: interrupted; --resume continues from checkpoint.pt\n"
    assert Checkpoint.load(CHECKPOINT).epoch >= 2
    assert sorted(path.name for path in Path().iterdir()) == ["checkpoint.pt", "pictures"]


def test_a_ctrl_c_inside_a_destructor_is_not_lost(command, pictures, monkeypatch):
    class Interrupted:
        def __del__(self):
            raise KeyboardInterrupt

    def step(*arguments):
        Interrupted()
        for _ in range(2000):
            time.sleep(0.01)
        raise AssertionError("the run went on")

    monkeypatch.setattr(training.Run, "_step", step)
    with ctrl_c_enabled():
        assert "interrupted" in command(f"train pictures {TINY}").complaint()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train absent", "the folder absent does not exist"),
        ("train empty", "the folder empty has no subfolders"),
        ("train hollow", "hollow/cats has no pictures"),
        ("train lone", "two or more class folders"),
        ("train few", "too few pictures"),
        ("train pictures/red/0.png", "is not a folder"),
        ("train pictures --model vgg", "got 'vgg'"),
        ("train pictures --model resnet8 --pretrained", "no pretrained weights"),
        ("train pictures --weights absent.pt", "no weights at absent.pt"),
        ("train pictures --weights code.pt", "would run argparse.Namespace"),
        ("train pictures --model resnet18 --weights other.pt", "other.pt are not for resnet18"),
        ("train pictures --resume hollow.pt", "hollow.pt has a missing or wrong entry"),
        ("train pictures --resume newer.pt", "needs a newer rillflow"),
        ("train pictures --checkpoint other.pt/a.pt", "must be a file in a writable"),
        ("train pictures --resume", "checkpoint.pt does not exist"),
        ("train pictures --resume pictures/red/0.png", "0.png could not be read: it is not a"),
        ("train pictures --checkpoint absent/a.pt", "absent/a.pt must be a file in a writable"),
        (f"train pictures {TINY} --lr 1e30", "lower --lr"),
        ("predict pictures", "checkpoint.pt does not exist"),
        ("predict pictures --checkpoint other.pt", "not written by `rillflow train`"),
        ("predict empty", "the folder empty has no pictures"),
        ("predict pictures --model resnet18", "--model goes with --pretrained"),
    ],
)
def test_a_mistake_gives_one_line_that_names_it(command, pictures, tmp_path, line, cause):
    Path("empty").mkdir()
    Path("hollow/cats").mkdir(parents=True)
    write_classes(tmp_path / "lone", 2, ["red"])
    write_classes(tmp_path / "few", 1)
    flow.save({"step": 1}, "other.pt")
    flow.save(argparse.Namespace(), "code.pt")
    flow.save({"format": FORMAT, "version": VERSION}, "hollow.pt")
    flow.save({"format": FORMAT, "version": VERSION + 1}, "newer.pt")
    assert cause in command(line).complaint()
    assert not CHECKPOINT.exists()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kept_bytes", [0, 200])
def test_a_broken_picture_is_named(command, pictures, workers, kept_bytes):
    broken = pictures / "red/3.png"
    broken.write_bytes(broken.read_bytes()[:kept_bytes])
    line = command(f"train pictures {TINY} --workers {workers}").complaint()
    assert "pictures/red/3.png is not a readable picture" in line


def test_predict_goes_on_after_a_broken_picture(command, pictures):
    command(f"train pictures {TINY} --epochs 1")
    outcome = command("predict absent.png pictures/red/0.png")
    assert "absent.png: No such file" in outcome.complaint()
    assert outcome.out.startswith("pictures/red/0.png: ")


def test_predict_spells_out_control_characters(command, pictures):
    command(f"train pictures {TINY} --epochs 1")
    Path("odd").mkdir()
    shutil.copy(pictures / "red/0.png", "odd/a\nb\x1b[2J.png")
    Path("odd/\x07.png").write_text("no picture")
    outcome = command("predict odd")
    assert outcome.out.startswith(r"odd/a\nb\x1b[2J.png: ") and "\x07" not in outcome.err


def test_running_out_of_memory_is_named(command, pictures, monkeypatch):
    monkeypatch.setattr(training.Run, "_step", lambda *arguments: bytes(2**62))
    assert "out of memory" in command(f"train pictures {TINY}").complaint()


@pytest.mark.slow
def test_predict_suits_pipes_and_any_locale(command, process, pictures):
    command(f"train pictures {TINY} --epochs 1")
    shutil.copy(pictures / "red/0.png", "é.png")
    assert process("predict é.png", PYTHONIOENCODING="ascii").out.startswith("\\xe9.png: ")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed:
        line = [sys.executable, "-m", "rillflow", "predict", "pictures"]
        done = subprocess.run(line, stdout=closed, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.slow
def test_an_unreachable_hub_is_named(process, pictures, tmp_path):
    with socket.socket() as closed:  # The port is ours, and nothing listens on it.
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        cache = {name: str(tmp_path / "hub") for name in ("HF_HOME", "HF_HUB_CACHE")}
        outcome = process(
            "train pictures --pretrained", HF_ENDPOINT=endpoint, no_proxy="127.0.0.1", **cache
        )
    assert f"timm/resnet50.a1_in1k from the hub at {endpoint}" in outcome.complaint()


@pytest.mark.slow
def test_training_starts_from_given_weights(command, pictures):
    start = flow.vision.models.resnet18().state_dict()
    flow.save(start, "start.pt")
    line = "train pictures --model resnet18 --weights start.pt --image-size 8 --epochs 1 --lr 0"
    assert command(line).status == 0
    trained = flow.load(CHECKPOINT)["model"]
    assert flow.equal(trained["layer2.0.conv1.weight"], start["layer2.0.conv1.weight"])
    assert trained["fc.weight"].shape == (2, 512)


def test_a_validation_folder_may_lack_classes(tmp_path):
    write_classes(tmp_path / "train", 3)
    write_classes(tmp_path / "val", 2, ["red"])
    split = splits.from_folder(tmp_path)
    assert len(split.training) == 6 and [label for _, label in split.validation] == [1, 1]


def test_the_held_out_pictures_do_not_depend_on_the_folders_place(pictures):
    first, moved = map(splits.from_folder, [pictures, Path(shutil.copytree(pictures, "copy"))])
    assert not set(first.training) & set(first.validation)
    held_out = [[Path(path).parts[-2:] for path, _ in x.validation] for x in (first, moved)]
    assert held_out[0] == held_out[1]


@pytest.mark.slow
def test_without_a_folder_it_learns_digits_to_97_percent(command):
    assert "4000 pictures of 10 classes, with 1000 held out" in command("train").out
    assert Checkpoint.load(CHECKPOINT).accuracy >= 0.97


def test_a_drawing_is_made_to_look_like_mnist():
    page = Image.new("RGB", (300, 200), "white")
    ImageDraw.Draw(page).rectangle((20, 50, 39, 149), "navy")
    rows, columns = np.nonzero(np.asarray(digits.like_mnist(page))[..., 0])
    assert (rows.min(), rows.max(), columns.min(), columns.max()) == (4, 23, 12, 15)
