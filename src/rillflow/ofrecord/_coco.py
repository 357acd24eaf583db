"""`nn.COCOReader`."""

from __future__ import annotations

import collections
import functools
import json
import os
import random
from typing import Any, NamedTuple

import numpy as np

from rillflow._comm import world
from rillflow._core.annotations import DeviceLike, DType, Shape, Tensor
from rillflow._core.checks import as_int
from rillflow._core.dispatch.errors import reporting
from rillflow._core.dtype import int32, int64
from rillflow._distributed.placement import Placement, SbpLike
from rillflow.ofrecord import _host
from rillflow.ofrecord._buffer import TensorBuffer
from rillflow.ofrecord._parts import as_path
from rillflow.ofrecord._pictures import Encoded
from rillflow.ofrecord._sources import (
    Shard,
    Source,
    check_not_traced,
    next_items,
    positive_int,
    reading,
)

_LEAST_KEYPOINTS = 10


class _Object(NamedTuple):
    box: list[float]
    label: int
    polygons: list[np.ndarray]
    keypoints: int | None
    """How many are marked, if it has any."""


class _Image(NamedTuple):
    id: int
    path: str
    height: int
    width: int
    objects: list[_Object]

    def is_annotated(self) -> bool:
        counts = [x.keypoints for x in self.objects if x.keypoints is not None]
        return bool(self.objects) and (not counts or sum(counts) >= _LEAST_KEYPOINTS)


def _object(entry: dict[str, Any], image: _Image, label: int) -> _Object | None:
    """None if its box is empty. A box is its first and last pixel, inside the picture."""
    box = np.array(entry["bbox"], np.float64)
    if box.shape != (4,) or not np.isfinite(box).all():
        raise ValueError(f"bbox must be 4 finite numbers, got {entry['bbox']}")
    x, y, width, height = box.tolist()
    left, right = (min(max(v, 0), image.width - 1) for v in (x, x + max(width - 1, 0)))
    top, bottom = (min(max(v, 0), image.height - 1) for v in (y, y + max(height - 1, 0)))
    outlines = entry.get("segmentation") or []
    polygons = [] if isinstance(outlines, dict) else [np.array(p, np.float32) for p in outlines]
    if any(p.ndim != 1 or p.size % 2 for p in polygons):
        raise ValueError("segmentation must be a list of polygons, each a list of x and y in turn")
    marks = entry.get("keypoints")
    marked = None if marks is None else sum(v > 0 for v in marks[2::3])
    if right <= left or bottom <= top:
        return None
    return _Object([left, top, right, bottom], label, [p.reshape(-1, 2) for p in polygons], marked)


