"""Run the driver of PyTorch's own samples: `pytorch_samples.py DRIVER [its arguments]`."""

import runpy
import sys

from rillflow._core import modes

if __name__ == "__main__":
    # The driver looks for `configure` in a module that it has left.
    sys.modules["rillflow._core.primitive"] = modes
    sys.argv = sys.argv[1:]
    runpy.run_path(sys.argv[0], run_name="__main__")
