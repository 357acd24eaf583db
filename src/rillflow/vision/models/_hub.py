"""Pretrained weights and class names, from Hugging Face or from disk."""

from __future__ import annotations

import argparse
import collections
import json
import os
import pickle
import time
from pathlib import Path
from typing import Any

from rillflow._core.tensor import Tensor
from rillflow.hub._downloads import searched_folders
from rillflow.serialization import load, safe_globals

_IMAGENET_NAMES = "microsoft/resnet-50"  # Its config lists the classes; timm's do not.
_TIMEOUT_SECONDS = 30
_BUSY = (429, 502, 503, 504)
_PAUSES_SECONDS = (1, 2, 4, 8, 16)
_LONGEST_PAUSE_SECONDS = 300


def _pause(error: BaseException, usual: float) -> float | None:
    """How long to wait before asking again, if the hub was only busy."""
    response = getattr(error, "response", getattr(error.__cause__, "response", None))
    if response is None or response.status_code not in _BUSY:
        return None
    asked = response.headers.get("Retry-After", "").strip()
    pause = float(asked) if asked.isdecimal() else usual
    return pause if pause <= _LONGEST_PAUSE_SECONDS else None


def _fetch(repository: str, filename: str) -> str:
    import huggingface_hub  # Slow to import.

    url, pauses = huggingface_hub.hf_hub_url(repository, filename), list(_PAUSES_SECONDS)
    while True:
        try:
            # A download keeps trying a hub that is down for half a minute. This fails at once.
            huggingface_hub.get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS)
            return str(huggingface_hub.hf_hub_download(repository, filename))
        except Exception as error:
            if not pauses or (pause := _pause(error, pauses.pop(0))) is None:
                raise
        time.sleep(pause)


def _download(repository: str, filename: str) -> str:
    import huggingface_hub  # Slow to import.

    try:
        return str(huggingface_hub.hf_hub_download(repository, filename, local_files_only=True))
    except (FileNotFoundError, ValueError):
        pass  # It is not in the cache.
    try:
        return _fetch(repository, filename)
    except Exception as error:  # The client fails with its HTTP library's types as well as its own.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        endpoint = huggingface_hub.constants.ENDPOINT
        raise ConnectionError(
            f"cannot get {filename} of {repository} from the hub at {endpoint}: {cause}"
        ) from error


def is_cached(url: str) -> bool:
    """Whether `load_state_dict_from_url` has no need to download a file."""
    name = url.rpartition("/")[2]
    return any((folder / "checkpoints" / name).exists() for folder in searched_folders())


def read_repository(repository: str) -> dict[str, Tensor]:
    return load(_download(repository, "model.safetensors"), map_location="cpu")


class _Skipped:
    """A placeholder for a pickled object that is not a weight, so that none of its code runs."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


_SKIPPED = (
    "numpy.dtype", "numpy.ndarray", "numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar",
    "numpy.core.multiarray._reconstruct", "numpy._core.multiarray._reconstruct",
    "pathlib.PosixPath", "pathlib.WindowsPath", "pathlib._local.PosixPath",
    "pathlib._local.WindowsPath", "types.SimpleNamespace", "datetime.datetime",
)  # fmt: skip


def _load_checkpoint(path: Path) -> Any:
    """Load a checkpoint, skipping the other objects that scripts save beside the weights."""
    try:
        return load(path, map_location="cpu")
    except pickle.UnpicklingError:
        containers = argparse.Namespace, collections.defaultdict, dict, list
        with safe_globals([*containers, *((_Skipped, name) for name in _SKIPPED)]):
            if isinstance(state := load(path, map_location="cpu"), dict):
                return state
        raise


def read_weights(source: str | os.PathLike[str]) -> dict[str, Tensor]:
    """A state dict from a file, or from the `model.safetensors` of a folder or a hub repository."""
    path = Path(source, "model.safetensors") if os.path.isdir(source) else Path(source)
    if not path.exists():
        is_file_name = path.suffix in (".pt", ".pth", ".safetensors")
        if is_file_name or os.path.isdir(source) or len(path.parts) != 2 or path.is_absolute():
            raise FileNotFoundError(
                f"there are no weights at {path}; a hub repository is named like 'owner/model'"
            )
        return read_repository(os.fspath(source))
    if not isinstance(state := _load_checkpoint(path), dict):
        raise ValueError(f"{path} holds a {type(state).__name__}, not a state dict")
    return state


def imagenet_classes() -> list[str]:
    config = Path(_download(_IMAGENET_NAMES, "config.json"))
    names = json.loads(config.read_text("utf-8"))["id2label"]
    return [names[str(number)] for number in range(len(names))]
