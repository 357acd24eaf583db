import itertools

import pytest

import rillflow as flow
from tests.distributed.jobs import TURNS


def pytest_collection_modifyitems(config, items):
    """Without --full, each test runs on 2 and 4 ranks, and those jobs share its cases out."""
    ranks, kept = flow.env.get_world_size(), []
    if config.option.full or ranks not in TURNS:
        return
    for _, group in itertools.groupby(items, lambda item: item.function):
        cases = list(group)
        is_ours = (turn == ranks or len(cases) < len(set(TURNS)) for turn in itertools.cycle(TURNS))
        kept += itertools.compress(cases, is_ours)
    items[:] = kept


@pytest.fixture
def shared_path(tmp_path):
    """A folder that all ranks have in common."""
    flow.distributed.broadcast_object_list(paths := [tmp_path])
    yield paths[0]
