"""An installed torchvision runs on the aliases. `tests/ecosystem` tries the real one."""

import io
import os
import subprocess
import sys
from importlib import import_module, metadata
from importlib.machinery import EXTENSION_SUFFIXES

import pytest

import rillflow as flow
from rillflow.mock_torch import enable

FILES = {
    "torchvision/__init__.py": "import torch\nfrom . import extension, _meta_registrations, models",
    "torchvision/extension.py": "raise SystemExit('this would load the native library')",
    "torchvision/_meta_registrations.py": "raise SystemExit('this needs the dispatcher')",
    "torchvision/models.py": "import torch\nclass ResNet(torch.nn.Linear): pass",
    f"torchvision/_C{EXTENSION_SUFFIXES[-1]}": "not a library",
    "torchvision-9.9.dist-info/METADATA": "Metadata-Version: 2.1\nName: torchvision\nVersion: 9.9",
}


@pytest.fixture
def site(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def test_its_python_runs_and_its_libraries_do_not(site):
    own = flow.vision.models.ResNet
    with enable():
        vision, torch = import_module("torchvision"), import_module("torch")
        assert vision.models.ResNet.__base__ is flow.nn.Linear and vision.extension._has_ops()
        assert metadata.version("torchvision") == "9.9"
        assert own.__module__ == "rillflow.vision.models.resnet"
        assert torch.ops.torchvision.nms(flow.eye(2, 4), flow.tensor([1.0, 2]), 0.5)[0] == 1
        with pytest.raises(ImportError, match="compiled for PyTorch"):
            import_module("torchvision._C")
        with pytest.raises(ModuleNotFoundError):
            import_module("torchvision.transforms")
    assert "torchvision" not in sys.modules  # It holds rillflow's classes.


def test_pickles_give_its_classes(site):
    with enable():
        model = import_module("torchvision.models").ResNet(2, 3)
        flow.save(model, file := io.BytesIO())
        assert type(flow.load(io.BytesIO(file.getvalue()), weights_only=False)) is type(model)


@pytest.mark.slow
def test_children_get_it_too(site):
    child = "import torchvision; print(torchvision.models.ResNet.__base__.__module__)"
    (site / "main.py").write_text(
        f"import subprocess, sys; subprocess.run([sys.executable, '-P', '-c', {child!r}])"
    )
    command = [sys.executable, "-m", "rillflow", "run", site / "main.py"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output(command, env=environment) == b"torch.nn.modules.linear\n"
