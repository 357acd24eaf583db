"""Data in and out: Python values, NumPy, DLPack, pickles and copies."""

import copy
import gc
import pickle
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import torch

import rillflow as flow
from rillflow._core.dtype import BY_NAME
from tests.twins import agree, evaluated

IN_NUMPY = [name for name, dtype in BY_NAME.items() if dtype._in_numpy]
VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.T,
    "with gaps": lambda x: x[1:, ::2],
    "one element": lambda x: x[1, 1, ...],
    "empty": lambda x: x[:0],
}


class Tagged(flow.Tensor):
    pass


def privately_laid_out():
    y = flow.nn.functional.conv2d(flow.randn(2, 16, 8, 8), flow.randn(16, 16, 3, 3))
    return y, y.tolist()


@pytest.mark.parametrize("make", ["fw.tensor", "fw.as_tensor", "fw.ones(1).double().new_tensor"])
@pytest.mark.parametrize(
    "data",
    [
        "1", "1.5", "True", "1j", "[]", "[[], []]", "range(3)", "((1, 2), [3, 4])", "[True, 2]",
        "[1, 2.5]", "[2**62, 1]", "[2**24 + 1, 0.5]", "[1e39]", "[float('nan')]",
        "np.float64(2)", "np.bool_(True)", "np.int16(3)", "np.array(2.5)", "np.zeros((0, 2))",
        "np.arange(3, dtype=np.uint8)", "np.ones((2, 3), np.float16).T", "[np.float64(1), 2.0]",
        "[np.float32(1), 2]", "[np.int32(1), np.int8(2)]", "[np.ones(2), np.zeros(2)]",
        "[np.arange(2), [1.5, 2]]", "[fw.tensor(1), 2.5]", "[fw.ones(1).double(), fw.ones(1)]",
        "fw.arange(3)", "fw.Size([2, 3])", "bytearray([1, 2])",
        "[[1, 2], [3]]", "[1, [2]]", "[fw.ones(2), fw.ones(2)]", "None", "[None]", "'12'", "['1']",
        "{1: 2}", "{1}", "iter([1])", "np.array(['a'])", "np.array([None])", "[object()]",
    ],
)  # fmt: skip
def test_data(make, data):
    agree(evaluated, f"{make}({data})", kind=False)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "int64", "bfloat16", "complex128"])
@pytest.mark.parametrize(
    "data", ["[0, 2.7]", "-1", "255", "256", "2**31", "2**63", "1j", "np.array([300, -1])", "1e30"]
)
def test_data_in_a_chosen_dtype(dtype, data):
    agree(evaluated, f"fw.tensor({data}, dtype=fw.{dtype})", kind=False)


def test_other_kinds_of_number():
    assert agree(lambda fw: fw.tensor([Fraction(1, 2), Decimal(3)], dtype=fw.float64)) is not None


def test_data_that_holds_itself_is_refused():
    data = []
    data.append(data)
    with pytest.raises(ValueError, match="tensor: data must be nested at most 64 deep"):
        flow.tensor(data)


def test_tensor_copies_and_as_tensor_shares():
    array, x = np.zeros(2), flow.zeros(2, requires_grad=True)
    copied, shared, converted = (
        flow.tensor(array),
        flow.as_tensor(array),
        flow.as_tensor(array, int),
    )
    array[0] = 1
    assert [t[0].item() for t in (copied, shared, converted)] == [0, 1, 0]
    assert flow.as_tensor(x) is x
    assert flow.as_tensor(x, flow.float64).grad_fn is not None
    assert not flow.tensor(x).requires_grad


@pytest.mark.parametrize("dtype", IN_NUMPY)
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_numpy_shares_both_ways(dtype, view):
    array = view(np.zeros((3, 4), dtype))
    x = flow.from_numpy(array)
    back = x.numpy()
    assert (x.dtype, back.dtype, back.shape) == (BY_NAME[dtype], array.dtype, array.shape)
    assert not array.size or x.stride() == torch.from_numpy(array).stride()
    x.fill_(1)
    assert (array == 1).all()
    back[...] = 0
    assert x.tolist() == np.zeros_like(array).tolist()


@pytest.mark.parametrize(
    "array",
    [np.arange(3)[::-1], np.arange(3, dtype=">i4"), np.ones(3, "i1,i4")["f1"]],
    ids=["reversed", "big-endian", "field"],
)
def test_arrays_that_cannot_be_shared_can_be_copied(array):
    with pytest.raises(ValueError, match=r"rillflow.tensor\(\) copies any array"):
        flow.from_numpy(array)
    assert flow.tensor(array).tolist() == flow.as_tensor(array).tolist() == array.tolist()


def test_shared_memory_outlives_its_owner():
    x, array = flow.from_numpy(np.full(10**5, 2.0)[::2]), flow.full((10**5,), 3.0).numpy()
    gc.collect()
    flow.zeros(10**5)
    assert (x == 2).all() and (array == 3).all()


