"""Which files are pictures, and which of those can be read here."""

from __future__ import annotations

import functools
import importlib
import os

from PIL import Image

_HEIF = (".heic", ".heif", ".hif")
_READ_BY_PLUGINS = (*_HEIF, ".avif", ".jxl")
_RAW = (".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".rw2", ".srw")
_FOREIGN = (*_RAW, ".dcm", ".eps", ".exr", ".hdr", ".svg", ".xcf")
"""Pillow cannot read these, or would take a camera's preview for the picture."""

_NOT_DECODED = ("BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF")
"""Pillow knows these formats, but has no decoder of its own for them."""

_SIGNED = ("AVIF", "BMP", "GIF", "HEIF", "JPEG", "JPEG2000", "PNG", "TIFF", "WEBP")
"""The formats whose first bytes other files do not have by chance."""


@functools.cache
def load_plugins() -> None:
    """Give Pillow all of its own decoders, and pillow-heif's if that is installed."""
    Image.init()
    try:
        plugin = importlib.import_module("pillow_heif")
    except ImportError:
        return
    plugin.register_heif_opener()


@functools.cache
def _readable_extensions() -> frozenset[str]:
    load_plugins()
    decoded = set(Image.OPEN) - set(_NOT_DECODED)
    extensions = {name for name, kind in Image.registered_extensions().items() if kind in decoded}
    return frozenset(extensions | {".jif", ".jfi", ".mpo", ".pjp", ".pjpeg"})


def extension(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def is_named_as_picture(path: str) -> bool:
    suffix = extension(path)
    return suffix in _readable_extensions() or suffix in _READ_BY_PLUGINS or suffix in _FOREIGN


def is_readable(path: str) -> bool:
    """Whether there is a decoder for a file, by its extension or else by its first bytes."""
    if is_named_as_picture(path):
        return extension(path) in _readable_extensions()
    if not os.path.isfile(path):
        return False
    try:
        with Image.open(path, formats=[kind for kind in _SIGNED if kind in Image.OPEN]):
            return True
    except Exception as error:  # Pillow's decoders fail with many types.
        return isinstance(error, Image.DecompressionBombError)


def advice(path: str) -> str | None:
    """What to do about a picture that has no decoder; nothing for other files."""
    if not is_named_as_picture(path) or is_readable(path):
        return None
    if extension(path) in _HEIF:
        return "to read HEIC, run `pip install pillow-heif`"
    if extension(path) == ".avif":
        return "to read AVIF, run `pip install --upgrade pillow`"
    return f"convert {extension(path)} pictures to PNG or JPEG"
