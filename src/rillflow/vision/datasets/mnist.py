"""MNIST's handwritten digits (LeCun et al., 1998), and Fashion-MNIST (Xiao et al., 2017)."""

from __future__ import annotations

import gzip
import math
import os
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rillflow._core.tensor import Tensor
from rillflow._ops.creation.data import from_numpy
from rillflow.vision.datasets._published import Published, fetch

__all__ = ["MNIST", "FashionMNIST"]

_DIGITS = "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"
_BYTES = 0x800  # An IDX file of bytes starts with this plus its rank.


def _read_idx(path: Path, rank: int) -> Tensor:
    """An IDX file of bytes, which may still be in its gzip file."""
    packed, header = path.with_name(f"{path.name}.gz"), struct.Struct(f">{rank + 1}I")
    path = packed if packed.exists() and not path.exists() else path
    content = path.read_bytes()
    try:
        content = gzip.decompress(content) if path is packed else content
        kind, *shape = header.unpack_from(content)
    except (EOFError, OSError, struct.error, zlib.error) as error:
        raise RuntimeError(f"{path} is damaged: {error}") from None
    if kind != _BYTES + rank or math.prod(shape) != len(content) - header.size:
        raise RuntimeError(f"{path} is damaged: its header does not describe its contents")
    return from_numpy(np.frombuffer(content, np.uint8, offset=header.size).reshape(shape).copy())


class MNIST(Published):
    """70,000 grey digits of 28×28, from `root`/MNIST/raw. `data` and `targets` are tensors."""

    mirrors: Sequence[str] = ("https://ossci-datasets.s3.amazonaws.com/mnist/",)
    resources: Sequence[tuple[str, str]] = (
        ("train-images-idx3-ubyte.gz", "f68b3c2dcbeaaa9fbdd348bbdeb94873"),
        ("train-labels-idx1-ubyte.gz", "d53e105ee54ea40749a09fcbcd1e9432"),
        ("t10k-images-idx3-ubyte.gz", "9fb629c4189551a2d022fa330f9573f3"),
        ("t10k-labels-idx1-ubyte.gz", "ec29112dd5afa0611ce80d1b7f02629c"),
    )
    classes: Sequence[str] = [f"{number} - {word}" for number, word in enumerate(_DIGITS)]

    @property
    def raw_folder(self) -> str:
        """Where the files are kept."""
        return os.path.join(self.root, type(self).__name__, "raw")

    def download(self) -> None:
        for name, md5 in self.resources:
            if not (path := Path(self.raw_folder, name)).with_suffix("").exists():
                fetch([mirror + name for mirror in self.mirrors], path, md5)

    def _read(self) -> None:
        part = "train" if self.train else "t10k"
        self.data = _read_idx(Path(self.raw_folder, f"{part}-images-idx3-ubyte"), 3)
        self.targets = _read_idx(Path(self.raw_folder, f"{part}-labels-idx1-ubyte"), 1).long()
        if len(self.data) != len(self.targets):
            raise RuntimeError(
                f"{self.raw_folder} has {len(self.data)} pictures, but {len(self.targets)} labels"
            )


class FashionMNIST(MNIST):
    """Ten kinds of clothes, in the form of `MNIST`."""

    mirrors = ("http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",)
    resources = (
        ("train-images-idx3-ubyte.gz", "8d4fb7e6c68d591d4c3dfef9ec88bf0d"),
        ("train-labels-idx1-ubyte.gz", "25c81989df183df01b3e8a0aad5dffbe"),
        ("t10k-images-idx3-ubyte.gz", "bef4ecab320f06d8554ea6380940ec79"),
        ("t10k-labels-idx1-ubyte.gz", "bb300cfdad3c16e7a12a480ee83cd310"),
    )
    classes = (
        "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag",
        "Ankle boot",
    )  # fmt: skip
