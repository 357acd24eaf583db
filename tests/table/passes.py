"""Which rows a pass over the table takes.

A test with a `row` parameter gets a case for each row. A case that compares nothing fails, so the
test names the rows that it has something to say about. PyTorch is asked where that takes a call:
a fault of ours must not take a row out of a test.
"""

import pytest
import torch

from tests.table.running import Run, is_tensor, leaves
from tests.table.variants import tensors_of


def rows_where(condition):
    return pytest.mark.rows(condition=condition)


def takes_tensors(row):
    return any(map(tensors_of, row.good))


def has_gradients(row, sample):
    """Whether a derivative can be asked for, for an argument or a parameter."""
    if any(x.grad and "int" not in f"{x.dtype}" and x.dtype != "bool" for x in tensors_of(sample)):
        return True
    return row.is_layer and bool(list(Run(torch, row, sample)._layer().parameters()))


def gives_elements(row):
    results = (x for sample in row.good for x in leaves(Run(torch, row, sample)()[0]))
    return any(is_tensor(x) and x.numel() and not x.is_sparse for x in results)
