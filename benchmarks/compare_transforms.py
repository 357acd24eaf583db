"""Time `vmap`, forward mode and sparse tensors beside PyTorch's. Run it on an idle machine."""

import functools
import sys

from races import FLOORS, held_to, main, race
from sides import Setup

WORK = {
    "per_sample_gradients": ("Gradients of a convolutional network for each of 64 samples", 64),
    "ensemble": ("An ensemble of 10 perceptrons, batch 64", 64),
    "hessian": ("The Hessian of a function of 200 variables", 200),
    "gcn": ("A GCN's training step on a million edges, COO", 1_000_000),
    "gcn_csr": ("The same, CSR", 1_000_000),
}


def against_pytorch(arguments, mode):
    title, size = WORK[mode]
    sides = {
        "PyTorch": Setup("torch", mode, batch=size),
        "rillflow": Setup("rillflow", mode, batch=size),
    }
    yield held_to(FLOORS["transforms"], race(title, sides))


if __name__ == "__main__":
    parts = {mode: functools.partial(against_pytorch, mode=mode) for mode in WORK}
    sys.exit(main(__doc__, parts, "build/transforms.json"))
