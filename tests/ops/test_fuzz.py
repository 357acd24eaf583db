"""Every operator and layer, on spoiled samples: a result or a clear error, and nothing else."""

import zlib

import numpy as np
import pytest
import torch

import rillflow as flow
from tests.table import rows
from tests.table.fuzzing import Oracle, is_huge, limits, mutations, spoiled
from tests.table.passes import rows_where
from tests.table.running import Run, assert_clear, assert_close, is_gap_in_pytorch, to_numpy


def pytorch_refusal(row_number, sample_number, chosen):
    row = rows.ROWS[row_number]
    error = Run(torch, row, spoiled(row.good[sample_number], chosen)).outcome().error
    if error is None or is_gap_in_pytorch(error, "complex64"):
        return None
    return None if row.trips_on and row.trips_on in str(error) else repr(error)


@pytest.fixture(scope="module")
def oracle():
    oracle = Oracle(pytorch_refusal)
    yield oracle
    oracle.close()


@pytest.fixture
def spoiled_calls(request):
    """The session's summary counts them."""
    yield (calls := [])
    request.node.user_properties.append(("spoiled_calls", len(calls)))


def assert_unchanged(records, sample):
    for tensor, _, values in records:
        assert_close(to_numpy(tensor).tobytes(), values, path=f"an input of {sample}")


def check(row, sample_number, chosen, oracle):
    sample = spoiled(row.good[sample_number], chosen)
    run = Run(flow, row, sample)
    before = [(tensor, tensor._version, to_numpy(tensor).tobytes()) for tensor in run.arguments]
    with limits():
        error = run.outcome().error
    if error is not None:
        error.add_note(f"in {row} {sample}")
        assert_clear(error)
        assert_unchanged(before, sample)
    elif row.reference:  # Its refusals are no oracle. A write must at least be on record.
        assert_unchanged([x for x in before if x[0]._version == x[1]], sample)
    elif "refusals" not in row.differs and not is_huge(sample):
        refusal = oracle.ask(rows.ROWS.index(row), sample_number, chosen)
        assert_close(refusal is None, True, path=f"PyTorch's consent to {sample} ({refusal})")


def cases(row, count):
    """Up to `count` different ones, of which half have two changes. With no count, each single."""
    options = list(map(mutations, row.good))
    singles = [(i, [change]) for i, changes in enumerate(options) for change in changes]
    if count is None:
        return singles
    rng, chosen = np.random.default_rng(zlib.crc32(row.name.encode())), {}
    for turn, k in enumerate(np.resize(rng.permutation(len(singles)), count)):
        i, changes = singles[k]
        if turn % 2 or turn >= len(singles):
            changes = [*changes, options[i][rng.integers(len(options[i]))]]
        chosen[i, *changes] = i, changes
    return list(chosen.values())


@rows_where(lambda row: any(map(mutations, row.good)))
def test_spoiled_arguments(row, oracle, fuzz_calls, spoiled_calls):
    for case in cases(row, fuzz_calls):
        check(row, *case, oracle)
        spoiled_calls.append(case)
