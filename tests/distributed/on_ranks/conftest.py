import itertools

import pytest

import rillflow as flow
from tests.distributed.jobs import TURNS


def pytest_collection_modifyitems(config, items):
    """Without --full, the jobs on 2 and 4 ranks share the cases out, or a third of a long list."""
    ranks, kept = flow.env.get_world_size(), []
    if config.option.full or ranks not in TURNS:
        return
    for _, group in itertools.groupby(items, lambda item: item.function):
        cases = list(group)
        kept += cases[::3] if len(cases) >= 12 and not config.option.family else cases
    items[:] = itertools.compress(kept, (turn == ranks for turn in itertools.cycle(TURNS)))


@pytest.fixture
def shared_path(tmp_path):
    """A folder that all ranks have in common."""
    flow.distributed.broadcast_object_list(paths := [tmp_path])
    yield paths[0]
