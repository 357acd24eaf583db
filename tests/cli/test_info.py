import importlib.metadata

import rillflow as flow
from rillflow import _extras


def facts(outcome):
    assert outcome.status == 0
    pairs = (line.split("  ", 1) for line in outcome.out.splitlines())
    return {name: fact.strip() for name, fact in pairs}


def test_reports_this_installation(command, monkeypatch, tmp_path):
    monkeypatch.setenv("RILLFLOW_CACHE_DIR", str(tmp_path))
    found = facts(command("info"))
    assert found["rillflow"] == flow.__version__
    assert found["threads"].startswith(f"{flow.get_num_threads()},")
    assert found["vector width"].split()[0] in ("128", "256", "512")
    assert found["cache"].startswith(f"{tmp_path / 'kernels'}, 0 kernels")
    assert found["extra digits"] == found["extra distributed"] == "works"


def test_names_what_is_broken(command, monkeypatch, tmp_path):
    (tmp_path / "mpi4py.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(_extras, "NAMES", ["distributed"])  # Each trial starts a process.
    monkeypatch.setenv("RILLFLOW_CACHE_DIR", str(tmp_path / "mpi4py.py"))
    found = facts(command("info"))
    assert "not in use" in found["cache"]
    assert found["extra distributed"] == f"missing; {_extras.advice('distributed')}"


def test_advice_names_the_packages_of_an_extra(monkeypatch):
    lines = ["numpy>=2", "a>=1; extra == 'digits'", "b; extra == 'dev'", "c; extra == 'digits'"]
    monkeypatch.setattr(importlib.metadata, "requires", lambda name: lines)
    assert _extras.advice("digits") == "run `pip install 'a>=1' c`"
    assert _extras.advice("distributed").endswith("`pip install '.[distributed]'`")
