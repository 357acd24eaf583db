"""Write pictures as OFRecord files, and train on them with a graph that reads its own data.

python -m rillflow.distributed.launch --nproc_per_node 2 examples/ofrecord.py
"""

import io
import tempfile

import numpy as np
from PIL import Image

import rillflow as flow
from rillflow import nn

PARTS, BATCH = 4, 8
ranks, is_first = flow.placement.all("cpu"), flow.env.get_rank() == 0
rows = {"placement": ranks, "sbp": flow.sbp.split(0)}


def write(folder):
    """Noisy pictures of many sizes. The label says which channel is the brightest."""
    random = np.random.default_rng(0)
    for part in range(PARTS):
        with flow.ofrecord.Writer(f"{folder}/part-{part}") as writer:
            for label in [0, 1, 2] * 4:
                pixels = random.integers(0, 128, (*random.integers(16, 40, 2), 3), np.uint8)
                pixels[..., label] += 100
                Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
                writer.write({"encoded": file.getvalue(), "label": label})


class Batches(nn.Module):
    def __init__(self, folder):
        super().__init__()
        self.reader = nn.OFRecordReader(folder, BATCH, PARTS, random_shuffle=True, **rows)
        self.label = nn.OFRecordRawDecoder("label", shape=(), dtype=flow.int64)
        self.decode = nn.OFRecordImageDecoderRandomCrop("encoded", color_space="RGB")
        self.resize = nn.image.Resize((4, 4))
        self.coin = nn.CoinFlip(BATCH, **rows)
        self.normalize = nn.CropMirrorNormalize("RGB", mean=[100], std=[50])

    def forward(self):
        records = self.reader()
        images, _, _ = self.resize(self.decode(records))
        return self.normalize(images, self.coin()), self.label(records)


class Train(nn.Graph):
    def __init__(self, batches, model):
        super().__init__()
        self.batches, self.model = batches, model
        self.add_optimizer(flow.optim.SGD(model.parameters(), lr=0.1))

    def build(self):
        images, labels = self.batches()
        loss = nn.functional.cross_entropy(self.model(images.flatten(1)), labels)
        loss.backward()
        return loss


flow.manual_seed(0)
with tempfile.TemporaryDirectory() as folder:  # Each rank writes its own copy of the dataset.
    write(folder)
    step = Train(Batches(folder), nn.Linear(3 * 4 * 4, 3).to_global(ranks, flow.sbp.broadcast))
    losses = [step().item() for _ in range(20)]
assert losses[-1] < losses[0] / 10
if is_first:
    print(f"the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}")
