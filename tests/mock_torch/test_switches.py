import importlib
import os
import subprocess
import sys
from importlib import metadata

import pytest
import torch

import rillflow as flow
from rillflow.mock_torch import disable, enable

imported = importlib.import_module


def test_with_blocks_nest_and_bring_the_real_modules_back():
    finders = list(sys.meta_path)
    with enable():
        assert imported("torch.nn.functional") is flow.nn.functional
        with disable():
            assert imported("torch") is torch
        assert imported("torch") is imported("oneflow") is flow
    assert imported("torch.nn.functional") is torch.nn.functional
    assert sys.meta_path == finders and "oneflow" not in sys.modules


def test_calls_act_at_once():
    enable()
    try:
        enable()
        assert imported("torch") is flow
    finally:
        disable()
    assert imported("torch") is torch


def test_extra_dict_adds_packages():
    with enable(extra_dict={"pictures": "flowvision", "sklearn": "absent_package"}):
        assert imported("pictures.models") is flow.vision.models
        with pytest.raises(ModuleNotFoundError, match="absent_package"):
            imported("sklearn")
    with pytest.raises(ModuleNotFoundError):
        imported("pictures")


def test_refusals_change_nothing():
    for version in "new", "2.1\nRequires-Dist: other":
        with pytest.raises(ValueError, match="mock_version"):
            enable(mock_version=version)
    with pytest.raises(TypeError, match="required_dependencies"):
        enable(required_dependencies="timm")
    with pytest.raises(ValueError, match="extra_dict"):
        enable(extra_dict={"json": "json.decoder"})
    assert imported("torch") is torch


def test_versions_are_pytorchs_while_the_aliases_are_on():
    own, environment = flow.__version__, dict(os.environ)
    with enable():
        assert flow.__version__ == metadata.version("torch") == "2.13.0"
        assert flow.__version__ >= "2.8" and flow.__version__ < (2, 14)
        with enable(mock_version="2.6.1"):
            assert flow.__version__ == metadata.version("torch") == "2.6.1"
    assert flow.__version__ == own and os.environ == environment


def test_named_packages_are_imported_afresh(tmp_path, monkeypatch):
    (tmp_path / "holder.py").write_text("import torch")
    monkeypatch.syspath_prepend(tmp_path)
    assert imported("holder").torch is torch
    with enable(main_pkg="holder"):
        assert imported("holder").torch is flow
    assert sys.modules.pop("holder").torch is torch


@pytest.mark.slow
def test_launched_ranks_inherit_the_aliases(tmp_path):
    (script := tmp_path / "rank.py").write_text("import torch.nn; print(torch.__name__)")
    launch = ["-m", "rillflow", "run", "-m", "torch.distributed.launch", script]
    assert subprocess.check_output([sys.executable, *launch], text=True, timeout=60) == "rillflow\n"


@pytest.mark.slow
def test_a_shell_gets_the_aliases_and_a_program_can_leave_them():
    program = (
        "import torch; print(torch.__name__, torch.absent); torch.mock_torch.disable();"
        "import importlib.util as u; print(u.find_spec('torch').origin)"
    )
    shell = 'eval "$("$0" -m rillflow.mock_torch --lazy)"; "$0" -c "$1"'
    output = subprocess.check_output(["sh", "-c", shell, sys.executable, program], text=True)
    assert output.splitlines() == ["rillflow <placeholder for torch.absent>", torch.__file__]


def test_the_environment_can_forbid_the_aliases(monkeypatch, tmp_path):
    (tmp_path / "torch.py").write_text("print('real')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with enable():
        monkeypatch.setenv("ONEFLOW_DISABLE_MOCK_TORCH", "1")
        assert subprocess.check_output([sys.executable, "-c", "import torch"]) == b"real\n"
    with enable():
        assert imported("torch") is torch
    monkeypatch.setenv("ONEFLOW_DISABLE_MOCK_TORCH", "0")
    with enable():
        assert imported("torch") is flow


def test_the_shell_switch_takes_its_defaults_from_the_environment(monkeypatch, capsys):
    monkeypatch.setenv("ONEFLOW_MOCK_TORCH_LAZY", "1")
    monkeypatch.setattr(sys, "argv", ["mock_torch"])
    imported("rillflow.mock_torch.__main__")._main()
    assert '"lazy": true, "verbose": false' in capsys.readouterr().out


def test_oneflow_alone_leaves_pytorch_real():
    with enable():
        imported("torch")
        with enable(oneflow_only=True):
            assert imported("torch") is torch and imported("oneflow") is flow
            assert imported("flowvision.models") is flow.vision.models
            assert imported("torch.nn").Linear.__module__ == "torch.nn.modules.linear"
            assert (str(flow.float32), flow.__version__) == ("oneflow.float32", "1.0.0")
            assert metadata.version("torch") == torch.__version__
            assert imported("oneflow.package.analyze").__name__ == "oneflow.package.analyze"


@pytest.fixture
def real_flowvision(tmp_path):
    (package := tmp_path / "flowvision").mkdir()
    (package / "__init__.py").write_text("import oneflow\nfrom flowvision import models")
    (package / "models.py").write_text("from oneflow.nn import Linear")
    return package


def test_an_installed_flowvision_runs_on_the_alias(real_flowvision, monkeypatch):
    own = flow.vision.models
    monkeypatch.syspath_prepend(real_flowvision.parent)
    with enable(extra_dict={"pictures": "flowvision"}):
        imported("oneflow")
        models = imported("flowvision.models")
        assert models is not own and models.Linear is flow.nn.Linear
        assert imported("pictures.models") is models and imported("torchvision.models") is own
        with pytest.raises(ModuleNotFoundError):
            imported("flowvision.transforms")
    assert "flowvision" not in sys.modules  # It holds rillflow's classes.


def test_a_folder_named_flowvision_is_not_the_package(tmp_path, monkeypatch):
    (tmp_path / "flowvision").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    with enable():
        assert imported("flowvision") is flow.vision


@pytest.mark.slow
def test_a_child_runs_oneflows_doctor():
    with enable():
        output = subprocess.check_output([sys.executable, "-m", "oneflow", "--doctor"], text=True)
    assert "version: rillflow " in output


@pytest.mark.slow
def test_children_inherit_oneflow_alone_and_the_real_flowvision(real_flowvision):
    folder = real_flowvision.parent
    (folder / "site").mkdir()
    (folder / "site/torch.py").write_text("name = 'real'")
    child = "import flowvision, torch; print(flowvision.models.Linear.__module__, torch.name)"
    (folder / "main.py").write_text(
        f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    )
    path = os.pathsep.join([str(folder / "site"), *sys.path])
    command = [sys.executable, "-m", "rillflow", "run", "--oneflow-only", "main.py"]
    output = subprocess.check_output(command, cwd=folder, env=os.environ | {"PYTHONPATH": path})
    assert output == b"oneflow.nn.modules.linear real\n"
