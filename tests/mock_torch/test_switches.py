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
