import io
import sys
import zipfile

import pytest

import rillflow as flow
from rillflow import hub

HUBCONF = '''
dependencies = ["torch", "numpy"]

def layer(inputs, outputs=1):
    """A linear layer."""
    import torch, hub_test_neighbour

    return torch.nn.Linear(inputs, outputs * hub_test_neighbour.FACTOR)

def _helper(): ...
'''


def publish(site, ref, hubconf):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("nets-main/hubconf.py", hubconf)
        archive.writestr("nets-main/hub_test_neighbour.py", "FACTOR = 2")
    site.publish(f"ada/nets/archive/{ref}.zip", file.getvalue())


def answer(monkeypatch, text):
    monkeypatch.setattr(sys, "stdin", terminal := io.StringIO(text))
    terminal.isatty = lambda: True


def test_a_repository_is_downloaded_once_and_run(site):
    publish(site, "HEAD", HUBCONF)
    path = list(sys.path)
    assert hub.list("ada/nets", trust_repo=True) == ["layer"]
    assert hub.help("ada/nets", "layer") == "A linear layer."
    with flow.mock_torch.enable():
        layer = hub.load("ada/nets", "layer", 3, outputs=2)
    assert type(layer) is flow.nn.Linear and layer.weight.shape == (4, 3)
    assert len(site.requests) == 1 and sys.path == path


def test_force_reload_replaces_the_copy_only_with_a_good_one(site):
    publish(site, "HEAD", "def old(): ...")
    hub.list("ada/nets", trust_repo=True)
    site.publish("ada/nets/archive/HEAD.zip", b"<html>")
    with pytest.raises(RuntimeError, match="not a zipped folder"):
        hub.list("ada/nets", force_reload=True)
    publish(site, "HEAD", "def new(): ...")
    assert hub.list("ada/nets") == ["old"]
    assert hub.list("ada/nets", force_reload=True) == ["new"]


def test_a_ref_is_a_branch_or_a_tag_unless_validation_is_skipped(site):
    for ref, name in [("refs/heads/fix/a", "branch"), ("refs/tags/v1", "tag"), ("0abc", "commit")]:
        publish(site, ref, f"def {name}(): ...")
    assert hub.list("ada/nets:fix/a", trust_repo=True) == ["branch"]
    assert hub.list("ada/nets:v1") == ["tag"]
    with pytest.raises(ValueError, match=r"0abc.*skip_validation"):
        hub.list("ada/nets:0abc")
    assert hub.list("ada/nets:0abc", skip_validation=True) == ["commit"]


def test_nothing_is_downloaded_or_run_without_consent(site, monkeypatch):
    publish(site, "HEAD", HUBCONF)
    monkeypatch.setattr(sys, "stdin", io.StringIO("y\n"))  # A pipe is not the user.
    with pytest.raises(RuntimeError, match="trust_repo=True"):
        hub.list("ada/nets")
    answer(monkeypatch, "\nyes\nno\n")
    with pytest.raises(RuntimeError, match="trust_repo=True"):
        hub.list("ada/nets")
    assert not site.requests
    assert hub.list("ada/nets") == hub.list("ada/nets") == ["layer"]  # It asks only once.
    with pytest.raises(RuntimeError, match="trust_repo=True"):
        hub.list("ada/nets", trust_repo=False)


@pytest.mark.parametrize("name", ["nets", "a/b/c", "../nets", "ada/..", "ada/nets:../x", "a/b:"])
def test_a_wrong_name_is_refused(name):
    with pytest.raises(ValueError, match="named 'owner/name'"):
        hub.list(name, trust_repo=True)


def test_a_local_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no hubconf\.py"):
        hub.load(tmp_path, "one", source="local")
    (tmp_path / "hubconf.py").write_text("def one(): return 1")
    assert hub.load(tmp_path, "one", source="local") == 1
    with pytest.raises(RuntimeError, match=r"no 'two'; it offers \['one'\]"):
        hub.load(tmp_path, "two", source="local")
    with pytest.raises(ValueError, match="source must be"):
        hub.load(tmp_path, "one", source="gitlab")
    (tmp_path / "hubconf.py").write_text("dependencies = ['numpy', 'absent_package']")
    with pytest.raises(RuntimeError, match="needs absent_package,"):
        hub.load(tmp_path, "one", source="local")


def test_pytorchs_copy_of_a_repository_is_used_with_consent(site, pytorchs_folder):
    (folder := pytorchs_folder / "ada_nets_main").mkdir(parents=True)
    (folder / "hubconf.py").write_text("def old(): ...")
    publish(site, "HEAD", HUBCONF)
    with pytest.raises(RuntimeError, match="trust_repo=True"):
        hub.list("ada/nets")
    assert hub.list("ada/nets", trust_repo=True) == hub.list("ada/nets:main") == ["old"]
    assert hub.list("ada/nets", force_reload=True) == hub.list("ada/nets") == ["layer"]
