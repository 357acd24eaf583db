"""What PyTorch has and rillflow lacks can be named, but never passes for a feature."""

import contextlib
import dataclasses
import gzip
import importlib.util
import sys
import typing
import warnings
from importlib import import_module as imported

import pytest
import torch as real_torch

import rillflow as flow
from rillflow.mock_torch import _index, enable


@pytest.fixture(autouse=True)
def aliases():
    with enable():
        imported("torch")
        yield


def test_the_index_is_of_the_pytorch_that_is_reported():
    version = gzip.decompress(_index.FILE.read_bytes()).partition(b"\n")[0].decode()
    assert version == flow.__version__ == real_torch.__version__.partition("+")[0]
    for module in real_torch.nn, real_torch.nn.functional, real_torch.utils.data:
        for name in dir(module):
            path = f"{module.__name__}.{name}"
            assert name.startswith("__") or _index.find(path) or _index.is_module(path), path


def check_names(modules):
    for path in modules:
        module = imported(path)
        for name in _index.names_in(path):
            entry = _index.find(f"{path}.{name}")
            if entry.kind is not _index.Kind.FOREIGN:  # It would import other libraries.
                getattr(module, name)


def test_the_names_of_the_main_modules_can_be_imported():
    check_names(["torch", "torch._C", "torch._ops", *_index.modules_under("torch.nn")])


@pytest.mark.slow
@pytest.mark.repetition
def test_every_name_can_be_imported():
    optional = () if importlib.util.find_spec("tensorboard") else "torch.utils.tensorboard"
    check_names(x for x in _index.modules_under("torch") if not x.startswith(optional))


def test_a_name_that_pytorch_lacks_raises_as_it_does_there():
    with pytest.raises(ModuleNotFoundError, match=r"torch\._inductor\.absent"):
        imported("torch._inductor.absent")
    with pytest.raises(ImportError, match="absent"):
        from torch._inductor import absent  # noqa: F401
    for owner in flow, flow.mtia, flow.Tensor, flow.ops.aten, flow._C._onnx.TrainingMode:
        with pytest.raises(AttributeError, match="absent"):
            _ = owner.absent


def test_a_placeholder_serves_as_a_type():
    from torch._ops import OpOverload
    from torch.package import PackageExporter
    from torch.utils.data.dataset import _T_co

    class Mine(flow.nn.Module, PackageExporter, typing.Generic[_T_co], option=1):
        pass

    @dataclasses.dataclass
    class Settings:
        op: OpOverload | None = None
        exporters: dict[str, PackageExporter[int]] | None = None
        mode: int = flow._C._onnx.TrainingMode.EVAL

    assert not isinstance(1, OpOverload | Mine) and issubclass(Mine, PackageExporter)
    assert typing.get_type_hints(Settings)["op"] == OpOverload | None
    assert PackageExporter is imported("torch.package.package_exporter").PackageExporter
    with pytest.raises(NotImplementedError, match=r"rillflow lacks torch\.package\.PackageExp"):
        Mine()


USES = "x()", "x[0]", "[*x]", "len(x)", "int(x)", "x < 1", "2 * x", "1 in x", "x.member()"


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", ["quint4x2", "fbgemm_linear_int8_weight", "ops.aten._nnz.default"])
def test_a_use_raises_and_names_it(name, use):
    x = eval(f"flow.{name}")
    assert not x
    with pytest.raises(NotImplementedError, match=rf"rillflow lacks torch\.{name}"):
        eval(use)


def test_errors_and_warnings_can_be_caught_and_filtered():
    with pytest.raises(KeyError), warnings.catch_warnings():
        warnings.simplefilter("ignore", flow.onnx.errors.OnnxExporterWarning)
        with contextlib.suppress(flow.package.PackagingError):
            raise KeyError


def test_a_decorator_lets_its_module_load():
    from torch.utils.data import functional_datapipe

    @functional_datapipe("name")
    def decorated():
        return 1

    with pytest.raises(NotImplementedError, match="functional_datapipe"):
        decorated()
    with pytest.raises(NotImplementedError, match="functional_datapipe"):
        functional_datapipe("name")


def test_tests_for_features_find_none():
    assert importlib.util.find_spec("torch.mtia.memory") is None
    assert importlib.util.find_spec("torch.package") is None
    assert importlib.util.find_spec("torch.nn.attention.flex_attention") is None
    for _ in "before an import", "after one":
        assert not hasattr(flow, "mtia") and getattr(flow, "quint4x2", 1) == 1
        assert not hasattr(flow.Tensor, "to_mkldnn") and not hasattr(flow.ones(1), "to_mkldnn")
        assert not hasattr(flow.ops, "absent") and not hasattr(flow.ops.aten, "_nnz")
        assert not hasattr(flow.package.PackageExporter, "close")
        from torch.mtia import memory  # noqa: F401
    assert flow.mtia.is_available() is False and flow.mtia.device_count() == 0
    assert not flow.Tensor.to_mkldnn and not flow._C._has_mkldnn


