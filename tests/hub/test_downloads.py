import argparse
import hashlib
import io
import os
import pickle
import socket
import types
import urllib.error
import zipfile

import pytest
import torch

from rillflow import hub
from rillflow.hub import _downloads


def checkpoint(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return file.getvalue()


def test_the_folder_of_downloads(monkeypatch):
    monkeypatch.setattr(_downloads, "_chosen_folder", None)
    monkeypatch.delenv("TORCH_HOME", raising=False)
    monkeypatch.setenv("RILLFLOW_CACHE_DIR", "ours")
    assert hub.get_dir() == os.path.join("ours", "hub")
    monkeypatch.setenv("TORCH_HOME", "theirs")
    assert hub.get_dir() == os.path.join("theirs", "hub")
    hub.set_dir("~/chosen")
    assert hub.get_dir() == os.path.expanduser("~/chosen")


def test_a_download_is_checked_against_its_hash(site, tmp_path):
    url = site.publish("a.bin", data := os.urandom(3 * 2**19))
    hub.download_url_to_file(url, tmp_path / "a", hashlib.sha256(data).hexdigest()[:8])
    assert (tmp_path / "a").read_bytes() == data


@pytest.mark.parametrize(
    ("name", "prefix", "error", "cause"),
    [
        ("whole", "abc123", RuntimeError, "whole must start with abc123"),
        ("breaks-off", None, urllib.error.URLError, "after 5 of its 10 bytes"),
        ("absent", None, urllib.error.HTTPError, "404: cannot download .*absent"),
    ],
)
def test_a_failed_download_leaves_the_old_file(site, tmp_path, name, prefix, error, cause):
    site.publish("whole", bytes(10))
    site.publish("breaks-off", bytes(10))
    (path := tmp_path / "a").write_text("old")
    with pytest.raises(error, match=cause):
        hub.download_url_to_file(f"{site.url}/{name}", path, prefix)
    assert path.read_text() == "old" and sorted(os.listdir(tmp_path)) == ["a", "site"]


def test_an_unreachable_server_is_named(tmp_path):
    with socket.socket() as closed:  # The port is ours, and nothing listens on it.
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/a"
        with pytest.raises(urllib.error.URLError, match=f"{url}: .*refused"):
            hub.download_url_to_file(url, tmp_path / "a")


def test_a_missing_folder_is_reported_by_the_callers_name(site, tmp_path):
    with pytest.raises(FileNotFoundError, match="absent/a'"):
        hub.download_url_to_file(site.publish("a", b""), tmp_path / "absent/a")


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
def test_a_state_dict_is_downloaded_once(site, tmp_path, zipped):
    data = checkpoint({"w": torch.ones(2)}, _use_new_zipfile_serialization=zipped)
    name = f"net-{hashlib.sha256(data).hexdigest()[:8]}.pth"
    url = f"{site.publish(name, data)}?download=1"
    assert hub.load_state_dict_from_url(url, check_hash=True)["w"].tolist() == [1, 1]
    assert hub.load_state_dict_from_url(url, map_location="meta")["w"].is_meta
    assert len(site.requests) == 1 and os.listdir(tmp_path / "hub/checkpoints") == [name]


def test_a_checkpoint_in_a_zip_file_of_its_own(site, tmp_path):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.pth", checkpoint(torch.ones(1), _use_new_zipfile_serialization=False))
    url = site.publish("a.zip", file.getvalue())
    assert hub.load_state_dict_from_url(url, tmp_path / "mine", file_name="b.zip").item() == 1
    assert os.listdir(tmp_path / "mine") == ["b.zip"]


@pytest.mark.parametrize(("name", "error"), [("a.pt", ValueError), ("a-0123abcd.pt", RuntimeError)])
def test_check_hash_never_passes_unchecked(site, name, error):
    with pytest.raises(error, match="0123abcd"):
        hub.load_state_dict_from_url(site.publish(name, checkpoint(1)), check_hash=True)


def test_a_downloaded_file_runs_no_code_by_default(site):
    url = site.publish("a.pt", checkpoint(argparse.Namespace(lr=1)))
    with pytest.raises(pickle.UnpicklingError):
        hub.load_state_dict_from_url(url)
    assert hub.load_state_dict_from_url(url, weights_only=False).lr == 1


@pytest.fixture
def pauses(monkeypatch):
    """A clock that stands at the start of 1970, and notes what is slept."""
    pauses = []
    monkeypatch.setattr(_downloads, "time", types.SimpleNamespace(sleep=pauses.append, time=float))
    return pauses


def test_a_busy_server_is_asked_again_when_it_says(site, tmp_path, pauses):
    site.refusals.extend([(503, None), (429, "7"), (503, "Thu, 01 Jan 1970 00:00:30 GMT")])
    site.refusals.append((429, "soon"))
    hub.download_url_to_file(site.publish("a", b"data"), tmp_path / "a")
    assert (tmp_path / "a").read_bytes() == b"data" and pauses == [1, 7, 30, 8]


@pytest.mark.parametrize(
    ("refusal", "message", "count"),
    [((503, None), "503", 5), ((429, "3600"), "again in 3600 s", 0), ((403, "1"), "403", 0)],
)
def test_retries_end(site, tmp_path, pauses, refusal, message, count):
    site.refusals.extend([refusal] * 10)
    with pytest.raises(urllib.error.HTTPError, match=message):
        hub.download_url_to_file(site.publish("a", b"data"), tmp_path / "a")
    assert len(pauses) == count and not (tmp_path / "a").exists()


def test_what_pytorch_has_downloaded_is_used_unless_a_folder_is_chosen(
    site, tmp_path, pytorchs_folder
):
    url = site.publish("a.pth", checkpoint("first"))
    torch.hub.load_state_dict_from_url(url, progress=False)
    site.publish("a.pth", checkpoint("second"))
    assert hub.load_state_dict_from_url(url) == "first"
    assert hub.load_state_dict_from_url(url, tmp_path / "chosen") == "second"
    assert hub.load_state_dict_from_url(site.publish("b.pth", checkpoint(3))) == 3
    assert os.listdir(pytorchs_folder / "checkpoints") == ["a.pth"]
