"""The reader and the decoders, eagerly and in graphs."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rillflow as flow
from rillflow import nn
from tests.ofrecord.datasets import Pipeline, ids, pixels, write_part, write_parts


@pytest.fixture
def folder(tmp_path):
    return write_parts(tmp_path)


def test_batches_run_through_the_parts_without_end(folder):
    reader = nn.OfrecordReader(folder, 5, 4)
    assert [x for _ in range(5) for x in ids(reader()).tolist()] == [i % 12 for i in range(25)]
    assert (reader().shape, reader().dtype) == ((5,), flow.record)


def test_names_of_parts_and_a_changed_working_folder(tmp_path, monkeypatch):
    write_part(tmp_path / "shard.000", [{"id": 7}])
    monkeypatch.chdir(tmp_path)
    reader = nn.OFRecordReader(".", 2, part_name_prefix="shard.", part_name_suffix_length=3)
    monkeypatch.chdir(tmp_path.parent)
    assert ids(reader()).tolist() == [7, 7]


def test_parts_are_permuted_after_each_epoch(folder):
    epochs = ids(nn.OFRecordReader(folder, 48, 4, shuffle_after_epoch=True)()).view(4, 12).tolist()
    assert all(sorted(x) == epochs[0] for x in epochs) and len(set(map(tuple, epochs))) > 2


def test_shuffling_loses_nothing_and_follows_its_seed(tmp_path):
    write_part(tmp_path / "part-0", [{"id": i} for i in range(200)])

    def order(default, **options):
        flow.manual_seed(default)
        reader = nn.OFRecordReader(tmp_path, 150, 1, "part-", -1, True, 8, **options)
        return ids(reader()).tolist()

    first = order(0)
    assert len(set(first)) == 150 and max(first) < 158 and first != sorted(first)
    assert first == order(0) != order(1)
    assert order(0, random_seed=5) == order(1, random_seed=5) != order(0, random_seed=6)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_from_the_same_place(folder, clone):
    (pipeline := Pipeline(folder))()
    flow.testing.assert_close(clone(pipeline)(), pipeline(), rtol=0, atol=0)


def test_threads_share_a_reader(folder):
    reader = nn.OFRecordReader(folder, 4, 4)
    with ThreadPoolExecutor(3) as pool:
        batches = list(pool.map(lambda _: ids(reader()).tolist(), range(30)))
    assert sorted(batches) == sorted([[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]] * 10)


@pytest.mark.parametrize("wrap", [lambda x: x, nn.Graph.trace], ids=["eager", "graph"])
def test_a_damaged_part_stops_the_reader_and_loses_nothing(folder, wrap):
    reader, whole = nn.OFRecordReader(folder, 5, 4), (folder / "part-1").read_bytes()
    (folder / "part-1").write_bytes(whole[:20])
    step = wrap(lambda: ids(reader()))
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"OFRecordReader: .*part-1 is trunc.* at byte 0"):
            step()
    (folder / "part-1").write_bytes(whole)
    assert step().tolist() == [0, 1, 2, 3, 4]
    write_part(folder / "part-1", [{"id": 0}])
    with pytest.raises(RuntimeError, match="part-1 changed"):
        step()


def test_a_missing_or_empty_part_is_found_at_the_first_call(folder):
    reader = nn.OFRecordReader(folder, 1, 5)
    with pytest.raises(FileNotFoundError, match="part-4"):
        reader()
    (folder / "part-4").touch()
    with pytest.raises(RuntimeError, match=r"part-4 .* has no records"):
        reader()


ONE = flow.placement("cpu", [0])


@pytest.mark.parametrize(
    "options",
    [
        {"ofrecord_dir": 3},
        {"batch_size": 0},
        {"data_part_num": 0},
        {"part_name_prefix": None},
        {"shuffle_buffer_size": 0, "random_shuffle": True},
        {"random_seed": 0.5},
        {"device": "cuda"},
        {"sbp": flow.sbp.broadcast},
        {"sbp": flow.sbp.partial_sum, "placement": ONE},
        {"sbp": flow.sbp.split(1), "placement": ONE},
        {"device": "cpu", "sbp": flow.sbp.broadcast, "placement": ONE},
    ],
    ids=str,
)
def test_bad_arguments(options):
    with pytest.raises((TypeError, ValueError), match=f"OFRecordReader: .*{next(iter(options))}"):
        nn.OFRecordReader(**{"ofrecord_dir": "."} | options)


def raw(folder, value, shape, dtype, **options):
    write_part(folder / "part-0", [{"x": value}])
    result = nn.OFRecordRawDecoder("x", shape, dtype, **options)(nn.OFRecordReader(folder, 2)())
    assert (result.dtype, result.shape) == (dtype, (2, *shape))
    return result[1].tolist()


def test_raw_values(tmp_path):
    assert raw(tmp_path, [1, 2, 3, 4], (2, 2), flow.float32) == [[1, 2], [3, 4]]
    assert raw(tmp_path, 2**53 + 1, (), flow.int64) == 2**53 + 1
    assert raw(tmp_path, [1.9, -1.9], (2,), flow.int8) == [1, -1]
    assert raw(tmp_path, [0.5, 0], (2,), flow.bool) == [True, False]
    assert raw(tmp_path, 0.5, (), flow.bfloat16) == 0.5
    assert raw(tmp_path, b"\x01\xff", (2,), flow.int32) == [1, -1]
    assert raw(tmp_path, b"\x01\xff", (2,), flow.uint8) == [1, 255]
    assert raw(tmp_path, [1, 2, 2**40], (2,), flow.int32, truncate=True) == [1, 2]
    assert raw(tmp_path, [], (2,), flow.int32, auto_zero_padding=True) == [0, 0]
    assert raw(tmp_path, [1], (2,), flow.int32, dim1_varying_length=True) == [1, 0]


def test_raw_refusals_name_the_record(tmp_path):
    for value, options, words in [
        ([1], {}, "has 1"),
        ([1, 2, 3], {"dim1_varying_length": True}, "has 3"),
        ([1, 2**31], {}, "2147483648, which does not fit"),
        ([1, np.nan], {}, "nan, which does not fit"),
        ([b"a", b"b"], {}, "one byte string"),
    ]:
        with pytest.raises(RuntimeError, match=rf"(?=.*byte 0 of .*part-0).*{words}"):
            raw(tmp_path, value, (2,), flow.int32, **options)
    with pytest.raises(RuntimeError, match=r"part-0 has no feature 'id', only \['x'\]"):
        ids(nn.OFRecordReader(tmp_path)())
    with pytest.raises(TypeError, match="input must be records"):
        ids(flow.ones(1))


@pytest.fixture
def threads():
    before = flow.get_num_threads()
    flow.set_num_threads(2)
    yield
    flow.set_num_threads(before)


def test_pictures(folder, threads):
    records = nn.OFRecordReader(folder, 5, 4)()
    files = nn.OFRecordBytesDecoder("encoded")(records)
    assert files.dtype is flow.tensor_buffer and bytes(files.numpy()[4][:4]) == b"\x89PNG"
    rgb = nn.OFRecordImageDecoder("encoded", "RGB")(records).numpy()
    bgr = nn.image.decode(flow.float32)(files).numpy()
    grey = nn.OFRecordImageDecoder("encoded", "GRAY")(records).numpy()
    for i in range(5):
        np.testing.assert_array_equal(rgb[i], pixels(i), strict=True)
        np.testing.assert_array_equal(bgr[i], pixels(i)[..., ::-1].astype("f"), strict=True)
        np.testing.assert_allclose(grey[i], pixels(i) @ [[0.299], [0.587], [0.114]], atol=0.51)


def test_a_broken_picture_names_its_record(tmp_path, threads):
    write_part(tmp_path / "part-0", [{"x": b"\xff\xd8\xff no picture"}])
    records = nn.OFRecordReader(tmp_path, 2)()
    in_two_steps = nn.Sequential(nn.OFRecordBytesDecoder("x"), nn.image.decode())
    for decode in nn.OFRecordImageDecoder("x"), in_two_steps:
        with pytest.raises(OSError, match=r"'x' in the record at byte 0 of .*part-0 is not a read"):
            decode(records)


def test_random_crops_are_boxes_within_their_bounds(folder):
    records, whole = nn.OFRecordReader(folder, 120)(), pixels(0)

    def crops(**options):
        layer = nn.OFRecordImageDecoderRandomCrop("encoded", "RGB", random_seed=1, **options)
        return layer(records).numpy()[::3]

    corners = set()
    for crop in crops(random_area=[0.2, 0.5], random_aspect_ratio=[1, 2]):
        windows = np.lib.stride_tricks.sliding_window_view(whole, crop.shape)
        ((top, left, _),) = np.argwhere((windows == crop).all((3, 4, 5)))
        corners.add((top, left))
        assert 0.15 < crop.size / whole.size < 0.6 and 1 <= crop.shape[1] / crop.shape[0] <= 2
    assert len(corners) > 15
    impossible = crops(random_area=[1, 1], random_aspect_ratio=[1, 1])
    assert {x.shape for x in impossible} == {(9, 9, 3)}


def test_the_fused_decoder_is_its_three_steps(folder):
    records = nn.OFRecordReader(folder, 3)()
    fused = nn.OFRecordImageGpuDecoderRandomCropResize(5, 4, seed=7)
    crops = nn.OFRecordImageDecoderRandomCrop("encoded", "RGB", random_seed=7)(records)
    expected = nn.image.Resize((5, 4), interpolation_type="bilinear")(crops)[0]
    assert flow.equal(fused(nn.OFRecordBytesDecoder("encoded")(records)), expected)


@pytest.mark.parametrize("wrap", [nn.Graph.trace, flow.compile])
def test_a_graph_gives_eager_modes_batches_and_keeps_them_apart(folder, wrap):
    eager, graph = Pipeline(folder), wrap(Pipeline(folder))
    flow.testing.assert_close([graph() for _ in range(4)], [eager() for _ in range(4)])


def test_tracing_again_or_eager_calls_between_skip_no_batch(folder):
    reader = nn.OFRecordReader(folder, 2, 4)
    graph = nn.Graph.trace(lambda x: ids(reader()).add_(x.sum()))
    batches = [graph(flow.tensor([0])), ids(reader()), graph(flow.tensor([0, 0]))]
    assert flow.cat([*batches, graph(flow.tensor([0]))]).tolist() == list(range(8))


def test_each_micro_batch_is_read_anew(folder):
    class Train(nn.Graph):
        def __init__(self):
            super().__init__()
            self.reader, self.model = nn.OFRecordReader(folder, 2, 4), nn.Linear(1, 1, bias=False)
            self.add_optimizer(flow.optim.SGD(self.model.parameters(), lr=1))
            self.config.set_gradient_accumulation_steps(3)

        def build(self):
            self.model((x := ids(self.reader())).float()[:, None]).mean().backward()
            return x

    nn.init.zeros_((step := Train()).model.weight)
    assert step().tolist() + step().tolist() == list(range(12))
    assert step.model.weight.item() == pytest.approx(-2.5 - 8.5)


def test_a_checkpoint_does_not_read_a_second_batch(folder):
    reader, weight = nn.OFRecordReader(folder), flow.ones(1, requires_grad=True)
    y = flow.utils.checkpoint.checkpoint(lambda w: w * ids(reader()), weight, use_reentrant=False)
    with pytest.raises(RuntimeError, match="keep readers out of checkpoints"):
        y.backward()


def test_what_graphs_refuse(folder):
    reader, kept = nn.OFRecordReader(folder), []
    for build, words in [
        (reader, "cannot leave a graph"),
        (lambda: nn.OFRecordReader(folder), "made outside `build`"),
        (lambda: nn.OFRecordBytesDecoder("encoded")(reader()).numpy(), "no values"),
        (lambda: ids(reader()).item(), "no values"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            nn.Graph.trace(build)()
    with pytest.raises(RuntimeError, match=r"only in an nn\.Graph"):
        flow.export.tosa(lambda x: x + ids(reader()), flow.ones(1))
    with pytest.raises(RuntimeError, match="not TensorBuffer"):
        nn.Graph.trace(ids)(first := reader())
    assert ids(first).item() == 0
    nn.Graph.trace(lambda: kept.append(reader()))()
    for use in lambda: ids(kept[0]), nn.Graph.trace(lambda: ids(kept[0])):
        with pytest.raises(RuntimeError, match="only inside that graph"):
            use()
