"""Which folders `rillflow train` takes for classes, and which for parts of the set."""

from pathlib import Path

import pytest

from rillflow._cli.pictures import from_folder


def split_of(folders):
    """Each folder gets two pictures; a `*` in its name stands for each of two classes."""
    for folder in {x.replace("*", name) for x in folders.split() for name in ("cat", "dog")}:
        Path("set", folder).mkdir(parents=True, exist_ok=True)
        for name in "ab":
            Path("set", folder, f"{name}.png").touch()
    return from_folder(Path("set"))


def places(samples):
    """The folders of some samples, with a `*` where the name of their own class stands."""
    parents = [(Path(path).parent.relative_to("set"), label) for path, label in samples]
    return {x.as_posix().replace(("cat", "dog")[label], "*") for x, label in parents}


@pytest.mark.parametrize(
    ("training", "validation", "unused"),
    [
        ("Train/*", "Test/*", ""),
        ("TRAIN/*", "VAL/*", "TEST/*"),
        ("training/*", "testing/*", ""),
        ("TrainingSet/*", "validation_data/*", ""),
        ("trainset/*", "dev/*", ""),
        ("train2017/*", "val2017/*", ""),
        ("1-train/*", "2-eval/*", ""),
        ("seg_train/seg_train/*", "seg_test/seg_test/*", "seg_pred/seg_pred"),
        ("train/*", "val/*", "valid/*"),
        ("train/*", "test/*", "train_augmented/*"),
        ("train/*", "train/*", "extra/*"),
        ("Train/*", "Train/*", "test1"),
        ("Train/*", "Train/*", ""),
        ("*/Train", "*/Test", ""),
        ("*/train", "*/val", "*/test"),
    ],
)
def test_parts_are_not_taken_for_classes(training, validation, unused):
    split = split_of(f"{training} {validation} {unused}")
    assert split.classes == ["cat", "dog"]
    assert (places(split.training), places(split.validation)) == ({training}, {validation})
    assert bool(split.notes) == bool(unused)
    assert all("is not used" in note for note in split.notes)


@pytest.mark.parametrize(
    "folders",
    ["car train", "bus car test_tube train van", "car steam_train/old", "contest trainer valve"],
)
def test_classes_are_not_taken_for_parts(folders):
    split = split_of(folders)
    assert (split.classes, split.notes) == ([x.split("/")[0] for x in folders.split()], [])


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        ("Train Test", "no training folder with a subfolder for each class"),
        ("train_images test_images masks", "no training folder"),
        ("val/* test/*", "no training folder"),
        ("learn/* test/*", "no training folder"),
        ("train/steam train/diesel car", "may hold the classes, or be a class beside car"),
        ("Train/* training/* test/*", "several training folders"),
        ("train/* val1/* val2/*", "several validation folders"),
        ("Train/* Test/bird", "has the class bird"),
    ],
)
def test_a_doubtful_layout_is_refused(folders, cause):
    with pytest.raises(ValueError, match=cause):
        split_of(folders)


def test_folders_with_the_same_subfolders_get_a_note():
    (note,) = split_of("fold1/* fold2/*").notes
    assert "the classes are fold1, fold2. If cat, dog are meant" in note


def test_a_validation_folder_may_lack_classes():
    split = split_of("train/* val/dog")
    assert len(split.training) == 4 and [label for _, label in split.validation] == [1, 1]
