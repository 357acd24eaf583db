"""The name that a program imports picks its dialect, and with it the package's name."""

import contextlib
import copy
import dataclasses
import inspect
import io
import json
import os
import pickle
import subprocess
import sys
import textwrap
import typing
from importlib import import_module as imported

import numpy as np
import pytest
import torch

import rillflow as flow
from rillflow import nn
from rillflow._core import dialect
from rillflow._core.dispatch import operator
from rillflow.mock_torch import disable, enable

NAMESPACES = "", ".nn", ".optim", ".optim.lr_scheduler", ".utils.data", ".distributions", ".amp"


@contextlib.contextmanager
def program(package):
    with enable() if package != "rillflow" else contextlib.nullcontext():
        yield imported(package)


def package():
    return dialect.current().package


def classes():
    """Each public class that PyTorch has too, and PyTorch's."""
    for path in NAMESPACES:
        ours, theirs = imported(f"rillflow{path}"), imported(f"torch{path}")
        for name, value in vars(ours).items():
            if isinstance(value, type) and name[0] != "_" and hasattr(theirs, name):
                yield value, getattr(theirs, name)


def test_the_first_import_picks_and_disable_puts_everything_back():
    def state():
        modules = [(type(cls.__module__), cls.__module__) for cls, _ in classes()]
        return package(), modules, inspect.getfile, dict(os.environ), pickle.dumps(nn.Linear, 2)

    before = state()
    with enable():
        assert package() == "rillflow"
        imported("flowvision"), imported("torch")
        assert package() == "oneflow"
        with disable():
            assert state() == before
        with enable(lazy=True):
            imported("torch")
            assert package() == "oneflow"
        assert (package(), nn.Linear.__module__) == ("oneflow", "oneflow.nn.modules.linear")
    assert state() == before


def texts(torch):
    x = torch.ones(2, dtype=torch.float16)
    constants = x.dtype, x.layout, torch.channels_last, x.shape
    layer = torch.nn.Linear(1, 1)
    kinds = [type(value) for value in (x, layer.weight, layer, x.device, *constants)]
    return [
        *map(str, (*constants, *kinds, x, layer.weight.data.long()[:0, 0])),
        x.type(),
        x.type(torch.zeros(1).type()).type(),
        *map(torch.typename, (x, layer, torch.FloatTensor, torch.nn.functional.dropout)),
        *(f.__module__ for f in (torch.cat, torch.nn.init.normal_, torch.save)),
    ]


@pytest.mark.parametrize("name", ["torch", "oneflow"])
def test_texts_have_the_name_that_the_program_imports(name):
    expected = [text.replace("torch", name) for text in texts(torch)]
    with program(name):
        assert texts(flow) == expected and flow.__name__ == "rillflow"
        assert repr(nn.Linear(1, 2)) == "Linear(in_features=1, out_features=2)"
        with pytest.raises(RuntimeError, match=rf"{name}\.int64"):
            flow.arange(2).mean()
        assert json.dumps(flow.vision.models.ResNet.__module__).endswith('vision.models.resnet"')


def test_classes_have_pytorchs_paths_and_keep_their_sources_and_hints():
    def hints(cls):
        with contextlib.suppress(NameError, TypeError):
            return typing.get_type_hints(cls)

    pairs = list(classes())
    before = {cls: hints(cls) for cls, _ in pairs}
    sources = {cls: inspect.getsource(cls) for cls in (nn.Linear, nn.LazyLinear, flow.no_grad)}
    with program("torch"):
        wrong = [(ours, theirs) for ours, theirs in pairs if ours.__module__ != theirs.__module__]
        assert not wrong
        for cls, _ in pairs:
            assert getattr(imported(cls.__module__), cls.__qualname__) is cls
            assert before.get(cls) in (None, hints(cls)), cls
        assert {cls: inspect.getsource(cls) for cls in sources} == sources
        fields = [("kind", str, nn.Linear.__module__)]
        block = dataclasses.make_dataclass("Block", fields, bases=(nn.Module,))
        assert dataclasses.asdict(block()) == {"kind": "torch.nn.modules.linear"}


