import argparse
import collections
import contextlib
import gc
import importlib
import io
import os
import pickle
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch

import rillflow as flow
from rillflow._backends.cpu.runtime import allocator
from rillflow._core.spec import make_spec
from rillflow._core.tensor import adopt
from tests.serialization import files
from tests.serialization.files import rewritten, saved

DTYPES = (
    "bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64", "float16",
    "bfloat16", "float32", "float64", "complex64", "complex128", "float8_e4m3fn", "float8_e5m2",
)  # fmt: skip

directions = pytest.mark.parametrize(
    ("writer", "reader"),
    [(flow, flow), (flow, torch), (torch, flow)],
    ids=["ours", "to_pytorch", "from_pytorch"],
)
formats = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def carried(value, writer=flow, reader=flow, zipped=True, **options):
    return reader.load(io.BytesIO(saved(value, writer, zipped)), **options)


@directions
@formats
def test_every_dtype(writer, reader, zipped):
    values = {name: writer.tensor([1, 0, 1]).to(getattr(writer, name)) for name in DTYPES}
    for name, tensor in carried(values, writer, reader, zipped).items():
        assert tensor.dtype is getattr(reader, name) and tensor.tolist() == [1, 0, 1]


@directions
@formats
def test_views_keep_their_geometry_and_share_their_storage(writer, reader, zipped):
    base = writer.arange(24.0)
    views = [base, base.view(4, 6).t()[1::2], base[5], base[:0], base[:2].expand(3, 2)]
    loaded = carried(views, writer, reader, zipped)
    for before, after in zip(views, loaded, strict=True):
        assert (after.tolist(), after.stride()) == (before.tolist(), before.stride())
    loaded[0][5] = -1
    assert loaded[1][2, 0] == loaded[2] == -1


@directions
@formats
def test_metadata_and_plain_values(writer, reader, zipped):
    def values(fw):
        plain = [None, 1, 2.5, 1j, "é", b"\xff", (1,), {2}, collections.Counter("aab")]
        return [*plain, fw.Size([2]), fw.float16, fw.device("cpu"), fw.strided]

    assert carried(values(writer), writer, reader, zipped) == values(reader)


@directions
@formats
def test_classes_flags_and_attributes(writer, reader, zipped):
    tagged, frozen = writer.ones(1), writer.nn.Parameter(writer.ones(1), requires_grad=False)
    tagged.tag = frozen.tag = "kept"
    computed = writer.ones(1, requires_grad=True) * 2
    values = [tagged, frozen, computed, writer.empty(2, 3, device="meta")]
    tagged, frozen, computed, meta = carried(values, writer, reader, zipped)
    assert type(tagged) is reader.Tensor and tagged.tag == frozen.tag == "kept"
    assert type(frozen) is reader.nn.Parameter and not frozen.requires_grad
    assert computed.requires_grad and computed.is_leaf
    assert meta.is_meta and meta.shape == (2, 3)


@directions
@formats
def test_a_state_dict_loads_into_the_same_model(writer, reader, zipped):
    source, target = (
        fw.nn.Sequential(fw.nn.Linear(2, 3), fw.nn.BatchNorm1d(3)) for fw in (writer, reader)
    )
    target.load_state_dict(carried(source.state_dict(), writer, reader, zipped))
    assert target[0].weight.tolist() == source[0].weight.tolist()


def test_private_layouts_and_borrowed_memory_are_saved_in_their_reported_order():
    image = flow.conv2d(flow.randn(2, 8, 16, 16), flow.randn(16, 8, 3, 3))
    array = np.arange(24.0).reshape(4, 6)
    values = [image, image[1, 2:5], flow.from_numpy(array.T), flow.from_numpy(array[1:, ::2])]
    assert [x.tolist() for x in carried(values, flow, torch)] == [x.tolist() for x in values]


def test_pytorchs_lazy_conjugates_are_resolved():
    value = torch.tensor([1 + 2j]).conj()
    assert [carried(x, torch).item() for x in (value, value.imag)] == [1 - 2j, -2]


