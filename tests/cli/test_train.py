"""`rillflow train` and `rillflow predict`, on tiny folders."""

import argparse
import errno
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import filelock
import huggingface_hub.constants
import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import rillflow as flow
from rillflow._cli import digits, training
from rillflow._cli import pictures as splits
from rillflow._cli.classifier import FORMAT, VERSION, Checkpoint, Recipe
from rillflow.vision.datasets import _formats
from tests.interrupts import ctrl_c_enabled
from tests.picture_folders import write_classes

TINY = "--model resnet8 --image-size 12 --batch-size 4"
CHECKPOINT = Path("checkpoint.pt")


def same_weights(first, second):
    a, b = (flow.load(path)["model"] for path in (first, second))
    return all(flow.equal(a[name], b[name]) for name in a)


@pytest.fixture
def trained(pictures):
    """A checkpoint after one epoch, made without the time that training takes."""
    recipe = Recipe("resnet8", ["blue", "red"], "photographs", 12, batch_size=4, lr=0.1, seed=0)
    model = recipe.build()
    optimizer = flow.optim.SGD(model.parameters(), 0.1)
    Checkpoint(recipe, 1, 1, 1.0, model.state_dict(), optimizer.state_dict()).save(CHECKPOINT)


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


def test_resuming_refuses_other_choices(command, trained, tmp_path):
    assert "has --batch-size 4" in command("train pictures --resume --batch-size 8").complaint()
    write_classes(tmp_path / "others", 2, ["green", "red"])
    assert "blue, red" in command("train others --resume").complaint()


def test_another_runs_checkpoint_is_kept(command, pictures):
    CHECKPOINT.write_text("precious")
    command(f"train pictures {TINY} --epochs 2")
    assert [path.read_text() for path in Path().glob("checkpoint.*.pt")] == ["precious"]


@pytest.mark.parametrize(("locks", "resume"), [(True, ""), (True, "--resume"), (False, "")])
def test_two_runs_at_once_keep_both_results(command, pictures, monkeypatch, locks, resume):
    epoch, other = training.Run._epoch, []

    def with_another_run(run):
        epoch(run)
        monkeypatch.setattr(training.Run, "_epoch", epoch)
        other.append(command(f"train pictures {TINY} --epochs 3 {resume}").out)

    def refuse(*arguments, **options):
        raise OSError(errno.ENOLCK, "No locks available")

    if not locks:
        monkeypatch.setattr(filelock.FileLock, "acquire", refuse)
    monkeypatch.setattr(training.Run, "_epoch", with_another_run)
    assert command(f"train pictures {TINY} --epochs 2").out.endswith("Saved checkpoint.pt.\n")
    epochs = {x.name: Checkpoint.load(x).epoch for x in Path().iterdir() if x.is_file()}
    assert epochs["checkpoint.pt"] == 2 and 3 in epochs.values()
    if locks:
        assert epochs == {"checkpoint.pt": 2, "checkpoint.1.pt": 3}
        assert other[0].endswith("Saved checkpoint.1.pt.\n")


def test_a_killed_runs_lock_does_not_hold(command, trained):
    Path(".checkpoint.pt.lock").touch()
    assert command("train pictures --resume --epochs 2").out.endswith("Saved checkpoint.pt.\n")


@pytest.mark.slow
def test_ctrl_c_stops_training_and_leaves_a_whole_checkpoint(pictures):
    line = f"-m rillflow train pictures {TINY} --epochs 100000 --workers 1"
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
        ("train pictures --model resnet8 --weights absent.pt", "no weights at absent.pt"),
        ("train pictures --model resnet8 --weights code.pt", "would run argparse.Namespace"),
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


def cut(path, kept):
    path.write_bytes(path.read_bytes()[:kept])


