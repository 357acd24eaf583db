"""Readers share out their data, and replicas agree."""

import itertools

import pytest

import rillflow as flow
from rillflow import nn
from tests.distributed.layouts import MESH, RANK, ROW, WORLD, B, S, check
from tests.ofrecord.datasets import Pipeline, coco, ids, write_coco, write_parts

pytestmark = pytest.mark.whole_table
LAYOUTS = [(MESH, sbp) for sbp in itertools.product([S(0), B], repeat=MESH.ranks.ndim)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_parts(tmp_path_factory.mktemp("parts"), parts=12, each=1)


def test_each_epoch_has_each_record_once(folder):
    options = {"shuffle_after_epoch": True, "random_seed": RANK}
    local = nn.OFRecordReader(folder, 12 // WORLD, 12, **options)
    spread = nn.OFRecordReader(folder, 12, 12, placement=ROW, sbp=S(0), **options)
    for epoch in range(3):
        batch = ids(spread())
        assert batch.to_local().tolist() == ids(local()).tolist()
        assert sorted(order := batch.tolist()) == list(range(12))
        assert (order == sorted(order)) == (epoch == 0)
    with pytest.raises(RuntimeError, match=f"at least the {WORLD} ranks"):
        nn.OFRecordReader(folder)()


@pytest.mark.parametrize(("placement", "sbp"), [*LAYOUTS, (flow.placement("cpu", [1]), (S(0),))])
def test_a_graph_gives_eager_modes_batches(folder, placement, sbp):
    """Of 5 records, some ranks get fewer than others."""
    eager, other = (Pipeline(folder, 5, placement=placement, sbp=sbp) for _ in range(2))
    graph = nn.Graph.trace(other)
    for _ in range(2):
        for actual, expected in zip(graph(), eager(), strict=True):
            assert (actual.placement, actual.sbp) == (placement, sbp) == (placement, expected.sbp)
            check(actual, expected.numpy())


@pytest.mark.parametrize("kind", ["records", "coco"])
def test_no_share_goes_unread(folder, tmp_path, kind):
    def reader(batch_size, **layout):
        if kind == "coco":
            return nn.COCOReader(*paths, batch_size, **layout)
        return nn.OFRecordReader(folder, batch_size, 12, **layout)

    paths = write_coco(tmp_path, coco(12))
    with pytest.raises(ValueError, match=f"batch_size must be at least the {WORLD} ranks"):
        reader(WORLD - 1, placement=ROW, sbp=S(0))
    readers = [None] * WORLD
    flow.distributed.all_gather_object(readers, reader(2))
    readers[RANK]()
    with pytest.raises(RuntimeError, match=f"but this rank has share {RANK} of {WORLD}"):
        readers[RANK - 1]()


def test_replicas_agree_though_their_seeds_differ(folder):
    flow.manual_seed(RANK)
    records = nn.OFRecordReader(folder, 6, 12, random_shuffle=True, placement=ROW, sbp=B)()
    images = nn.image.Resize((2, 2))(nn.OFRecordImageDecoderRandomCrop("encoded")(records))[0]
    rows = images.to_local()[None].to_global(ROW, S(0)).tolist()
    assert rows == rows[:1] * WORLD


def test_a_partial_sum_is_added_before_it_becomes_a_buffer():
    x = flow.ones(3, 2).to_global(ROW, flow.sbp.partial_sum)
    batch = flow.tensor_to_tensor_buffer(x, 1)
    assert [x.tolist() for x in batch.to_local().numpy()] == [[WORLD] * 2] * 3
    with pytest.raises(RuntimeError, match="moves among ranks"):
        nn.Graph.trace(lambda x: len(flow.tensor_to_tensor_buffer(x, 1)))(x)


@pytest.mark.parametrize("is_strided", [True, False])
def test_coco(tmp_path, is_strided):
    flow.manual_seed(RANK)
    paths, each = write_coco(tmp_path, coco(12)), 12 // WORLD
    options = {"group_by_aspect_ratio": False, "stride_partition": is_strided}
    own = range(RANK, 12, WORLD) if is_strided else range(RANK * each, (RANK + 1) * each)
    assert nn.COCOReader(*paths, each, shuffle=False, **options)()[1].tolist() == list(own)
    local = nn.COCOReader(*paths, each, **options)()[1].to_global(ROW, S(0))
    spread = nn.COCOReader(*paths, 12, placement=ROW, sbp=S(0), **options)()[1]
    assert sorted(local.tolist()) == sorted(spread.tolist()) == list(range(12))
