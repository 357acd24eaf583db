"""Small datasets, and a graph that only calls its layers."""

import io
import json

import numpy as np
from PIL import Image

import rillflow as flow
from rillflow import nn


def pixels(number):
    """A picture whose size and contents follow from its number."""
    shape = 9 + number % 5, 14 - number % 7, 3
    return np.random.default_rng(number).integers(0, 256, shape, np.uint8)


def encoded(array, format="PNG"):
    Image.fromarray(array).save(file := io.BytesIO(), format)
    return file.getvalue()


def write_part(path, records):
    with flow.ofrecord.Writer(path) as writer:
        for record in records:
            writer.write(record)
    return path


def write_parts(folder, parts=4, each=3):
    """Records that are numbered in order, each with its picture."""
    for part in range(parts):
        numbers = range(part * each, (part + 1) * each)
        records = ({"id": i, "encoded": encoded(pixels(i))} for i in numbers)
        write_part(folder / f"part-{part}", records)
    return folder


def ids(records):
    return nn.OfrecordRawDecoder("id", (), flow.int64)(records)


def coco(count=6):
    """Images with the ids from 0, in reverse. Each has one object."""
    numbers = range(count)[::-1]
    sizes = {i: dict(zip(("height", "width"), pixels(i).shape, strict=False)) for i in numbers}
    return {
        "images": [{"id": i, "file_name": f"{i}.png", **sizes[i]} for i in numbers],
        "annotations": [{"image_id": i, "category_id": 7, "bbox": [1, 2, 3, 4]} for i in numbers],
        "categories": [{"id": 90}, {"id": 7}],
    }


def write_coco(folder, document):
    for i in range(len(document["images"])):
        (folder / f"{i}.png").write_bytes(encoded(pixels(i)))
    (folder / "instances.json").write_text(json.dumps(document))
    return folder / "instances.json", folder


class Pipeline(nn.Module):
    """Everything that is random, with fixed seeds."""

    def __init__(self, folder, batch_size=4, **layout):
        super().__init__()
        order = {"random_shuffle": True, "shuffle_buffer_size": 3, "random_seed": 1}
        self.reader = nn.OFRecordReader(folder, batch_size, 4, **order, **layout)
        self.crop = nn.OFRecordImageDecoderRandomCrop("encoded", random_seed=2)
        self.coin = nn.CoinFlip(batch_size, 3, **layout)
        self.flip, self.resize = nn.image.flip(), nn.image.Resize(6, keep_aspect_ratio=True)
        self.finish = nn.CropMirrorNormalize(crop_h=5, crop_w=4, mean=[1, 2, 3], std=[64])

    def forward(self):
        records = self.reader()
        images, scales, sizes = self.resize(self.flip(self.crop(records), self.coin() * 2))
        return ids(records), self.finish(images, self.coin()), scales, sizes
