"""The labelled pictures that a run trains and validates on."""

from __future__ import annotations

import collections
import hashlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image

from rillflow._cli import digits, layouts
from rillflow.utils.data import Dataset
from rillflow.vision.datasets import _formats
from rillflow.vision.datasets._levels import Range, likely_range
from rillflow.vision.datasets._reading import read_picture
from rillflow.vision.datasets.folder import _entries, _files, _is_folder

Sample = tuple[Any, int]
"""A picture or its path, and its class."""

_HELD_OUT_SHARE = 0.2
_SYSTEM_FILES = ("thumbs.db", "desktop.ini")


def read(path: str | Path, levels: Mapping[str, Range] | None = None) -> Image.Image:
    """`levels` has black and white for some dtypes. Other deep pictures are judged on their own."""

    def span(dtype: str, low: float, high: float) -> Range:
        return (levels or {}).get(dtype) or likely_range(dtype, low, high)

    return read_picture(path, upright=True, levels=span)


@dataclass
class Pictures(Dataset[Sample]):
    samples: Sequence[Sample]
    transform: Callable[[Image.Image], Any]
    levels: Mapping[str, Range]

    def __getitem__(self, index: int) -> Sample:
        source, label = self.samples[index]
        picture = read(source, self.levels) if isinstance(source, str) else source
        return self.transform(picture), label

    def __len__(self) -> int:
        return len(self.samples)


@dataclass(frozen=True)
class Split:
    classes: list[str]
    training: list[Sample]
    validation: list[Sample]
    notes: list[str] = field(default_factory=list)
    """What the folder holds that is left out."""

    def paths(self) -> list[str]:
        return [x for x, _ in self.training + self.validation if isinstance(x, str)]


def _held_out(classes: list[str], samples: Sequence[Sample], names: Sequence[str]) -> Split:
    """Hold out a fifth of each class. Hashes of the names choose it, so that all runs agree."""
    hashes = [hashlib.sha256(name.encode(errors="replace")).digest() for name in names]
    by_class = collections.defaultdict(list)
    for position in sorted(range(len(samples)), key=hashes.__getitem__):
        by_class[samples[position][1]].append(samples[position])
    split = Split(classes, [], [])
    for members in by_class.values():
        count = min(max(1, round(len(members) * _HELD_OUT_SHARE)), len(members) - 1)
        split.validation.extend(members[:count])
        split.training.extend(members[count:])
    return split


def from_digits() -> Split:
    samples = digits.samples()
    return _held_out(digits.CLASSES, samples, [str(i) for i in range(len(samples))])


def _some(paths: Sequence[str]) -> str:
    return paths[0] + f" and {len(paths) - 1} more" * (len(paths) > 1)


def find(folder: Path, *avoided: Path) -> tuple[list[str], list[str]]:
    """The pictures at any depth of a folder that can be read here, and its other files."""
    readable: list[str] = []
    others: list[str] = []
    for path in _files(folder, *avoided):
        if os.path.basename(path).lower() not in _SYSTEM_FILES:
            (readable if _formats.is_readable(path) else others).append(path)
    return readable, others


def passed_over(paths: Iterable[str]) -> list[str]:
    """A note for each kind of file that is not read."""
    kinds = collections.defaultdict(list)
    for path in paths:
        kinds[_formats.advice(path)].append(path)
    notes = []
    for advice, members in kinds.items():
        extensions = sorted({_formats.extension(path) or "no extension" for path in members})
        reason = advice or f"not pictures ({', '.join(extensions)})"
        notes.append(f"passed over {_some(members)}: {reason}")
    return notes


def _outside_classes(containers: Iterable[Path]) -> list[str]:
    files = [x.path for folder in containers for x in _entries(folder) if not _is_folder(x)]
    loose = sorted(filter(_formats.is_named_as_picture, files))
    return [f"passed over {_some(loose)}: not in the folder of a class"] if loose else []


def from_folder(folder: Path) -> Split:
    """The pictures of a folder in any of the `layouts`."""
    folder = folder.expanduser()
    layout = layouts.find(folder)
    classes, training, validation, others = list(layout.training), [], [], []
    for number, (name, place) in enumerate(layout.training.items()):
        paths, rest = find(place, *layout.containers)
        if not paths:
            raise FileNotFoundError(
                "; ".join([f"the class folder {place} has no pictures", *passed_over(rest)])
            )
        training += [(path, number) for path in paths]
        others += rest
        if name in layout.validation:
            paths, rest = find(layout.validation[name], *layout.containers)
            validation += [(path, number) for path in paths]
            others += rest
    if len(classes) < 2:
        raise ValueError(f"{place.parent} needs two or more class folders, but has {classes[0]}")
    if layout.validation and not validation:
        raise ValueError(f"{min(layout.validation.values()).parent} has no pictures to validate on")
    if validation:
        split = Split(classes, training, validation)
    else:
        split = _held_out(classes, training, [Path(path).name for path, _ in training])
    if not split.validation:
        raise ValueError(f"{folder} has too few pictures to hold any out; some class needs two")
    split.notes.extend(layout.notes + _outside_classes(layout.containers) + passed_over(others))
    return split
