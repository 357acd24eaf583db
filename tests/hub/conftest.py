import functools
import http.server
import threading
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from rillflow.hub import _downloads, _github


class Site(NamedTuple):
    url: str
    folder: Path
    requests: list[str]
    refusals: list[tuple[int, str | None]]
    """The status and the Retry-After of the next answers."""

    def publish(self, name, data):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        return f"{self.url}/{name}"


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    """A web server of our own, which also stands for GitHub; and an empty download folder."""
    requests, refusals = [], []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

        def do_GET(self):
            if not refusals:
                return super().do_GET()
            status, pause = refusals.pop(0)
            self.send_response(status)
            if pause is not None:
                self.send_header("Retry-After", pause)
            self.end_headers()

        def copyfile(self, source, target):
            requests.append(self.path)
            target.write(source.read(5 if "breaks-off" in self.path else -1))

    (folder := tmp_path / "site").mkdir()
    handler = functools.partial(Handler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(_github, "_GITHUB", url)
        monkeypatch.setattr(_downloads, "_chosen_folder", str(tmp_path / "hub"))
        (thread := threading.Thread(target=server.serve_forever, args=(0.01,))).start()
        yield Site(url, folder, requests, refusals)
        server.shutdown()
        thread.join()


@pytest.fixture
def pytorchs_folder(site, tmp_path, monkeypatch):
    """Where PyTorch keeps downloads, when no folder is chosen."""
    monkeypatch.setattr(_downloads, "_chosen_folder", None)
    monkeypatch.delenv("TORCH_HOME", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("RILLFLOW_CACHE_DIR", str(tmp_path / "ours"))
    return Path(torch.hub.get_dir())
