"""Small tables, and a model of what they should hold."""

import numpy as np

import rillflow as flow
from rillflow import nn, one_embedding
from rillflow.one_embedding._cache import LINE_OVERHEAD

WIDTH = 5
COLUMNS = 3


def embedding(folder, lines=None, storage_dim=18, width=WIDTH, key_type=flow.int64, **options):
    """A table in memory, or one with a cache of some lines."""
    if lines is None:
        store = one_embedding.make_device_mem_store_options(folder, 10, storage_dim=storage_dim)
    else:
        budget = lines * (4 * storage_dim + LINE_OVERHEAD) / 2**20
        store = one_embedding.make_cached_ssd_store_options(budget, folder, storage_dim=storage_dim)
    tables = options.pop("tables", None)
    return one_embedding.MultiTableMultiColumnEmbedding(
        "ads", width, flow.float32, key_type, tables, store, **options
    )


def batches(count, rows=12, keys=60, seed=0):
    """Ids from all over the range of int64, with repeats; and targets."""
    rng = np.random.default_rng(seed)
    vocabulary = np.random.default_rng(0).integers(-(2**63), 2**63, keys)
    for _ in range(count):
        ids = vocabulary[rng.integers(keys, size=(rows, COLUMNS))]
        yield flow.tensor(ids), flow.tensor(rng.standard_normal((rows, COLUMNS, WIDTH), np.float32))


def all_ids(keys=60):
    return flow.tensor(np.random.default_rng(0).integers(-(2**63), 2**63, keys))


@flow.no_grad()
def values(layer, ids=None):
    return layer(all_ids() if ids is None else ids).numpy()


def train(layer, count=3, seed=0, **sizes):
    optimizer = flow.optim.SGD(layer.parameters(), 0.5, momentum=0.5)
    for ids, targets in batches(count, seed=seed, **sizes):
        optimizer.zero_grad()
        (layer(ids) - targets).square().mean().backward()
        optimizer.step()


def stored(folders, name, storage_dim=18, key_type=flow.int64):
    """A snapshot, as a dict of rows."""
    arguments = name, key_type, flow.float32, storage_dim
    with one_embedding.make_persistent_table_reader(folders, *arguments) as reader:
        pairs = [pair for keys, rows in reader for pair in zip(keys.tolist(), rows, strict=True)]
    assert len(dict(pairs)) == len(pairs)
    return {key: row.tobytes() for key, row in pairs}


class Model(nn.Module):
    def __init__(self, lookup):
        super().__init__()
        self.lookup, self.gain = lookup, nn.Parameter(flow.linspace(0.5, 2, WIDTH))

    def forward(self, ids, targets):
        """Two lookups, which share some rows."""
        rows = self.lookup(ids) * self.gain + self.lookup(ids[:, :1]).tanh()
        return (rows - targets).square().mean()


class Dense(nn.Module):
    """The rows that a table starts with, as an ordinary parameter."""

    def __init__(self, start):
        super().__init__()
        self.weight = nn.Parameter(flow.tensor(start))

    def forward(self, ids):
        return self.weight[(ids[..., None] == all_ids()).int().argmax(-1)]


class Training(nn.Graph):
    def __init__(self, model, optimizer, schedule=None):
        super().__init__()
        self.model = model
        self.add_optimizer(optimizer, lr_sch=schedule)

    def build(self, ids, targets):
        (loss := self.model(ids, targets)).backward()
        return loss
