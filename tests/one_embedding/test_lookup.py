"""New rows, the cache, and what the layers refuse."""

import copy
import os
import signal

import numpy as np
import pytest
from scipy import stats

import rillflow as flow
from rillflow import one_embedding as oe
from rillflow.one_embedding import _folder, _hashing
from tests.one_embedding.tables import all_ids, embedding, stored, train, values


def constants(*numbers):
    return [oe.make_table_options(oe.make_constant_initializer(x)) for x in numbers]


def test_owners_are_those_of_xxh64():
    """The numbers come from the xxhash library."""
    keys = np.array([0, 1, 2**32 - 1, 2**63, 2**64 - 1], np.uint64)
    assert _hashing.owners_of(_hashing.as_keys(keys), 1000003).tolist() == [
        791147,
        267482,
        902394,
        528354,
        434054,
    ]
    assert _hashing.as_keys(np.int32([-1])).tolist() == [2**32 - 1]


def test_new_rows_depend_on_the_seed_and_the_key_alone(tmp_path):
    expected = values(embedding(tmp_path / "a"))
    cached = embedding(tmp_path / "b", lines=4, storage_dim=5)
    np.testing.assert_array_equal(values(cached, all_ids().flip(0)), expected[::-1])
    np.testing.assert_array_equal(values(cached), expected)
    assert len(np.unique(expected)) == expected.size
    assert not np.isin(values(embedding(tmp_path / "c", seed=2**64 - 1)), expected).any()


@pytest.mark.parametrize(
    ("initializer", "distribution"),
    [
        (None, stats.norm(0, 0.05)),
        (oe.make_uniform_initializer(-1, 3), stats.uniform(-1, 4)),
        (oe.make_normal_initializer(2, 3), stats.norm(2, 3)),
        (oe.make_trunc_normal_initializer(1, 2, 0, 5), stats.truncnorm(-0.5, 2, 1, 2)),
        (oe.make_trunc_normal_initializer(0, 1, 40, np.inf), stats.truncnorm(40, np.inf)),
    ],
)
def test_distributions(tmp_path, initializer, distribution):
    layer = embedding(tmp_path, width=19, storage_dim=19, default_initializer=initializer)
    rows = values(layer, flow.arange(5000))
    assert stats.kstest(rows.ravel(), distribution.cdf).pvalue > 1e-3
    assert abs(np.corrcoef(np.hstack([rows[1:], rows[:-1]]).T) - np.eye(38)).max() < 0.07


def test_tables_and_columns_choose_initializers(tmp_path):
    def table(*numbers):
        initializers = map(oe.make_constant_initializer, numbers)
        return oe.make_table(list(map(oe.make_column_options, initializers)))

    layer = embedding(tmp_path, width=[2, 1], tables=[table(1, 2), table(3, 4), *constants(5)])
    assert layer(flow.tensor([[7, 8, 9]])).tolist() == [[[1, 1, 2], [3, 3, 4], [5, 5, 5]]]
    table_ids = flow.tensor([[2], [1]], dtype=flow.uint8)
    rows = layer(flow.tensor([[7, 10, 11], [12, 10, 9]]), table_ids)
    assert rows[..., 0].tolist() == [[1, 3, 5], [3, 3, 5]]  # 7 and 9 exist; 10 takes table 1.


@pytest.mark.parametrize("key_type", [flow.int32, flow.uint32, flow.uint64])
def test_key_types_and_padding(tmp_path, key_type):
    limits = flow.iinfo(key_type)
    numbers = [limits.max, 5, limits.min, 5, limits.max - 1]
    layer = embedding(tmp_path, lines=2, key_type=key_type, padding_idx=limits.max)
    ids = flow.tensor(np.array(numbers, key_type._numpy))
    before = layer(ids)
    before.sum().backward()
    flow.optim.SGD(layer.parameters(), 1.0).step()
    after = values(layer, ids)
    assert not after[0].any()
    np.testing.assert_allclose((before.detach().numpy() - after)[:, 0], [0, 2, 1, 2, 1], 1e-6)
    layer.save_snapshot("s")
    assert stored([tmp_path / "0-1"], "s", key_type=key_type).keys() == set(numbers[1:])


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 3, 2)])
def test_shapes(tmp_path, shape):
    layer, ids = embedding(tmp_path), flow.arange(24)[: 2 * int(np.prod(shape)) : 2].view(shape)
    rows = layer(ids)
    assert rows.shape == (*shape, 5)
    assert rows.flatten().tolist() == layer(ids.flatten().clone()).flatten().tolist()
    rows.sum().backward()
    assert layer.shadow.grad.item() == pytest.approx((5 * ids.numel()) ** 0.5)