def test_records_are_aligned_for_mapping(tmp_path):
    flow.save([flow.ones(n) for n in (1, 7, 100)], path := tmp_path / "a.pt")
    for entry in zipfile.ZipFile(path).infolist():
        lengths = struct.unpack_from("<HH", path.read_bytes(), entry.header_offset + 26)
        assert (entry.header_offset + 30 + sum(lengths)) % 64 == 0
    assert torch.load(path, mmap=True)[2].sum() == 100


@pytest.mark.parametrize("writer", [flow, torch], ids=["ours", "from_pytorch"])
def test_a_mapped_file_is_not_changed_by_writes(tmp_path, writer):
    base = writer.arange(6.0)
    writer.save([base, base[2:], writer.empty(0)], path := tmp_path / "a.pt")
    whole, tail, nothing = flow.load(path, mmap=True)
    whole += 1
    assert tail.tolist() == [3, 4, 5, 6] and nothing.shape == (0,)
    assert whole._storage.exported and flow.load(path)[1].tolist() == [2, 3, 4, 5]


def test_a_file_that_was_zipped_again_is_read_where_it_cannot_be_mapped(tmp_path):
    (path := tmp_path / "a.pt").write_bytes(rewritten(saved(flow.ones(3)), "version", bytes))
    assert flow.load(path, mmap=True).tolist() == [1, 1, 1]


def test_the_other_byte_order():
    data = rewritten(saved(flow.tensor([1 + 2j])), "data/0", lambda _: struct.pack(">ff", 1, 2))
    assert flow.load(io.BytesIO(rewritten(data, "byteorder", lambda _: b"big"))).item() == 1 + 2j


def test_legacy_checkpoints_can_follow_each_other_in_one_file():
    file = io.BytesIO(b"".join(saved(x, torch, zipped=False) for x in (torch.ones(2), 3, "end")))
    assert (flow.load(file).tolist(), flow.load(file), flow.load(file)) == ([1, 1], 3, "end")


@directions
@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
def test_a_storage_by_itself(writer, reader):
    storage = writer.tensor([1, 2], dtype=writer.int16).untyped_storage()
    assert carried(storage, writer, reader).untyped().tolist() == [1, 0, 2, 0]


def test_the_default_device_does_not_move_what_is_loaded():
    data = saved(flow.ones(2))
    with flow.device("meta"):
        assert flow.load(io.BytesIO(data)).tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore:Sparse BSR")
def test_a_block_sparse_tensor_is_named():
    with pytest.raises(RuntimeError, match="holds a block-sparse tensor"):
        carried(torch.eye(2).to_sparse_bsr((1, 1)), torch)


def test_map_location():
    assert carried(flow.ones(1), map_location="meta").is_meta
    assert carried(flow.ones(1), map_location={"cpu": "meta"}).is_meta
    assert carried(flow.ones(1), map_location=lambda storage, location: storage).item() == 1


