"""Datasets that have a folder for each class."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from PIL import Image

from rillflow._core import dialect
from rillflow.vision.datasets import _formats
from rillflow.vision.datasets._levels import Range, likely_range
from rillflow.vision.datasets._reading import common_extremes, read_picture
from rillflow.vision.datasets.vision import PathLike, Step, VisionDataset

__all__ = ["IMG_EXTENSIONS", "DatasetFolder", "ImageFolder", "default_loader"]

IMG_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp", ".gif")

_TORCHVISION_EXTENSIONS = IMG_EXTENSIONS[:-1]

_METADATA = ("._", "__MACOSX", "@eaDir")  # What macOS and Synology drives add.
_CLUTTER = (".", *_METADATA)


def default_loader(path: PathLike) -> Image.Image:
    """A picture in RGB, as it is stored. More than 8 bits are scaled to the range that they use.

    One that is broken, or has more than 2**27 pixels, raises an `OSError` that names it.
    """
    return read_picture(path, upright=False)


pil_loader = default_loader


def has_file_allowed_extension(filename: str, extensions: str | Sequence[str]) -> bool:
    """Whether a name ends in one of some lower-case extensions, in any case."""
    return filename.lower().endswith(extensions if isinstance(extensions, str) else (*extensions,))


def is_image_file(filename: str) -> bool:
    """Whether a name has one of the `IMG_EXTENSIONS`."""
    return has_file_allowed_extension(filename, IMG_EXTENSIONS)


def _entries(folder: PathLike, clutter: tuple[str, ...] = _CLUTTER) -> list[os.DirEntry[str]]:
    return [entry for entry in os.scandir(folder) if not entry.name.startswith(clutter)]


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # A link may be circular.


def _walk(
    folder: str, ancestors: frozenset[str], clutter: tuple[str, ...]
) -> Iterator[tuple[str, str]]:
    if (real := os.path.realpath(folder)) not in ancestors:
        for entry in _entries(folder, clutter):
            if _is_folder(entry):
                yield from _walk(entry.path, ancestors | {real}, clutter)
            else:
                yield folder, entry.path


def _files(folder: PathLike, *avoided: PathLike, clutter: tuple[str, ...] = _CLUTTER) -> list[str]:
    """The files below a folder, in a fixed order, following links but not in circles."""
    found = _walk(os.fspath(folder), frozenset(map(os.path.realpath, avoided)), clutter)
    return [path for _, path in sorted(found)]


def find_classes(directory: PathLike) -> tuple[list[str], dict[str, int]]:
    """The names of a folder's subfolders in order, and the number of each."""
    if not os.path.exists(directory):
        raise FileNotFoundError(f"the folder {directory} does not exist")
    if not os.path.isdir(directory):
        raise NotADirectoryError(f"{directory} is not a folder")
    if not (names := sorted(entry.name for entry in _entries(directory) if _is_folder(entry))):
        raise FileNotFoundError(
            f"the folder {directory} has no subfolders; it needs one for each class"
        )
    return names, {name: number for number, name in enumerate(names)}


def make_dataset(
    directory: PathLike,
    class_to_idx: dict[str, int] | None = None,
    extensions: str | Sequence[str] | None = None,
    is_valid_file: Callable[[str], bool] | None = None,
    allow_empty: bool = False,
) -> list[tuple[str, int]]:
    """(path, class number) for each file that has one of the `extensions`, or `is_valid_file`."""
    if (extensions is None) == (is_valid_file is None):
        raise ValueError("make_dataset: give either extensions or is_valid_file")
    wanted = is_valid_file or (lambda path: has_file_allowed_extension(path, extensions or ()))
    root, samples, left_out = os.path.expanduser(directory), [], list[str]()
    clutter = _METADATA if dialect.current().lists_as_torchvision else _CLUTTER
    of_pictures = extensions in (IMG_EXTENSIONS, _TORCHVISION_EXTENSIONS)
    for name, number in sorted((class_to_idx or find_classes(root)[1]).items()):
        folder = os.path.join(root, name)
        files = _files(folder, root, clutter=clutter) if os.path.isdir(folder) else []
        paths = list(filter(wanted, files))
        if of_pictures and len(paths) < len(files):
            left_out += (x for x in files if not wanted(x) and _formats.is_named_as_picture(x))
        if not paths and not allow_empty:
            kind = "pictures" if of_pictures or extensions is None else "files"
            sought = "that are valid" if extensions is None else f"that end in {extensions}"
            raise FileNotFoundError(f"the class folder {folder} has no {kind} {sought}")
        samples += [(path, number) for path in paths]
    if left_out:
        kinds = ", ".join(sorted(set(map(_formats.extension, left_out))))
        warnings.warn(
            f"ImageFolder: pictures that end in {kinds} are left out, {len(left_out)} in all, such"
            f" as {left_out[0]}; is_valid_file can admit them",
            stacklevel=4,
        )
    return samples


class DatasetFolder(VisionDataset):
    """(what `loader` makes of a file, class number) pairs, from a subfolder for each class.

    Classes are numbered in the order of their names. Names that start with a dot are passed over.
    A subclass may choose otherwise, in `find_classes` and `make_dataset`.
    """

    make_dataset = staticmethod(make_dataset)

    def __init__(
        self,
        root: PathLike,
        loader: Callable[[str], Any],
        extensions: Sequence[str] | None = None,
        transform: Step = None,
        target_transform: Step = None,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
    ) -> None:
        super().__init__(root, None, transform, target_transform)
        self.loader, self.extensions = loader, extensions
        self.classes, self.class_to_idx = self.find_classes(self.root)
        self.samples = self.make_dataset(
            self.root, self.class_to_idx, extensions, is_valid_file, allow_empty=allow_empty
        )
        self.targets = [number for _, number in self.samples]

    def find_classes(self, directory: PathLike) -> tuple[list[str], dict[str, int]]:
        """The classes' names, and the number of each."""
        return find_classes(directory)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        path, number = self.samples[index]
        return self._transform_each(self.loader(path), number)

    def __len__(self) -> int:
        return len(self.samples)


class ImageFolder(DatasetFolder):
    """A `DatasetFolder` of pictures, which come in RGB."""

    def __init__(
        self,
        root: PathLike,
        transform: Step = None,
        target_transform: Step = None,
        loader: Callable[[str], Any] = default_loader,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
    ) -> None:
        usual = (
            _TORCHVISION_EXTENSIONS if dialect.current().lists_as_torchvision else IMG_EXTENSIONS
        )
        extensions = usual if is_valid_file is None else None
        super().__init__(
            root, loader, extensions, transform, target_transform, is_valid_file, allow_empty
        )
        self.imgs = self.samples

    @functools.cached_property
    def _common_extremes(self) -> dict[str, Range]:
        return common_extremes([sample[0] for sample in self.samples])

    def _levels(self, dtype: str, low: float, high: float) -> Range:
        """A dark picture of more than 8 bits takes the scale of the others, and so stays dark."""
        least, greatest = self._common_extremes.get(dtype, (low, high))
        return likely_range(dtype, min(low, least), max(high, greatest))

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        if self.loader is not default_loader:
            return super().__getitem__(index)
        path, number = self.samples[index]
        return self._transform_each(read_picture(path, upright=False, levels=self._levels), number)
