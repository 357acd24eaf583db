"""The versions of the GPU toolkits that rillflow uses: None for each that it does not.

`cuda` is "13.0" where NVIDIA's driver is installed, unless `CUDA_VISIBLE_DEVICES` is empty. Reading
it does not start CUDA.
"""

import os as _os

from rillflow._backends.cuda import runtime as _runtime

__all__ = ["cuda", "hip", "xpu"]

cuda: str | None
hip: str | None = None
xpu: str | None = None


def __getattr__(name: str) -> str | None:
    if name != "cuda":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    is_hidden = _os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    return "13.0" if not is_hidden and _runtime._has_driver() else None
