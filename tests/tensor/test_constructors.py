"""`Tensor(...)` and its typed kin, the default dtype and device, and where tensors reside."""

import pytest

import rillflow as flow
from tests.twins import agree, both, evaluated

TYPES = [
    "BoolTensor", "ByteTensor", "CharTensor", "ShortTensor", "IntTensor", "LongTensor",
    "HalfTensor", "BFloat16Tensor", "FloatTensor", "DoubleTensor",
]  # fmt: skip
MAKERS = ["fw.Tensor", "fw.FloatTensor", "fw.LongTensor", "fw.ones(1).double().new"]


@pytest.fixture(autouse=True)
def usual_defaults():
    yield
    both(lambda fw: fw.set_default_dtype(fw.float32))
    flow.set_default_device(None)


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize(
    "arguments",
    [
        "", "[]", "[1, 2]", "(2, 3)", "[[1.5], [2]]", "range(3)", "[True]", "np.arange(3)",
        "np.ones((1, 2), np.float32)", "[np.ones(2)]", "[fw.tensor(1)]", "[1], device='cpu'",
        "1.5", "None", "'12'", "[[1], [2, 3]]", "[1], dtype=fw.int32", "[1], requires_grad=True",
    ],
)  # fmt: skip
def test_data(make, arguments):
    agree(evaluated, f"{make}({arguments})", kind=False)


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize(
    "arguments",
    [
        "0",
        "3",
        "2, 3",
        "fw.Size([2, 3])",
        "size=(2, 3)",
        "np.int64(2)",
        "2, fw.tensor(3)",
        "2, 1.5",
    ],
)
def test_sizes(make, arguments):
    agree(evaluated, f"{make}({arguments}).zero_()", kind=False)


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_a_tensor_is_shared(make, dtype):
    expression = f"(lambda x: ({make}(x).add_(1), x))(fw.zeros(2, dtype=fw.{dtype}))"
    agree(evaluated, expression, kind=False)


@pytest.mark.parametrize("name", TYPES)
def test_typed_constructors(name):
    def uses(fw):
        kind, x = getattr(fw, name), fw.tensor([0.0, 2.0])
        made, named = kind([0, 1]), x.type(f"{fw.__name__}.{name}")
        checks = [isinstance(y, kind) for y in (made, x, 1)], kind.layout, kind.is_cuda
        return made, kind.dtype, named, x.type(kind), made.type(), fw.typename(made), checks

    assert agree(uses)


def test_complex_constructors():
    assert flow.ComplexFloatTensor([1j]).dtype is flow.complex64
    assert flow.ComplexDoubleTensor(2).type() == "rillflow.ComplexDoubleTensor"


@pytest.mark.parametrize(
    "expression",
    [
        "x.type(fw.int8), x.type(fw.float32) is x, x.long().type(fw.Tensor)",
        "x.type('torch.DoubleTensor')",
        "x.type('float')",
        "x.type(3)",
        "[fw.typename(y) for y in (1, [], int, np.ones(1))]",
        "x.is_signed(), x.byte().is_signed(), fw.is_signed(x.bool())",
        "x.is_mps, x.is_xpu, x.is_xla, x.is_mkldnn, x.is_nested, x.is_quantized, x.is_sparse_csr",
        "x.is_pinned(), x.is_inference(), fw.is_inference(x)",
        "x.const_data_ptr() == x.data_ptr()",
    ],
)
def test_questions(expression):
    agree(evaluated, f"(lambda x: ({expression}))(fw.ones(2))", kind=False)


def test_a_plain_tensor_stays_in_main_memory():
    x = flow.ones(2)
    assert (x.is_local, x.is_global, x.is_lazy) == (True, False, False)
    x.offload()
    assert not x.is_offloaded()
    x.load()
    assert x.pin_memory().tolist() == [1, 1]


def test_subclasses():
    def uses(fw):
        class Tagged(fw.Tensor):
            pass

        x = fw.ones(2, requires_grad=True)
        view, leaf = x.as_subclass(Tagged), fw.Tensor._make_subclass(Tagged, x * 2, True)
        (view * leaf).sum().backward()
        return [type(y) is Tagged for y in (Tagged(2), view, leaf, x)], x.grad, leaf.grad

    assert agree(uses)
    with pytest.raises(TypeError, match="as_subclass: cls must be a subclass of Tensor"):
        flow.ones(1).as_subclass(int)


@pytest.mark.parametrize(
    "choice",
    [
        "set_default_dtype(fw.float64)",
        "set_default_dtype(fw.float16)",
        "set_default_dtype(fw.bfloat16)",
        "set_default_tensor_type(fw.DoubleTensor)",
        "set_default_tensor_type('torch.DoubleTensor')",
        "set_default_dtype(fw.int64)",
        "set_default_dtype('float64')",
        "set_default_tensor_type(fw.LongTensor)",
    ],
)
def test_the_default_dtype_reaches_everything(choice):
    def dtypes(fw):
        whole = fw.arange(2)
        before = whole / 2, whole * 0.5  # Plans that are cached must not outlive the change.
        evaluated(fw, f"fw.{choice}")
        made = fw.tensor(1.5), fw.Tensor(1), fw.ones(1), fw.rand(1), fw.linspace(0, 1, 2)
        computed = whole / 2, whole * 0.5, whole.exp(), fw.nn.Linear(1, 1).weight
        return fw.get_default_dtype(), [x.dtype for x in (*before, *made, *computed)]

    agree(dtypes)


def test_the_default_device():
    x = flow.ones(1)
    flow.set_default_device("meta")
    assert flow.get_default_device() == flow.device("meta")
    made = flow.ones(1), flow.tensor([1]), flow.rand(1), flow.arange(2), flow.nn.Linear(1, 1).bias
    assert all(y.is_meta for y in made)
    assert all(y.is_cpu for y in (x + 1, x[[0]], flow.ones_like(x), x.new_tensor([1])))
    with flow.device("cpu"):
        assert flow.ones(1).is_cpu
    with pytest.raises(RuntimeError, match="set_default_device: device 'cuda' is not available"):
        flow.set_default_device("cuda")
