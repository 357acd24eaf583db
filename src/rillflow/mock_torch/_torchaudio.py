"""The compiled parts of an installed torchaudio, whose own Python runs on the aliases.

Its libraries are linked against PyTorch's. Asking for one publishes rillflow's operators instead.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rillflow import _audio

OPERATORS: dict[tuple[str, str], Callable[..., Any]] = {
    ("_torchaudio", "cuda_version"): lambda: None,
    ("_torchaudio", "is_align_available"): lambda: True,
    ("torchaudio", "_lfilter_core_loop"): _audio.feed_back,
    ("torchaudio", "_overdrive_core_loop"): _audio.overdrive,
    ("torchaudio", "forced_align"): _audio.forced_align,
    ("torchaudio", "rnnt_loss_forward"): _audio.transducer_loss,
}


def is_its_library(path: str | os.PathLike[str]) -> bool:
    return Path(path).name.partition(".")[0] in ("_torchaudio", "libtorchaudio")
