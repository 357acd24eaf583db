"""Storages, and tensors over memory that they do not own."""

import array
import io
import sys

import numpy as np
import pytest

import rillflow as flow
from tests.twins import agree, evaluated


@pytest.mark.parametrize(
    "expression",
    [
        "x[1].storage().tolist()",
        "x[1].untyped_storage().tolist()",
        "[(len(s), s.nbytes(), s.element_size()) for s in (x.storage(), x.untyped_storage())]",
        "x.storage().dtype, x.storage().device.type, x.storage().untyped().nbytes()",
        "x.storage()[-1], x.untyped_storage()[1:3].tolist(), list(x.storage())",
        "x.untyped_storage()[4:8].fill_(0).nbytes(), x",
        "x.untyped_storage().clone().fill_(0).nbytes(), x",
        "x.storage().__setitem__(2, 9), x",
        "x.storage().copy_((-x).storage()).size(), x",
        "x.storage().copy_(fw.ones(2).storage())",
        "x.storage()[6]",
        "x[1].untyped_storage().data_ptr() == x.data_ptr() != x.clone().data_ptr()",
        "x.to('meta').untyped_storage().nbytes()",
        "fw.is_storage(x.storage()), fw.is_storage(x.untyped_storage()), fw.is_storage(x)",
        "fw.UntypedStorage(3).nbytes(), fw.UntypedStorage([1, 2]).tolist()",
        "fw.TypedStorage([1, 2], dtype=fw.int16).nbytes()",
        "x.is_set_to(x.view(2, 3)), x.is_set_to(x.view(6)), x.is_set_to(x.clone())",
        "x.set_()",
        "fw.empty(0).set_(x.T).add_(1).stride(), x",
        "fw.empty(0).set_(x.storage())",
        "fw.empty(0).set_(x.untyped_storage(), 1, (2, 2), (1, 2)).neg_(), x",
        "fw.empty(0).set_(x.untyped_storage(), 2, (2, 2))",
        "fw.empty(0, dtype=fw.int32).set_(x.untyped_storage())",
        "fw.empty(0).set_(x.long())",
        "fw.empty(0).set_(x.storage(), -1, (2,), (1,))",
        "fw.empty(0).set_(3)",
        "fw.Tensor(x.storage()).zero_(), x",
        "fw.FloatStorage([1, 2]).tolist(), fw.LongStorage(3).nbytes(), fw.HalfStorage.dtype",
        "isinstance(x.storage(), fw.FloatStorage), isinstance(x.storage(), fw.IntStorage)",
        "fw.ByteTensor(fw.ByteStorage.from_buffer(b'abc'))",
        "fw.ByteStorage.from_buffer(b'').size()",
        "[fw.ShortStorage.from_buffer(b'abcd', order).tolist() for order in ('big', 'little')]",
        "fw.ShortStorage.from_buffer(b'abcdef', 'native', count=1, offset=2).tolist()",
        "fw.ShortStorage.from_buffer(b'abcd')",
        "fw.ShortStorage.from_buffer(b'abc', 'big')",
        "fw.UntypedStorage.from_buffer(b'abcd', 'big', dtype=fw.float32).tolist()",
        "x.is_shared(), x[0].share_memory_(), x.is_shared(), x.storage().is_shared(), x",
        "x.share_memory_().clone().is_shared()",
    ],
)
def test_storages(expression):
    agree(evaluated, f"(lambda x: ({expression}))(fw.arange(6.0).view(2, 3))", kind=False)


@pytest.mark.parametrize(
    "name",
    [
        "BoolStorage", "ByteStorage", "CharStorage", "ShortStorage", "IntStorage", "LongStorage",
        "HalfStorage", "BFloat16Storage", "FloatStorage", "DoubleStorage", "ComplexFloatStorage",
        "ComplexDoubleStorage",
    ],
)  # fmt: skip
def test_storage_types(name):
    assert agree(evaluated, f"fw.{name}.dtype, fw.{name}(3).nbytes(), fw.{name}([1]).tolist()")


def test_a_window_must_lie_within_the_storage():
    x = flow.ones(2)
    with pytest.raises(RuntimeError, match=r"set_: .* needs 16 bytes, but the storage has 12"):
        x.set_(flow.zeros(3).untyped_storage(), 2, (2,), (1,))
    with pytest.raises(RuntimeError, match="requires gradients"):
        x.requires_grad_().set_()
    assert x.tolist() == [1, 1]


def test_a_storage_shows_the_reported_order():
    y = flow.nn.functional.conv2d(flow.randn(2, 16, 8, 8), flow.randn(16, 16, 3, 3))
    values = np.ravel(y.tolist()).tolist()
    assert y.storage().tolist() == values


@pytest.mark.parametrize(
    "arguments",
    ["", "count=2", "offset=2", "count=1, offset=4", "count=0", "count=4", "offset=1", "offset=6"],
)
def test_frombuffer(arguments):
    agree(evaluated, f"fw.frombuffer(bytearray(b'abcdef'), dtype=fw.int16, {arguments})")


def test_frombuffer_shares():
    memory = array.array("f", [1, 2])
    flow.frombuffer(memory, dtype=flow.float32).neg_()
    assert memory.tolist() == [-1, -2]
    with pytest.raises(ValueError, match="buffer protocol"):
        flow.frombuffer([1], dtype=flow.uint8)


@pytest.mark.parametrize("copy", [None, True, False])
@pytest.mark.parametrize("dtype", [None, "float32", "float64"])
@pytest.mark.parametrize("source", ["fw.ones(2)", "np.ones(2)", "bytearray(8)", "[1, 2]", "2.5"])
def test_asarray_copies_only_where_it_must(source, dtype, copy):
    def converted(fw):
        data = evaluated(fw, source)
        result = fw.asarray(data, dtype=dtype and getattr(fw, dtype), copy=copy)
        return result.add_(1), np.array(data).tolist()

    agree(converted)


def test_getsizeof_counts_a_storages_bytes():
    full, empty = flow.zeros(100), flow.zeros(0)
    assert sys.getsizeof(full.untyped_storage()) - sys.getsizeof(empty.untyped_storage()) == 400
    assert sys.getsizeof(full.storage()) - sys.getsizeof(empty.storage()) == 400


def test_from_file_takes_a_factorys_options(tmp_path):
    options = {"shared": True, "size": 2, "layout": flow.strided, "requires_grad": True}
    assert flow.from_file(tmp_path / "a", device="cpu", **options).requires_grad
    with pytest.raises(RuntimeError, match="on the CPU"):
        flow.from_file(tmp_path / "a", device="meta", **options)


def test_from_file_writes_back_only_if_shared(tmp_path):
    path = tmp_path / "values"
    flow.from_file(path, shared=True, size=3, dtype=flow.int16).copy_(flow.arange(3))
    flow.from_file(str(path), size=2, dtype=flow.int16).fill_(7)
    assert np.fromfile(path, np.int16).tolist() == [0, 1, 2]
    assert flow.UntypedStorage.from_file(path, False, 4).tolist() == [0, 0, 1, 0]
    with pytest.raises(RuntimeError, match="from 0 to the file's 6, got 8"):
        flow.from_file(path, size=2)
    with pytest.raises(FileNotFoundError):
        flow.from_file(tmp_path / "absent", size=1)


def test_a_checkpoint_may_be_mapped_with_cpu():
    flow.save(flow.arange(3.0), file := io.BytesIO())
    file.seek(0)
    assert flow.load(file, map_location=lambda storage, _: storage.cpu()).tolist() == [0, 1, 2]
