"""Tables that are sharded over ranks, against ordinary parameters on one."""

import numpy as np
import pytest

import rillflow as flow
from rillflow import nn, one_embedding, optim
from rillflow.one_embedding import _folder
from tests.one_embedding.tables import (
    Dense,
    Model,
    Training,
    all_ids,
    batches,
    embedding,
    stored,
    train,
    values,
)

RANK, RANKS = flow.env.get_rank(), flow.env.get_world_size()
ALL, WHOLE, ROWS = flow.placement.all("cpu"), flow.sbp.broadcast, flow.sbp.split(0)


def placed(x, sbp=ROWS):
    return x.to_global(ALL, WHOLE).to_global(sbp=sbp)


def folders(path):
    return [path / f"{rank}-{RANKS}" for rank in range(RANKS)]


@pytest.mark.parametrize("mode", ["graph", "split", "broadcast", "ddp"])
def test_training(shared_path, mode):
    layer = embedding(shared_path, lines=8)
    model, reference = Model(layer), Model(Dense(values(layer)))
    model = (
        nn.parallel.DistributedDataParallel(model) if mode == "ddp" else model.to_global(ALL, WHOLE)
    )
    optimizer, other = (
        optim.SGD([{"params": x.parameters(), "clip_grad_max_norm": 0.1}], 2.0)
        for x in (model, reference)
    )
    graph, expected = Training(model, optimizer), Training(reference, other)
    graph.config.set_gradient_accumulation_steps(2)
    for batch in batches(3):
        expected(*batch)
        if mode == "graph":
            graph(*map(placed, batch))
            continue
        optimizer.zero_grad()
        sbp = WHOLE if mode == "broadcast" else ROWS
        model(
            *(x.chunk(RANKS)[RANK] if mode == "ddp" else placed(x, sbp) for x in batch)
        ).backward()
        optimizer.clip_grad()
        optimizer.step()
    np.testing.assert_allclose(values(layer), values(reference.lookup), rtol=1e-5, atol=1e-6)


def test_new_rows_are_those_of_one_rank(shared_path):
    first = values(embedding(shared_path), placed(flow.tensor([7, -1, 2**60])))[:, 0]
    np.testing.assert_allclose(first, [0.03812362, 0.09216871, 0.02370919], rtol=1e-5)


def test_tables_padding_and_empty_shards(shared_path):
    tables = [one_embedding.make_table(one_embedding.make_constant_initializer(x)) for x in (1, 2)]
    layer = embedding(shared_path, tables=tables, padding_idx=0)
    assert values(layer, placed(flow.tensor([3, 4])))[:, 0].tolist() == [1, 2]
    rows = layer(placed(flow.tensor([5, 0, 6, 5])), placed(flow.tensor([1, 0, 1, 0]), WHOLE))
    assert rows[:, 0].tolist() == [1, 0, 2, 1]
    with pytest.raises((IndexError, RuntimeError), match="must be from 0 to 1, got 2"):
        layer(flow.arange(1), flow.tensor([2 * (RANK == 1)]))


def test_snapshots_are_sharded_as_the_writer_shards(shared_path):
    rows = np.arange(60 * 18, dtype=np.float32).reshape(60, 18)
    if RANK == 0:
        arguments = folders(shared_path), "s", flow.int64, flow.float32, 18
        with one_embedding.make_persistent_table_writer(*arguments) as writer:
            writer.write(all_ids().numpy(), rows)
    flow.comm.barrier()
    layer = embedding(shared_path, lines=8)
    layer.load_snapshot("s")
    np.testing.assert_array_equal(values(layer), rows[:, :5])
    name = layer.state_dict()["OneEmbeddingSnapshot"]
    assert stored(folders(shared_path), name) == stored(folders(shared_path), "s")
    layer.close()
    flow.comm.barrier()
    with pytest.raises(RuntimeError, match="do not belong to rank"):
        embedding(folders(shared_path)[::-1]).load_snapshot("s")


def test_one_ranks_full_disk_keeps_the_old_snapshot_on_all(shared_path, monkeypatch):
    def full(folder):
        raise OSError("No space left on device")

    train(layer := embedding(shared_path, lines=8))
    before = values(layer)
    layer.save_snapshot("s")
    train(layer)
    if RANK == 1:
        monkeypatch.setattr(_folder.Folder, "sync", full)
    with pytest.raises((OSError, RuntimeError), match="No space left"):
        layer.save_snapshot("s")
    layer.load_snapshot("s")
    np.testing.assert_array_equal(values(layer), before)
