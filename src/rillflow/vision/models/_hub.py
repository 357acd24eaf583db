"""Pretrained weights and class names, from Hugging Face or from disk."""

from __future__ import annotations

import json
import os
from pathlib import Path

from rillflow._core.tensor import Tensor
from rillflow.serialization import load

_IMAGENET_NAMES = "microsoft/resnet-50"  # Its config lists the classes; timm's do not.
_TIMEOUT_SECONDS = 30


def _download(repository: str, filename: str) -> str:
    import huggingface_hub  # Slow to import.

    try:
        return str(huggingface_hub.hf_hub_download(repository, filename, local_files_only=True))
    except (FileNotFoundError, ValueError):
        pass  # It is not in the cache.
    try:
        # A download keeps trying a hub that is down for half a minute. This request fails at once.
        url = huggingface_hub.hf_hub_url(repository, filename)
        huggingface_hub.get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS)
        return str(huggingface_hub.hf_hub_download(repository, filename))
    except Exception as error:  # The client fails with its HTTP library's types as well as its own.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        endpoint = huggingface_hub.constants.ENDPOINT
        raise ConnectionError(
            f"cannot get {filename} of {repository} from the hub at {endpoint}: {cause}"
        ) from error


def read_weights(source: str | os.PathLike[str]) -> dict[str, Tensor]:
    """A state dict from a file, or from the `model.safetensors` of a folder or a hub repository."""
    path = Path(source, "model.safetensors") if os.path.isdir(source) else Path(source)
    if not path.exists():
        is_file_name = path.suffix in (".pt", ".pth", ".safetensors")
        if is_file_name or os.path.isdir(source) or len(path.parts) != 2 or path.is_absolute():
            raise FileNotFoundError(
                f"there are no weights at {path}; a hub repository is named like 'owner/model'"
            )
        path = Path(_download(os.fspath(source), "model.safetensors"))
    if not isinstance(state := load(path, map_location="cpu"), dict):
        raise ValueError(f"{path} holds a {type(state).__name__}, not a state dict")
    return state


def imagenet_classes() -> list[str]:
    config = Path(_download(_IMAGENET_NAMES, "config.json"))
    names = json.loads(config.read_text("utf-8"))["id2label"]
    return [names[str(number)] for number in range(len(names))]