@pytest.mark.parametrize(
    ("statement", "error", "is_found"),
    [
        ("import torch._inductor.codecache", "ImportError", False),
        ("import torch._inductor.codecache as c", "(OSError, ImportError)", False),
        ("from torch import package", "ModuleNotFoundError, ImportError", False),
        ("from torch.package import PackageExporter", "ImportError", False),
        ("from torch.package import PackageExporter", "Exception", False),
        ("x = torch.quint4x2", "AttributeError", False),
        ("x = torch.fbgemm_linear_int8_weight()", "AttributeError", False),
        ("from torch.package import PackageExporter", "KeyError", True),
        ("import torch; from torch.package import PackageExporter", "ImportError", True),
        ("from torch.package import PackageExporter as P; isinstance(1, P)", "Exception", True),
        ("isinstance(1, torch.package.PackageExporter)", "AttributeError", True),
        ("from torch.functional import einsum", "ImportError", True),
        ("import torch.functional", "ImportError", True),
        ("x = torch._C._nn.gelu", "AttributeError", True),
    ],
)
def test_a_try_with_another_path_takes_it(statement, error, is_found, tmp_path):
    source = f"try:\n    {statement}\n    found = True\nexcept ({error}):\n    found = False\n"
    (file := tmp_path / "library.py").write_text(source)
    exec(compile(source, file, "exec"), names := {"torch": flow})
    assert names["found"] is is_found


def test_an_import_that_is_required_or_suppressed():
    try:
        from torch.package import PackageExporter
    except ImportError as error:
        raise RuntimeError("this library needs PyTorch") from error
    with contextlib.suppress(ImportError):
        from torch.package import PackageImporter as PackageExporter
    assert PackageExporter.__name__ == "PackageExporter"


def test_what_rillflow_has_is_there_by_all_of_pytorchs_names():
    from torch._C._nn import gelu
    from torch.functional import einsum
    from torch.jit.annotations import List
    from torch.nn.modules.conv import F, Parameter

    assert (gelu, einsum, F, Parameter) == (
        F.gelu,
        flow.einsum,
        flow.nn.functional,
        flow.nn.Parameter,
    )
    assert List is typing.List and flow._VF.cat is flow.cat  # noqa: UP006


def test_a_name_that_rillflow_gains_takes_the_placeholders_place(monkeypatch):
    assert not flow.quint4x2
    monkeypatch.setitem(vars(flow), "quint4x2", gained := object())
    assert flow.quint4x2 is gained


def test_a_stub_module_does_not_hide_a_function_of_its_name(monkeypatch):
    monkeypatch.setitem(vars(flow), "package", len)
    imported("torch.package")
    assert flow.package is len and type(flow) is type(sys)


@pytest.mark.parametrize("call", ["x.to(q)", "x * q", "x.copy_(q)", "flow.sin(q)", "x.view(q)"])
def test_an_operator_names_a_placeholder_that_it_is_given(call):
    with pytest.raises((TypeError, NotImplementedError), match=r"torch\.quint4x2"):
        eval(call, {"flow": flow, "x": flow.ones(2), "q": flow.quint4x2})


def test_the_compilers_settings_can_be_read_set_and_patched():
    from torch._dynamo import config

    assert config is imported("torch._dynamo.config") and config.suppress_errors is False
    flow._dynamo.config.suppress_errors = True
    with flow._inductor.config.patch(max_autotune=True):
        assert config.patch(verbose=True)(len)([1]) == 1 and config.suppress_errors


def test_functorch_is_an_alias_too():
    from functorch import grad, make_functional

    assert grad is flow.func.grad and not make_functional
    with pytest.raises(ModuleNotFoundError):
        imported("functorch.absent")


def test_a_programs_own_code_is_never_passed_over_as_false():
    from torch.utils.data import functional_datapipe

    class Exporter(flow.package.PackageExporter):
        pass

    @functional_datapipe("name")
    def callback():
        pass

    assert Exporter and callback and not functional_datapipe


def test_a_placeholder_as_an_argument_is_not_taken_for_none():
    with pytest.raises(NotImplementedError, match="PackageExporter"):
        imported("rillflow.vision.models").resnet18(norm_layer=flow.package.PackageExporter)
    with pytest.raises(NotImplementedError, match="_mkldnn"):
        flow.ones(2).to_sparse(layout=flow._mkldnn)


def test_a_lost_registration_warns():
    from torch.utils.flop_counter import register_flop_formula

    with pytest.warns(UserWarning, match="register_flop_formula") as caught:

        @register_flop_formula(flow.ops.aten.sin)
        def formula(shape):
            return 1

    assert len(caught) == 1


def test_a_kernel_that_is_registered_runs():
    op = flow.library.custom_op("tests::kernels", lambda x: x + 1, mutates_args=())
    op.register_autograd(lambda ctx, grad: grad * 5)
    op.register_kernel("cuda", lambda x: x + 2)
    x = flow.zeros(1, requires_grad=True)
    assert op(x).item() == 1

    @flow.library.register_kernel("tests::kernels", "cpu")
    def on_cpu(x):
        return x + 3

    (y := op(x)).backward()
    assert (y.item(), x.grad.item()) == (3, 5)
