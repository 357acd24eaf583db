"""Which subfolders of a user's folder are classes, and which are for training or validation."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path

from rillflow.vision.datasets._formats import is_named_as_picture
from rillflow.vision.datasets.folder import _entries, _files, _is_folder, find_classes

_TRAINING, _VALIDATION, _TEST = "training", "validation", "test"
_ROLES = {
    _TRAINING: "train|training|trn|trainval",
    _VALIDATION: "val|valid|validation|validate|validating|dev|eval|evaluation|holdout",
    _TEST: "test|tests|testing|tst",
}
_FILLER = "data|dataset|set|sets|split|dir|folder|files|image|images|img|imgs|pictures|photos"
_PREFERRED = ("train", "val", "valid", "validation", "test")
"""Among folders with one role, the first of these is taken."""


@dataclass
class Layout:
    """The folder of each class, by its name."""

    training: dict[str, Path]
    validation: dict[str, Path] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    containers: list[Path] = field(default_factory=list)
    """The folders above the classes, whose own files belong to none."""


def _words(folder: Path) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", folder.name)]


def _role(folder: Path) -> str | None:
    """What a name such as `Train`, `seg_test` or `valset2017` says that a folder is for."""
    for word in reversed(_words(folder)):
        for role, spellings in _ROLES.items():
            if re.fullmatch(f"({spellings})({_FILLER})?", word):
                return role
    return None


def _says_only_its_role(folder: Path) -> bool:
    """Whether a name is only a role, as `training_set` is. `steam_train` may be a class."""
    return sum(not re.fullmatch(_FILLER, word) for word in _words(folder)) == 1


def _subfolders(folder: Path) -> dict[str, Path]:
    names = sorted(entry.name for entry in _entries(folder) if _is_folder(entry))
    return {name: folder / name for name in names}


def _unwrapped(split: Path) -> Path:
    """Descend into a nested folder such as `seg_train/seg_train`, as unpacking often leaves."""
    inner = list(_subfolders(split).values())
    return inner[0] if len(inner) == 1 and inner[0].name.lower() == split.name.lower() else split


def _classes(split: Path) -> dict[str, Path]:
    return _subfolders(_unwrapped(split))


def _listed(folders: list[Path]) -> str:
    return ", ".join(folder.name for folder in folders[:5]) + ", ..." * (len(folders) > 5)


def _only(folders: list[Path], role: str) -> Path | None:
    """The folder that has a role, if any has."""
    found = [folder for folder in folders if _role(folder) == role]
    preferred = [folder for name in _PREFERRED for folder in found if folder.name == name]
    if len(found) > 1 and not preferred:
        raise ValueError(
            f"{found[0].parent} has several {role} folders, {_listed(found)}; move all but one away"
        )
    return next(iter(preferred or found), None)


def _is_split(root: Path, folders: list[Path]) -> bool:
    """Whether some folders are parts of one set of pictures. It refuses those that may be."""
    named = [folder for folder in folders if _role(folder)]
    nested = [folder for folder in named if _role(folder) == _TRAINING and _classes(folder)]
    held = [folder for folder in named if _role(folder) != _TRAINING]
    mostly_parts = bool(held) and len(named) > 1 and 2 * len(named) >= len(folders)
    for folder in nested:
        classes, plain = _classes(folder).keys(), _says_only_its_role(folder)
        peers = [other for other in (folders if plain else held) if other != folder]
        if len(folders) == 1 or mostly_parts or any(classes & _classes(x).keys() for x in peers):
            return True
    if plain_ones := list(filter(_says_only_its_role, nested)):
        others = [folder for folder in folders if folder != plain_ones[0]]
        if not any(map(_has_pictures, others)):
            return True
        raise ValueError(
            f"{plain_ones[0]} may hold the classes, or be a class beside {_listed(others)}; give it"
            " as the FOLDER if it holds them, and rename it if it is one"
        )
    mirrored = any(
        _classes(part).keys() & _classes(other).keys()
        for part in filter(_says_only_its_role, held)
        for other in folders
        if other != part
    )
    unmistakable = len(named) == len(folders) or all(map(_says_only_its_role, named))
    if mirrored or (mostly_parts and unmistakable):
        raise ValueError(
            f"{root} seems to be split, as it has {_listed(named)}, but it has no training folder"
            " with a subfolder for each class; if those are classes, rename them"
        )
    return False


def _has_pictures(folder: Path) -> bool:
    return any(map(is_named_as_picture, _files(folder)))


def _splits_above_classes(root: Path, folders: list[Path]) -> Layout:
    labelled = [folder for folder in folders if _classes(folder)]
    training = _only(labelled, _TRAINING)
    assert training is not None
    validation = _only(labelled, _VALIDATION) or _only(labelled, _TEST)
    used = [folder for folder in (training, validation) if folder]
    layout = Layout(_classes(training), _classes(validation) if validation else {})
    layout.containers = list(dict.fromkeys([root, *used, *map(_unwrapped, used)]))
    for folder in folders:
        if folder not in used:
            reason = "" if folder in labelled else ": it has no subfolders for classes"
            layout.notes.append(f"{folder} is not used{reason}")
    if unknown := layout.validation.keys() - layout.training.keys():
        raise ValueError(f"{validation} has the class {min(unknown)}, which {training} lacks")
    return layout


def _classes_above_splits(root: Path, parts: dict[Path, list[Path]]) -> Layout:
    layout = Layout({}, containers=[root, *parts])
    for folder, inner in parts.items():
        training, validation = (
            _only(inner, _TRAINING),
            _only(inner, _VALIDATION) or _only(inner, _TEST),
        )
        assert training is not None
        layout.training[folder.name] = training
        if validation:
            layout.validation[folder.name] = validation
        layout.notes += [f"{x} is not used" for x in inner if x not in (training, validation)]
    return layout


def _has_splits(inner: list[Path]) -> bool:
    roles = {_role(folder) for folder in inner if _says_only_its_role(folder)}
    return _TRAINING in roles and bool(roles & {_VALIDATION, _TEST})


def find(root: Path) -> Layout:
    folders = [root / name for name in find_classes(root)[0]]
    if _is_split(root, folders):
        return _splits_above_classes(root, folders)
    parts = {folder: list(_subfolders(folder).values()) for folder in folders}
    if all(map(_has_splits, parts.values())):
        return _classes_above_splits(root, parts)
    layout = Layout({folder.name: folder for folder in folders}, containers=[root])
    first = parts[folders[0]]
    alike = len({tuple(x.name for x in inner) for inner in parts.values()}) == 1
    if alike and len(first) > 1 and len(folders) > 1:
        layout.notes.append(
            f"the classes are {_listed(folders)}. If {_listed(first)} are meant, put them in"
            f" {root / 'train'} and {root / 'val'}"
        )
    return layout
