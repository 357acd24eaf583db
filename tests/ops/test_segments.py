"""What the table cannot say of `segment_reduce`: offsets, empty runs and batches."""

import pytest

from tests.scenarios import agrees, values


@pytest.mark.parametrize("initial", [None, 0.5])
@pytest.mark.parametrize("way", ["max", "min", "mean", "sum", "prod"])
@agrees
def test_offsets_empty_runs_and_batches(fw, way, initial):
    offsets, lengths = fw.tensor([1, 3, 3, 4], dtype=fw.int32), fw.tensor([[0, 4], [3, 1]])
    return (
        fw.segment_reduce(values(fw, 5, 2), way, offsets=offsets, initial=initial),
        fw.segment_reduce(values(fw, 2, 4, 3), way, lengths=lengths, axis=1, initial=initial),
    )