def test_all_broken_pictures_are_named_before_training(command, pictures):
    cut(pictures / "red/3.png", 200)
    outcome = command(f"train pictures {TINY}")
    assert "pictures/red/3.png is not a readable picture" in outcome.complaint()
    Image.effect_noise((64, 64), 50).save(pictures / "blue/cut.jpg")
    cut(pictures / "blue/cut.jpg", -300)
    (pictures / "blue/empty.png").touch()
    (pictures / "blue/gone.png").symlink_to("absent.png")
    status, out, err = command(f"train pictures {TINY}")
    *lines, last = err.splitlines()
    assert (status, out) == (1, "") and "4 pictures cannot be read" in last
    names = "cut.jpg", "empty.png", "gone.png", "3.png"
    assert all(name in line for name, line in zip(names, lines, strict=True))


def test_a_picture_that_breaks_later_is_named_by_its_worker(command, pictures, monkeypatch):
    monkeypatch.setattr(training.Run, "_check_pictures", lambda run: cut(pictures / "red/3.png", 0))
    line = command(f"train pictures {TINY} --workers 1").complaint()
    assert "pictures/red/3.png is not a readable picture" in line


def test_files_that_are_left_out_are_named(command, pictures):
    picture = Image.open(pictures / "red/0.png")
    for name, kind in {"a.avif": None, "b.JFIF": "JPEG", "c": "PNG", "d.jpg_large": "JPEG"}.items():
        picture.save(pictures / "red" / name, kind)
    picture.save(pictures / "red/preview.nef", "TIFF")
    picture.save(pictures / "loose.png")
    for name in "notes.txt", "Thumbs.db", ".DS_Store":
        (pictures / "red" / name).write_text("BM is no picture")
    status, out, err = command(f"train pictures {TINY} --epochs 1")
    assert status == 0 and "on 19 pictures of 2 classes, with 5 held out" in out
    assert [line.removeprefix("rillflow train: passed over ") for line in err.splitlines()] == [
        "pictures/loose.png: not in the folder of a class",
        "pictures/red/notes.txt: not pictures (.txt)",
        "pictures/red/preview.nef: convert .nef pictures to PNG or JPEG",
    ]
    status, out, err = command("predict pictures/red")
    assert (status, len(out.splitlines())) == (0, 14) and "preview.nef" in err and "txt" not in err


def test_heic_without_its_library_says_what_to_install(command, trained, monkeypatch):
    monkeypatch.setattr(_formats, "_readable_extensions", lambda: {".png"})
    Path("pictures/phone").mkdir()
    Path("pictures/phone/a.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    for line in f"train pictures {TINY}", "predict pictures/phone", "predict pictures/phone/a.HEIC":
        assert re.search(r"a\.HEIC.*pip install pillow-heif", command(line).complaint())


def write_deep(folder, whites, dtype="uint16"):
    for name, white in whites.items():
        Path(folder, name).mkdir(parents=True)
        for number in range(3):
            ramp = np.linspace(0, white, 144).reshape(12, 12).astype(dtype)
            Image.fromarray(ramp).save(f"{folder}/{name}/{number}.tif")


@pytest.mark.parametrize(("dtype", "white"), [("uint16", 1023), ("int32", 65535), ("float32", 1)])
def test_deep_pictures_share_one_scale(command, monkeypatch, dtype, white):
    write_deep("deep", {"bright": white, "dark": white / 20}, dtype)
    seen, read = {}, splits.read

    def watched(path, levels):
        picture = read(path, levels)
        seen[Path(path).parent.name] = np.asarray(picture).max()
        return picture

    monkeypatch.setattr(splits, "read", watched)
    for line in f"train deep {TINY} --epochs 1", "predict deep":
        seen.clear()
        assert command(line)[::2] == (0, "")
        assert seen == {"bright": 255, "dark": 13 if dtype == "float32" else 12}
    write_deep("new", {"brighter": 2 * white}, dtype)
    assert f"0 for black and {white} for white" in command("predict new").err


@pytest.mark.parametrize(("dtype", "low", "high"), [("f4", 280, 300), ("u2", 29000, 31000)])
def test_pictures_of_a_narrow_range_are_stretched(command, dtype, low, high):
    for name in "a/0", "a/1", "b/0", "b/1", "b/2":
        (path := Path(f"deep/{name}.tif")).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.array([[low, high]], dtype)).save(path)
    assert command(f"train deep {TINY} --epochs 1")[::2] == (0, "")
    picture = splits.read(path, Checkpoint.load(CHECKPOINT).recipe.levels)
    assert np.asarray(picture)[0, :, 0].tolist() == [0, 255]