def belongings():
    model = nn.Sequential(nn.TransformerEncoderLayer(2, 1, 2), nn.LazyLinear(2))
    schedule = flow.optim.lr_scheduler.StepLR(flow.optim.Adam(model[0].parameters()), 2)
    constants = flow.float16, flow.strided, flow.Size([2]), flow.device("cpu"), flow.Generator()
    names = nn.LazyLinear, nn.functional.gelu, flow.cat, flow.Tensor, flow.no_grad
    return model[0], schedule, flow.distributions.Normal(0.0, 1.0), *constants, names


@pytest.mark.parametrize("writer", ["rillflow", "torch", "oneflow"])
def test_what_one_dialect_stores_any_other_opens(writer):
    with program(writer):
        originals = belongings()
        pickles = [pickle.dumps(originals, protocol) for protocol in (2, 4, 5)]
        flow.save(originals, file := io.BytesIO())
    for reader in "rillflow", "torch", "oneflow":
        with program(reader):
            saved = flow.load(io.BytesIO(file.getvalue()), weights_only=False)
            for loaded in *map(pickle.loads, pickles), saved, copy.deepcopy(originals):
                assert list(map(type, loaded)) == list(map(type, originals))
                assert loaded[-1] == originals[-1]
                assert flow.equal(loaded[0].linear1.weight, originals[0].linear1.weight)


def test_a_modules_name_survives_as_a_value():
    with program("torch"):
        for protocol in 2, 4:
            stored = pickle.dumps(flow.optim.Adam.__module__, protocol)
            assert pickle.loads(stored) == "torch.optim.adam"


def test_yaml_writes_a_modules_name_as_text(monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "yaml"]:
        monkeypatch.delitem(sys.modules, name)
    for _ in "imported under the aliases", "imported before them":
        with program("torch"):
            yaml, value = imported("yaml"), {"module": nn.ReLU.__module__}
            for writer in yaml.SafeDumper, yaml.Dumper:
                assert yaml.dump(value, Dumper=writer) == "module: torch.nn.modules.activation\n"
                del writer.yaml_representers[dialect.ModuleName]


@pytest.mark.parametrize("name", list(dialect.DIALECTS))
def test_every_operator_can_be_pickled(name):
    forms = [form for form in operator.NAMESPACES if form is not operator.PROPERTY]
    operators = [x for form in forms for x in operator.NAMESPACES[form].values()]
    with program(name):
        pickles = [pickle.dumps(operators, protocol) for protocol in (2, 5)]
    assert list(map(pickle.loads, pickles)) == [operators] * 2


@pytest.mark.parametrize("name", list(dialect.DIALECTS))
def test_only_oneflows_tensor_copies_an_array(name):
    array = np.zeros(2, np.float32)
    with dialect.selected(name):
        tensors = flow.Tensor(array), flow.FloatTensor(array), flow.from_numpy(array)
    array += 1
    assert [x[0].item() for x in tensors] == [name != "oneflow", name != "oneflow", 1]


@pytest.mark.slow
def test_children_and_libraries_follow_the_script(tmp_path):
    (tmp_path / "library.py").write_text(
        "import torch\ndef report(): return str(torch.int8), torch.nn.ReLU.__module__\n"
    )
    (script := tmp_path / "script.py").write_text(
        textwrap.dedent("""
            import multiprocessing, subprocess, sys
            import joblib, library

            if __name__ == "__main__":
                import oneflow
                found = [library.report()]
                for method in multiprocessing.get_all_start_methods():
                    with multiprocessing.get_context(method).Pool(1) as pool:
                        found.append(pool.apply(library.report))
                oneflow.mock_torch.disable(), oneflow.mock_torch.enable()
                print(*{*found, library.report()})
                print(*joblib.Parallel(2)([joblib.delayed(str)(oneflow.int8)]), flush=True)
                subprocess.run([sys.executable, "-c", "import torch; print(torch.int8)"])
        """)
    )
    output = subprocess.check_output([sys.executable, "-m", "rillflow", "run", script], text=True)
    assert output.splitlines() == [
        "('oneflow.int8', 'oneflow.nn.modules.activation')",
        *["oneflow.int8"] * 2,
    ]


def test_only_oneflow_compares_a_number_with_a_tensor():
    with program("oneflow") as fw:
        assert fw.gt(2, fw.tensor([1, 3])).tolist() == [True, False]
        with pytest.raises(TypeError, match="an operand must be a tensor"):
            fw.gt(2, 3)
    for name in "rillflow", "torch":
        with program(name) as fw, pytest.raises(TypeError, match="input must be a tensor"):
            fw.gt(2, fw.tensor([1, 3]))
