"""DLRM (Naumov et al., 2019) under SGD, on ids that follow Zipf's law.

The dense part is plain PyTorch on every side. The lookups are PyTorch's sparse ones, or else
`one_embedding`, which needs rillflow as `torch`.
"""

import functools
import itertools
import tempfile

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from transform_steps import filled

# The counts of distinct ids in the columns of Criteo's Kaggle data, cut off at a million.
SIZES = np.minimum(10**6, [
    1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194, 27, 14992,
    5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572,
])  # fmt: skip
STARTS = np.cumsum(SIZES) - SIZES
FIRST_VALUES = np.linspace(-0.1, 0.1, len(SIZES)).tolist()  # Constants, which every side can make.
DENSE_FEATURES, SKEW, BATCHES, CHECKED_STEPS = 13, 1.05, 160, 5
SHAPES = {  # The authors' layers for two data sets: the bottom ones, and the top ones.
    "kaggle": ([512, 256, 64, 16], [512, 256, 1]),
    "terabyte": ([512, 256, 64], [512, 512, 256, 1]),
}


class Bags(nn.ModuleList):
    """A table for each column, as in the authors' program."""

    def __init__(self, width):
        weights = [torch.full((n, width), x) for n, x in zip(SIZES, FIRST_VALUES, strict=True)]
        make = functools.partial(nn.EmbeddingBag.from_pretrained, freeze=False, sparse=True)
        super().__init__(make(x, mode="sum") for x in weights)
        self.starts = torch.tensor(STARTS)

    def forward(self, ids):
        columns = (ids - self.starts).T.contiguous()[..., None]
        return torch.stack([bag(x) for bag, x in zip(self, columns, strict=True)], 1)


def one_table(width):
    weight = torch.tensor(np.repeat(np.float32(FIRST_VALUES), SIZES))[:, None].repeat(1, width)
    return nn.Embedding.from_pretrained(weight, freeze=False, sparse=True)


def one_embedding(width):
    api, folder = torch.one_embedding, tempfile.TemporaryDirectory()
    tables = [api.make_table_options(api.make_constant_initializer(x)) for x in FIRST_VALUES]
    store = api.make_device_mem_store_options(folder.name, SIZES.sum())
    layer = api.MultiTableEmbedding("criteo", width, torch.float32, torch.int64, tables, store)
    layer.folder = folder
    return layer


def perceptron(rng, *widths):
    pairs = itertools.pairwise(widths)
    return filled(nn.Sequential(*(x for n in pairs for x in (nn.Linear(*n), nn.ReLU()))), rng)


class DLRM(nn.Module):
    def __init__(self, rng, bottom, top, lookup):
        super().__init__()
        count = 1 + len(SIZES)
        self.pairs = torch.tensor([i * count + j for i in range(count) for j in range(i)])
        self.lookup, self.bottom = lookup(bottom[-1]), perceptron(rng, DENSE_FEATURES, *bottom)
        self.top = perceptron(rng, bottom[-1] + len(self.pairs), *top)[:-1]
        for name, parameter in self.named_parameters():
            if "bias" in name:
                parameter.data.zero_()

    def forward(self, dense, ids, labels):
        x = self.bottom(dense)
        features = torch.cat([x[:, None], self.lookup(ids)], 1)
        products = torch.bmm(features, features.mT).flatten(1).index_select(1, self.pairs)
        return F.binary_cross_entropy_with_logits(self.top(torch.cat([x, products], 1)), labels)


def batches(rng, size):
    """Each column's popular ids lie anywhere in its table."""
    columns = []
    for start, count in zip(STARTS, SIZES, strict=True):
        shares = np.arange(1, count + 1) ** -SKEW
        columns.append(
            rng.choice(start + rng.permutation(count), (BATCHES, size), p=shares / shares.sum())
        )
    dense = rng.random((BATCHES, size, DENSE_FEATURES), np.float32)
    labels = np.float32(rng.random((BATCHES, size, 1)) < 0.25)
    return [
        list(map(torch.tensor, x)) for x in zip(dense, np.stack(columns, -1), labels, strict=True)
    ]


def eager(model, optimizer):
    def step(*batch):
        optimizer.zero_grad()
        loss = model(*batch)
        loss.backward()
        optimizer.step()
        return loss

    return step


def graph(model, optimizer):
    class Train(nn.Graph):
        def __init__(self):
            super().__init__()
            self.model = model
            self.add_optimizer(optimizer)

        def build(self, *batch):
            loss = self.model(*batch)
            loss.backward()
            return loss

    return Train()


def training(shape, lookup, mode, size):
    """A step, each time on another batch; and a function that gives what the first ones learn."""
    rng = np.random.default_rng(0)
    model, data = DLRM(rng, *SHAPES[shape], lookup), batches(rng, size)
    step, turns = mode(model, torch.optim.SGD(model.parameters(), 0.1)), itertools.cycle(data)

    def run():
        return step(*next(turns)).item()

    def result():
        losses, ids = [run() for _ in range(CHECKED_STEPS)], data[0][1][:16]
        with torch.no_grad():
            moves = model.lookup(ids).numpy() - np.float32(FIRST_VALUES)[:, None]
        return [*losses, *(1000 * moves).ravel().tolist()]  # So that they count beside the losses.

    return run, result


SIDES = {
    "bags": (Bags, eager),
    "table": (one_table, eager),
    "eager": (one_embedding, eager),
    "graph": (one_embedding, graph),
}
DLRM_STEPS = {
    f"dlrm-{shape}-{side}": functools.partial(training, shape, *SIDES[side])
    for shape in SHAPES
    for side in SIDES
}