def test_pictures_that_others_would_blank_out_are_named(command):
    write_deep("deep", {"a": 255, "b": 60000})
    assert "3 of 6 uint16 pictures" in command(f"train deep {TINY} --epochs 1").err
    write_deep("deep", {f"c{n}": 255 for n in range(9)})
    assert "b/0.tif has the widest range" in command(f"train deep {TINY}").complaint()


def test_a_checkpoint_of_version_1_keeps_the_scale_that_it_learnt(command, trained):
    stored = flow.load(CHECKPOINT)
    del stored["recipe"]["levels"]
    flow.save(stored | {"version": 1}, CHECKPOINT)
    assert command("train pictures --resume --epochs 2").status == 0
    assert Checkpoint.load(CHECKPOINT).recipe.levels["uint16"] == (0, 65535)


def test_predict_goes_on_after_a_broken_picture(command, trained):
    outcome = command("predict absent.png pictures/red/0.png")
    assert "absent.png: No such file" in outcome.complaint()
    assert outcome.out.startswith("pictures/red/0.png: ")


def test_predict_spells_out_control_characters(command, pictures, trained):
    Path("odd").mkdir()
    shutil.copy(pictures / "red/0.png", "odd/a\nb\x1b[2J.png")
    Path("odd/\x07.png").write_text("no picture")
    outcome = command("predict odd")
    assert outcome.out.startswith(r"odd/a\nb\x1b[2J.png: ") and "\x07" not in outcome.err


def test_running_out_of_memory_is_named(command, pictures, monkeypatch):
    monkeypatch.setattr(training.Run, "_step", lambda *arguments: bytes(2**62))
    assert "out of memory" in command(f"train pictures {TINY}").complaint()


@pytest.mark.slow
def test_predict_suits_pipes_and_any_locale(process, pictures, trained):
    shutil.copy(pictures / "red/0.png", "é.png")
    assert process("predict é.png", PYTHONIOENCODING="ascii").out.startswith("\\xe9.png: ")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed:
        line = [sys.executable, "-m", "rillflow", "predict", "pictures"]
        done = subprocess.run(line, stdout=closed, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")


def test_an_unreachable_hub_is_named(command, pictures, tmp_path, monkeypatch):
    with socket.socket() as closed:  # The port is ours, and nothing listens on it.
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        outcome = command("train pictures --model resnet18 --pretrained")
    assert f"timm/resnet18.a1_in1k from the hub at {endpoint}" in outcome.complaint()


@pytest.mark.slow
def test_training_starts_from_given_weights(command, pictures):
    start = flow.vision.models.resnet18().state_dict()
    flow.save({"state_dict": {f"module.{name}": x for name, x in start.items()}}, "start.pt")
    line = "train pictures --model resnet18 --weights start.pt --image-size 8 --epochs 1 --lr 0"
    assert command(line).status == 0
    trained = flow.load(CHECKPOINT)["model"]
    assert flow.equal(trained["layer2.0.conv1.weight"], start["layer2.0.conv1.weight"])
    assert trained["fc.weight"].shape == (2, 512)


def test_training_starts_from_its_own_checkpoint_with_other_classes(command, trained, pictures):
    write_classes(pictures, 2, ["green"])
    line = f"train pictures {TINY} --weights checkpoint.pt --checkpoint new.pt --epochs 1 --lr 0"
    assert command(line).status == 0
    old, new = (flow.load(path)["model"] for path in (CHECKPOINT, "new.pt"))
    assert flow.equal(old["blocks.1.conv2.weight"], new["blocks.1.conv2.weight"])
    assert new["fc.weight"].shape == (3, 64)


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
