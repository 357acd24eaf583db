"""Files from the web, and the folder that keeps them."""

from __future__ import annotations

import contextlib
import email.utils
import hashlib
import http.client
import os
import re
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from rillflow._codegen import cache
from rillflow.serialization import load
from rillflow.serialization._atomic import replacing

_HASH_IN_NAME = re.compile(r"-([0-9a-f]{8,64})\.")
_PIECE_SIZE = 2**20
_TIMEOUT_SECONDS = 60
_BUSY = (429, 502, 503, 504)
_PAUSES_SECONDS = (1, 2, 4, 8, 16)
"""Before each further request to a busy server, unless it says how long to wait."""
_LONGEST_PAUSE_SECONDS = 300

_chosen_folder: str | None = None


def get_dir() -> str:
    """The folder of downloads: `set_dir`'s, or `hub` in `TORCH_HOME` or in rillflow's cache."""
    home = os.environ.get("TORCH_HOME") or cache.directory().parent
    return _chosen_folder or os.path.join(os.path.expanduser(home), "hub")


def set_dir(d: str | os.PathLike[str]) -> None:
    """Keep later downloads in this folder."""
    global _chosen_folder
    _chosen_folder = os.path.expanduser(d)


def searched_folders() -> list[Path]:
    """`get_dir()` and, unless the user chose that, PyTorch's own folder, which we only read."""
    if _chosen_folder or os.environ.get("TORCH_HOME"):
        return [Path(get_dir())]
    home = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return [Path(get_dir()), Path(home, "torch", "hub")]


def _asked_pause(retry_after: str) -> float | None:
    """The wait that `Retry-After` asks for. The header gives either seconds or a date."""
    if retry_after.strip().isdecimal():
        return float(retry_after)
    with contextlib.suppress(ValueError, OverflowError):
        if date := email.utils.parsedate_tz(retry_after):
            return max(email.utils.mktime_tz(date) - time.time(), 0)
    return None


def _response(url: str, progress: bool) -> Any:
    request = urllib.request.Request(url, headers={"User-Agent": "rillflow.hub"})
    for usual in _PAUSES_SECONDS:
        try:
            return urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)
        except urllib.error.HTTPError as error:
            if error.code not in _BUSY:
                raise
            asked = _asked_pause(error.headers.get("Retry-After", ""))
            if (pause := usual if asked is None else asked) > _LONGEST_PAUSE_SECONDS:
                error.msg = f"{error.msg}; the server asks to try again in {pause:.0f} s"
                raise
            error.close()
            if progress:
                print(f"{url} is busy ({error.code}); waiting {pause:.0f} s", file=sys.stderr)
        time.sleep(pause)
    return urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)


def _pieces(url: str, progress: bool) -> Iterator[bytes]:
    try:
        with _response(url, progress) as response:
            size, received = int(response.headers.get("Content-Length", 0)), 0
            hidden = None if progress else True  # None shows the bar on a terminal only.
            with tqdm(total=size, unit="B", unit_scale=True, disable=hidden) as bar:
                while piece := response.read(_PIECE_SIZE):
                    received += len(piece)
                    bar.update(len(piece))
                    yield piece
    except urllib.error.HTTPError as error:
        error.msg = f"cannot download {url}: {error.msg}"
        raise
    except (OSError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", error)
        raise urllib.error.URLError(f"cannot download {url}: {cause}") from None
    if received < size:
        raise urllib.error.URLError(f"{url} broke off after {received} of its {size} bytes")


def download_url_to_file(
    url: str, dst: str | os.PathLike[str], hash_prefix: str | None = None, progress: bool = True
) -> None:
    """Save a URL as `dst`, once all of it has come and its SHA-256 starts with `hash_prefix`.

    A busy server is asked up to five more times, after the pause that it names.
    """
    digest = hashlib.sha256()
    with replacing(os.path.expanduser(dst)) as file:
        for piece in _pieces(url, progress):
            digest.update(piece)
            file.write(piece)
        if not digest.hexdigest().startswith((hash_prefix or "").lower()):
            raise RuntimeError(
                f"download_url_to_file: the SHA-256 of {url} must start with {hash_prefix}, got"
                f" {digest.hexdigest()}"
            )


def _load_unwrapped(path: Path, **options: Any) -> Any:
    """Load a checkpoint, which its publisher may have put in a zip file of its own."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if len(names := archive.namelist()) == 1:
                with archive.open(names[0]) as file:
                    return load(file, **options)
    return load(path, **options)


def load_state_dict_from_url(
    url: str,
    model_dir: str | os.PathLike[str] | None = None,
    map_location: Any = None,
    progress: bool = True,
    check_hash: bool = False,
    file_name: str | None = None,
    weights_only: bool = True,
) -> Any:
    """Load the checkpoint at a URL, downloading it unless `model_dir` has it already.

    `model_dir` defaults to `checkpoints` in `get_dir()`, and `file_name` to the URL's last part.
    A file that PyTorch has downloaded to its default folder is used where it lies.
    With `check_hash`, a name like `model-0123abcd.pth` gives the start of the download's SHA-256.
    As with `rillflow.load`, the file can run code only if `weights_only` is False.
    """
    if not (name := file_name or os.path.basename(urllib.parse.urlparse(url).path)):
        raise ValueError(f"load_state_dict_from_url: {url} names no file; pass a file_name")
    folders = [model_dir] if model_dir else [hub / "checkpoints" for hub in searched_folders()]
    places = [Path(folder, name) for folder in folders]
    if not (path := next(filter(os.path.exists, places), places[0])).exists():
        hashes = _HASH_IN_NAME.findall(name) if check_hash else [None]
        if not hashes:
            raise ValueError(
                f"load_state_dict_from_url: check_hash needs a name like model-0123abcd.pth, got"
                f" {name}"
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        download_url_to_file(url, path, hashes[-1], progress)
    return _load_unwrapped(path, map_location=map_location, weights_only=weights_only)