def _whole(name: str, value: Any) -> int:
    """JSON has one type of number, and exporters write 480.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else as_int(name, value)


def _load(path: str, folder: str) -> list[_Image]:
    """The images in the order of their ids. Labels number the categories in that order, from 1."""
    with open(path, "rb") as file:
        data = file.read()
    images: dict[int, _Image] = {}
    place = "the file"
    try:
        document = json.loads(data)
        categories = sorted({_whole("a category's id", x["id"]) for x in document["categories"]})
        labels = {category: i for i, category in enumerate(categories, 1)}
        pictures, annotations = document["images"], document.get("annotations", [])
        for i, entry in enumerate(pictures):
            place = f"images[{i}]"
            if (key := _whole("id", entry["id"])) in images:
                raise ValueError(f"id {key} is used twice")
            height, width = (positive_int(x, _whole(x, entry[x])) for x in ("height", "width"))
            images[key] = _Image(key, os.path.join(folder, entry["file_name"]), height, width, [])
        for i, entry in enumerate(annotations):
            place = f"annotations[{i}]"
            for name, known in ("image_id", images), ("category_id", labels):
                if entry[name] not in known:
                    raise ValueError(f"{name} {entry[name]!r} is not listed")
            image, label = images[entry["image_id"]], labels[entry["category_id"]]
            if not int(entry.get("iscrowd", 0)) and (found := _object(entry, image, label)):
                image.objects.append(found)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is not in COCO's format: in {place}, {reason}") from None
    return [images[key] for key in sorted(images)]


@functools.lru_cache(maxsize=8)
def _permutation(count: int, seed: str) -> list[int]:
    return random.Random(seed).sample(range(count), count)


class _Sampler:
    """One shard's batches. The shards share out one endless sequence of epochs."""

    __slots__ = ("_groups", "_images", "_is_grouped", "_is_strided", "_seed", "_shard", "_taken")

    def __init__(
        self, images: list[_Image], shard: Shard, seed: object, is_strided: bool, is_grouped: bool
    ) -> None:
        self._images, self._shard, self._seed, self._taken = images, shard, seed, 0
        self._is_strided, self._is_grouped = is_strided, is_grouped
        self._groups: dict[int, collections.deque[tuple[int, _Image]]] = {}
        """The images that wait for a batch of their own shape, with their serial numbers."""

    def _draw(self) -> None:
        count, (position, total, _) = len(self._images), self._shard
        run = 1 if self._is_strided else -(-count // total)
        turn, within = divmod(self._taken, run)
        epoch, index = divmod((turn * total + position) * run + within, count)
        if self._seed is not None:
            index = _permutation(count, f"{self._seed} {epoch}")[index]
        image = self._images[index]
        group = image.height // image.width if self._is_grouped else 0
        self._groups.setdefault(group, collections.deque()).append((self._taken, image))
        self._taken += 1

    def next_batch(self) -> list[tuple[_Image, np.ndarray]]:
        """From the group that has waited longest. After an error it stays where it is."""
        size = self._shard.batch_size
        with reading:
            if not any(self._groups.values()):
                self._draw()
            group = min(filter(None, self._groups.values()), key=lambda x: x[0][0])
            while len(group) < size:
                self._draw()
            files = [_contents(group[i][1].path) for i in range(size)]
            return [(group.popleft()[1], data) for data in files]


def _contents(path: str) -> np.ndarray:
    with open(path, "rb") as file:
        return Encoded.of(file.read(), path)


def _arrays(image: _Image, data: np.ndarray) -> dict[str, Any]:
    objects = image.objects
    polygons = [(p, j, i) for i, x in enumerate(objects) for j, p in enumerate(x.polygons)]
    indices = [(k, j, i) for points, j, i in polygons for k in range(len(points))]
    return {
        "file": data,
        "id": image.id,
        "size": (image.height, image.width),
        "boxes": np.array([x.box for x in objects], np.float32).reshape(-1, 4),
        "labels": np.array([x.label for x in objects], np.int32),
        "points": np.concatenate([np.zeros((0, 2), np.float32), *(p for p, _, _ in polygons)]),
        "indices": np.array(indices, np.int32).reshape(-1, 3),
    }


class COCOReader(Source):
    """Gives the next batch of a dataset in COCO's format at each call, also inside an `nn.Graph`.

    The results are the files' bytes, the ids, the (height, width) of each picture, and four tensor
    buffers: boxes as (left, top, right, bottom); labels, from 1; the polygons' points as (x, y);
    and each point's (point, polygon, object) numbers. Crowds and objects with empty boxes are left
    out of all four, and a run-length mask has no points.

    `group_by_aspect_ratio` gives a batch one value of `height // width`. Ranks take pictures in
    turn, or without `stride_partition` in runs. They must shuffle alike, so without a seed or a
    placement several ranks use the seed 0; otherwise no seed means to follow `manual_seed`.
    """

    @reporting(name="COCOReader")
    def __init__(
        self,
        annotation_file: str | os.PathLike[str],
        image_dir: str | os.PathLike[str],
        batch_size: int,
        shuffle: bool = True,
        random_seed: int | None = None,
        group_by_aspect_ratio: bool = True,
        remove_images_without_annotations: bool = True,
        stride_partition: bool = True,
        device: DeviceLike | None = None,
        placement: Placement | None = None,
        sbp: SbpLike | None = None,
    ) -> None:
        super().__init__(batch_size, device, placement, sbp)
        check_not_traced()
        self.annotation_file = as_path("annotation_file", annotation_file)
        self.image_dir, self.shuffle = as_path("image_dir", image_dir), shuffle
        images = _load(self.annotation_file, self.image_dir)
        if remove_images_without_annotations:
            images = list(filter(_Image.is_annotated, images))
        if not images:
            kind = "annotated images" if remove_images_without_annotations else "images"
            raise ValueError(f"{self.annotation_file} has no {kind}")
        seed: object = None if random_seed is None else as_int("random_seed", random_seed)
        if shuffle and seed is None:
            seed = 0 if placement is None and world.size() > 1 else self._drawn_seed()
        self._sampler = _Sampler(
            images,
            self._shard(),
            seed if shuffle else None,
            stride_partition,
            group_by_aspect_ratio,
        )

    def _next_batch(self) -> list[dict[str, Any]]:
        return [_arrays(*pair) for pair in self._sampler.next_batch()]

    def forward(self) -> tuple[Any, ...]:
        self._check_shard(self._sampler._shard)
        name, size = "COCOReader", (self.batch_size,)
        batch = TensorBuffer(next_items(name, self._next_batch), size, self._sharding)

        def ragged(key: str) -> TensorBuffer:
            items = _host.call(name, lambda samples: [x[key] for x in samples], batch._items)
            return TensorBuffer(items, size, self._sharding)

        def dense(key: str, shape: Shape, dtype: DType) -> Tensor:
            return batch._dense(name, lambda row, x: np.copyto(row, x[key]), shape, dtype)

        objects = map(ragged, ("boxes", "labels", "points", "indices"))
        return ragged("file"), dense("id", (), int64), dense("size", (2,), int32), *objects