@pytest.mark.parametrize(("lines", "keys", "rows"), [(2, 60, 12), (23, 60, 3), (700, 9000, 500)])
def test_a_cache_changes_no_bit(tmp_path, monkeypatch, lines, keys, rows):
    monkeypatch.setattr(_folder, "CHUNK_BYTES", 8 * 4096)
    layers = embedding(tmp_path / "memory"), embedding(tmp_path / "disk", lines)
    for layer in layers:
        for seed in range(3):
            train(layer, 4, seed, keys=keys, rows=rows)
            layer.save_snapshot(str(seed))
    for name in "012":
        assert stored([tmp_path / "memory/0-1"], name) == stored([tmp_path / "disk/0-1"], name)
    np.testing.assert_array_equal(*(values(layer, all_ids(keys)) for layer in layers))


def test_rows_in_use_stay_in_the_cache(tmp_path, monkeypatch):
    layer = embedding(tmp_path, lines=32)
    monkeypatch.setattr(_folder.Folder, "read_rows", None)
    for start in range(8, 400, 4):
        layer(flow.arange(8))
        layer(flow.arange(start, start + 4))


def test_the_disk_does_not_grow_as_the_same_rows_are_evicted(tmp_path):
    layer, sizes = embedding(tmp_path, lines=16), []
    for seed in range(8):
        train(layer, 3, seed, keys=200, rows=200)
        layer.save_snapshot("last")
        sizes.append(sum(x.stat().st_size for x in tmp_path.glob("*/values/*")))
    assert max(sizes) <= 4096 * -(-2 * 200 // (4096 // 72))


def test_a_signal_handler_can_save_in_the_middle_of_an_eviction(tmp_path, monkeypatch):
    layer, write = embedding(tmp_path / "a", lines=8), _folder.Folder.write_rows

    def interrupted(*arguments):
        monkeypatch.undo()
        write(*arguments)
        os.kill(os.getpid(), signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, lambda *_: layer.save_snapshot("s"))
    monkeypatch.setattr(_folder.Folder, "write_rows", interrupted)
    try:
        expected = values(layer)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert len(stored([tmp_path / "a/0-1"], "s")) == 60
    np.testing.assert_array_equal(values(layer), expected)


def test_a_layer_keeps_its_dtype_and_cannot_be_copied(tmp_path):
    layer = embedding(tmp_path).half()
    assert layer(all_ids()).dtype is layer.shadow.dtype is flow.float32
    with pytest.raises(TypeError, match="cannot be copied or pickled"):
        copy.deepcopy(layer)
    layer.close()
    with pytest.raises(RuntimeError, match="is closed"):
        layer(all_ids())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1, 2]],), "ids must be a tensor"),
        ((flow.ones(1, 2),), "must have the key_type"),
        ((flow.arange(3),), "a column for each of the 2 tables"),
        ((flow.arange(3), flow.ones(3)), "must be integers"),
        ((flow.arange(3), flow.arange(2)), "must broadcast"),
        ((flow.arange(3), flow.arange(3)), "must be from 0 to 1, got 2"),
        ((flow.arange(3), flow.tensor(-1)), "must be from 0 to 1, got -1"),
    ],
)
def test_bad_calls(tmp_path, arguments, message):
    with pytest.raises((TypeError, IndexError, RuntimeError), match=message):
        embedding(tmp_path, tables=constants(1, 2))(*arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 0}, "embedding_dim must be positive"),
        ({"width": []}, "embedding_dim must be positive"),
        ({"storage_dim": 4}, "storage_dim must be at least the width, 5"),
        ({"key_type": flow.int8}, "key_type must be"),
        ({"lines": 1}, "the cache must hold two rows"),
        ({"lines": -1}, "cache_budget_mb must be a number that is not negative"),
        ({"key_type": flow.int32, "padding_idx": 2**31}, "padding_idx must fit"),
        ({"tables": []}, "tables must be None or a list"),
        ({"tables": [oe.make_constant_initializer(1)]}, "must come from make_table_options"),
        ({"tables": [oe.make_table([])]}, "must have 1 columns"),
        ({"tables": constants(np.nan)}, "value must be finite"),
        ({"default_initializer": {"type": "xavier"}}, "type must be"),
        ({"default_initializer": oe.make_uniform_initializer(1, 0)}, "must be in order"),
        ({"default_initializer": oe.make_normal_initializer(0, -1)}, "std must not be negative"),
    ],
)
def test_bad_options_make_no_folder(tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        embedding(tmp_path, **options)
    assert not list(tmp_path.iterdir())
