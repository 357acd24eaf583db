"""Run the driver of PyTorch's own samples: `pytorch_samples.py DRIVER [its arguments]`."""

import dataclasses
import importlib
import sys
from pathlib import Path

from rillflow._core import modes

PARTS = {
    "sparse_coo": ("_indices", "_values"),
    "sparse_csr": ("crow_indices", "col_indices", "values"),
    "sparse_csc": ("ccol_indices", "row_indices", "values"),
}


def carry_sparse_tensors(driver):
    """The driver hands rillflow only dense tensors, so sparse ones go by their parts."""
    carry_dense = driver.carry_tensor

    def carry_tensor(library, tensor, memo):
        layout = driver.name_of(tensor.layout)
        if library is driver.torch or layout not in PARTS:
            return carry_dense(library, tensor, memo)
        parts = [carry_dense(library, getattr(tensor.detach(), x)(), memo) for x in PARTS[layout]]
        flags = {"is_coalesced": tensor.is_coalesced()} if tensor.is_sparse else {}
        result = getattr(library, f"{layout}_tensor")(*parts, tuple(tensor.shape), **flags)
        return result.requires_grad_(tensor.requires_grad)

    driver.carry_tensor = carry_tensor


def carry_options(driver):
    """The driver copies options by `vars`, which fails on a dataclass with slots."""
    carry_other = driver.carry

    def carry(library, value, memo):
        if library is driver.torch or not dataclasses.is_dataclass(value):
            return carry_other(library, value, memo)
        kind = driver.find(library.nn, type(value).__name__)
        return kind(**carry_other(library, dataclasses.asdict(value), memo))

    driver.carry = carry


if __name__ == "__main__":
    # The driver looks for `configure` in a module that it has left.
    sys.modules["rillflow._core.primitive"] = modes
    sys.argv = sys.argv[1:]
    sys.path.append(str(Path(sys.argv[0]).parent))
    driver = importlib.import_module(Path(sys.argv[0]).stem)
    carry_sparse_tensors(driver)
    carry_options(driver)
    sys.exit(driver.main())