@pytest.mark.parametrize("size", [4, 10**5])
@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.add_(1),
        lambda x: x.fill_(1),
        lambda x: x[1:].copy_(flow.ones_like(x[1:])),
        lambda x: x.index_put_((flow.tensor([0]),), flow.ones(1)),
    ],
)
def test_read_only_memory_is_shared_until_a_write_copies_it(size, write):
    array = np.frombuffer(data := bytes(4 * size), np.float32)
    x = flow.from_numpy(array)
    write(twin := flow.zeros(size))
    earlier = x[-1:]
    assert (x + 1).sum().item() == size and x.data_ptr() == array.ctypes.data
    with pytest.warns(UserWarning, match="read-only"):
        write(x)
    assert flow.equal(x, twin) and earlier.item() == twin[-1].item()
    assert not any(data)


@pytest.mark.parametrize("view", [lambda a: a.T, lambda a: a[::2, 1:], lambda a: a[:, None]])
@pytest.mark.parametrize("wrap", [lambda f: f, flow.vmap, flow.compile])
def test_a_copied_read_only_array_keeps_its_strides(view, wrap):
    (array := np.arange(12.0).reshape(3, 4)).flags.writeable = False
    add = wrap(lambda x: x.add_(1))
    for _ in range(7):  # The later calls have plans.
        strides = (x := flow.from_numpy(view(array))).stride()
        with pytest.warns(UserWarning, match="read-only"):
            add(x)
        assert (x.tolist(), x.stride()) == ((view(array) + 1).tolist(), strides)
    assert array.sum() == 66


@pytest.mark.parametrize(
    "call",
    [
        "ours + theirs", "theirs * ours", "ours == theirs", "theirs == ours", "theirs @ ours",
        "torch.sin(ours)", "torch.cat([ours, theirs])", "theirs.copy_(ours)", "flow.sin(theirs)",
        "torch.nn.functional.relu(ours)", "torch.ops.aten.sin(ours)",
    ],
)  # fmt: skip
@pytest.mark.parametrize("cls", [flow.Tensor, type("Subclass", (flow.Tensor,), {})])
def test_pytorchs_own_tensors_do_not_mix_with_ours(call, cls):
    tensors = {"ours": flow.ones(2).as_subclass(cls), "theirs": torch.ones(2)}
    with pytest.raises(TypeError, match="PyTorch's own"):
        eval(call, {"torch": torch, "flow": flow, **tensors})


def test_unaligned_memory_is_computed_on():
    array = np.zeros(4 * 10**5 + 1, np.uint8)[1:].view(np.float32)
    assert flow.from_numpy(array).add_(2).exp2().sum().item() == 4 * 10**5


@pytest.mark.parametrize("export", [flow.Tensor.numpy, np.asarray, np.from_dlpack])
def test_exports_have_the_reported_layout(export):
    y, values = privately_laid_out()
    earlier_view, array = y[1], export(y)
    assert array.flags.c_contiguous and array.tolist() == values
    earlier_view.zero_()
    assert not array[1].any()


@pytest.mark.parametrize(
    "expression",
    [
        "np.array(x).tolist()",
        "np.asarray(x, np.int8).dtype.name",
        "np.array([x, x]).shape",
        "np.array([x[0], x[1]]).tolist()",
        "np.sqrt(x)",
        "np.greater(x, 1).tolist()[0] + 0",
        "x + np.ones(2, np.float32)",
        "np.float32(2) * x",
        "np.concatenate([x, x]).tolist()",
        "np.arange(5)[x.long()].tolist()",
        "x.requires_grad_().numpy(force=True).tolist()",
        "x.bfloat16().numpy()",
        "x.to('meta').numpy()",
        "x.to('meta').tolist()",
        "fw.from_numpy([1])",
        "fw.from_numpy(np.float32(1))",
        "x.item()",
        "x[:0].item()",
        "x.apply_(lambda value: value + 1)",
        "x.requires_grad_().apply_(abs)",
        "x.map_(fw.ones(1), lambda a, b: a - b)",
        "x.map_(fw.ones(3), max)",
        "x[1:].data_ptr() - x.data_ptr()",
        "fw.empty(0).data_ptr()",
    ],
)
def test_expressions(expression):
    agree(evaluated, f"(lambda x: {expression})(fw.tensor([1.0, 4.0]))", kind=False)


@pytest.mark.parametrize("dtype", BY_NAME)
def test_python_values_have_the_right_types(dtype):
    def values(fw):
        x = fw.ones(1, 2).to(getattr(fw, dtype))
        return repr((x.tolist(), x[0, 0].tolist(), x[:, :1].item(), x[:, :0].tolist()))

    assert agree(values)


@pytest.mark.parametrize("dtype", BY_NAME)
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_dlpack_shares_both_ways(dtype, view):
    theirs = view(torch.zeros(3, 4).to(getattr(torch, dtype)))
    ours = flow.from_dlpack(theirs)
    back = torch.from_dlpack(ours)
    assert (ours.dtype, back.dtype, back.shape) == (BY_NAME[dtype], theirs.dtype, theirs.shape)
    ours.copy_(flow.ones(()))
    assert theirs.tolist() == back.tolist() == np.ones(theirs.shape).tolist()