def test_a_file_from_a_gpu_needs_map_location(monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
    with pytest.raises(RuntimeError, match="map_location='cpu'"):
        carried(torch.ones(1), torch)
    assert carried(torch.ones(1), torch, map_location="cpu").item() == 1


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@formats
def test_no_code_runs_unless_the_caller_allows_it(tmp_path, zipped):
    def carried(value, **options):
        return flow.load(io.BytesIO(saved(value, zipped=zipped)), **options)

    with pytest.raises(pickle.UnpicklingError, match=r"mkdir.*weights_only=False"):
        carried(MakesFolder(tmp_path / "refused"))
    carried(MakesFolder(tmp_path / "trusted"), weights_only=False)
    with flow.serialization.safe_globals([os.mkdir]):
        carried(MakesFolder(tmp_path / "allowed"))
    with pytest.raises(pickle.UnpicklingError):
        carried(MakesFolder(tmp_path / "refused again"))
    assert sorted(os.listdir(tmp_path)) == ["allowed", "trusted"]


def test_a_class_can_be_allowed_for_good():
    flow.serialization.add_safe_globals([argparse.Namespace])
    try:
        assert flow.serialization.get_safe_globals() == [argparse.Namespace]
        assert carried(argparse.Namespace(lr=1), torch).lr == 1
    finally:
        flow.serialization.clear_safe_globals()
    with pytest.raises(pickle.UnpicklingError, match=r"argparse\.Namespace"):
        carried(argparse.Namespace(lr=1))
    assert carried(collections.OrderedDict(a=1)) == {"a": 1}


@formats
@pytest.mark.parametrize("writer", [flow, torch], ids=["ours", "from_pytorch"])
def test_a_whole_module_loads_when_trusted(writer, zipped):
    model = writer.nn.Sequential(writer.nn.Linear(2, 2), writer.nn.ReLU())
    loaded = carried(model, writer, flow, zipped, weights_only=False)
    assert loaded(flow.ones(2)).tolist() == pytest.approx(model(writer.ones(2)).tolist())


def test_a_file_cannot_alter_shared_objects():
    sets_attribute = b"\x80\x02ctorch\nfloat32\n}X\x01\x00\x00\x00aK\x01sb."
    with pytest.raises(pickle.UnpicklingError, match="would alter"):
        flow.load(io.BytesIO(rewritten(saved(1), "data.pkl", lambda _: sets_attribute)))


@formats
@pytest.mark.parametrize("shape", [(3, 16, 64, 64), (1, 16, 400, 401), (41, 16, 64, 64)])
def test_a_large_private_layout_is_written_in_order_and_stays_private(shape, zipped):
    values = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    channels_last = np.ascontiguousarray(values.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    tensor = adopt(channels_last, make_spec(shape, flow.int32))
    assert np.array_equal(carried(tensor, flow, torch, zipped).numpy(), values)
    assert tensor._storage.is_private


def peak_bytes(function):
    gc.collect()  # Or the function might reuse a block that earlier garbage holds.
    allocator.release_idle()
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@formats
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2)], ids=["plain", "private"])
def test_saving_makes_no_second_copy(tmp_path, order, zipped):
    array = np.zeros((2, 128, 128, 256), np.int32).transpose(order)
    tensor, options = adopt(array, make_spec(array.shape, flow.int32)), (pickle, 2, zipped)
    assert peak_bytes(lambda: flow.save(tensor, tmp_path / "a", *options)) < array.nbytes / 2


@pytest.mark.parametrize("write", files.WRITERS.values(), ids=files.WRITERS)
def test_loading_makes_no_second_copy(tmp_path, write):
    write({"a": (array := np.zeros(2**22, np.float32))}, tmp_path / "a")
    assert array.nbytes <= peak_bytes(lambda: flow.load(tmp_path / "a")) < 1.5 * array.nbytes


def test_entries_beyond_the_limits_of_plain_zip(monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 300)
    values = [flow.arange(200.0), flow.ones(2)]
    assert zipfile.ZipFile(io.BytesIO(saved(values))).testzip() is None
    for reader in flow, torch:
        assert [x.tolist() for x in carried(values, flow, reader)] == [x.tolist() for x in values]


def test_a_stream_that_cannot_seek_gets_the_same_bytes():
    class Stream(list):
        def write(self, data):
            self.append(bytes(data))
            return len(data)

        def flush(self):
            pass

    flow.save(flow.ones(3), stream := Stream())
    assert b"".join(stream) == saved(flow.ones(3))


def test_a_compressed_file():
    data = rewritten(saved(flow.ones(9999)), "version", bytes, zipfile.ZIP_DEFLATED)
    assert len(data) < 1000 and flow.load(io.BytesIO(data)).sum() == 9999


def test_a_file_that_pytorch_wrote_without_checksums():
    torch.serialization.set_crc32_options(False)
    try:
        assert carried(torch.ones(2), torch).tolist() == [1, 1]
    finally:
        torch.serialization.set_crc32_options(True)


