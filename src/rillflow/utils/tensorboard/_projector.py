"""The files of TensorBoard's embedding projector."""

from __future__ import annotations

import math
import posixpath
import re
from collections.abc import Sequence
from typing import Any

from rillflow import _lazy
from rillflow.utils.tensorboard import _pictures
from rillflow.utils.tensorboard._library import as_array, module

_CONFIG = "projector_config.pbtxt"


def _table(rows: Any) -> bytes:
    """A tab or a line break in a cell would shift all that follows, so it becomes a space."""
    lines = ("\t".join(re.sub(r"[\t\r\n]", " ", str(cell)) for cell in row) for row in rows)
    return "".join(f"{line}\n" for line in lines).encode()


def _folder_name(tag: str) -> str:
    return re.sub(r"[%/\\]|^\.", lambda found: f"%{ord(found[0]):02x}", tag)


def write(
    log_dir: str,
    mat: Any,
    metadata: Sequence[Any] | None,
    label_img: Any,
    step: int,
    tag: str,
    header: Sequence[str] | None,
) -> None:
    """Write one set of points, and list it in place of any earlier one of its tag and step."""
    if (points := as_array("mat", mat)).ndim != 2:
        raise ValueError(f"add_embedding: mat must have a row for each point, got {points.shape}")
    for name, labels in ("metadata", metadata), ("label_img", label_img):
        if labels is not None and len(labels) != len(points):
            raise ValueError(
                f"add_embedding: {name} must have {len(points)} labels, got {len(labels)}"
            )
    folder = f"{step:05}/{_folder_name(tag)}"
    entry: dict[str, Any] = {"tensor_name": f"{tag}:{step:05}"}
    entry["tensor_path"] = f"{folder}/tensors.tsv"
    files = {entry["tensor_path"]: _table(points.tolist())}
    if metadata is not None:
        rows = [[x] for x in metadata] if header is None else [header, *metadata]
        if any(len(row) != len(rows[0]) for row in rows):
            raise ValueError(f"add_embedding: each row of metadata must fit the header, {header}")
        entry["metadata_path"] = f"{folder}/metadata.tsv"
        files[entry["metadata_path"]] = _table(rows)
    if label_img is not None:
        batch = _pictures.as_batch("label_img", label_img, "NCHW")
        side, size = math.ceil(math.sqrt(len(batch))), [batch.shape[2], batch.shape[1]]
        sprite = _pictures.as_picture(_pictures.grid(batch, side, side))
        entry["sprite"] = {"image_path": f"{folder}/sprite.png", "single_image_dim": size}
        files[f"{folder}/sprite.png"] = _pictures.encode(sprite, "png")

    disk, text = module("compat").tf.io.gfile, _lazy.module("google.protobuf.text_format")
    config = module("plugins.projector.projector_config_pb2").ProjectorConfig()
    if disk.exists(path := posixpath.join(log_dir, _CONFIG)):
        with disk.GFile(path, "rb") as file:
            text.Parse(file.read(), config)
    for earlier in [x for x in config.embeddings if x.tensor_name == entry["tensor_name"]]:
        config.embeddings.remove(earlier)
    config.embeddings.add(**entry)
    disk.makedirs(posixpath.join(log_dir, folder))
    for name, content in (files | {_CONFIG: text.MessageToString(config).encode()}).items():
        with disk.GFile(posixpath.join(log_dir, name), "wb") as file:
            file.write(content)
