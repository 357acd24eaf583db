"""Copies of GitHub repositories, and the user's consent to run them."""

from __future__ import annotations

import os
import re
import shutil
import sys
import tempfile
import urllib.error
import urllib.parse
import zipfile
from pathlib import Path

from rillflow._core.checks import check_choice
from rillflow.hub._downloads import download_url_to_file, get_dir, searched_folders

_GITHUB = "https://github.com"
_NAME = re.compile(r"([A-Za-z0-9-]+/(?!\.+(?::|$))[\w.-]+)(?::((?!.*\.\.)[^\s:]+))?")

Trust = bool | str | None


def _check_trust(repository: str, trust: Trust) -> None:
    check_choice("hub: trust_repo", trust, (True, False, "check", None))
    listing = Path(get_dir(), "trusted_repositories")
    listed = listing.exists() and repository in listing.read_text("utf-8-sig").split()
    if trust is False or not (trust is True or listed):
        question = f"{repository} will run its own code on this computer. Do you trust it? [y/N] "
        can_ask = sys.stdin is not None and sys.stdin.isatty()
        if not (can_ask and input(question).strip().lower() in ("y", "yes")):
            raise RuntimeError(
                f"hub: {repository} would run its own code; if you trust it, pass trust_repo=True"
            )
    if not listed:
        listing.parent.mkdir(parents=True, exist_ok=True)
        with listing.open("a", encoding="utf-8") as file:
            file.write(f"\n{repository}\n")  # An editor may have left the last line open.


def _download(repository: str, ref: str | None, validate: bool, path: Path, verbose: bool) -> None:
    """Download a ref. GitHub also serves forks' commits, but not their branches or tags."""
    places = [f"refs/heads/{ref}", f"refs/tags/{ref}"] if ref and validate else [ref or "HEAD"]
    for place in places:
        url = f"{_GITHUB}/{repository}/archive/{urllib.parse.quote(place)}.zip"
        try:
            return download_url_to_file(url, path, progress=verbose)
        except urllib.error.HTTPError as error:
            if error.code != 404:
                raise
    hint = "; a commit needs skip_validation=True" if ref and validate else ""
    raise ValueError(f"hub: GitHub has no {repository}{f' with the ref {ref}' * bool(ref)}{hint}")


def _copies_by_pytorch(repository: str, ref: str | None) -> list[Path]:
    names = [f"{repository}/{x}".replace("/", "_") for x in ([ref] if ref else ["main", "master"])]
    return [folder / name for folder in searched_folders() for name in names]


def checkout(name: str, trust: Trust, fresh: bool, any_ref: bool, verbose: bool) -> Path:
    """The folder with "owner/repository[:ref]", which is downloaded if it is missing or `fresh`."""
    if not (match := _NAME.fullmatch(name)):
        raise ValueError(
            f"hub: a repository is named 'owner/name' or 'owner/name:ref', got {name!r};"
            " for a folder, pass source='local'"
        )
    repository, ref = match.groups()
    _check_trust(repository, trust)
    version = urllib.parse.quote(ref or "HEAD", safe="")
    folder = Path(get_dir(), "repositories", f"{repository}@{version}")
    copies = filter(os.path.isdir, [folder, *_copies_by_pytorch(repository, ref)])
    if not fresh and (found := next(copies, None)):
        return found
    if verbose:
        print(f"Downloading {name} to {folder}", file=sys.stderr)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as draft:
        _download(repository, ref, not any_ref, packed := Path(draft, "code.zip"), verbose)
        try:
            with zipfile.ZipFile(packed) as archive:
                archive.extractall(unpacked := Path(draft, "code"))  # It keeps all paths inside.
            (top,) = unpacked.iterdir()
        except (zipfile.BadZipFile, ValueError, FileNotFoundError):
            raise RuntimeError(f"hub: the download of {name} is not a zipped folder") from None
        shutil.rmtree(folder, ignore_errors=True)
        top.rename(folder)
    return folder