def test_wrong_places_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError):
        flow.load(tmp_path / "absent.pt")
    with pytest.raises(RuntimeError, match="absent does not exist"):
        flow.save(1, tmp_path / "absent/a.pt")
    with pytest.raises(TypeError, match="f must be a path"):
        flow.save("a.pt", flow.ones(1))
    with pytest.raises(TypeError, match="binary file, not StringIO"):
        flow.save(1, io.StringIO())
    with pytest.raises(TypeError, match="binary file, not StringIO"):
        flow.load(io.StringIO())
    with pytest.raises(TypeError, match="unexpected keyword argument 'map_locaton'"):
        carried(1, map_locaton="cpu")
    with pytest.raises(ValueError, match="mmap needs a path"):
        carried(1, mmap=True)
    with pytest.raises(ValueError, match="pickle_module must be"):
        carried(1, pickle_module=np)


def test_every_pickle_protocol_comes_back_or_is_refused():
    state = [b"x" * 70000, 2**70, "é"]  # So long that the newer protocols write frames.
    for protocol in range(1, 6):
        flow.save([flow.ones(2), *state], file := io.BytesIO(), pickle_protocol=protocol)
        tensor, *rest = flow.load(io.BytesIO(file.getvalue()))
        assert tensor.tolist() == [1, 1] and rest == state
    with pytest.raises(ValueError, match="pickle_protocol"):
        flow.save(flow.ones(2), io.BytesIO(), pickle_protocol=0)


@contextlib.contextmanager
def speaking(package):
    with flow.mock_torch.enable() if package != "rillflow" else contextlib.nullcontext():
        yield importlib.import_module(package)


def test_a_checkpoint_with_the_version_loads_by_default():
    with speaking("torch") as fw:
        version = fw.__version__
    for reader in flow, torch:
        assert reader.load(io.BytesIO(saved([version], flow))) == ["2.13.0"]
    for protocol in 2, 4:  # Earlier releases stored it as a call of `str`.
        text = pickle.dumps(version, protocol)
        data = rewritten(saved(None), "data.pkl", lambda _, text=text: text)
        assert flow.load(io.BytesIO(data)) == "2.13.0"


@pytest.mark.parametrize("package", ["rillflow", "torch", "oneflow"])
def test_what_one_dialect_writes_opens_in_all(package):
    with speaking(package) as fw:
        model = fw.nn.Sequential(fw.nn.LazyLinear(2), fw.nn.TransformerEncoderLayer(2, 1, 2))
        fw.nn.utils.parametrizations.weight_norm(model[1].linear1).eval()
        expected = model.eval()(fw.ones(3, 4)).tolist()
        schedule = fw.optim.lr_scheduler.StepLR(fw.optim.Adam(model.parameters()), 2)
        constants = [fw.half, fw.Size([1]), fw.device("cpu"), fw.strided, fw.channels_last]
        whole = model, schedule, fw.Generator().manual_seed(3), constants
        operators = [fw.tanh, fw.nn.functional.conv2d, fw.fft.fft2, fw.Tensor.abs_, fw.Tensor.half]
        plain = {"module": fw.nn.Linear.__module__, "class": fw.nn.Linear, "w": fw.ones(1)}
        written = []
        for protocol in 2, 5:
            files = [io.BytesIO() for _ in range(3)]
            for value, file in zip((whole, operators, plain), files, strict=True):
                fw.save(value, file, pickle_protocol=protocol)
            written.append([pickle.dumps(whole, protocol), *(x.getvalue() for x in files)])
    for reader in "rillflow", "torch", "oneflow":
        with speaking(reader) as fw, flow.serialization.safe_globals([flow.nn.Linear]):
            for pickled, *data in written:
                first, second = (fw.load(io.BytesIO(x), weights_only=False) for x in data[:2])
                for model, schedule, generator, values in first, pickle.loads(pickled):
                    assert model(fw.ones(3, 4)).tolist() == expected and values == constants
                    assert (schedule.step_size, generator.initial_seed()) == (2, 3)
                assert second == operators and fw.load(io.BytesIO(data[2])) == plain


def test_a_placement_is_not_saved_as_a_device():
    flow.save(placement := flow.placement("cpu", [[0]]), file := io.BytesIO())
    assert flow.load(io.BytesIO(file.getvalue())) is placement
