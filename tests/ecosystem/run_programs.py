"""`run_programs.py FOLDER FIELD NAME...` writes each `NAME.npz`, or a traceback in `NAME.txt`."""

import contextlib
import sys
import tempfile
import traceback
from collections import ChainMap
from pathlib import Path

import numpy as np
import programs
import torch
from programs import _oracle


def as_array(value):
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    value = value.detach()
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy()


def main(folder, field, *names):
    if torch.__name__ == "torch":
        _oracle.prepare(field)
    by_name = ChainMap(*programs.parts(field).values())
    for name in names:
        torch.manual_seed(0)
        try:
            with tempfile.TemporaryDirectory() as empty, contextlib.chdir(empty):
                arrays = {key: as_array(x) for key, x in by_name[name]().items()}
            np.savez(Path(folder, f"{name}.npz"), **arrays)
        except Exception:
            Path(folder, f"{name}.txt").write_text(traceback.format_exc())


if __name__ == "__main__":
    main(*sys.argv[1:])