@pytest.mark.parametrize("framework", [flow, torch], ids=["ours", "theirs"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_bare_capsule_can_be_written(framework, dtype, view):
    source = view(framework.zeros(3, 4, dtype=getattr(framework, dtype)))
    shared = flow.from_dlpack(framework.utils.dlpack.to_dlpack(source)).fill_(1)
    assert source.tolist() == np.ones(source.shape).tolist()
    del source
    assert (shared == 1).all()


def test_what_an_exporter_marks_read_only_stays_so():
    with pytest.warns(UserWarning, match="read-only"):
        assert flow.from_dlpack(np.frombuffer(data := bytes(8))).add_(1).item() == 1
    assert not any(data)


def test_a_capsule_serves_once():
    capsule = flow.utils.dlpack.to_dlpack(flow.arange(2.0, requires_grad=True))
    assert flow.from_dlpack(capsule).tolist() == [0, 1]
    with pytest.raises(RuntimeError, match="used already"):
        flow.from_dlpack(capsule)


def test_dlpack_copies_on_request_and_refuses_clearly():
    array = np.zeros(2)
    flow.from_dlpack(array, copy=True).fill_(1)
    assert not array.any()
    assert flow.ones(1).__dlpack_device__() == array.__dlpack_device__()
    with pytest.raises(BufferError, match="requires gradients"):
        np.from_dlpack(flow.ones(1, requires_grad=True))
    with pytest.raises(TypeError, match="from_dlpack: expected an object with __dlpack__"):
        flow.from_dlpack([1])


COPIERS = {"pickle": lambda x: pickle.loads(pickle.dumps(x)), "deepcopy": copy.deepcopy}
each_copier = pytest.mark.parametrize("copier", COPIERS.values(), ids=COPIERS)


@each_copier
@pytest.mark.parametrize("dtype", BY_NAME.values(), ids=str)
def test_copies_are_equal_and_apart(copier, dtype):
    for view in VIEWS.values():
        x = view(flow.arange(1, 13).view(3, 4).to(dtype))
        values, y = x.tolist(), copier(x)
        x.zero_()
        assert (y.dtype, y.shape, y.tolist()) == (dtype, x.shape, values)


@each_copier
def test_copies_keep_class_flags_attributes_and_layout(copier):
    for x in flow.ones(2), Tagged([1, 2]), flow.nn.Parameter(flow.ones(2)):
        x.requires_grad_().note = ["kept"]
        y = copier(x)
        assert (type(y), y.requires_grad, y.is_leaf, y.note) == (type(x), True, True, ["kept"])
        assert y.note is not x.note
    last = flow.randn(2, 3, 2, 2).contiguous(memory_format=flow.channels_last)
    assert (copier(last).stride(), copier(last).tolist()) == (last.stride(), last.tolist())
    private, values = privately_laid_out()
    assert copier(private).view(-1).tolist() == np.ravel(values).tolist()
    assert copier(flow.empty(2**40, device="meta")).is_meta


@each_copier
def test_constants_and_state_can_be_copied(copier):
    for constant in flow.float16, flow.strided, flow.channels_last, flow.FloatTensor:
        assert copier(constant) is constant
    for value in flow.device("cuda:1"), flow.Size([2, 3]), flow.finfo():
        assert (type(copier(value)), copier(value)) == (type(value), value)
    assert copier(flow.arange(3).storage()).tolist() == [0, 1, 2]
    assert copier(flow.arange(3).max(0)).values == 2


@each_copier
def test_tied_weights_stay_tied(copier):
    model = flow.nn.Sequential(flow.nn.Linear(2, 2), flow.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    twin = copier(model)
    assert twin[1].weight is twin[0].weight is not model[0].weight


def test_deep_copies_keep_sharing_and_gradients():
    def copied(fw):
        x, parameter = fw.arange(4.0).requires_grad_(), fw.nn.Parameter(fw.ones(2))
        (x.sum() + parameter.sum()).backward()
        whole, tail, twin = copy.deepcopy([x, x.detach()[2:], parameter])
        tail.zero_()
        return x, whole, whole.grad, whole.grad is x.grad, tail.storage_offset(), twin.grad

    assert agree(copied)
    with pytest.raises(RuntimeError, match="only leaves can be deep-copied"):
        copy.deepcopy(flow.ones(1, requires_grad=True) * 2)


def test_a_shallow_copy_shares_memory():
    x = flow.zeros(2)
    assert (y := copy.copy(x).add_(1)) is not x
    assert x.tolist() == y.tolist() == [1, 1]


def test_pickles_name_only_the_top_level_package():
    assert b"rillflow._" not in pickle.dumps([flow.ones(1), flow.Generator(), flow.device("cpu")])


def test_numpy_takes_a_tensor_that_requires_gradients_as_in_oneflow():
    doubled = flow.ones(2, requires_grad=True) * 2
    assert doubled.numpy().tolist() == np.asarray(doubled).tolist() == [2.0, 2.0]
